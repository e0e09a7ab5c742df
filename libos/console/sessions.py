"""The sessions of an agent's token. Each is a child of its process, with the same grants."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from libos.audit.values import freeze
from libos.capabilities import narrowing
from libos.console.tokens import Holder
from libos.errors import BadInput, Denied, Stopped
from libos.kernel import index, judge, labels, lifecycle, permits
from libos.kernel.attached import Attached
from libos.kernel.erasing import erased_name
from libos.kernel.journal import Journal
from libos.kernel.kernel import Kernel
from libos.kernel.lending import Loan
from libos.kernel.process import Process
from libos.kernel.protocol import Refused, missing
from libos.kernel.state import State
from libos.kernel.visiting import MustAttach, visit
from libos.policy.policy import Policy

_turns = [threading.Lock() for _ in range(64)]  # else a session's requests would poll for it
_ONE_PAST = (
    "The policy judges by what a session has done, which another session would leave behind, so "
    "only this token's first can act. If no model chooses the names, and each is a conversation "
    "of its own, use a token made with --separate-sessions."
)


def submit(kernel: Kernel, holder: Holder, name: str, asked: permits.Submission) -> Loan:
    journal = kernel._journal()
    state, is_first = enter(journal, holder, name)

    def lend(proc: Process) -> Loan:
        sheds = not (is_first or holder.separate_sessions) and _judges_by_own_past(proc.run.policy)
        return permits.submit(proc, asked, Denied(_ONE_PAST) if sheds else None)

    with suppress(MustAttach):
        with _taking_up(state.pid):
            proc = visit(journal, state)
        return lend(proc)
    try:
        with _turns[hash(state.pid) % len(_turns)], _attach(kernel, state.pid) as proc:
            return lend(proc)
    except Stopped as error:
        raise Refused(409, "Conflict", str(error)) from None


def enter(journal: Journal, holder: Holder, name: str) -> tuple[State, bool]:
    """The session, started if need be and with its token's labels, and whether it is the first."""

    def job(may_write: bool) -> tuple[State, bool] | None:
        token = journal.state(holder.id)
        state = _find(journal, holder, name) or (may_write and _start(journal, holder, name))
        if state and (lacked := token.labels - state.labels - state.lifted.keys()):
            if not may_write:
                return None
            leaf = {"kind": "label", "labels": sorted(lacked), "given": 1}
            journal.append(state, leaf, freeze({"by": token.spec["name"], "note": ""}))
        return (state, state.pid == next(iter(token.children))) if state else None

    return cast(tuple[State, bool], journal.read(job, False) or journal.write(job, True))


def close(kernel: Kernel, holder: Holder, name: str) -> str:
    """Returns its pid."""
    journal = kernel._journal()
    if not (state := journal.read(lambda _: _find(journal, holder, name))):
        raise missing()
    _attach(kernel, state.pid).close()
    return state.pid


def _judges_by_own_past(policy: Policy) -> bool:
    """Budgets, uses, risk and wider counts are a family's, so a new session escapes none."""
    counts = (rule.over for layer in policy.layers for rule in layer.rules if rule.over)
    remembers = policy.watchers or policy.labels.ops or policy.uses("labelled")
    return bool(remembers) or any(count.scope == "process" for count in counts)


def _attach(kernel: Kernel, pid: str) -> Attached:
    with _taking_up(pid):
        return kernel.attach(pid, session=True)


@contextmanager
def _taking_up(pid: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:  # such as a broken policy, which is for the operator to read
        logging.getLogger("libos").error("The session %s can't be taken up. %s", pid, error)
        why = "Nothing was judged. The server's log says why."
        raise Refused(503, "Unavailable", why) from None


# Inside a job


def _find(journal: Journal, holder: Holder, name: str) -> State | None:
    """One that has ended keeps its name, or its keys could be used a second time."""
    names = (title := f"{holder.name}/{name}"), erased_name(holder.id, title)
    for row in index.listed(journal.store, "name IN (?, ?) AND parent = ?", *names, holder.id):
        if (state := journal.state(row.pid)).ended:
            raise Refused(409, "Conflict", f"The session {name} has ended. Name another.")
        return state
    return None


def _start(journal: Journal, holder: Holder, name: str) -> State:
    token, title = journal.state(holder.id), f"{holder.name}/{name}"
    account = journal.account(token)
    if token.ended or token.paused:
        raise Refused(401, "Unauthenticated", f"The token's process is {token.state}.")
    if reason := judge.shortage(account, "processes"):
        raise Refused(403, "BudgetExceeded", reason)
    held = [*token.grants.values()]
    specs = [grant.spec for grant in held]
    ids = [*lifecycle.check_grants(specs, account.ledger.grants + 1)]
    within = {id: narrowing.pack(((grant,),)) for id, grant in zip(ids, held, strict=True)}
    spec = {key: value for key, value in token.spec.items() if key != "token"}
    spec |= {"name": title, "session": True, "grants": specs, "within": within, "budget": {}}
    leaf = {"kind": "start", "parent": token.pid, "root": token.root, "top": token.top}
    more = {"grants": ids, "policy": token.policy_digest, "budget": {}, "charges": {"processes": 1}}
    more |= labels.marks({*token.labels}, set())
    more |= {"restored": "token"} if token.restored else {}
    child = journal.create(leaf | more, freeze(spec | {"parent": token.pid}))
    journal.append(token, {"kind": "child", "child": child.pid})
    return child
