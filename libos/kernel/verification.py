"""`audit verify`: the whole log, and then every index against a fresh fold of it."""

from contextlib import closing

from libos.audit.notes import Verifier
from libos.audit.records import Leaf, Records
from libos.audit.store import Place, Store
from libos.audit.verify import Verified, verify_log
from libos.errors import BadInput
from libos.kernel import index, labels
from libos.kernel.questions import catalog
from libos.kernel.state import fold_state
from libos.memory import objects_audit


def verify(place: Place, key: str | None, head: str | None) -> Verified:
    try:
        verifier = None if key is None else Verifier.parse(key)
    except ValueError as error:
        raise BadInput(f"The given key can't be used: {error}. See `agentctl audit key`.") from None
    if head is not None:
        head = head.replace("\r\n", "\n").strip() + "\n"
    last: dict[str, int] = {}
    blobs: set[str] = set()
    versions: list[int] = []
    staining: list[int] = []

    def visit(position: int, previous: int | None, leaf: Leaf, payload: bytes | None) -> None:
        if previous != last.get(leaf.get("pid", "")):
            raise store.tampered(f"record {position} is linked to the wrong one before it")
        if position and leaf["kind"] != "key":
            last[leaf["pid"]] = position
        if leaf["kind"] == "object":
            versions.append(position)
        if "lifted" in leaf or "stains" in leaf or (leaf["kind"] == "apply" and "carries" in leaf):
            staining.append(position)
        names = ("policy",) if payload is None else ("policy", "tree", "aside")
        blobs.update(leaf[name] for name in names if name in leaf)

    # A connection of its own, as a log that fails its checks can't be opened for use.
    with closing(place.open()) as store, store.transaction(write=False):
        verified = verify_log(store, verifier, head, visit)
        if missing := store.missing_blobs(blobs):
            raise store.tampered(f"blob {min(missing)[:12]} is missing")
        _check_indexes(store, last)
        objects_audit.check(Records(store, None), versions)
        _check_stains(Records(store, None), staining)
    with closing(place.open()) as store:
        catalog.check(store)
    return verified


def _check_stains(records: Records, positions: list[int]) -> None:
    rows: set[tuple[str, str, str]] = set()
    for leaf, said in (records.read_or(position, None) for position in positions):
        if "lifted" in leaf:
            rows = {row for row in rows if row[2] != leaf["pid"] or row[1] not in leaf["lifted"]}
        elif "stains" in leaf:
            rows.update((path, label, leaf["pid"]) for path, label in said["stains"])
        elif said:
            rows.update(labels.stain_rows(leaf, said))
    if rows != set(records.store.query("SELECT path, label, pid FROM stains")):
        raise records.store.tampered("its index of labelled files differs from the records")


def _check_indexes(store: Store, last: dict[str, int]) -> None:
    records = Records(store, None)
    rows = {row.pid: row for row in index.rows(store, max(last.values(), default=0) + 1)}
    requests = set(store.query("SELECT id, pid FROM requests"))
    types: dict[str, int] = {}
    for pid in last:
        state = fold_state(records, lambda other: records.chain(last[other]), pid)
        expected = set(index.requests_of(state))
        if rows.pop(pid, None) != index.row_of(state) or not expected <= requests:
            raise store.tampered(f"its index of process {pid} differs from the records")
        requests -= expected
        if digest := index.types_of(state.spec):
            types.setdefault(digest, state.first)
    if types != dict(store.query("SELECT digest, position FROM types")):
        raise store.tampered("its index of types differs from the records")
    if rows or requests:
        raise store.tampered("its indexes list a process or request that has no record")
