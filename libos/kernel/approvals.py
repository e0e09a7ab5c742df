"""What a person is asked, and what their answer allows."""

import os
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from libos.audit.records import ERASED, Leaf
from libos.audit.values import canonical, freeze, thaw
from libos.capabilities.action import Action
from libos.errors import Denied, ToolError
from libos.kernel import judge, loans, people, standing
from libos.kernel.call import Call
from libos.kernel.history import ASKING, DEFERRED, EXTERNAL, LENT, RUNNING, UNKNOWN, Step
from libos.kernel.journal import Journal
from libos.kernel.recorded import Recorded
from libos.kernel.state import State
from libos.policy.rules import Approval

KINDS = {DEFERRED: "approval", ASKING: "question", UNKNOWN: "unknown", RUNNING: "unknown"}
KINDS[LENT] = "unknown"
HOW = {
    "approval": "Run `agentctl approve {0}` or `agentctl reject {0}`.",
    "question": "Run `agentctl answer {0} TEXT` or `agentctl reject {0}`.",
    "unknown": "Find out whether it happened, then run `agentctl resolve {0}` with --done, "
    "--retry or --failed.",
}
_MAY_LAND = "If its node is only frozen or cut off, it may still land: stop that node first."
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
    needs: list[dict[str, Any]] = field(default_factory=list)
    """If not just anyone may approve it: each `role`, with the `quorum` that it takes."""
    approvers: list[str] = field(default_factory=list)
    """Who has approved it so far."""
    remember: dict[str, Any] | None = None
    """What else `approve` with `remember` would allow this process: the `op` and `target`, with
    these `args` and "any" or "none" `others`, for so many `seconds`."""
    labels: list[str] = field(default_factory=list)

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
    kind = KINDS[step.status]
    known = (step.request_id(state.pid), state.pid, state.spec["name"], step.number, kind)
    if state.records.partial and state.records.is_erased(step.call):  # a bundle left it out
        leaf = state.records.leaf(step.call)
        return Request(*known, step.op, ERASED, {}, leaf["rules"], "", leaf["time"])
    request = Recorded(state, step)
    rules, reason = request.leaf["rules"], request.notes.get("reason", "")
    if kind != "approval":
        doubt = state.records.read(step.doubt)[1] if step.doubt else ""
        doubt = doubt or (_MAY_LAND if state.records.store.remote else "")
        rules, reason = [], f"{_IN_DOUBT} {doubt}".rstrip() if kind == "unknown" else ""
    op, target, args = request.action()
    needs, offer = request.notes.get("needs", []), request.notes.get("remember")
    asked = (needs, [said["by"] for _, said in votes_on(state, step)], offer)
    more = (*(asked if kind == "approval" else ([], [], None)), request.leaf.get("labelled", []))
    return Request(*known, op, target, dict(args), rules, reason, request.leaf["time"], *more)


def votes_on(state: State, step: Step) -> list[tuple[Leaf, Leaf]]:
    return [*map(state.records.read, state.votes.get(step.call, ()))]


def needs_of(asked: list[Approval]) -> list[dict[str, Any]]:
    roles = dict.fromkeys((each.role, each.quorum) for each in asked if each.role)
    return [{"role": role, "quorum": quorum} for role, quorum in roles]


def standing_id(position: int) -> str:
    return f"r{position}"


def record_answer(journal: Journal, state: State, step: Step, answer: str, said: Leaf) -> None:
    """`said` has `by`, `note` and `value`."""
    if answer == "approve":
        said = {**said, "bound": Recorded(state, step).notes["bound"]}
    leaf = {"kind": "answer", "step": step.number, "answer": answer}
    leaf |= {"remembered": 1} if said.get("remember") else {}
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
    policy, journal = call.run.policy, call.run.journal
    asked = people.demands(policy, ruling.rules)
    rules = [id if id in judge.REASONS else policy.fingerprint([id]) for id in ruling.rules]
    if policy.default == "defer" and set(rules) <= judge.REASONS.keys():
        rules.append(policy.fingerprint([]))
    whole = [(op, os.fsencode(at), args) for op, at, args in actions]
    bound = {"action": sha256(canonical(whole)).digest(), "rules": rules}
    bound["state"] = call.binding(state) or ""

    def stands(given: Leaf, said: Leaf) -> bool:
        return (
            set(rules) <= set(said["bound"]["rules"])
            and journal.now - (said.get("since") or given["time"]) < people.lifetime(asked)
            and not people.unmet(state, asked, said.get("approvers", [said["by"]]))
        )

    if step and step.approval is not None:
        given, said = state.records.read(step.approval)
        if (
            said["bound"]["action"] == bound["action"]
            # Once it has begun, what changes the state is the call itself.
            and (said["bound"]["state"] == bound["state"] or not step.refused)
            and stands(given, said)
        ):
            leaf["approval"] = step.approval
            return
    if offer := standing.offer(call, actions, ruling.rules):
        offer["seconds"] = people.lifetime(asked) // 1000
        for position in state.standing:
            given, said = state.records.read(position)
            kept = standing_id(position) not in journal.account(state)
            if kept and canonical(said["remember"]) == canonical(offer) and stands(given, said):
                leaf["approval"] = position
                return
        notes["remember"] = offer
    notes["bound"], notes["reason"] = bound, ruling.reason
    if needs := needs_of(asked):
        notes["needs"] = needs
    if contents := call.contents(actions):
        notes["args"] = thaw(call.run.discreet(freeze(call.args | contents)))
