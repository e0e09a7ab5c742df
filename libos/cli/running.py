"""Running a process, here or under a server."""

import signal
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import Annotated

import libos
from libos.cli import output
from libos.cli.arguments import Context, Pid, parse_pairs
from libos.cli.closing import SERVE, advise, conclude
from libos.cli.commands import FAILED, FINE, INTERRUPTED, app, command
from libos.cli.output import emit, tell
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import applied_text, fields, result_text

PolicyFile = Annotated[str | None, option("FILE", "The policy, instead of the agent's own.")]
Workspace = Annotated[str | None, option("FOLDER", "Its files, if not the current folder.")]
Apply = Annotated[bool, flag("If it ends well, write its changes to the folder.")]
Wait = Annotated[bool, flag("Without a terminal, wait for answers instead of exiting 3.")]
Detach = Annotated[bool, flag("Leave it for `agentctl serve`, and print its pid.")]


@command(app)
def run(
    image: Annotated[str, argument("IMAGE", "Such as agent.yaml.")],
    goal: Annotated[str, argument("GOAL", "What the agent is to do.")] = "",
    policy: PolicyFile = None,
    workspace: Workspace = None,
    context: Context = None,
    apply: Apply = False,
    wait: Wait = False,
    detach: Detach = False,
) -> int:
    """Start an agent from an image."""
    facts = parse_pairs("--context", context)
    _check_alone(detach, apply, wait)
    with libos.Kernel(policy) as kernel:
        pid = kernel.start(image, goal, workspace=workspace, context=facts, detach=detach)
        if detach:
            return _detached(kernel, kernel.show(pid))
        tell(f"Started process {pid}.", "bold")
        return carry_on(kernel, pid, apply, wait)


@command(app)
def resume(
    pid: Pid,
    policy: PolicyFile = None,
    apply: Apply = False,
    wait: Wait = False,
    detach: Detach = False,
) -> int:
    """Carry on a process from where it stopped."""
    _check_alone(detach, apply, wait)
    with libos.Kernel(policy) as kernel:
        if detach:
            return _detached(kernel, kernel.resume_detached(pid))
        return carry_on(kernel, kernel.find(pid), apply, wait)


def _check_alone(detach: bool, apply: bool, wait: bool) -> None:
    if detach and (apply or wait):
        raise libos.BadInput(
            "--detach returns at once, so it can't go with --apply or --wait. "
            "Run `agentctl wait PID` afterwards, and then `agentctl apply PID`."
        )


def _detached(kernel: "libos.Kernel", report: "libos.Report") -> int:
    served = kernel.is_served()
    emit(fields(report) | {"served": served}, report.pid)
    if served or report.owned:
        tell(f"Process {report.pid} runs in the background.")
    else:
        tell(f"Process {report.pid} is detached, but nothing is serving this store.", "yellow")
    advice = [(f"log {report.pid} --follow", "watch it"), (f"wait {report.pid}", "wait for it")]
    advise([SERVE] * (not served and not report.owned) + advice)
    return FINE


@command(app)
def wait(pid: Pid) -> int:
    """Wait until a process stops, and exit as `run` would."""
    with libos.Kernel() as kernel:
        report = kernel.wait(pid)
        below = kernel.requests_below(report.pid)
        emit(fields(report) | {"requests_below": below}, result_text(report.result))
        return conclude(kernel, report, below, [], apply=False)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A closed terminal or a `kill` stops a run as Ctrl-C does, so that no work is lost."""
    signal.signal(number, signal.SIG_IGN)  # a terminal and its shell may each send one
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


def carry_on(kernel: "libos.Kernel", pid: str, apply: bool, wait: bool) -> int:
    from libos.cli.attendant import Attendant, has_terminal
    from libos.cli.diagnostics import Culprits, listening, mute_interrupts
    from libos.cli.progress import Progress

    mute_interrupts()
    culprits, progress, interrupted = Culprits(pid), Progress(), False
    attendant = Attendant(kernel, pid, progress) if wait or has_terminal() else None
    is_command = kernel.show(pid).command
    watch = libos.Watch(progress.text, progress.step, attendant.requests.put if attendant else None)
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_DFL:  # as it is not under nohup
            signal.signal(number, _interrupt)
    if is_command:  # which has the terminal to itself
        asks = partial(progress.beside_command, watch.request)
        watch = libos.Watch(None, progress.refusal, asks, progress.hidden, terminal=True)
    try:
        with attendant or nullcontext(), listening(partial(progress.event, pid), routine=False):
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
    below = kernel.requests_below(pid)
    more = {"applied": applied, "conflicts": conflict.paths if conflict else []}
    emit(fields(report) | more | {"requests_below": below}, text)
    if applied:
        tell(applied_text(applied, "Applied"))
    status = conclude(kernel, report, below, [] if is_command else culprits.lines, apply)
    if conflict:
        tell(f"Error: {conflict}", "red")
        return FAILED
    return INTERRUPTED if interrupted and report.state == "ready" else status
