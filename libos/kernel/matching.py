"""Which step a live call already has, if any. Each function here is part of a job."""

from typing import TYPE_CHECKING

from libos.audit.values import freeze
from libos.errors import BadInput, Stopped
from libos.kernel.call import Call
from libos.kernel.history import ENDED, RUNNING, Step, is_retried
from libos.kernel.recorded import Recorded, identity_of
from libos.kernel.state import State

if TYPE_CHECKING:
    from libos.kernel.run import Run


def recall(call: Call, state: State, step: Step) -> None:
    """Give the call the outcome that is on record."""
    leaf, (value, notes) = state.records.read(step.outcome or -1)
    call.number, call.outcome = step.number, (leaf.get("error"), value, notes)


def keys_of(state: State) -> dict[str, int]:
    for step in state.keyed[len(state.keys) :]:
        state.keys[Recorded(state, step).notes["key"]] = step.number
    return state.keys


def keyed_step(call: Call, state: State) -> Step | None:
    if call.key is None or call.key not in keys_of(state):
        return None
    step = state.steps[state.keys[call.key] - 1]
    if identity_of(state, step) != call.identity():
        raise BadInput(
            f"The key {call.key!r} was used for another action, at step {step.number}. "
            "Give each action a key of its own."
        )
    return step


def rejoin(call: Call, state: State) -> Step | None:
    """The step that this call already has: a deferral or an interruption is not an outcome."""
    claimed = call.run.claimed
    step = None
    if call.number:
        step = state.steps[call.number - 1]
    elif call.key is not None:
        step = keyed_step(call, state)
    elif call.run.unclaimed and (unclaimed := _unclaimed(call.run, state)):
        identity, parent = call.identity(), call.parent.number if call.parent else 0
        for other in unclaimed:
            free = other.number not in claimed and not other.cancelled and other.parent == parent
            if free and identity_of(state, other) == identity:
                step = other
                break
    if step is None:
        return None
    call.number = step.number
    if step.outcome is None and claimed.get(step.number, call) is call:
        if call.holds and step.status is ENDED:
            raise Stopped("The call that this one was made in has ended.")
        hold(call, step)
        if step.status is RUNNING:  # its outcome could not be written
            call.run.journal.append(state, {"kind": "interrupt", "step": step.number}, freeze(""))
    return step


def _unclaimed(run: "Run", state: State) -> list[Step]:
    """One that has ended in this very transaction is remembered, as that may yet fail."""
    steps = [
        state.steps[number - 1] for number in sorted(run.unclaimed) if number <= len(state.steps)
    ]
    over = (step for step in steps if step.status is ENDED)
    run.unclaimed -= {
        step.number for step in over if (step.outcome or step.order or 0) < run.journal.committed
    }
    return [step for step in steps if step.status is not ENDED]


def hold(call: Call, step: Step) -> None:
    call.step, call.number, call.holds = step, step.number, True
    call.run.claimed[step.number] = call
    call.run.unclaimed.discard(step.number)


def is_spent(call: Call, state: State, step: Step) -> bool:
    """A session has no resume, so it is giving the key again that retries a failure."""
    if call.holds or not (step.failed and state.spec["session"] and is_retried(step)):
        return True
    return "answer" in state.records.read(step.outcome or -1)[0]  # a person has refused it
