"""`agentctl memory`: reading the objects that agents keep."""

from typing import TYPE_CHECKING, Annotated

import libos
from libos.cli.commands import command, group
from libos.cli.output import emit, table, tell
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import brief, local_time, result_text

if TYPE_CHECKING:
    from libos.memory.objects import Page

memory = group("memory", "Read Object Memory.")

Prefix = Annotated[str, argument("PREFIX", "NAMESPACE/, or more of a key.")]
As = Annotated[
    str | None,
    option("PID", "See as this process or fork does, bare keys too.", "--pid"),
]
After = Annotated[str | None, option("NEXT", "Where the last page ended.")]
Limit = Annotated[int, option("N", "Entries in a page.")]


@command(memory)
def list(prefix: Prefix = "", pid: As = None, after: After = None, limit: Limit = 100) -> None:
    """List objects, in the order of their keys."""
    with libos.Kernel() as kernel:
        _show(kernel.memory_list(prefix, pid=pid, after=after, limit=limit))


@command(memory)
def get(
    key: Annotated[str, argument("KEY")],
    version: Annotated[int | None, option("N", "If not the latest.")] = None,
    history: Annotated[bool, flag("List its versions.")] = False,
    pid: As = None,
    after: After = None,
    limit: Limit = 100,
) -> None:
    """Print an object's value, or its history."""
    with libos.Kernel() as kernel:
        if history:
            return _show(kernel.memory_history(key, pid=pid, after=after, limit=limit))
        found = kernel.memory_get(key, version, pid=pid)
    if found is None:
        which = "" if version is None else f" with a value at version {version}"
        raise libos.BadInput(f"There is no object {key!r}{which}. See `agentctl memory list`.")
    emit(found, result_text(found.value))


@command(memory)
def search(
    query: Annotated[str, argument("WORDS")],
    prefix: Prefix = "",
    pid: As = None,
    after: After = None,
    limit: Limit = 20,
) -> None:
    """List the objects that have all these words, newest first."""
    with libos.Kernel() as kernel:
        _show(kernel.memory_search(query, prefix, pid=pid, after=after, limit=limit))


def _show(page: "Page") -> None:
    rows = [
        (it.key, it.version, it.pid, it.step, local_time(it.time), note)
        for it in page.entries
        for note in ["deleted" if it.deleted else brief(it.value or "")]
    ]
    header = ("KEY", "VERSION", "PID", "STEP", "WRITTEN", "NOTE")
    emit(page._asdict(), table([header, *rows]) if rows else "No objects.")
    if page.next:
        tell(f"There are more, with --after {page.next!r}.")
