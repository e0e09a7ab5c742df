"""Saying where a process has got to, and what to type next."""

import libos
from libos.cli.commands import FAILED, FINE, WAITING
from libos.cli.output import table, tell
from libos.cli.rendering import local_time, one_line, request_text
from libos.console.phrases import some

SHOWN_REQUESTS = 20
SERVE = ("serve", "run detached processes; nothing is serving this store now")
_PAUSES = {
    "operator": "by an operator",
    "supervisor": "by a supervisor",
    "tree": "with one of its ancestors",
    "fork": "as every new fork is",
    "divergence": "because it diverged from its record",
    "restore": "because the store was restored from a backup",
    "fault": "because it could not be loaded",
    "loop": "because it repeats itself",
}


def why_paused(report: "libos.Report") -> str | None:
    return report.paused and _PAUSES.get(report.paused, f"for this reason: {report.paused}")


def awaited(report: "libos.Report", below: list["libos.Request"]) -> str:
    from libos.kernel import reports

    parts = ["a person"] * bool(report.requests) + reports.awaited(report.waits_for)
    until = f" (a timer runs out at {local_time(report.wake)})" if report.wake else ""
    behind = ", and a process below it waits for a person" if below and not report.requests else ""
    return " and ".join(parts) + until + behind if parts else ""


def requests_text(requests: list["libos.Request"], advice: bool = True) -> list[str]:
    shown = [request_text(it) + f"\n{it.advice}" * advice for it in requests[:SHOWN_REQUESTS]]
    more = len(requests) - len(shown)
    return shown + [f"{more:,} more requests. `agentctl approvals` lists them."] * bool(more)


def advise(advice: list[tuple[str, str]]) -> None:
    if advice:
        tell(table((f"  agentctl {line}", f"# {why}") for line, why in advice))


def advise_going_on(kernel: "libos.Kernel", pid: str) -> None:
    """After an answer or a message, unless the process will go on by itself."""
    if top := kernel.stranded(pid):
        tell(f"  agentctl resume {top}  # carry on")


def conclude(
    kernel: "libos.Kernel",
    report: "libos.Report",
    below: list["libos.Request"],
    culprits: list[str],
    apply: bool,
) -> int:
    """`below` are the requests of its descendants. Returns the exit status."""
    pid, state = report.pid, report.state
    who = f"Process {pid} ({one_line(report.name)})"
    go_on = f"resume {pid}" + " --apply" * apply
    steps = (f"log {pid}", "see its steps")
    for text in requests_text([*([] if report.error else report.requests), *below]):
        tell(f"{text}\n")
    if state == "done":
        tell(f"{who} is done, after {some(report.steps, 'step')}.", "green")
        status, advice = FINE, [steps]
        if below:
            tell("A process below it waits for a person.", "yellow")
            status, advice = WAITING, [steps, (go_on, "carry those on after answering")]
    elif state == "running":
        tell(f"{who} is running elsewhere.")
        status, advice = FINE, [(f"wait {pid}", "wait for it")]
    elif state == "killed":
        tell(f"{who} has ended. {report.error}", "red")
        status, advice = FAILED, [steps, (f"fork {pid}", "start another from where it was")]
    elif report.paused == "loop":
        tell(f"{who} is paused. {report.error}", "yellow")
        status, advice = WAITING, [steps]
    elif report.error:
        verb = "failed" if state == "failed" else f"is paused, {why_paused(report)}"
        tell("\n".join([f"{who} {verb}: {report.error}", *culprits]), "red")
        status, advice = FAILED, [steps, (go_on, "carry on, once the cause is mended")]
    else:
        status, advice = WAITING, _unfinished(kernel, report, below, who, go_on)
    if not report.image:  # only the application that attached it can run it
        advice = [each for each in advice if each[0] != go_on]
    if report.command and state == "failed":  # which would end in the same way again
        advice = [steps]
    if report.children:
        advice += [("ps --tree --all", "see its children")]
    if report.changed or report.asides:
        advice += [(f"diff {pid}", "see the files that it changed")]
    if report.changed:
        advice += [(f"apply {pid}", "write them to the folder")]
    if report.asides:
        advice += [(f"apply {pid} --permitted", "take what is permitted of those set aside")]
    advise(advice)
    return status


def _unfinished(
    kernel: "libos.Kernel",
    report: "libos.Report",
    below: list["libos.Request"],
    who: str,
    go_on: str,
) -> list[tuple[str, str]]:
    if report.state == "paused":
        tell(f"{who} is paused, {why_paused(report)}.", "yellow")
        return [(go_on, "carry on")]
    waits = awaited(report, below)
    tell(f"{who} waits for {waits}." if waits else f"{who} is not running.", "yellow")
    advice = [(f"send {report.pid} VALUE", "send it a message")] * ("mail" in report.waits_for)
    if report.detached and kernel.is_served():
        return [*advice, (f"wait {report.pid}", "wait for it; a server will carry it on")]
    advice += [(go_on, "carry on" + " after answering" * bool(report.requests or below))]
    return advice + [SERVE] * (report.detached and not report.requests)
