"""Tells a loop that makes no progress: its calls and their results have all been seen before.

It is fed recorded results as well as live ones, so an eviction or a crash loses no count. The count
starts afresh where it reaches its limit, which is why a resume gets a fresh one.
"""

from typing import TYPE_CHECKING, Any

from libos import limits
from libos.audit.values import freeze
from libos.kernel.history import EXTERNAL

if TYPE_CHECKING:
    from libos.kernel.call import Call


_NEWS = ("recv", "wait", "ask")
_OWN = ("memory.read", "memory.write", "skill")  # some need no grant, but all are work
_NOISE = ("peak", "headers")  # of a command's or a request's result; they differ every time


class Progress:
    def __init__(self, by_turns: bool) -> None:
        self._by_turns = by_turns  # all the calls of one reply are one round
        self._known: set[int] = set()
        self._counts: dict[int, int] = {}  # since the last call that was new
        self._names: dict[int, str] = {}
        self._turn: set[int] = set()
        self._asked: tuple[int, str] | None = None  # the last reply's calls, if none has counted
        self._set: int | None = None  # the `repeats` budget, as last read. -1 if there is none

    def note(self, call: "Call") -> str | None:
        """Why the process should be paused, if it should."""
        kind, value, _ = call.outcome or (None, {}, None)
        if call.op in _NEWS and kind != "InvalidCall":  # waiting in vain is no loop either
            self._asked = None
        if call.op in _NEWS and kind is None:
            self._afresh()
            return None
        if not (call.judged or call.op in _OWN):
            return None
        if call.op == "model" and kind is None and "tool_calls" in value["message"]:
            # It is the calls that it asks for that tell, unless none of the last turn's did.
            self._turn.clear()
            asked = [each["function"] for each in value["message"]["tool_calls"]]
            idle, self._asked = self._asked, (hash(freeze(asked)), asked[0]["name"])
            return self._count(call, *idle) if idle and self._by_turns else None
        self._asked = None
        mark = _fingerprint(call, kind, value, self._by_turns)
        return self._count(call, mark, f"{call.op} {call.target[:80]!r}")

    def _count(self, call: "Call", mark: int, name: str) -> str | None:
        if mark not in self._known:
            if len(self._known) >= limits.REMEMBERED_CALLS:
                self._known.clear()
            self._known.add(mark)
            self._afresh()
            return None
        if call.parent or mark in self._turn:
            return None
        if self._by_turns:
            self._turn.add(mark)
        count = self._counts[mark] = self._counts.get(mark, 0) + 1
        self._names[mark] = name[:100]
        if self._set is not None and not 0 < self._limit(call) <= count:
            return None
        self._set = call.run.journal.read(_budgeted, call)  # an operator may have raised it
        return self._give_up(call, count) if 0 < self._limit(call) <= count else None

    def _limit(self, call: "Call") -> int:
        if self._set is not None and self._set >= 0:
            return self._set
        if self._by_turns:
            return limits.MODEL_REPEATS
        if len(self._counts) > 1:
            return limits.PROGRAM_REPEATS
        return 0 if call.effect == EXTERNAL or call.op == "send" else limits.LONE_REPEATS

    def _afresh(self) -> None:
        if self._counts:
            self._counts, self._names = {}, {}

    def _give_up(self, call: "Call", count: int) -> str:
        names, pid = [*self._names.values()], call.run.pid
        self._afresh()
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        return (
            f"It makes no progress: it has repeated {listed} {count} times with the same results. "
            f"`agentctl resume {pid}` lets it go on, and "
            f"`agentctl grant {pid} --budget repeats=N` allows more."
        )


def _fingerprint(call: "Call", kind: str | None, value: Any, by_turns: bool) -> int:
    asked = call.frozen
    if call.op == "model":
        messages = call.args["messages"][-1:] if by_turns else call.args["messages"]
        asked, value = b"".join(messages), kind or value["message"]
    elif call.op == "memory.write":
        value = None  # a new version of the same value
    elif call.op in ("exec", "net") and isinstance(value, dict):
        value = {key: item for key, item in value.items() if key not in _NOISE}
    tree = call.run.journal.read(_tree_after, call) if call.op == "exec" else None
    return hash((call.op, call.target, asked, kind, freeze(value), tree))


def _tree_after(call: "Call") -> str | None:
    """A command that prints the same each time may still be changing files."""
    state = call.run.journal.state(call.run.pid)
    outcome = state.steps[call.number - 1].outcome
    return state.records.read(outcome)[0].get("tree") if outcome else None


def _budgeted(call: "Call") -> int:
    """The lowest in its lineage, where 0 stands for no limit."""
    journal = call.run.journal
    lineage = journal.account(journal.state(call.run.pid)).lineage()
    given = [each.budget["repeats"] for each in lineage if "repeats" in each.budget]
    return min(filter(None, given), default=0) if given else -1
