"""A process and its steps as an operator sees them. Built inside a job, from checked records."""

import os
from dataclasses import dataclass, field
from typing import Any

from libos.audit.records import ERASED
from libos.capabilities.budget import SCALE
from libos.capabilities.ledger import Account
from libos.errors import Erased
from libos.kernel import failures
from libos.kernel.approvals import Request, describe, standing_id, waiting
from libos.kernel.history import ENDED, EXTERNAL, MAIL, NEVER, OPEN, RUNNING, UNKNOWN, WAITING, Step
from libos.kernel.loans import shown_status
from libos.kernel.recorded import Recorded
from libos.kernel.state import State

_REFUSALS = ("Denied", "BudgetExceeded", "InvalidCall")
_GONE = (None, None)


@dataclass(frozen=True)
class Summary:
    """A row of `ps`. Times are milliseconds since the epoch, here and below."""

    pid: str
    name: str
    state: str
    parent: str | None
    steps: int
    started: int


@dataclass(frozen=True)
class GrantReport:
    id: str
    spec: dict[str, Any]
    used: int
    expires: int | None
    revoked: bool


@dataclass(frozen=True)
class Aside:
    """A command's changes that were not committed. No permit covered the `held` paths."""

    step: int
    reason: str
    held: list[str]


@dataclass(frozen=True)
class Report(Summary):
    result: Any
    error: str | None
    """Why it failed, was killed or diverged."""
    goal: str
    image: str | None
    """The path of its image; None if it was attached from Python."""
    context: dict[str, Any]
    policy: str | None
    workspace: str | None
    changed: bool
    """Whether its branch has changes that are not applied."""
    asides: list[Aside]
    command: bool
    """Whether it is a `command:` image."""
    owned: bool
    grants: list[GrantReport]
    budget: dict[str, float]
    spent: dict[str, float]
    checkpoints: list[str]
    requests: list[Request]
    children: list[str]
    waits_for: list[str]
    """Besides requests: "mail", a child's pid, or "time"."""
    mail: int
    """How many messages it has yet to receive."""
    top: str
    """The first process of its tree."""
    paused: str | None
    """By what: operator, supervisor, tree (with an ancestor), fork, divergence, loop, fault."""
    detached: bool
    """Whether it has been left for a server to take up."""
    wake: int | None
    """When the first of its timers runs out."""
    labels: list[str]
    remembered: dict[str, dict[str, Any]]
    """The approvals that stand, by an id for `revoke`, each as a request's `remember`."""
    erased: int | None = None
    """When it was."""
    replaced: list[dict[str, Any]] = field(default_factory=list)
    """What a `fork` in its past had otherwise: `what`, and the new `value` or a result's `step`."""
    invented: bool = False
    """Whether its past, or its parent's, has a result that was made up."""
    unplaced: dict[str, str] = field(default_factory=dict)
    """If it is due and no node of the cluster can run it, what each lacks."""


@dataclass(frozen=True)
class StepReport:
    step: int
    op: str
    target: str
    verdict: str
    rules: list[str]
    args: dict[str, Any]
    """For a model, only the messages that were new."""
    outcome: str
    """ok, error, denied, rejected, cancelled, running, waiting, deferred, asking, unknown or
    interrupted; and for an action that someone else performs, permitted, lent or unused."""
    result: Any
    error: str | None
    by: str | None
    """Who approved, rejected, answered or resolved it."""
    effect: str
    parent: int | None
    key: str | None
    time: int
    labels: list[str] = field(default_factory=list)
    """Those that the process had when this was judged."""
    shadow: dict[str, Any] | None = None
    """The `verdict` and `rules` that it would have had without shadow mode, if that differs."""
    risk: float | None = None
    """What the tree's score rose to."""
    erased: bool = False
    """Its target, arguments and result are gone."""
    replaced: bool = False
    """Its result never happened: an operator made it up for a fork."""


def shown_state(state: str, orphaned: bool, in_doubt: bool) -> str:
    """A process whose owner died is no longer running, though no record says so yet."""
    if orphaned and state == "running":
        return "waiting" if in_doubt else "ready"
    return state


def report(state: State, account: Account, orphaned: bool) -> Report:
    spec, used = state.spec, account.ledger.used
    ending = state.records.read_or(state.ending, {})[1] if state.ending else {}
    requests = [describe(state, step) for step in waiting(state, orphaned)]
    timers = [it.until for it in state.open.values() if it.status is WAITING and it.until != NEVER]
    return Report(
        pid=state.pid,
        name=spec["name"],
        state=shown_state(state.state, orphaned or not state.owner, bool(requests)),
        parent=state.parent or state.source,
        steps=len(state.steps),
        started=state.started,
        result=ending.get("result"),
        error=ending.get("error"),
        goal=spec["goal"],
        image=spec["image"] and spec["image"]["path"],
        context=dict(spec["context"]),
        policy=state.policy_path,
        workspace=spec["workspace"],
        changed=state.tree != state.base,
        asides=[_aside(state, step, at) for step, at in state.asides.items()],
        command=bool(spec["image"] and spec["image"]["command"]),
        owned=bool(state.owner) and not orphaned,
        grants=[
            GrantReport(id, {**it.spec}, used.get(id, 0), it.expires, not it.is_live(0, account))
            for id, it in state.grants.items()
            if it.ops
        ],
        budget=_unscaled(account.budget),
        spent=_unscaled(account.spent),
        checkpoints=list(state.checkpoints),
        requests=requests,
        children=list(state.children),
        waits_for=waits_for(state),
        mail=len(state.mail),
        top=state.top,
        paused=None if state.ended else state.paused,
        detached=bool(state.rest) and not state.ended,
        wake=min(timers, default=None),
        labels=sorted(state.labels),
        remembered={
            standing_id(at): said["remember"]
            for at in state.standing
            if standing_id(at) not in account and (said := state.records.read_or(at, None)[1])
        },
        erased=state.records.leaf(state.erased)["time"] if state.erased else None,
        replaced=[each for at in state.replaced for each in _replaced(state, at)],
        invented=bool(state.invented),
    )


def _replaced(state: State, position: int) -> list[dict[str, Any]]:
    leaf, value = state.records.read_or(position, ERASED)
    found = [{"what": "model", "value": leaf["model"]}] if "model" in leaf else []
    if leaf["kind"] == "outcome":
        found.append({"what": "result", "step": leaf["step"]})
    elif "replaced" in leaf:
        found.append({"what": "goal" if leaf["kind"] == "goal" else "policy", "value": value})
    return [each | {"fork": leaf["pid"]} for each in found]


def waits_for(state: State) -> list[str]:
    return [step.awaits or "time" for step in state.open.values() if step.status is WAITING]


def awaited(waits: list[str]) -> list[str]:
    """`waits_for` in words."""
    children = [*dict.fromkeys(it for it in waits if it not in (MAIL, "time"))]
    if len(children) > 1:
        children = [f"{len(children):,} children"]
    elif children:
        children = [f"its child {children[0]}"]
    return ["a message"] * (MAIL in waits) + children + ["a timer"] * ("time" in waits)


def _aside(state: State, step: int, position: int) -> Aside:
    said = state.records.read_or(position, {"reason": ERASED, "held": []})[1]
    return Aside(step, said["reason"], [*map(os.fsdecode, said["held"])])


def _unscaled(amounts: dict[str, int]) -> dict[str, float]:
    return {name: n if SCALE[name] == 1 else n / SCALE[name] for name, n in amounts.items()}


def report_step(state: State, step: Step, orphaned: bool = False) -> StepReport:
    try:
        request = Recorded(state, step)
        (op, target, args), call, key = request.action(whole=False), request.leaf, request.key
        erased = False
    except Erased:
        op, target, args, call, key = step.op, ERASED, {}, state.records.leaf(step.call), None
        erased = True
    outcome, result, error, replaced = _status(step, orphaned), None, None, False
    shadow, risk = call.get("shadow"), call.get("risk", {})
    answer = step.answer or call.get("approval")
    if step.outcome is not None:
        leaf, (value, notes) = state.records.read_or(step.outcome, _GONE)
        shadow, risk = leaf.get("shadow", shadow), leaf.get("risk", risk)
        answer, outcome, result = leaf.get("answer", answer), "ok", value
        replaced = "replaced" in leaf
        if kind := leaf.get("error"):
            result, error = notes, ERASED if value is None else str(failures.decode(kind, value))
            refusal = "rejected" if "answer" in leaf else "denied"
            outcome = refusal if kind in _REFUSALS else "unused" if "unused" in leaf else "error"
    return StepReport(
        step=step.number,
        op=op,
        target=target,
        verdict=call["verdict"],
        rules=call["rules"],
        args=dict(args),
        outcome=outcome,
        result=result,
        error=error,
        by=state.records.read_or(answer, {"by": ERASED})[1]["by"] if answer else None,
        effect=step.effect,
        parent=step.parent or None,
        key=key,
        time=step.time,
        labels=call.get("labelled", []),
        shadow=shadow,
        risk=max(score for _, score in risk.values()) / 1000 if risk else None,
        erased=erased,
        replaced=replaced,
    )


def _status(step: Step, orphaned: bool) -> str:
    status = shown_status(step)
    if status is RUNNING and orphaned:
        status = UNKNOWN if step.effect == EXTERNAL else OPEN
    return {ENDED: "cancelled", OPEN: "interrupted"}.get(status, status)
