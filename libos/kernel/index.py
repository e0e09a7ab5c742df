"""The tables that find a process or a request. They commit with their records.

Nothing in them gives authority: that always comes from the records that they lead to.

A call that changes no state leaves its row alone, which halves the pages that it writes. So a row's
`last` and `steps` hold up to the log's last whole `STRIDE`, and reading adds the records after it.
"""

import re
from collections.abc import Collection
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from libos.audit.records import Leaf
from libos.audit.store import Store
from libos.audit.values import canonical
from libos.errors import BadInput
from libos.kernel.failures import printable
from libos.kernel.state import State

STRIDE = 512
FAMILY = "pid = ?1 OR (parent IS NOT NULL AND root = ?1)"  # the rows of the family with that root
Tail = dict[str, tuple[int, int]]
"""Each process's last record and highest step, since the last whole stride."""


class Row(NamedTuple):
    first: int
    pid: str
    name: str
    parent: str | None
    root: str
    top: str
    started: int
    state: str
    owner: str | None
    wake: int | None
    last: int
    steps: int


def row_of(state: State) -> Row:
    name = state.spec["name"].replace("\0", "\ufffd")  # which PostgreSQL has no room for
    names = (state.pid, name, state.parent or state.source, state.root, state.top)
    return Row(state.first, *names, state.started, *_changing(state))


def _changing(state: State) -> tuple[str, str | None, int | None, int, int]:
    return state.state, state.owner, state.wake, state.last, len(state.steps)


def requests_of(state: State) -> list[tuple[str, str]]:
    return [(step.request_id(state.pid), state.pid) for step in state.requests.values()]


def types_of(spec: dict[str, Any]) -> str | None:
    """The digest of the schemas that a process declares for the whole store, by starting."""
    schemas = spec["settings"].get("schemas")
    return sha256(canonical(schemas)).hexdigest() if schemas else None


def insert(store: Store, state: State) -> None:
    store.write(f"INSERT INTO processes VALUES (?{', ?' * 11})", [row_of(state)])
    store.announce()
    if digest := types_of(state.spec):
        store.write(
            "INSERT INTO types VALUES (?, ?) ON CONFLICT DO NOTHING", [(digest, state.first)]
        )


def update(store: Store, states: Collection[State]) -> None:
    store.write(
        "UPDATE processes SET state = ?, owner = ?, wake = ?, last = ?, steps = ? WHERE first = ?",
        [(*_changing(state), state.first) for state in states],
    )
    store.announce()
    for state in states:
        if state.requests_changed:
            store.write("DELETE FROM requests WHERE pid = ?", [(state.pid,)])
            store.write("INSERT INTO requests VALUES (?, ?)", requests_of(state))
            state.requests_changed = False


def advance(store: Store, tail: Tail) -> None:
    """The log has passed a stride."""
    store.put_progress([(*latest, pid) for pid, latest in tail.items()])


def tail(store: Store, size: int) -> Tail:
    found: Tail = {}
    sql = "SELECT position, CAST(leaf AS BLOB) FROM records WHERE position >= ? ORDER BY position"
    for position, line in store.query(sql, (size // STRIDE * STRIDE,)):
        try:
            note(found, position, orjson.loads(line))
        except (ValueError, TypeError, AttributeError):
            raise store.tampered(f"record {position} makes no sense") from None
    return found


def note(tail: Tail, position: int, leaf: Leaf) -> None:
    pid, step = leaf.get("pid", ""), leaf.get("step", 0)
    before = tail.get(pid)
    tail[pid] = position, before[1] if before and before[1] > step else step


def listed(store: Store, where: str, *values: Any) -> list[Row]:
    """For finding processes: `last` and `steps` may be behind."""
    found = store.query(f"SELECT * FROM processes WHERE {where} ORDER BY first", values)
    return [Row(*row) for row in found]


def rows(store: Store, size: int, where: str = "1 = 1", *values: Any) -> list[Row]:
    """`size` is the log's at the last commit, since rows are only brought up at the next."""
    latest = tail(store, size)
    return [caught_up(row, latest) for row in listed(store, where, *values)]


def caught_up(row: Row, latest: Tail) -> Row:
    if row.pid not in latest:
        return row
    last, steps = latest[row.pid]
    return row._replace(last=max(row.last, last), steps=max(row.steps, steps))


def descendants(store: Store, state: State) -> list[Row]:
    """Its children, and theirs. An operator's forks are not among them."""
    if not state.children:
        return []
    found = {state.pid: row_of(state)}
    for row in listed(store, "parent IS NOT NULL AND root = ? AND top = ?", state.root, state.top):
        if row.parent in found:
            found[row.pid] = row
    return [*found.values()][1:]


def find_pid(store: Store, text: str) -> str:
    """A process by its id, by a unique start of it, or by a name that only one has.

    Where both fit, neither is taken, as an agent can choose a name. A single letter is a name.
    """
    text = printable(str(text)).strip()
    found = listed(store, "pid = ?", text) or listed(store, "name = ?", text)
    if len(found) > 1:
        raise BadInput(
            f"{len(found)} processes are named {text!r}. Give a pid instead: the latest is "
            f"{found[-1].pid}, and `agentctl ps --all` lists them."
        )
    if re.fullmatch("[0-9a-fA-F]{1,12}", text) and not (found and len(text) == 1):
        found = list({*found, *listed(store, "pid BETWEEN ?1 AND ?1 || 'g'", text.lower())})
    return only([row.pid for row in found], text, "process", "agentctl ps --all")


def only(found: list[str], text: str, noun: str, listing: str) -> str:
    if not found:
        raise BadInput(f"No {noun} matches {text!r}. `{listing}` lists them.")
    if len(found) > 1:
        shown = ", ".join(sorted(found)[:5]) + (", ..." if len(found) > 5 else "")
        raise BadInput(f"{text!r} matches more than one {noun}: {shown}. Give more of the id.")
    return found[0]
