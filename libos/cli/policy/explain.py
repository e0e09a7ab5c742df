"""A policy's verdict on one action, and why."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import libos
from libos.cli.arguments import Context, parse_args, parse_pairs
from libos.cli.commands import command
from libos.cli.output import emit
from libos.cli.parameters import argument, flag, option
from libos.cli.policy.group import File, policy

if TYPE_CHECKING:
    from libos.policy.tools.explanation import Explanation


def _situation(
    op: Annotated[str | None, option("OP", "Such as tool or fs.read.")] = None,
    target: Annotated[str | None, option("TEXT", "Such as a tool's name or a path.")] = None,
    args: Annotated[str | None, option("JSON", "The action's arguments.")] = None,
    context: Context = None,
    image: Annotated[str | None, option("NAME", "The process's image, if not `agent`.")] = None,
    label: Annotated[list[str] | None, option("NAME", "A label that it has.")] = None,
    goal: Annotated[str | None, option("TEXT", "What the user asked for.")] = None,
    stage: Annotated[str | None, option("NAME", "Its stage, if not the first.")] = None,
    risk: Annotated[float | None, option("SCORE", "Its risk before this action.")] = None,
    at: Annotated[str | None, option("TIME", "Such as 2030-01-31T09:00Z, if not now.")] = None,
    folder: Annotated[bool | None, flag("The target is a folder to list.")] = None,
) -> None:
    """The options that make up an action and its process."""


def _supposed(file: str, **given: Any) -> "Explanation":
    from libos.kernel import policies
    from libos.policy.tools import explanation, moments

    given = {name: value for name, value in given.items() if value is not None}
    if not {"op", "target"} <= given.keys():
        raise libos.BadInput("Give the action with --op and --target.")
    action = given.pop("op"), given.pop("target"), parse_args(given.pop("args", "{}"))
    actions = moments.made_up(*action, given.get("folder", False))
    now = moments.parse_time(given.pop("at")) if "at" in given else int(time.time() * 1000)
    given["context"] = parse_pairs("--context", given.get("context"))
    loaded = policies.load(file, draft=True)
    moment = moments.suppose(loaded, actions, now, labels=given.pop("label", ()), **given)
    return explanation.explain(loaded, moment)


@command(policy)
def eval(
    file: File,
    **given: Annotated[Any, _situation],
) -> None:
    """Give a policy's verdict on one action, and unless it permits, why. Grants play no part."""
    found = _supposed(file, **given)
    plain = found.verdict == "permit" and not found.shadow
    answer = {"verdict": found.verdict, "rules": found.rules, "reason": found.reason}
    emit(answer, str(found).partition("\n")[0] if plain else str(found))


@command(policy)
def explain(
    file: Annotated[str | None, argument("FILE", "With --pid, the step's own if left out.")] = None,
    pid: Annotated[str | None, option("ID", "Explain a step of this process.")] = None,
    step: Annotated[int | None, option("N", "As `agentctl log` numbers it.")] = None,
    **given: Annotated[Any, _situation],
) -> None:
    """Say which rules decide an action or a recorded step, which nearly do, and what would help."""
    if file and pid is None and step is None:
        found = _supposed(file, **given)
    elif pid is None or step is None:
        raise libos.BadInput("Give FILE with --op and --target, or both --pid and --step.")
    elif extra := [name for name, value in given.items() if value is not None]:
        raise libos.BadInput(f"A recorded step has its own situation. Leave out --{extra[0]}.")
    else:
        from libos.kernel.hindsight import explain_step

        with libos.Kernel() as kernel:
            found = explain_step(kernel, pid, step, file)
    emit(found, str(found))
