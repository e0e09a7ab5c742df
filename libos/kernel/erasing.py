"""Taking a process's text out of the log and its indexes. It commits with the `erase` record."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path

from libos.audit.records import ERASED, STUB, Leaf
from libos.audit.values import freeze
from libos.kernel import index, labels, trees
from libos.kernel.journal import Journal
from libos.kernel.state import State
from libos.memory import objects
from libos.memory.objects_audit import found_at

Chain = list[tuple[int, Leaf]]
UNDER_WAY = "erasing"  # a file of the store: locked during an erasure, and empty after it
FINISH = "`agentctl audit erase --yes` finishes it."


def unfinished(home: Path) -> list[str]:
    """A note, if an erasure was cut short."""
    marked = (home / UNDER_WAY).exists() and (home / UNDER_WAY).stat().st_size > 0
    return [f"An erasure is unfinished, so its bytes may still be on disk. {FINISH}"] * marked


def erased_name(token: str, name: str) -> str:
    """By which a token's session is still found, so that its keys can't be used again."""
    return f"{ERASED} {sha256(f'{token} {name}'.encode()).hexdigest()[:16]}"


def taken(chain: Chain) -> Chain:
    """Those of a process's records that have a payload to erase."""
    since = max((at for at, leaf in chain if leaf["kind"] == "erase"), default=0)
    return [(at, leaf) for at, leaf in chain if at > since and "payload" in leaf]


def erase(
    journal: Journal,
    chosen: Mapping[str, Chain],
    why: str,
    by: str,
    windows: Callable[[Chain], list[str]],
) -> None:
    """`chosen` has what is `taken` of each process. needs.py says whether that is safe."""
    store, gone = journal.store, []
    for pid, records in chosen.items():
        if (state := journal.state(pid)).ended == "failed":
            trees.kill_each(journal, [state], by)
            records = taken(journal.chain(pid))
        for at, leaf in records:
            if leaf["kind"] == "object" and "deleted" not in leaf:
                found = found_at(journal.log, at)
                store.drop_words(objects.words_of(found, objects.value_of(journal.log, found)))
        order: Leaf = {"kind": "erase", "for": why}
        order |= {"windows": asked} if (asked := windows(records)) else {}
        stub = _record(journal, state, records, order, by).to_bytes(STUB)
        gone += [(stub, at) for at, _ in records]
    journal.log.flush()
    store.write("UPDATE records SET payload = ? WHERE position = ?", gone)
    store.write("DELETE FROM tallies", [()])  # made again from what is left, which counts the same
    sql = "SELECT position FROM objects JOIN records USING (position) WHERE length(payload) = ?"
    for (at,) in store.query(f"{sql} ORDER BY position", [STUB]):
        if not found_at(journal.log, at).name:
            store.write("DELETE FROM objects WHERE position = ?", [(at,)])
    journal.make_durable()


def _record(journal: Journal, state: State, records: Chain, leaf: Leaf, by: str) -> int:
    """Its payload has what others stay bound by: types, labelled files and a session's name."""
    store, pid, spec = journal.store, state.pid, dict[str, object]()
    first = "SELECT 1 FROM types WHERE position = ?"
    if index.types_of(state.spec) and store.query(first, [state.first]):
        spec["settings"] = {"schemas": state.spec["settings"]["schemas"]}
    if state.parent and state.spec["session"]:
        spec["name"] = erased_name(state.parent, state.spec["name"])
    named = "FROM stains WHERE pid = ? AND path LIKE '/%'"
    applied = any(leaf["kind"] == "apply" for _, leaf in records)
    rows = store.query(f"SELECT path, label {named}", [pid]) if applied else []
    stains = sorted([labels.nameless(path), label] for path, label in rows)
    leaf |= {"stains": len(stains)} if stains else {}
    position = journal.append(state, leaf, freeze({"by": by, "spec": spec, "stains": stains}))
    store.write("UPDATE processes SET name = ? WHERE pid = ?", [(state.spec["name"], pid)])
    if stains:
        store.write(f"DELETE {named}", [(pid,)])
        store.write("INSERT INTO stains VALUES (?, ?, ?)", [(*row, pid) for row in stains])
    return position
