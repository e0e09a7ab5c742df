"""What a person is asked, and what their answer allows."""

import os
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import canonical, freeze, thaw
from libos.capabilities.action import Action
from libos.errors import BadInput, Denied, ToolError
from libos.kernel import judge, loans
from libos.kernel.call import Call
from libos.kernel.history import ASKING, DEFERRED, EXTERNAL, LENT, RUNNING, UNKNOWN, Step
from libos.kernel.journal import Journal
from libos.kernel.recorded import Recorded
from libos.kernel.state import State

KINDS = {DEFERRED: "approval", ASKING: "question", UNKNOWN: "unknown", RUNNING: "unknown"}
KINDS[LENT] = "unknown"
ANSWERS = {
    "approval": ("approve", "reject"),
    "question": ("reply", "reject"),
    "unknown": ("done", "failed", "retry"),
}
HOW = {
    "approval": "Run `agentctl approve {0}` or `agentctl reject {0}`.",
    "question": "Run `agentctl answer {0} TEXT` or `agentctl reject {0}`.",
    "unknown": "Find out whether it happened, then run `agentctl resolve {0}` with --done, "
    "--retry or --failed.",
}
_IN_DOUBT = "The call started but has no outcome, so it may or may not have happened."


@dataclass(frozen=True)
class Request:
    """A call that waits for a person: for an approval, a reply, or word of an unknown outcome."""

    id: str
    pid: str
    name: str
    step: int
    kind: str
    op: str
    target: str
    args: dict[str, Any]
    rules: list[str]
    reason: str
    time: int

    @property
    def advice(self) -> str:
        return HOW[self.kind].format(self.id)


def waiting(state: State, orphaned: bool) -> list[Step]:
    """An external call that a dead owner left running is unknown before any record says so."""
    return [
        step
        for step in state.open.values()
        if step.number in state.requests
        or (orphaned and step.status is RUNNING and step.effect == EXTERNAL)
        or (step.number in state.loans and step.overdue)
    ]


def describe(state: State, step: Step) -> Request:
    request, kind = Recorded(state, step), KINDS[step.status]
    rules, reason = request.leaf["rules"], request.notes.get("reason", "")
    if kind != "approval":
        doubt = state.records.read(step.doubt)[1] if step.doubt else ""
        rules, reason = [], f"{_IN_DOUBT} {doubt}".rstrip() if kind == "unknown" else ""
    op, target, args = request.action()
    known = (step.request_id(state.pid), state.pid, state.spec["name"], step.number, kind)
    return Request(*known, op, target, dict(args), rules, reason, request.leaf["time"])


def check_answer(request: Request, answer: str) -> None:
    if answer not in ANSWERS[request.kind]:
        what = {"approval": "an approval", "question": "a reply", "unknown": "word of its outcome"}
        raise BadInput(f"Request {request.id} waits for {what[request.kind]}. {request.advice}")


def record_answer(journal: Journal, state: State, step: Step, answer: str, said: Leaf) -> None:
    """`said` has `by`, `note` and `value`."""
    if answer == "approve":
        said = {**said, "bound": Recorded(state, step).notes["bound"]}
    leaf = {"kind": "answer", "step": step.number, "answer": answer}
    journal.append(state, leaf, freeze(said, "The answer"))
    if step.lent and concludes(word := loans.Word(), state, step):  # nobody may ever rejoin it
        word.record(journal, state, step)
    journal.make_durable()


def concludes(call: Call, state: State, step: Step) -> bool:
    """End the call with the person's answer, unless that sends it back to be judged."""
    leaf, said = state.records.read(step.answer or -1)
    note = f": {said['note']}" if said["note"] else "."
    match leaf["answer"]:
        case "reject":
            rules = Recorded(state, step).leaf["rules"] if step.status is DEFERRED else []
            call.end_with(Denied(f"{said['by']} rejected this{note}", rules))
        case "failed":
            call.end_with(ToolError(f"{said['by']} found that this call failed{note}", "failed"))
        case "done" | "reply":
            call.end(None, freeze(said["value"]))
        case _:
            return False
    call.extras["answer"] = step.answer
    return True


def attach(
    call: Call,
    state: State,
    step: Step | None,
    actions: list[Action],
    ruling: judge.Ruling,
    leaf: Leaf,
    notes: Leaf,
) -> None:
    """Put the step's approval in the leaf if it covers exactly this. If not, prepare to ask."""
    policy = call.run.policy
    rules = [id if id in judge.REASONS else policy.fingerprint([id]) for id in ruling.rules]
    if policy.default == "defer" and set(rules) <= judge.REASONS.keys():
        rules.append(policy.fingerprint([]))
    bound = {
        "action": sha256(
            canonical([(op, os.fsencode(at), args) for op, at, args in actions])
        ).digest(),
        "rules": rules,
    }
    bound["state"] = call.binding(state) or ""
    if step and step.approval is not None:
        given, said = state.records.read(step.approval)
        approved = said["bound"]
        if (
            approved["action"] == bound["action"]
            and set(rules) <= set(approved["rules"])
            # Once it has begun, what changes the state is the call itself.
            and (approved["state"] == bound["state"] or not step.refused)
            and call.run.journal.now - given["time"] < limits.APPROVAL_SECONDS * 1000
        ):
            leaf["approval"] = step.approval
            return
    notes["bound"], notes["reason"] = bound, ruling.reason
    if contents := call.contents(actions):
        notes["args"] = thaw(call.run.discreet(freeze(call.args | contents)))
