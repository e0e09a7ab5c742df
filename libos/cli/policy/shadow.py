"""What shadow mode has recorded."""

import time
from typing import Annotated

import libos
from libos.cli.commands import command
from libos.cli.output import emit, table
from libos.cli.parameters import option
from libos.cli.policy.group import policy
from libos.cli.rendering import one_line

SHOWN = 3  # steps in a row of the table


@command(policy)
def shadow(
    since: Annotated[str | None, option("TIME", "Such as 2030-01-31, or 2h ago: 2h.")] = None,
) -> None:
    """Count, by rule, the steps of all runs whose verdict shadow mode would have changed."""
    from libos.kernel.questions.search import moment
    from libos.kernel.shadows import shadowed

    start = moment("since", since, time.time(), 0)
    with libos.Kernel() as kernel:
        found = shadowed(kernel, start)
    rows = []
    for it in found:
        latest = " ".join(f"{pid}@{step}" for pid, step in it.steps[:SHOWN])
        counts = len(it.steps), len({pid for pid, _ in it.steps})
        rows.append((one_line(it.rule or "(default)"), it.was, it.now, *map(str, counts), latest))
    header = ("RULE", "WAS", "WOULD BE", "STEPS", "PROCESSES", "LATEST")
    emit(found, table([header, *rows]) if rows else "Shadow mode has recorded no other verdict.")
