"""Running a process, and saying how that ended and what to type next."""

from contextlib import nullcontext
from functools import partial
from typing import Annotated

import typer

import libos
from libos.cli import output
from libos.cli.arguments import Context, Pid, parse_pairs
from libos.cli.commands import FAILED, FINE, INTERRUPTED, WAITING, app, command
from libos.cli.output import emit, tell
from libos.cli.rendering import applied_text, fields, one_line, request_text, result_text

PolicyFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="The policy, instead of the agent's own.")
]
Apply = Annotated[
    bool, typer.Option("--apply", help="If it ends well, write its changes to the folder.")
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Without a terminal, wait for answers instead of exiting 3.")
]


@command(app)
def run(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="Such as agent.yaml.")],
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What the agent is to do.")] = "",
    policy: PolicyFile = None,
    workspace: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Its files, if not the current folder.")
    ] = None,
    context: Context = None,
    apply: Apply = False,
    wait: Wait = False,
) -> int:
    """Start an agent from an image."""
    facts = parse_pairs("--context", context)
    with libos.Kernel(policy) as kernel:
        pid = kernel.start(image, goal, workspace=workspace, context=facts)
        tell(f"Started process {pid}.", "bold")
        return carry_on(kernel, pid, apply, wait)


@command(app)
def resume(pid: Pid, policy: PolicyFile = None, apply: Apply = False, wait: Wait = False) -> int:
    """Carry on a process from where it stopped."""
    with libos.Kernel(policy) as kernel:
        return carry_on(kernel, kernel.show(pid).pid, apply, wait)


@command(app)
def wait(pid: Pid) -> int:
    """Wait until a process stops, and exit as `run` would."""
    with libos.Kernel() as kernel:
        report = kernel.wait(pid)
    emit(report, result_text(report.result))
    return _conclude(report, [], apply=False)


def carry_on(kernel: "libos.Kernel", pid: str, apply: bool, wait: bool) -> int:
    from libos.cli.attendant import Attendant, has_terminal
    from libos.cli.diagnostics import Culprits, mute_interrupts
    from libos.cli.progress import Progress

    mute_interrupts()
    culprits, progress, interrupted = Culprits(), Progress(), False
    attendant = Attendant(kernel, pid, progress) if wait or has_terminal() else None
    is_command = kernel.show(pid).command
    watch = libos.Watch(progress.text, progress.step, attendant.requests.put if attendant else None)
    if is_command:  # which has the terminal to itself
        asks = partial(progress.beside_command, watch.request)
        watch = libos.Watch(None, progress.refusal, asks, progress.hidden, terminal=True)
    try:
        with attendant or nullcontext():
            report = kernel.resume(pid, wait=attendant is not None, watch=watch)
    except KeyboardInterrupt:
        report, interrupted = kernel.show(pid), True
    finally:
        progress.end_line()
    text = result_text(report.result)
    if is_command or (text == progress.last_reply and output.is_one_stream()):
        text = ""
    applied: list[str] = []
    conflict = None
    if apply and report.state == "done" and report.changed:
        try:
            applied = kernel.apply(pid)
        except libos.Conflict as error:
            conflict = error
        report = kernel.show(pid)
    emit(
        fields(report) | {"applied": applied, "conflicts": conflict.paths if conflict else []}, text
    )
    if applied:
        tell(applied_text(applied, "Applied"))
    status = _conclude(report, [] if is_command else culprits.lines, apply)
    if conflict:
        tell(f"Error: {conflict}", "red")
        return FAILED
    return INTERRUPTED if interrupted and report.state == "ready" else status


def _conclude(report: "libos.Report", culprits: list[str], apply: bool) -> int:
    pid, state = report.pid, report.state
    who = f"Process {pid} ({one_line(report.name)})"
    go_on = (f"resume {pid}" + " --apply" * apply, "carry on")
    steps = (f"log {pid}", "see its steps")
    if state == "done":
        tell(f"{who} is done, after {report.steps} step{'s' * (report.steps != 1)}.", "green")
        status, advice = FINE, [steps]
    elif state == "running":
        tell(f"{who} is running elsewhere.")
        status, advice = FINE, [(f"wait {pid}", "wait for it")]
    elif state == "killed":
        tell(f"{who} has ended. {report.error}", "red")
        status, advice = FAILED, [steps, (f"fork {pid}", "start another from where it was")]
    elif report.error:
        verb = "failed" if state == "failed" else "diverged from its record, and is paused"
        tell("\n".join([f"{who} {verb}: {report.error}", *culprits]), "red")
        status, advice = FAILED, [steps, (go_on[0], "carry on, once the cause is mended")]
    else:
        for request in report.requests:
            tell(f"{request_text(request)}\n{request.advice}\n")
        why = {"waiting": "waits for a person", "paused": "is paused", "ready": "is not running"}
        tell(f"{who} {why[state]}.", "yellow")
        status, advice = (
            WAITING,
            [(go_on[0], "carry on" + " after answering" * (state == "waiting"))],
        )
    if not report.image:  # only the application that attached it can run it
        advice = [each for each in advice if each[0] != go_on[0]]
    if report.command and state == "failed":  # which would end in the same way again
        advice = [steps]
    if report.changed or report.asides:
        advice += [(f"diff {pid}", "see the files that it changed")]
    if report.changed:
        advice += [(f"apply {pid}", "write them to the folder")]
    if report.asides:
        advice += [(f"apply {pid} --permitted", "take what is permitted of those set aside")]
    if advice:
        tell(output.table((f"  agentctl {line}", f"# {why}") for line, why in advice))
    return status
