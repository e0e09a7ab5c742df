"""Gives a session's model calls their keys, so that a turn which is repeated gets the same replies.

A reply is given again only while its turn is unfinished. The end of a turn is the checkpoint
`turn`, whose payload lists the replies of earlier turns that are unfinished still.
"""

import weakref
from itertools import count

from libos import limits
from libos.audit.values import freeze
from libos.kernel.call import Call
from libos.kernel.history import Step
from libos.kernel.matching import keyed_step, keys_of
from libos.kernel.recorded import Recorded
from libos.kernel.run import Run
from libos.kernel.state import State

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


class Repeats:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._taken = _taken.setdefault(run.scope, set())
        self._keys: set[str] = set()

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
                    self._keys.add(key)
                    return

        run.journal.read(job)

    def failed(self, call: Call) -> None:
        """Its next attempt is the same step."""
        self._taken.discard(call.key or "")

    def end(self, finished: bool) -> None:
        keys, self._keys, run = self._keys, set(), self.run
        try:
            if finished and keys and not run.replaying:
                run.journal.write(self._finish, keys)
        finally:
            if not (finished and run.replaying):
                self._taken -= keys

    def _finish(self, keys: set[str]) -> None:
        state = self.run.journal.state(self.run.pid)
        known = keys_of(state)
        numbers = {known[key] for key in keys if key in known}
        waiting = (step for step in state.open.values() if step.op != "model" or step.refused)
        if state.ended or not numbers or any(step.number >= min(numbers) for step in waiting):
            return
        kept = [step.number for step in _unfinished(state) if step.number not in numbers]
        # A conversation that went on from a reply, as when a framework resumes from its own
        # state, has finished that reply's turn.
        before = {number: _messages(state, number) for number in kept}
        for now in (_messages(state, number) for number in numbers if before):
            before = {number: it for number, it in before.items() if not _extends(now, it)}
        leaf = {"kind": "checkpoint", "checkpoint": _CHECKPOINT, "turn": 1}
        self.run.journal.append(state, leaf, freeze([*before][: limits.UNFINISHED_REPLIES]))


def _messages(state: State, number: int) -> list[bytes]:
    return list(Recorded(state, state.steps[number - 1]).args["messages"])


def _extends(longer: list[bytes], shorter: list[bytes]) -> bool:
    return 0 < len(shorter) < len(longer) and longer[: len(shorter)] == shorter
