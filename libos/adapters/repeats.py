"""Gives a session's model calls their keys, so that a turn which is repeated gets the same replies.

A reply is given again only while its turn is unfinished. The end of a turn is the checkpoint
`turn`, whose payload lists the replies of earlier turns that are unfinished still.
"""

import weakref
from itertools import count

from libos.audit.values import freeze
from libos.kernel.call import Call
from libos.kernel.history import Step
from libos.kernel.matching import keyed_step
from libos.kernel.recorded import Recorded
from libos.kernel.run import Run
from libos.kernel.state import State

UNFINISHED_REPLIES = 1000  # that a session keeps ready for a repeat

_CHECKPOINT = "turn"
# The keys of the turns that are under way. In a replay a finished turn keeps its keys too.
_taken: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def _unfinished(state: State) -> list[Step]:
    since, steps = state.checkpoints.get(_CHECKPOINT, 0), []
    for step in reversed(state.steps):
        if step.first < since:
            break
        steps.append(step)
    leaf, kept = state.records.read(since) if since else ({}, ())
    steps += [state.steps[number - 1] for number in (kept if "turn" in leaf else ())]
    return [step for step in steps if step.op == "model"]


class Turn:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._taken = _taken.setdefault(run.scope, set())
        self._calls: dict[str, Call] = {}

    def name(self, call: Call) -> None:
        """The first key for this request that is neither in use nor of a finished turn."""
        digest, run = call.identity().hex()[:32], self.run

        def job(_: None) -> None:
            state = run.journal.state(run.pid)
            unfinished = _unfinished(state)
            for number in count(1):
                call.key = key = f"model-{digest}-{number}"
                if key in self._taken:
                    continue
                if run.replaying or keyed_step(call, state) in (None, *unfinished):
                    self._taken.add(key)
                    self._calls[key] = call
                    return

        run.journal.read(job)

    def failed(self, call: Call) -> None:
        """Its next attempt is the same step."""
        self._taken.discard(call.key or "")

    def end(self, finished: bool) -> None:
        calls, self._calls, run = [*self._calls.values()], {}, self.run
        try:
            if finished and calls and not run.replaying:
                run.journal.write(lambda _: self._finish(run.journal.state(run.pid), calls))
        finally:
            if not (finished and run.replaying):
                self._taken -= {call.key or "" for call in calls}

    def _finish(self, state: State, calls: list[Call]) -> None:
        numbers = {call.number for call in calls} - {0}
        waiting = (step for step in state.open.values() if step.op != "model" or step.refused)
        if state.ended or not numbers or any(step.number >= min(numbers) for step in waiting):
            return

        def is_passed(step: Step) -> bool:
            """By a conversation that went on from it, as when a framework resumes its own state."""
            before = Recorded(state, step).args["messages"]
            later = (call.args["messages"] for call in calls)
            return any(0 < len(before) < len(it) and it[: len(before)] == before for it in later)

        others = (step for step in _unfinished(state) if step.number not in numbers)
        kept = [step.number for step in others if not is_passed(step)][:UNFINISHED_REPLIES]
        leaf = {"kind": "checkpoint", "checkpoint": _CHECKPOINT, "turn": 1}
        self.run.journal.append(state, leaf, freeze(kept))
