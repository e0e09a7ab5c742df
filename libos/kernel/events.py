"""What starts, waits and ends, as lines at level INFO of the logger "libos.processes"."""

import logging

from libos.kernel.approvals import Request
from libos.kernel.journal import Journal
from libos.kernel.reports import awaited, waits_for
from libos.kernel.run import Run
from libos.kernel.state import State

log = logging.getLogger("libos.processes")


def _say(pid: str, name: str, what: str, routine: bool = False) -> None:
    """`routine` marks eviction and waking, which change nothing for the process."""
    log.info("%s (%s) %s", pid, name, what, extra={"pid": pid, "routine": routine})


def began(run: Run) -> None:
    _say(run.pid, run.spec["name"], "started." if run.epoch == 1 else "goes on.", run.epoch > 1)


def asked(request: Request) -> None:
    _say(request.pid, request.name, f"waits for a person. {request.advice}")


def left(journal: Journal, state: State) -> None:
    """Its owner has let go of it."""
    if not log.isEnabledFor(logging.INFO):
        return
    with journal.store.lock:
        what, ending = state.state, state.ending
        waits = ["a person"] * bool(state.requests) + awaited(waits_for(state))
    why = ending and what != "done" and journal.read(state.records.read, ending)[1].get("error")
    if what == "waiting" and waits:
        _say(state.pid, state.spec["name"], f"waits for {' and '.join(waits)}.", routine=True)
    elif what in ("ready", "waiting", "running"):
        _say(state.pid, state.spec["name"], "is left to be taken up again.", routine=True)
    else:
        verb = {"failed": "failed", "killed": "was killed"}.get(what, f"is {what}")
        _say(state.pid, state.spec["name"], f"{verb}: {why}" if why else f"{verb}.")
