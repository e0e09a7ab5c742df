"""Going over a recorded run again without touching anything."""

import os
from dataclasses import dataclass
from typing import Any

from libos.audit.values import freeze
from libos.capabilities.action import Action
from libos.errors import Diverged
from libos.kernel import judge, lifecycle
from libos.kernel.process import Process
from libos.kernel.recorded import Recorded
from libos.kernel.runner import Program, drive
from libos.kernel.state import State
from libos.kernel.tape import Tape
from libos.policy.policy import Policy


@dataclass(frozen=True)
class Replayed:
    pid: str
    state: str
    steps: int
    result: Any
    error: str | None


@dataclass(frozen=True)
class Changed:
    """A step that another policy would have judged otherwise."""

    step: int
    was: str
    now: str
    rules: list[str]
    op: str
    target: str


async def replay(process: Process, program: Program, state: State) -> Replayed:
    """`state` is a private fold, which no later record changes. Raises Diverged."""
    run = process.run
    run.replaying = True

    def load(_: None) -> tuple[Tape, dict[str, Any]]:
        ending = state.records.read(state.ending)[1] if state.ending else {}
        return Tape(state, [step for step in state.steps if not step.parent]), ending

    tape, was = run.journal.read(load)
    run.scope.tape = tape
    _, result, error = await drive(process, program)
    if isinstance(error, KeyboardInterrupt):
        raise error
    finished = state.ended in ("done", "failed")
    if finished or not tape.played:  # else the record just stops, and so does the replay
        fields, now = lifecycle.ending(run, result, error)
        if fields["as"] == "paused":
            raise Diverged(now["error"])
        if leftover := run.journal.read(lambda _: tape.leftover()):
            raise Diverged(f"{leftover}\nIt ended with: {now.get('error')}")
        if finished and freeze(now) != freeze(was):
            raise Diverged(
                "The program made the same calls, but ended differently.\n"
                f"  recorded: {_brief(was)}\n  now:      {_brief(now)}"
            )
    return Replayed(state.pid, state.state, len(state.steps), was.get("result"), was.get("error"))


def _brief(ending: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value!r:.500}" for name, value in ending.items())


def what_if(state: State, policy: Policy) -> list[Changed]:
    """Each step is judged as it was asked. What the agent would have done next can't be known."""
    changed = []
    for step in state.steps:
        request = Recorded(state, step)
        leaf, notes = request.leaf, request.notes
        if "policy" not in leaf or "by" in leaf:
            continue  # needs no consent, or was refused whatever the policy says
        action = request.action()
        actions = [Action(op, os.fsdecode(at), args) for op, at, args in notes.get("also", ())]
        if step.op != "fs.write" or action.args["do"] not in ("commit", "merge"):
            actions.append(action)
        if not actions:
            continue
        how = {flag: flag in notes for flag in ("folder", "named")}
        decisions = [
            policy.decide(each, state.spec["context"], now=leaf["time"], **how) for each in actions
        ]
        now, rules, _ = max(decisions, key=lambda each: judge.STRICTNESS.index(each.verdict))
        if now == "permit" and not judge.REASONS.keys().isdisjoint(leaf["rules"]):
            now = "defer"
        if now != leaf["verdict"]:
            changed.append(Changed(step.number, leaf["verdict"], now, rules, *action[:2]))
    return changed
