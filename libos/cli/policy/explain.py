"""A policy's verdict on one action, and why."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

import libos
from libos.cli.arguments import Context, parse_args, parse_pairs
from libos.cli.commands import command
from libos.cli.output import emit
from libos.cli.policy.group import File, policy

if TYPE_CHECKING:
    from libos.policy.tools.explanation import Explanation


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


Op = Annotated[str | None, _text("OP", "Such as tool or fs.read.")]
Target = Annotated[str | None, _text("TEXT", "Such as a tool's name or a path.")]
Args = Annotated[str | None, _text("JSON", "The action's arguments.")]
Image = Annotated[str | None, _text("NAME", "The process's image, if not `agent`.")]
Labels = Annotated[list[str] | None, _text("NAME", "A label that it has. Can be repeated.")]
Goal = Annotated[str | None, _text("TEXT", "What the user asked for.")]
Stage = Annotated[str | None, _text("NAME", "Its stage, if not the first.")]
Risk = Annotated[float | None, _text("SCORE", "Its risk before this action.")]
At = Annotated[str | None, _text("TIME", "Such as 2030-01-31T09:00Z, if not now.")]
Folder = Annotated[bool | None, typer.Option("--folder", help="The target is a folder to list.")]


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
    op: Op = None,
    target: Target = None,
    args: Args = None,
    context: Context = None,
    image: Image = None,
    label: Labels = None,
    goal: Goal = None,
    stage: Stage = None,
    risk: Risk = None,
    at: At = None,
    folder: Folder = None,
) -> None:
    """Give a policy's verdict on one action, and unless it permits, why. Grants play no part."""
    found = _supposed(**locals())
    plain = found.verdict == "permit" and not found.shadow
    answer = {"verdict": found.verdict, "rules": found.rules, "reason": found.reason}
    emit(answer, str(found).partition("\n")[0] if plain else str(found))


@command(policy)
def explain(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="With --pid, the step's own if left out.")
    ] = None,
    pid: Annotated[str | None, _text("ID", "Explain a step of this process.")] = None,
    step: Annotated[int | None, _text("N", "As `agentctl log` numbers it.")] = None,
    op: Op = None,
    target: Target = None,
    args: Args = None,
    context: Context = None,
    image: Image = None,
    label: Labels = None,
    goal: Goal = None,
    stage: Stage = None,
    risk: Risk = None,
    at: At = None,
    folder: Folder = None,
) -> None:
    """Say which rules decide an action or a recorded step, which nearly do, and what would help."""
    given = {name: it for name, it in locals().items() if name not in ("file", "pid", "step")}
    if file and pid is None and step is None:
        found = _supposed(file, **given)
    elif pid is None or step is None:
        raise libos.BadInput("Give FILE with --op and --target, or both --pid and --step.")
    elif extra := [name for name, value in given.items() if value not in (None, [])]:
        raise libos.BadInput(f"A recorded step has its own situation. Leave out --{extra[0]}.")
    else:
        from libos.kernel.hindsight import explain_step

        with libos.Kernel() as kernel:
            found = explain_step(kernel, pid, step, file)
    emit(found, str(found))
