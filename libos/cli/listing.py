"""`ps` and `top`."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import libos
from libos.cli import output
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, table, tell
from libos.cli.parameters import flag, option
from libos.cli.rendering import local_time

if TYPE_CHECKING:
    from libos.kernel.listing import Activity
    from libos.kernel.reports import Summary

PS_ROWS = 100
TOP_ROWS = 20  # when not at a terminal
TOP_SECONDS = 1.0
TREE_INDENTS = 32  # a chain of forks has no bound
_HEADER = ("PID", "STATE", "STEPS", "STARTED", "PARENT", "NAME")


@command(app)
def ps(
    all: Annotated[bool, flag("Also those that have ended.", "-a")] = False,
    tree: Annotated[bool, flag("Put each under its parent.")] = False,
    state: Annotated[str | None, option("STATE", "Only those in this state.")] = None,
    limit: Annotated[int | None, option("N", "Only the newest N; 0 for no limit.", min=0)] = None,
) -> None:
    """List processes, oldest first."""
    if limit is None and not is_json():
        limit = PS_ROWS
    with libos.Kernel() as kernel:
        listed = kernel.newest(limit or None, all, state and state.lower(), ancestors=tree)
    found = listed.processes
    if is_json():
        emit(found)
    elif found:
        placed = _branches(found) if tree else ((each, "") for each in found)
        emit(None, table([_HEADER, *(_row(each, indent) for each, indent in placed)]))
    elif state:
        tell(f"No process is {state}.")
    else:
        tell("No processes." if all else "No unfinished processes. --all lists ended ones too.")
    if listed.more:
        tell(f"{listed.more:,} more, all older. --limit 0 lists them, and --state STATE fewer.")


def _row(it: "Summary", indent: str = "") -> tuple[object, ...]:
    return it.pid, it.state, it.steps, local_time(it.started), it.parent, indent + it.name


def _branches(found: list["Summary"]) -> Iterator[tuple["Summary", str]]:
    below = defaultdict(list)
    for each in found:
        below[each.parent].append(each)
    pending = [(each, "", "") for each in reversed(below[None])]
    while pending:
        each, stem, twig = pending.pop()
        yield each, stem + twig
        stem = (stem + {"": "", "├─ ": "│  ", "└─ ": "   "}[twig])[: 3 * TREE_INDENTS]
        children = below[each.pid]
        pending += [(it, stem, "└─ " if it is children[-1] else "├─ ") for it in reversed(children)]


@command(app)
def top() -> None:
    """Watch what is running. Prints one frame when not at a terminal."""
    with libos.Kernel() as kernel:
        if is_json() or not os.isatty(1):
            activity = kernel.activity(TOP_ROWS)
            return emit(activity, _frame(activity))
        output.verbatim("\x1b[?1049h\x1b[?7l")  # a screen of its own, on which no line wraps
        try:
            while True:
                lines = os.get_terminal_size(1).lines or 24
                frame = _frame(kernel.activity(max(lines - 5, 1)))
                output.verbatim(f"\x1b[H\x1b[J{frame}")
                time.sleep(TOP_SECONDS)
        except KeyboardInterrupt:
            return None
        finally:
            output.verbatim("\x1b[?7h\x1b[?1049l")


def _frame(activity: "Activity") -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in activity.states.items())
    served = "A server is running" if activity.served else "No server is running"
    lines = [
        f"Processes: {counts or 'none'}",
        f"Requests for a person: {activity.requests:,}. {served}.",
    ]
    rows = [*map(_row, activity.processes)]
    return "\n".join([*lines, "", table([_HEADER, *rows])] if rows else lines)
