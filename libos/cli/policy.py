"""`agentctl policy`: trying a policy without running anything."""

import time
from typing import Annotated

import typer

import libos
from libos.cli.arguments import Context, parse_args, parse_pairs
from libos.cli.commands import command, group
from libos.cli.output import emit

policy = group("policy", "Check and try a policy file.")
File = Annotated[str, typer.Argument(metavar="FILE", help="Such as policy.yaml.")]


@command(policy)
def check(file: File) -> None:
    """List every problem in a policy, with its line."""
    loaded = libos.Policy.load(file)
    count = len(loaded.rules)
    emit(
        {"ok": True, "rules": count, "default": loaded.default, "digest": loaded.digest},
        f"{file} is valid: {count} rule{'s' * (count != 1)}, and the default is {loaded.default}.",
    )


@command(policy)
def eval(
    file: File,
    op: Annotated[str, typer.Option(help="Such as tool or fs.read.")],
    target: Annotated[str, typer.Option(help="Such as a tool's name or a path.")],
    args: Annotated[str, typer.Option(metavar="JSON", help="The action's arguments.")] = "{}",
    context: Context = None,
) -> None:
    """Give a policy's verdict on one action. Grants play no part."""
    action, facts = libos.Action(op, target, parse_args(args)), parse_pairs("--context", context)
    decision = libos.Policy.load(file).decide(action, facts, now=int(time.time() * 1000))
    rules = f" ({', '.join(decision.rules)})" if decision.rules else ""
    emit(decision._asdict(), f"{decision.verdict}{rules}\n{decision.reason}")
