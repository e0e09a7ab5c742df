"""Every process of a log folded in one pass, for checking the indexes or for building them."""

from collections.abc import Callable

from libos.audit.records import Leaf, Records
from libos.errors import StoreError
from libos.kernel import index, labels
from libos.kernel.state import State, fold_state
from libos.memory.trees import Trees

TREES = ("before", "after", "aside", "tree")  # the fields of a leaf that name one
HELD_RECORDS = 50_000  # of unfinished processes; past this they are folded one by one at the end


class Refolding:
    """`settle` gets each process's state, maybe more than once. The last time counts."""

    def __init__(self, records: Records, settle: Callable[[State], None]) -> None:
        self.records, self._settle = records, settle
        self.last: dict[str, int] = {}
        self.versions: list[int] = []
        self.types: dict[str, int] = {}
        self._policies: set[str] = set()
        self._trees: set[str] = set()
        self._children: dict[str, list[tuple[int, str]]] = {}
        self._keys: list[int] = [0]
        self._staining: list[int] = []
        self._live: dict[str, State] = {}
        self._later: dict[str, None] = {}
        self._held = 0

    def visit(self, position: int, previous: int | None, leaf: Leaf, payload: bytes | None) -> None:
        pid, kind = leaf.get("pid", ""), leaf["kind"]
        if previous != self.last.get(pid):
            raise self.records.store.tampered(
                f"record {position} is linked to the wrong one before it"
            )
        if not pid:
            self._keys += [position] if kind == "key" else []
            return self._check_export(position, leaf) if kind == "export" else None
        if previous is None or (kind != "call" and kind != "outcome") or "lifted" in leaf:
            self._note(position, previous, leaf)
        if "policy" in leaf:
            self._policies.add(leaf["policy"])
        if payload is not None and ("tree" in leaf or "after" in leaf or "aside" in leaf):
            self._trees.update(leaf[name] for name in TREES if name in leaf)
        self.last[pid] = position
        state = self._live.get(pid)
        if state is None or leaf["seq"] != state.seq + 1:
            return self._put_off(pid)
        try:
            state.fold(position, leaf)
            if state.ended:
                self._done(self._live.pop(pid))
        except Exception:  # it comes again in `finish`, when the signatures have had their say
            return self._put_off(pid)
        self._held += 1
        if self._held > HELD_RECORDS:
            if (held := sum(each.seq for each in self._live.values())) > HELD_RECORDS // 2:
                self._later |= dict.fromkeys(self._live)
                self._live, held = {}, 0
            self._held = held

    def _note(self, position: int, previous: int | None, leaf: Leaf) -> None:
        kind = leaf["kind"]
        if (kind == "start" or kind == "fork") != (previous is None):
            raise ValueError("A process begins once")
        if previous is None:
            if any(leaf[name] not in self.last for name in ("parent", "source") if name in leaf):
                raise ValueError("A process comes from an earlier one")
            if "parent" in leaf:
                self._children.setdefault(leaf["parent"], []).append((position, leaf["pid"]))
            if kind == "start":
                self._live[leaf["pid"]] = state = State(self.records)
                state.seq = -1
        if kind == "object":
            self.versions.append(position)
        if "lifted" in leaf or "stains" in leaf or (kind == "apply" and "carries" in leaf):
            self._staining.append(position)

    def _check_export(self, position: int, leaf: Leaf) -> None:
        """A bundle's reader has only this record's word that no other was left out."""
        store, size, shares = self.records.store, leaf["size"], leaf["processes"]
        whole, true = [leaf["of"]], leaf["keys"] == self._keys
        for pid in whole:
            whole += [child for at, child in self._children.get(pid, ()) if at < size]
            last = self.last[pid]
            while last >= size:
                [(last,)] = store.query("SELECT previous FROM records WHERE position = ?", [last])
            true &= pid in shares and shares[pid]["last"] == last
        if not true or {*whole} != {pid for pid in shares if shares[pid]["whole"]}:
            raise store.tampered(f"the export in record {position} misstates its run")

    def _put_off(self, pid: str) -> None:
        self._live.pop(pid, None)
        self._later[pid] = None

    def _done(self, state: State) -> None:
        if digest := index.types_of(state.spec):
            self.types[digest] = min(state.first, self.types.get(digest, state.first))
        self._settle(state)

    def finish(self) -> None:
        records = self.records
        for pid in [*self._live, *self._later]:
            try:
                state = self._live.pop(pid, None)
                self._done(
                    state or fold_state(records, lambda it: records.chain(self.last[it]), pid)
                )
            except StoreError:
                raise
            except Exception:
                raise records.store.tampered(
                    f"the records of process {pid!r:.40} make no sense"
                ) from None

    def check_blobs(self) -> None:
        """Every policy is there, and every tree down to its last file."""
        store = self.records.store
        reached = Trees(store).reach(map(bytes.fromhex, self._trees))
        if missing := store.missing_blobs(self._policies | {it.hex() for it in reached if it}):
            raise store.tampered(f"blob {min(missing)[:12]} is missing")

    def stains(self) -> set[tuple[str, str, str]]:
        rows: set[tuple[str, str, str]] = set()
        for leaf, said in (self.records.read_or(at, None) for at in self._staining):
            if "lifted" in leaf:
                rows = {it for it in rows if it[2] != leaf["pid"] or it[1] not in leaf["lifted"]}
            elif "stains" in leaf:
                rows.update((path, label, leaf["pid"]) for path, label in said["stains"])
            elif said:
                rows.update(labels.stain_rows(leaf, said))
        return rows
