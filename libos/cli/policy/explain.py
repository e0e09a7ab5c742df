"""A policy's verdict on one action."""

import time
from typing import Annotated

import typer

import libos
from libos.cli.arguments import Context, parse_args, parse_pairs
from libos.cli.commands import command
from libos.cli.output import emit
from libos.cli.policy.group import File, policy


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
