"""What is done to a process from outside, by an operator or a supervisor. Each is part of a job."""

import re
from collections.abc import Iterator

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.errors import BadInput, BudgetExceeded, ProcessError
from libos.kernel import index, judge, lifecycle
from libos.kernel.journal import Journal
from libos.kernel.state import OVER, State


def check_open(state: State) -> State:
    if state.ended in OVER:
        raise BadInput(f"Process {state.pid} is already {state.ended}.")
    return state


def below(journal: Journal, state: State) -> Iterator[State]:
    """Its descendants that can still go on, each after its parent."""
    for row in index.descendants(journal.store, state):
        if row.state not in OVER:
            yield journal.state(row.pid)


def kill(journal: Journal, state: State, by: str) -> list[str]:
    """The pids of all that it ended. Children can outlive their parent, and are still reached."""
    doomed = [each for each in (state, *below(journal, state)) if each.ended not in OVER]
    return kill_each(journal, doomed or [check_open(state)], by)


def kill_each(journal: Journal, doomed: list[State], by: str) -> list[str]:
    payload = freeze({"by": by, "error": f"Killed by {by}."})
    for state in doomed:
        journal.append(state, {"kind": "kill"}, payload)
        lifecycle.tell_parent(journal, state)
    return [state.pid for state in doomed]


def pause(journal: Journal, state: State, by: str, role: str, why: str | None = None) -> None:
    """A pause by the operator stays theirs to lift, and one of a child's own outlasts this."""
    others = [*below(journal, state)]
    if not others:
        check_open(state)
    if state.paused != "operator":
        leaf = {"kind": "pause", "as": role} | ({"why": 1} if why else {})
        journal.append(state, leaf, freeze({"by": by, "error": why}))
    for each in others:
        if not each.paused:
            journal.append(each, {"kind": "pause", "as": "tree"}, freeze({"by": by}))


def unpause(journal: Journal, state: State, by: str) -> None:
    """Also hands the scheduler those that nothing is running, such as after a crash."""
    if not revive(journal, state, by, lift=state.paused is not None):
        check_open(state)
    _ready(journal, state, by, lift=True)


def is_held(journal: Journal, state: State) -> bool:
    """Whether an operator has paused it, or a process above it."""
    while state.paused != "operator" and state.parent:
        state = journal.state(state.parent)
    return state.paused == "operator"


def revive(journal: Journal, state: State, by: str, lift: bool = False) -> bool:
    """Whether it has any descendants to go on."""
    rows = index.descendants(journal.store, state)
    parents, held = {row.parent for row in rows}, set[str]()
    for row in rows:
        if row.state not in OVER or row.pid in parents:
            each = journal.state(row.pid)
            if row.parent in held or each.paused not in (None, "tree"):
                held.add(row.pid)
            _ready(journal, each, by, lift and row.pid not in held)
    return any(row.state not in OVER for row in rows)


def _ready(journal: Journal, state: State, by: str, lift: bool) -> None:
    lifecycle.bury(journal, state)
    idle = not (state.owner or state.rest or state.ended) and lifecycle.is_schedulable(state)
    if lift if state.paused else idle:
        leaf = {"kind": "unpause"} | ({"rest": "ready"} if idle else {})
        journal.append(state, leaf, freeze({"by": by}))


def deliver(journal: Journal, state: State, message: Leaf, payload: bytes) -> None:
    if state.ended in OVER:
        raise ProcessError(f"Process {state.pid} is {state.ended}, so it takes no messages.")
    if len(state.mail) >= limits.MAILBOX_MESSAGES:
        raise ProcessError(
            f"The mailbox of process {state.pid} is full, with {len(state.mail)} messages. "
            "Nothing was sent. Send it again once some have been received."
        )
    journal.append(state, {"kind": "mail", **message}, payload)


def fork(journal: Journal, state: State, at: int | str | None, parent: State | None) -> str:
    """A supervisor's, which is never live and has nothing replaced."""
    marks: Leaf = {"cut": cut_of(state.check_whole(), at)}
    marks |= {"parent": parent.pid, "top": parent.top} if parent else {}
    marks |= {"restored": 1} if parent and parent.restored else {}
    return create_fork(journal, state, marks, state.policy_path).pid


def create_fork(journal: Journal, state: State, marks: Leaf, policy_path: str | None) -> State:
    """Wherever it is cut, it has its source's present policy, model, restrictions and labels."""
    if reason := judge.shortage(journal.account(state), "processes"):
        raise BudgetExceeded(f"A fork counts as a process. {reason}")
    leaf: Leaf = {"kind": "fork", "source": state.pid, "root": state.root}
    leaf |= {"policy": state.policy_digest, "charges": {"processes": 1}}
    leaf |= {"restrictions": [*state.restrictions]}
    leaf |= {"labels": sorted(state.labels)} if state.labels else {}
    leaf |= {"model": state.model} if state.model else {}
    return journal.create(leaf | marks, freeze(policy_path))


def addressed(journal: Journal, state: State, who: str) -> State:
    """A pid, or the name of just one unfinished process: in the asker's tree, or else anywhere."""
    rows = index.listed(journal.store, "pid = ?", who)
    where = "name = ? AND state NOT IN ('done', 'killed')"
    rows = rows or index.listed(journal.store, f"{where} AND top = ?", who, state.top)
    rows = rows or index.listed(journal.store, where, who)
    if len(rows) != 1:
        count = f"{len(rows)} unfinished processes are" if rows else "No process is"
        raise BadInput(f"{count} known as {who[:200]!r}. Give a pid.")
    return journal.state(rows[0].pid)


def cut_of(state: State, at: int | str | None) -> int:
    """The position of the last record that the fork inherits."""
    if at is None:
        return state.last
    if isinstance(at, str) and at in state.checkpoints:
        return state.checkpoints[at]
    if not re.fullmatch("[0-9]{1,18}", str(at)) or int(at) > len(state.steps):
        names = f", or one of: {', '.join(state.checkpoints)}" if state.checkpoints else ""
        raise BadInput(
            f"Process {state.pid} has no step or checkpoint {at!r}. "
            f"Give a step from 0 to {len(state.steps)}{names}."
        )
    if int(at) == 0:
        return state.steps[0].first - 1 if state.steps else state.last
    step = state.steps[int(at) - 1]
    return max(step.call, step.order or 0, step.outcome or 0)
