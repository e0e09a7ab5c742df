"""Looking at processes. None of this creates a store or changes one."""

from typing import Annotated

import libos
from libos.cli.arguments import AnyPid, Pid
from libos.cli.closing import awaited, requests_text, why_paused
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, table
from libos.cli.parameters import flag, option
from libos.cli.questions import asking
from libos.cli.rendering import (
    action,
    exact,
    fields,
    local_time,
    one_line,
    replaced_text,
    standing_text,
    step_row,
    to_json,
)
from libos.console.phrases import SPENT

SHOWN_CHILDREN = 20


@command(app)
def show(pid: Pid) -> None:
    """Show a process's state, grants, budget and requests."""
    with libos.Kernel() as kernel:
        report = kernel.show(pid)
        below = kernel.requests_below(report.pid)
    names = ("pid", "name", "state", "parent", "steps", "goal", "image", "policy", "workspace")
    rows = [(name, getattr(report, name)) for name in names]
    rows += [("replaced", replaced_text(it)) for it in report.replaced]
    rows += [("warning", "its past has a result that never happened" * report.invented)]
    rows += [("paused", why_paused(report)), ("waits for", awaited(report, below))]
    rows += [("no node", f"{node} lacks {what}") for node, what in report.unplaced.items()]
    rows += [("mail", f"{report.mail:,} not yet received" if report.mail else None)]
    more = len(report.children) - SHOWN_CHILDREN
    rows += [("child", child) for child in report.children[-SHOWN_CHILDREN:]]
    rows += [("child", f"and {more:,} older ones" if more > 0 else None)]
    rows += [("changes", "not applied" if report.changed else None)]
    rows += [("started", local_time(report.started))]
    rows += [("erased", report.erased and local_time(report.erased))]
    rows += [("context", f"{name}={exact(value)}") for name, value in report.context.items()]
    for name in report.budget | report.spent:
        limit = f" of {report.budget[name]}" if name in report.budget else ""
        if name in SPENT:
            rows.append(("spent", f"{report.spent.get(name, 0)}{limit} {name}"))
        else:
            rows.append(("budget", f"{name} {report.budget[name]:g}{' s' * name.endswith('time')}"))
    for grant in report.grants:
        notes = [f"{grant.id} {to_json(grant.spec, ensure_ascii=False)}"]
        notes += [f"used {grant.used}"] if "uses" in grant.spec else []
        notes += [f"expires {local_time(grant.expires)}"] if grant.expires else []
        rows.append(("grant", ", ".join(notes + ["revoked"] * grant.revoked)))
    rows += [("remembers", f"{id} {standing_text(it)}") for id, it in report.remembered.items()]
    rows += [("labels", ", ".join(report.labels))]
    rows += [("checkpoint", name) for name in report.checkpoints]
    rows += [("result", None if report.result is None else exact(report.result))]
    rows += [("error", report.error)]
    known = table(row for row in rows if row[1] not in (None, ""))
    requests = requests_text([*report.requests, *below], advice=False)
    emit(fields(report) | {"requests_below": below}, "\n\n".join([known, *requests]))


@command(app)
def log(
    pid: Pid,
    follow: Annotated[bool, flag("Go on as steps change, until it ends.", "-f")] = False,
    after: Annotated[int, option("STEP", "Only later steps.", min=0)] = 0,
    limit: Annotated[int | None, option("N", "Only this many.")] = None,
) -> None:
    """List a process's calls, with their verdicts and outcomes."""
    if follow and limit is not None:
        raise libos.BadInput("Give --follow or --limit, not both.")
    with asking() as kernel:
        if follow:
            for step in (it for it in kernel.follow(pid) if it.step > after):
                number, verdict, outcome, rules, text = step_row(step)
                line = f"{number:>5}  {verdict:<6}  {outcome:<8}  {rules or '-'}  {text}"
                emit(step, one_line(line))
            return
        if limit is None:
            steps = kernel.log(pid, range(after + 1, 2**62))
        else:
            steps = kernel.timeline(pid, after, limit).steps
    if is_json():
        for step in steps:
            emit(step)
    else:
        emit(
            None, table([("STEP", "VERDICT", "OUTCOME", "RULES", "ACTION"), *map(step_row, steps)])
        )


@command(app)
def replay(
    pid: AnyPid = None,
    policy: Annotated[
        str | None,
        option("FILE", "Run nothing, and list what this policy would change."),
    ] = None,
    all: Annotated[bool, flag("With --policy: every run.")] = False,
    image: Annotated[
        str | None, option("FILE", "Your own copy of its image, to run instead.")
    ] = None,
    step: Annotated[bool, flag("Stop at its first step.")] = False,
    breaks: Annotated[
        list[str] | None,
        option("WHAT", "A step, op, target, rule or verdict to stop at.", "--break"),
    ] = None,
) -> None:
    """Run a program against its record, touching nothing."""
    if all == (pid is not None) or (all and policy is None):
        raise libos.BadInput("Give a PID, or both --all and --policy FILE.")
    if (step or breaks) and policy is not None:
        raise libos.BadInput("--policy runs no program, so it can't go with --step or --break.")
    if policy is None:
        from libos.cli.stepping import step_through

        with libos.Kernel() if step or breaks else asking() as kernel:
            if step or breaks:
                it = step_through(kernel.step_through(pid or "", image=image), breaks or [], step)
            else:
                it = kernel.replay(pid or "", image=image)
        if it:
            emit(it, f"Process {it.pid} replays as recorded: {it.steps} steps, {it.state}.")
        return
    with libos.Kernel() as kernel:
        changed = kernel.what_if(pid, policy)
    rows = [
        (c.pid, c.step, c.was, c.now, ",".join(c.rules), action(c.op, c.target)) for c in changed
    ]
    header = ("PID", "STEP", "WAS", "NOW", "RULES", "ACTION")
    emit(
        {"changed": changed},
        table(row[not all :] for row in [header, *rows]) if rows else "No verdict would change.",
    )
