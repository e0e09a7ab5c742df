"""The steps that someone else performs, and how they end with no call at hand. Parts of jobs."""

from typing import Any

from libos.audit.values import freeze, pair
from libos.capabilities.action import Action
from libos.errors import ToolError
from libos.kernel.call import Call
from libos.kernel.history import EXTERNAL, LENT, OPEN, PERMITTED, UNKNOWN, Step
from libos.kernel.journal import Journal
from libos.kernel.recorded import Recorded, implied
from libos.kernel.state import State

EXPIRED = "Its permit expired before it was redeemed."


class Word(Call):
    """Stands in for the call, whose caller is long gone, to take its outcome."""

    def __init__(self) -> None:
        self.extras = {}

    def end(self, kind: str | None, value: bytes, notes: Any = None) -> None:
        self.extras |= {"error": kind} if kind else {}
        self.ending = pair(value, freeze(notes))

    def record(self, journal: Journal, state: State, step: Step) -> None:
        journal.append(state, {"kind": "outcome", "step": step.number, **self.extras}, self.ending)


def unused(why: str) -> Word:
    word = Word()
    word.end_with(ToolError(f"It was not performed. {why}".rstrip(), "unused"))
    word.extras["unused"] = 1
    return word


def lapse(journal: Journal, state: State) -> None:
    """Put on record what time alone has decided."""
    for step in [step for step in state.open.values() if step.until <= journal.now]:
        if step.status is PERMITTED:
            unused(EXPIRED).record(journal, state, step)
        elif step.status is LENT:
            why = freeze("Whoever was to perform it has not reported.")
            journal.append(state, {"kind": "interrupt", "step": step.number}, why)


def shown_status(step: Step) -> str:
    """What `lapse` would make of it."""
    if not step.overdue:
        return step.status
    return "unused" if step.status is PERMITTED else UNKNOWN if step.effect == EXTERNAL else OPEN


def actions_of(state: State, step: Step) -> list[Action]:
    request = Recorded(state, step)
    return [request.action(), *implied(request.notes)]
