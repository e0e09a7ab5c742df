"""A call in two phases: the gate admits it, someone else performs it, and reports later.

Only `lend` and `vouch` need the session attached. All else works from any OS process, by the
session's name or pid and the call's key or step. Nothing here waits for a person.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from libos import limits
from libos.audit.values import freeze, pair
from libos.capabilities.action import Action
from libos.capabilities.grants import find
from libos.errors import BadInput, Denied, Diverged, ToolError
from libos.kernel import approvals, failures, gate, index, loans, tallies
from libos.kernel.enclosure import check_present
from libos.kernel.history import DEFERRED, EXTERNAL, LENT, OPEN, PERMITTED, UNKNOWN, Step
from libos.kernel.inspector import Inspector
from libos.kernel.journal import Journal
from libos.kernel.matching import keyed_step, keys_of
from libos.kernel.primitives.lent import LentCall
from libos.kernel.process import Process
from libos.kernel.reports import report_step
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.kernel.tools import simplify
from libos.policy.policy import Policy

T = TypeVar("T")


class NoLoan(BadInput):
    """No such session has lent anything under that key."""


class Spent(BadInput):
    """The loan is not in a state for this."""


@dataclass(frozen=True)
class Loan:
    pid: str
    step: int
    status: str
    """A step's outcome as `log` shows it, or `approved` (lend it again), or `paused`."""
    go: bool = False
    """Whether this very call has handed it over. Nothing else is leave to perform it."""
    rules: Sequence[str] = ()
    reason: str = ""
    """Why it waits, was refused or failed."""
    request: str | None = None
    """The id under which it waits for a person."""
    until: int | None = None
    """When its permit expires or its report is due, in ms."""
    result: Any = None
    by: str | None = None
    action: Action | None = None
    key: str | None = None
    executor: str | None = None
    """Who redeemed its permit."""
    context: Mapping[str, Any] = field(default_factory=dict)


def lend(
    proc: Process,
    key: str,
    action: Action,
    *,
    implied: Sequence[Action] = (),
    effect: str = EXTERNAL,
    permit: bool = False,
    seconds: float | None = None,
    folder: bool = False,
    surveyed: bool = False,
    refusal: Denied | None = None,
) -> Loan:
    """Judge the action, and if it may run, sync its intent. The same key rejoins it.

    It is then `lent`, with `seconds` to report in; or with `permit`, `permitted`, with `seconds`
    to `redeem` it in. The lender of a `folder` judges its entries, and a `refusal` is its own.
    That of a `surveyed` command gives the process the labels of the files that it could read.
    """
    run = proc.keyed(key).run
    seconds = seconds or (limits.PERMIT_SECONDS if permit else limits.REPORT_SECONDS)
    call = LentCall(run, key, action, effect, implied, seconds, permit)
    call.parent, call.folder, call.refusal = proc._within, folder, refusal
    call.staged = surveyed

    def job(call: LentCall) -> Loan | None:
        call.unready = call.parked = None
        state = run.journal.state(run.pid) if run.replaying else run.state()
        step = keyed_step(call, state)
        if step and not step.lent:
            raise BadInput(f"The key {key!r} was used for another call, at step {step.number}.")
        if run.replaying:
            if not step:
                raise Diverged(f"The record has no call with the key {key!r}.")
            return standing(state, step)
        loans.lapse(run.journal, state)
        if not step or step.status not in (PERMITTED, LENT):
            _admit(call)
        if call.unready:
            return None
        if call.intent and not step and "approval" not in call.leaf:
            return _fresh(state, call, go=not permit)
        if not call.number and not step:
            reason = f"The process is paused. Run `agentctl resume {run.pid}`."
            return Loan(run.pid, 0, "paused", reason=reason, key=key)
        return standing(state, step or call.step, go=bool(call.intent) and not permit)

    while (loan := (run.journal.read if run.replaying else run.journal.write)(job, call)) is None:
        for _ in tallies.prepare(run.journal, call.unready) if call.unready else ():
            pass
    return loan


def vouch(proc: Process, key: str, by: str, note: str = "") -> Loan:
    """`by` has approved a deferred action outside libos, where it then ran. `report` comes next.

    If the gate still won't have it, it goes on record as having run `despite` that. A command
    counts as `surveyed`.
    """
    run, journal = proc.run, proc.run.journal

    def job(_: None) -> Loan:
        state = run.state()
        step = _step(state, key)
        if step is None or not step.refused:
            raise (Spent if step else NoLoan)(f"No action with the key {key!r} was held back.")
        action, *implied = loans.actions_of(state, step)
        call = LentCall(run, key, action, step.effect, implied, limits.REPORT_SECONDS, False)
        call.folder, call.staged = "folder" in state.records.read(step.call)[1][1], True
        said, call.comes_back = {"by": by, "note": note, "value": None}, False
        if step.status is DEFERRED and not state.paused:
            if step.answer is None:
                approvals.record_answer(journal, state, step, "approve", said)
            _admit(call)
        if not call.intent:
            answer = {"kind": "answer", "step": step.number, "answer": "despite"}
            leaf, (args, notes) = state.records.read(step.call)
            stale = {"payload", "permit", "risk", "shadow", "labelled"}
            leaf = {name: leaf[name] for name in leaf.keys() - stale}
            call.marks = None  # its weights are on record already
            gate.label(call, state, [action, *implied], leaf, runs=True)
            leaf |= {"approval": journal.append(state, answer, freeze(said)), "despite": 1}
            leaf |= {"lent": journal.now + limits.REPORT_SECONDS * 1000, "charges": {"calls": 1}}
            journal.append(state, leaf, pair(freeze(args), freeze(notes)))
            journal.make_durable()
        return standing(state, step)

    return journal.write(job)


def look(kernel: Inspector, session: str, key: str | int) -> Loan:
    journal = kernel._existing()
    return journal.read(lambda _: standing(*_locate(journal, session, key)))


def redeem(
    kernel: Inspector,
    session: str,
    key: str | int,
    seconds: float = limits.REPORT_SECONDS,
    by: str | None = None,
) -> Loan:
    """Use a permit, once. It is void if the process has been stopped or has lost the grant."""

    def job(journal: Journal, state: State, step: Step) -> Loan:
        if step.status is not PERMITTED:
            raise _spent(state, step, "redeemed")
        if state.paused or state.ended:
            raise Spent(f"Process {state.pid} is {state.state}, so its permits can't be redeemed.")
        if void := _void(journal, state, step):
            loans.unused(void).record(journal, state, step)
        else:
            due = journal.now + int(seconds * 1000)
            leaf = {"kind": "redeem", "step": step.number, "lent": due}
            journal.append(state, leaf, freeze({"by": by}))
            journal.make_durable()
        return standing(state, step, go=not void)

    loan = _write(kernel, session, key, job)
    if not loan.go:
        raise Spent(loan.reason)
    return loan


def report(
    kernel: Inspector, session: str, key: str | int, result: Any = None, error: str | None = None
) -> Loan:
    """What came of it, once. However late, it is taken unless a person has resolved the step."""
    return _report(kernel, session, key, result, error, standing)


def tell(
    kernel: Inspector, session: str, key: str | int, result: Any = None, error: str | None = None
) -> None:
    """As `report`, without reading the result back."""
    _report(kernel, session, key, result, error, lambda *_: None)


def _report(
    kernel: Inspector,
    session: str,
    key: str | int,
    result: Any,
    error: str | None,
    then: Callable[[State, Step], T],
) -> T:
    word = loans.Word()
    if error is None:
        word.end(None, freeze(result, "The result", simplify))
    else:
        word.end_with(ToolError(failures.printable(error), "reported"))

    def job(journal: Journal, state: State, step: Step) -> T:
        if step.refused or step.answer or step.status not in (LENT, UNKNOWN, OPEN):
            raise _spent(state, step, "reported")
        if secrets := check_present(state.spec["enclosure"]):
            run = Run(journal, state, Policy.permissive(), (), secrets)
            word.ending = run.discreet(word.ending or b"")
        word.record(journal, state, step)
        return then(state, step)

    return _write(kernel, session, key, job)


def withdraw(kernel: Inspector, session: str, key: str | int, why: str = "") -> Loan:
    """Say that it never ran, and never will. A request for its approval goes too."""
    word = loans.unused(failures.printable(why))

    def job(journal: Journal, state: State, step: Step) -> Loan:
        if step.number not in state.open:
            raise _spent(state, step, "withdrawn")
        word.record(journal, state, step)
        return standing(state, step)

    return _write(kernel, session, key, job)


# Inside a job


def standing(state: State, step: Step, go: bool = False) -> Loan:
    seen = report_step(state, step)
    status, reason, request = seen.outcome, seen.error or "", None
    if status in (DEFERRED, UNKNOWN) and step.answer is None:
        asked = approvals.describe(state, step)
        reason, request = asked.reason, asked.id
    elif status in (DEFERRED, UNKNOWN):
        status = "paused" if state.paused else "approved"
    elif status == "unused":
        reason = reason or loans.EXPIRED
    until = step.until if status in (PERMITTED, LENT) else None
    executor = state.records.read(step.redeem)[1]["by"] if step.redeem else None
    facts = (status, go, seen.rules, reason, request, until, seen.result, seen.by)
    action = Action(seen.op, seen.target, seen.args)
    return Loan(state.pid, step.number, *facts, action, seen.key, executor, state.spec["context"])


def _fresh(state: State, call: LentCall, go: bool) -> Loan:
    """`standing`, for a step that has just been permitted, without reading its record back."""
    call.conclude(state, recorded=False)
    step, action = call.step, Action(call.op, call.target, call.args)
    facts: Any = {"action": action, "key": call.key, "context": state.spec["context"]}
    return Loan(
        state.pid, step.number, step.status, go, call.leaf["rules"], until=step.until, **facts
    )


def _admit(call: LentCall) -> None:
    try:
        gate.admit(call)
    finally:
        call.run.parked.discard(call)
        call.run.leave(call)
        call.run.unclaimed.discard(call.number)


def _void(journal: Journal, state: State, step: Step) -> str | None:
    if step.until <= journal.now:
        return loans.EXPIRED
    account = journal.account(state)
    used = account.ledger.used | {id: account.ledger.used[id] - 1 for id in step.uses or ()}
    for action in loans.actions_of(state, step):
        grant = find(state.grants.values(), action, journal.now, used, account)
        if isinstance(grant, str):
            return grant
    return None


def _spent(state: State, step: Step, verb: str) -> Spent:
    loan = standing(state, step)
    return Spent(f"This action can't be {verb}: its status is {loan.status}. {loan.reason}".strip())


def _step(state: State, key: str | int) -> Step | None:
    """A fork's past is its source's to report on."""
    number = key if isinstance(key, int) else keys_of(state).get(key, 0)
    step = state.steps[number - 1] if 0 < number <= len(state.steps) else None
    return step if step and step.lent and step.call > state.first else None


def _locate(journal: Journal, session: str, key: str | int) -> tuple[State, Step]:
    if journal.owns(session) and (step := _step(state := journal.state(session), key)):
        return state, step
    name = failures.printable(session)
    for row in reversed(index.listed(journal.store, "pid = ?1 OR name = ?1", name)):
        if step := _step(state := journal.state(row.pid), key):
            return state, step
    raise NoLoan(f"Session {session!r} has no action with the key {key!r}.")


def _write(
    kernel: Inspector, session: str, key: str | int, job: Callable[[Journal, State, Step], T]
) -> T:
    journal = kernel._existing()
    return journal.write(lambda _: job(journal, *_locate(journal, session, key)))
