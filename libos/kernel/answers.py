"""Finding a request, and taking a person's answer to it. Each function is part of a job."""

import re
from dataclasses import replace

from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.errors import BadInput
from libos.kernel import approvals, index, lifecycle, people, policies
from libos.kernel.approvals import Request
from libos.kernel.failures import printable
from libos.kernel.history import Step
from libos.kernel.inspector import asking, is_orphaned
from libos.kernel.journal import Journal
from libos.kernel.state import State
from libos.policy.rules import ANYONE

ANSWERS = {
    "approval": ("approve", "reject"),
    "question": ("reply", "reject"),
    "unknown": ("done", "failed", "retry"),
}


def find(journal: Journal, id: str) -> tuple[State, Step]:
    prefix = printable(str(id)).strip().lower()
    states = map(journal.state, asking(journal, prefix))
    found = {
        step.request_id(state.pid): (state, step)
        for state in (states if re.fullmatch("[0-9a-f]+", prefix) else ())
        for step in approvals.waiting(state, is_orphaned(journal, state))
    }
    ids = [each for each in found if each.startswith(prefix)]
    return found[index.only(ids, id, "open request", "agentctl approvals")]


def take(journal: Journal, id: str, answer: str, said: Leaf, remember: bool) -> Request:
    """`said` has `by`, `note` and `value`."""
    state, step = find(journal, id)
    request = approvals.describe(state, step)
    if answer not in ANSWERS[request.kind]:
        what = {"approval": "an approval", "question": "a reply", "unknown": "word of its outcome"}
        raise BadInput(f"Request {request.id} waits for {what[request.kind]}. {request.advice}")
    if answer == "approve":
        return _approve(journal, state, step, request, said | {"remember": remember})
    lifecycle.bury(journal, state)
    approvals.record_answer(journal, state, step, answer, said)
    return request


def _approve(journal: Journal, state: State, step: Step, request: Request, said: Leaf) -> Request:
    """The gate counts the approvers again, under the policy that it then has."""
    if said["remember"] and not request.remember:
        raise BadInput(f"Request {request.id} can't be remembered. Approve it just this once.")
    asked = [ANYONE]
    if request.needs:
        policy = policies.for_waking(journal.store, state.policy_path, state.policy_digest)
        asked = people.demands(policy, request.rules)
    oldest, earlier = journal.now - people.lifetime(asked), approvals.votes_on(state, step)
    votes = [(its, leaf["time"]) for leaf, its in earlier if leaf["time"] > oldest]
    people.check_approver(state, asked, said["by"], [its["by"] for its, _ in votes])
    lifecycle.bury(journal, state)
    votes.append((said, journal.now))
    names = [its["by"] for its, _ in votes]
    if missing := people.unmet(state, asked, names):
        journal.append(state, {"kind": "vote", "step": step.number}, freeze(said, "The answer"))
        journal.make_durable()
    else:
        said |= {"approvers": names, "since": votes[0][1], "by": ", ".join(names)}
        said["remember"] = all(its["remember"] for its, _ in votes) and request.remember
        approvals.record_answer(journal, state, step, "approve", said)
    return replace(request, needs=approvals.needs_of(missing), approvers=names)
