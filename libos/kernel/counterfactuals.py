"""Forks in which something is otherwise: a result, the goal, the model or the policy.

Each replacement is on the fork's own records, so its source's are never in doubt.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.errors import BadInput
from libos.kernel import lifecycle, trees
from libos.kernel.history import Step
from libos.kernel.journal import Journal
from libos.kernel.review import relabel
from libos.kernel.state import State
from libos.kernel.tools import HostTool
from libos.policy.policy import Policy

KEPT: Any = object()
"""In place of a result, as None is one."""


@dataclass(frozen=True)
class Otherwise:
    result: Any
    goal: str | None
    model: str | None
    policy: Policy | None
    tools: Mapping[str, HostTool]


def fork(journal: Journal, state: State, at: int | str | None, live: bool, new: Otherwise) -> str:
    """Inside a job. All is checked before anything is written."""
    cut, ending = trees.cut_of(state.check_whole(), at), None
    if new.result is not KEPT:
        from libos.kernel.invented import outcome

        step = _step(state, at)
        ending = outcome(state, step, new.result, new.tools)
        cut = step.outcome - 1 if step.outcome else cut
    if live and (ending or 0 < state.invented <= cut):
        raise BadInput(
            "A fork whose past has an invented result can't be --live: rules would take that "
            "result for true. Leave out --live, and approve its external effects one by one."
        )
    goal = None if new.goal is None else _goal(state, cut, new.goal)
    marks: Leaf = {"cut": cut} | ({} if new.model is None else _model(state, new.model))
    path = state.policy_path
    if new.policy:
        marks |= {"policy": new.policy.digest, "replaced": 1}
        path = str(new.policy.path) if new.policy.path else None
    forked = trees.create_fork(journal, state, marks | ({"live": 1} if live else {}), path)
    if new.policy:
        lifecycle.keep_policy(journal, new.policy)
        relabel(journal, forked, new.policy)
    # The result comes last, so that a further fork at its step has all the rest too.
    for record in filter(None, (goal, ending)):
        journal.append(forked, *record)
    return forked.pid


def _step(state: State, at: int | str | None) -> Step:
    if at is None or at in state.checkpoints or int(at) == 0:
        raise BadInput("Give the step whose result to replace: --at STEP, as `log` numbers them.")
    return state.steps[int(at) - 1]


def _image(state: State, what: str) -> Leaf:
    if not (image := state.spec["image"]):
        raise BadInput(
            f"Process {state.pid} was attached from Python, so its {what} is up to your own code."
        )
    return dict(image)


def _goal(state: State, cut: int, goal: str) -> tuple[Leaf, bytes]:
    """It is the `first` if nothing before the cut can have depended on the old one."""
    is_model = _image(state, "goal")["model"]
    past = (step for step in state.steps if step.first <= cut)
    first = not any(step.op == "model" or not is_model for step in past)
    if not (first or is_model):
        raise BadInput("A program or a command takes its goal at its top, so give --at 0.")
    if not (goal := lifecycle.check_goal(goal)).strip():
        raise BadInput("The new goal is empty.")
    return {"kind": "goal", "replaced": 1} | ({"first": 1} if first else {}), freeze(goal, "goal")


def _model(state: State, model: str) -> Leaf:
    from libos.models.providers import check_name

    if not (isinstance(model, str) and model.isprintable() and len(model) <= limits.MODEL_CHARS):
        raise BadInput(f"A model's name is at most {limits.MODEL_CHARS} printable characters.")
    check_name(model)
    if _image(state, "model")["command"] or not any(
        "model" in g.ops for g in state.grants.values()
    ):
        raise BadInput(f"Process {state.pid} has no model to replace.")
    return {"model": model}
