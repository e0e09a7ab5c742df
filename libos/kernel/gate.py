"""The one door. `admit` decides and records an intent; `settle` records what came of it.

Each function here is a job of the journal: it sees the whole log so far, and its records commit
together or not at all. Nothing waits here, and only an internal effect is performed.
"""

from concurrent.futures import Future

from libos.audit.records import Leaf
from libos.audit.values import canonical, freeze, pair, thaw
from libos.capabilities.action import Action
from libos.capabilities.ledger import Account
from libos.errors import Denied, LibosError, StoreError
from libos.kernel import approvals, failures, judge, labels, tallies
from libos.kernel.call import Call
from libos.kernel.history import (
    ENDED,
    EXTERNAL,
    IDEMPOTENT,
    INTERNAL,
    NEVER,
    QUESTION,
    RUNNING,
    UNKNOWN,
    WAITING,
    Step,
)
from libos.kernel.judge import Ruling
from libos.kernel.matching import hold, is_spent, recall, rejoin
from libos.kernel.recorded import Recorded
from libos.kernel.situations import Weighing
from libos.kernel.state import State
from libos.policy.trial import parts_of

_FREE = Ruling("permit", [])
_WAITS = ("sleep", "recv", "wait")  # free, but for time


def admit(call: Call) -> None:
    """Leaves the call with an outcome, or parked, or with the intent under which it may run."""
    journal, state = call.run.journal, call.run.state()
    step = rejoin(call, state)
    if step and step.outcome is not None:
        if is_spent(call, state, step):
            return recall(call, state, step)
        if state.paused:
            call.number = 0
            return _park(call, state)
    if step:
        _recall_deadline(call, state, step)
    if (step or state.paused) and blocked(call, state):
        return _park(call, state)
    if step and step.status is WAITING:
        if not (call.clamped and state.due(step)):
            return _perform(call, state)
        call.rang = False  # it is judged again: refused, unless it has been given more time
    if step and step.answer is not None and approvals.concludes(call, state, step):
        return _conclude(call, state)

    if journal.now >= call.run.policy_due or step or call.run.unready:
        call.run.reload_policy(state, at_once=step is not None)
        if _is_sent_back(call):
            return None
    actions, ruling = _rule(call, state, step)
    if call.crowded:
        return None
    leaf, notes = _request(call, state, step, actions, ruling)
    if ruling.verdict == "defer":
        approvals.attach(call, state, step, actions, ruling, leaf, notes)
    runs = ruling.verdict == "permit" or "approval" in leaf
    if runs and (call.judged or call.charged):
        _charge(leaf, ruling, step)
    if state.labels or call.run.policy.historic:
        label(call, state, actions, leaf, runs)
    if not runs and len(actions) > 1:
        leaf |= labels.of_refusal(call, actions, ruling.reason)
    payload = pair(call.pack(state, leaf, notes), freeze(notes, "The call"))
    if call.deadline or call.clamped:
        _clamp(call, leaf)
    position = journal.append(state, leaf, payload)
    hold(call, state.steps[leaf["step"] - 1])

    if ruling.verdict == "deny":
        call.end_with(call.cause if isinstance(call.cause, Denied) else judge.refusal(ruling))
        call.cause = None
        _conclude(call, state)
    elif not runs or call.effect == QUESTION:
        journal.make_durable()
        _park(call, state)
    elif call.effect == INTERNAL:
        _park(call, state) if "until" in leaf and blocked(call, state) else _perform(call, state)
    else:
        call.intent = position
        if step:
            call.run.prepare_children(call, state)
        if call.leaves:
            journal.make_durable()


def _is_sent_back(call: Call) -> bool:
    """To read its policy's windows with the lock free, or to stay behind a twin that does."""
    run, counters = call.run, call.run.policy.counters
    overtakes = call not in run.unready and any(map(call.is_twin, [*run.unready]))
    if counters and call.comes_back and (overtakes or tallies.is_far_behind(run.journal, counters)):
        call.unready, call.parked, run.policy_due = counters, Future(), 0
        run.unready.add(call)
        return True
    run.unready.discard(call)
    return False


def label(call: Call, state: State, actions: list[Action], leaf: Leaf, runs: bool) -> None:
    """An action labels its process from when it is admitted, as calls can be made inside it."""
    run, policy = call.run, call.run.policy
    leaf |= call.marks or {}
    if state.labels and call.judged:
        leaf["labelled"] = sorted(state.labels)
    if runs and call.judged and policy.labels.ops:
        situation = run.authority(state, run.journal.account(state), None).situation
        found = labels.of_actions(policy, actions, run.journal.now, situation)
        if call.op == "exec" and not call.staged:
            found |= labels.on_files(policy).keys()
        leaf |= labels.marks(found - state.labels, set())


def _clamp(call: Call, leaf: Leaf) -> None:
    call.clamped = leaf["until"] if 0 < call.deadline < leaf.get("until", 0) else 0
    if call.clamped:
        leaf["until"], leaf["clamped"] = call.deadline, call.clamped


def _recall_deadline(call: Call, state: State, step: Step) -> None:
    account = call.run.journal.account(state)
    if account.ledger.timed:
        call.deadline = account.deadline()
        if step.status is WAITING:
            call.clamped = state.records.read(step.call)[0].get("clamped", 0)


def wakes_at(call: Call) -> int:
    """When a parked call goes back to the gate, even if nothing has happened."""
    if call.holds and call.step.status is WAITING:
        return NEVER if call.rang else call.step.until
    asks = call.holds and call.request_id and call.step.status is not UNKNOWN
    return call.deadline if asks and call.deadline and not call.run.paused else NEVER


def _perform(call: Call, state: State) -> None:
    try:
        call.succeed(call.perform())
    except StoreError:
        raise
    except (OSError, ValueError, LibosError) as error:
        call.end_with(error)
    _conclude(call, state)


def settle(call: Call) -> None:
    """An external call's outcome is recorded however late it comes, and whoever owns it by then."""
    journal = call.run.journal
    call.run.leave(call)
    state = journal.state(call.run.pid)
    step = state.steps[call.number - 1]
    is_open = step.call == call.intent and step.status in (RUNNING, UNKNOWN)
    call.conclude(state, recorded=is_open and call.ending is not None)
    if not is_open:
        return
    if call.ending is not None:
        _conclude(call, state)
    else:
        leaf = {"kind": "interrupt", "step": call.number} | (
            {} if call.started else {"unstarted": 1}
        )
        leaf |= call.abandoned()
        journal.append(
            state,
            leaf,
            call.run.discreet(freeze(failures.summary(call.cause) if call.cause else "")),
        )


def cancel(call: Call) -> None:
    run = call.run
    if (call.holds or run.claimed.get(call.number) is call) and not run.stopped:
        state = run.state()
        nonces = [step.nonce for step in state.steps[call.number - 1 : call.number]]
        if call.holds and nonces != [call.step.nonce]:  # its request was never committed
            call.intent = 0
        else:
            run.journal.append(state, {"kind": "cancel", "step": call.number, **call.abandoned()})


def blocked(call: Call, state: State) -> bool:
    if call.run.stopped or state.ended or call.number > len(state.steps):  # or its commit failed
        return False
    step = state.steps[call.number - 1] if call.number else None
    if step and step.status is ENDED and (step.outcome is not None or call.holds):
        return False
    taken = call.run.claimed.get(call.number, call) is not call
    if step and step.status is WAITING and not call.rang and state.due(step) > call.run.journal.now:
        return True
    overdue = step and step.status is not UNKNOWN and 0 < call.deadline <= call.run.journal.now
    return bool(state.paused) or (call.number in state.requests and not overdue) or taken


def _rule(call: Call, state: State, step: Step | None) -> tuple[list[Action], Ruling]:
    """An error in deciding is a deny."""
    run, actions = call.run, []
    try:
        actions = call.actions(state)
        if not call.judged:
            late = call.op in _WAITS and _out_of_time(call, run.journal.account(state))
            short = call.charged and _short(call, run.journal.account(state), step)
            return actions, late or short or _FREE
        account = run.journal.account(state)
        authority = run.authority(state, account, step.uses if step else None)
        if weighing := run.policy.historic and Weighing(authority, actions, first=step is None):
            authority.situation.again = step.paid if step and step.uses is not None else 0
        if weighing and call.unsplit:  # each of its commands counts against those after it
            parts = [*(parts_of(actions[0]) or actions[:1]), *actions[1:]]
            ruling = judge.combine(parts, authority.in_turn, call.target)
        elif len(actions) == 1:
            ruling = authority.rule(actions[0], call.folder)
        else:
            ruling = judge.combine(actions, authority.in_turn, call.target)
        if weighing:
            call.marks = weighing.marks(ruling, call.folder)
    except Denied as error:
        call.cause = error
        return actions, Ruling("deny", error.rules, error.reason, "call")
    except StoreError:
        raise
    except Exception as error:
        reason = f"The call could not be judged, so it is refused. {failures.summary(error)}"
        return actions, Ruling("deny", [], reason, "call")
    if ruling.verdict == "deny":
        return actions, ruling
    if state.rehearsal and (call.effect == EXTERNAL or call.outward):
        ruling = judge.defer(ruling, judge.INVENTED if state.invented else judge.FORK)
    if state.restored and (call.effect == EXTERNAL or (call.leaves and call.effect == IDEMPOTENT)):
        ruling = judge.defer(ruling, judge.RESTORED)
    if state.requests and call.effect == EXTERNAL and _has_unknown_twin(actions[0], state):
        ruling = judge.defer(ruling, judge.TWIN)
    if account.budget or account.above:
        ruling = _short(call, account, step) or call.afford(account) or ruling
    return actions, ruling


def _short(call: Call, account: Account, step: Step | None) -> Ruling | None:
    paid = step and step.uses is not None
    return _out_of_time(call, account) or (None if paid else judge.over_budget(account, call.op))


def _out_of_time(call: Call, account: Account) -> Ruling | None:
    if not account.ledger.timed:
        return None
    call.deadline = account.deadline()
    return judge.out_of_time(account, call.run.journal.now)


def _has_unknown_twin(action: Action, state: State) -> bool:
    unknown = (step for step in state.requests.values() if step.status is UNKNOWN)
    return any(canonical(Recorded(state, step).action()) == canonical(action) for step in unknown)


def _request(
    call: Call, state: State, step: Step | None, actions: list[Action], ruling: Ruling
) -> tuple[Leaf, Leaf]:
    """The leaf, and the notes that go with the arguments into the payload."""
    leaf: Leaf = {
        "kind": "call",
        "step": step.number if step else len(state.steps) + 1,
        "op": call.op,
        "effect": call.effect,
        "verdict": ruling.verdict,
        "rules": ruling.rules,
    }
    notes: Leaf = {"target": call.target}
    if call.judged:
        leaf["policy"] = call.run.policy.digest
    if ruling.by != "policy":
        leaf["by"] = ruling.by
    if len(actions) > 1 and (ops := {action.op for action in actions} - {call.op}):
        leaf["ops"] = sorted(ops)
    if call.parent:
        leaf["parent"] = call.parent.number
    if call.run.on_defer == "raise":
        leaf["raises"] = 1
    if call.key is not None:
        leaf["keyed"], notes["key"] = 1, call.key
    if actions:
        call.annotate(actions, notes)
    return leaf, notes


def _charge(leaf: Leaf, ruling: Ruling, step: Step | None) -> None:
    """A step pays once, however often it is taken up again."""
    paid = step.uses if step else None
    if paid is None:
        leaf["charges"] = {"calls": 1}
    elif step:
        leaf["again"] = step.paid
    if ruling.uses and (uses := [id for id in ruling.uses if id not in (paid or ())]):
        leaf["uses"] = uses


def _park(call: Call, state: State) -> None:
    step = state.requests.get(call.number)
    call.request_id = step.request_id(state.pid) if step else None
    call.parked = Future()
    call.parked.set_running_or_notify_cancel()
    call.run.parked.add(call)


def _conclude(call: Call, state: State) -> None:
    ending = call.ending or b""
    call.run.journal.append(state, {"kind": "outcome", "step": call.number, **call.extras}, ending)
    value, notes = thaw(ending)
    call.outcome = call.extras.get("error"), value, notes
    call.run.leave(call)
