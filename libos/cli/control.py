"""Changing what a process may do, and branching it."""

from typing import Annotated, Any

import libos
from libos.cli.arguments import (
    AnyPid,
    By,
    Note,
    Pid,
    parse_args,
    parse_budget,
    parse_json,
    read_file,
)
from libos.cli.closing import advise_going_on
from libos.cli.commands import app, command
from libos.cli.output import emit, tell
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import fields, replaced_text
from libos.console.phrases import some


@command(app)
def pause(pid: Pid, by: By = None) -> None:
    """Let a process and all below it start no more calls until it is resumed."""
    with libos.Kernel() as kernel:
        kernel.pause(pid, by)
        report = kernel.show(pid)
    emit(report, f"Paused {report.pid}.")
    tell(f"  agentctl resume {report.pid}  # carry on")


@command(app)
def kill(
    pid: AnyPid = None,
    all: Annotated[bool, flag("The emergency stop: every process of the store.")] = False,
    by: By = None,
) -> None:
    """End a process and all below it, for good."""
    if all == (pid is not None):
        raise libos.BadInput("Give either a PID or --all.")
    with libos.Kernel() as kernel:
        if pid is None:
            killed = kernel.kill_all(by)
            count = some(len(killed), "process", "processes")
            return emit({"killed": killed}, f"Killed {count}.")
        pid = kernel.find(pid)
        killed = kernel.kill(pid, by)
        report = kernel.show(pid)
    below = len(killed) - (pid in killed)
    parts = [pid] * (pid in killed) + [f"{below:,} below it"] * bool(below)
    return emit(fields(report) | {"killed": killed}, f"Killed {' and '.join(parts)}.")


@command(app)
def send(
    pid: Pid,
    value: Annotated[str, argument("VALUE", "Text, unless --parse.")],
    parse: Annotated[bool, flag("Read VALUE as JSON.")] = False,
    label: Annotated[list[str] | None, option("NAME", "Such as untrusted.")] = None,
    by: By = None,
) -> None:
    """Put a message in a process's mailbox."""
    message = parse_json("--parse", value) if parse else value
    with libos.Kernel() as kernel:
        pid = kernel.find(pid)
        kernel.send(pid, message, by, label or ())
        emit({"pid": pid, "sent": message}, f"Sent to {pid}.")
        advise_going_on(kernel, pid)


@command(app)
def grant(
    pid: Pid,
    op: Annotated[list[str] | None, option("OP", "Such as tool.")] = None,
    target: Annotated[list[str] | None, option("PATTERN", "What it covers.")] = None,
    args: Annotated[str | None, option("JSON", "Argument tests.")] = None,
    uses: Annotated[int | None, option("N", "How many actions.")] = None,
    expires: Annotated[str | None, option("TIME", "Such as 1h.")] = None,
    budget: Annotated[list[str] | None, option("NAME=N", "A new total, such as calls=500.")] = None,
    by: By = None,
) -> None:
    """Give a process a grant, or a new budget."""
    spec: dict[str, Any] = {"op": _one_or_list(op), "target": _one_or_list(target)}
    spec |= {"args": None if args is None else parse_args(args), "uses": uses, "expires": expires}
    spec = {key: value for key, value in spec.items() if value is not None}
    totals = parse_budget(budget)
    if not (op and target) and (spec or not totals):
        raise libos.BadInput("Give both --op and --target, or --budget alone.")
    with libos.Kernel() as kernel:
        ids = kernel.grant(pid, *([spec] if spec else []), budget=totals, by=by)
        report = kernel.show(pid)
    given = [*ids, *(f"a budget of {amount} {name}" for name, amount in totals.items())]
    emit(
        {"pid": report.pid, "grants": ids, "budget": report.budget},
        f"Granted {' and '.join(given)} to {report.pid}.",
    )


def _one_or_list(values: list[str] | None) -> str | list[str] | None:
    return values[0] if values and len(values) == 1 else values or None


@command(app)
def revoke(
    pid: Pid,
    grants: Annotated[list[str], argument("GRANT_ID", "As `show` lists them.")],
    by: By = None,
) -> None:
    """Take grants from a process, its forks and its descendants, for good."""
    with libos.Kernel() as kernel:
        kernel.revoke(pid, *grants, by=by)
        pid = kernel.show(pid).pid
    emit({"pid": pid, "revoked": grants}, f"Revoked {', '.join(grants)} from {pid}.")


Labels = Annotated[list[str], argument("LABEL", "Such as untrusted.")]


@command(app)
def label(pid: Pid, labels: Labels, by: By = None, note: Note = "") -> None:
    """Give a process labels."""
    with libos.Kernel() as kernel:
        kernel.label(pid, *labels, by=by, note=note)
        report = kernel.show(pid)
    emit(report, f"Process {report.pid} is labelled {', '.join(report.labels)}.")


@command(app)
def release(pid: Pid, labels: Labels, by: By = None, note: Note = "") -> None:
    """Take labels off a process and off what it has written, on record."""
    with libos.Kernel() as kernel:
        kernel.release(pid, *labels, by=by, note=note)
        report = kernel.show(pid)
    emit(report, f"Released {', '.join(labels)} from {report.pid}.")


@command(app)
def checkpoint(pid: Pid, name: Annotated[str, argument("NAME")]) -> None:
    """Name a process's present point, to fork from later."""
    with libos.Kernel() as kernel:
        kernel.checkpoint(pid, name)
        pid = kernel.show(pid).pid
    emit({"pid": pid, "checkpoint": name}, f"Checkpoint {name} of {pid} is on record.")


def _invented(result: str | None, file: str | None) -> dict[str, Any]:
    if file is None:
        return {} if result is None else {"result": parse_json("--result", result)}
    if result is not None:
        raise libos.BadInput("Give --result or --result-file, not both.")
    text = read_file(file)
    return {"result": parse_json("--result-file", text) if file.lower().endswith(".json") else text}


@command(app)
def fork(
    pid: Pid,
    at: Annotated[str | None, option("STEP|NAME", "Where to cut, if not at the end.")] = None,
    live: Annotated[bool, flag("Don't hold its external effects for approval.")] = False,
    result: Annotated[str | None, option("JSON", "An invented result for that step.")] = None,
    result_file: Annotated[
        str | None, option("FILE", "Likewise: its text, or JSON if it is .json.")
    ] = None,
    goal: Annotated[str | None, option("TEXT", "A new goal.")] = None,
    model: Annotated[str | None, option("NAME", "Another model.")] = None,
    policy: Annotated[str | None, option("FILE", "Another policy.")] = None,
) -> None:
    """Make a paused copy of a process as of a step or checkpoint, with something otherwise."""
    invented = _invented(result, result_file)
    with libos.Kernel() as kernel:
        forked = kernel.fork(pid, at, live, goal=goal, model=model, policy=policy, **invented)
        report = kernel.show(forked)
    emit(report, report.pid)
    tell(f"Forked {report.parent} after step {report.steps}. The fork is paused.")
    for it in report.replaced:
        tell(f"  Replaced: {replaced_text(it)}.")
    tell(f"  agentctl resume {report.pid}  # carry on")
