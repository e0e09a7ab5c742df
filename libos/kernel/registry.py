"""The tools and images that a process has registered or inherited, as read from its records."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from libos.capabilities.grants import Grant
from libos.kernel.history import NEVER, Step
from libos.kernel.state import State

USED_BY = {"tool": "tool", "image": "spawn"}  # each kind, and the op that uses it


class Entry(NamedTuple):
    kind: str
    name: str
    digest: str
    position: int  # of the request, in the log
    args: dict[str, Any]  # as they were registered


class _Seen:
    def __init__(self) -> None:
        self.count = 0  # of the steps looked at
        self.steps: list[Step] = []
        self.entries: dict[int, Entry] = {}


_seen: WeakKeyDictionary[State, _Seen] = WeakKeyDictionary()


def entries(state: State, kind: str, before: int = NEVER) -> dict[str, Entry]:
    """The latest of each name, or the latest before a position in the log. Inside a job."""
    seen = _seen.setdefault(state, _Seen())
    seen.steps += [step for step in state.steps[seen.count :] if step.op == "register"]
    seen.count = len(state.steps)
    done = sorted((s.outcome, s.call) for s in seen.steps if s.outcome and not s.failed)
    positions = [*state.spec.get("registered", ()), *(at for end, at in done if end < before)]
    for position in {*positions} - seen.entries.keys():
        leaf, (args, notes) = state.records.read(position)
        entry = Entry(args["kind"], notes["target"], leaf["registered"], position, args)
        seen.entries[position] = entry
    return {
        each.name: each for each in map(seen.entries.__getitem__, positions) if each.kind == kind
    }


def covered(grants: Iterable[Grant], op: str, target: str) -> bool:
    return any(op in grant.ops and grant.selector.selects(op, target, False) for grant in grants)


def inherited(parent: State, grants: list[Grant]) -> list[int]:
    """What a child with these grants gets, as the positions of its parent's requests."""
    return [
        entry.position
        for kind, op in USED_BY.items()
        for entry in entries(parent, kind).values()
        if covered(grants, op, entry.name)
    ]
