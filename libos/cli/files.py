"""A process's branch of its workspace."""

from typing import Annotated

import typer

import libos
from libos.cli.arguments import Pid
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, tell
from libos.cli.rendering import one_line


@command(app)
def diff(pid: Pid) -> None:
    """Show the changes that `apply` would write."""
    with libos.Kernel() as kernel:
        patches = [(change, kernel.patch(change)) for change in kernel.diff(pid)]
    note = "[ignored by git: applied only with --ignored]\n"
    emit(
        [{"path": c.path, "kind": c.kind, "ignored": c.ignored, "patch": p} for c, p in patches],
        "".join(note * change.ignored + patch for change, patch in patches),
    )
    if not patches and not is_json():
        tell("No changes.")


@command(app)
def apply(
    pid: Pid,
    ignored: Annotated[
        bool, typer.Option("--ignored", help="Also write paths that git ignores.")
    ] = False,
) -> None:
    """Write a process's changes to its folder, all or none."""
    with libos.Kernel() as kernel:
        written = kernel.apply(pid, ignored)
        report = kernel.show(pid)
        left = [change.path for change in kernel.diff(pid) if change.ignored]
    lines = [f"Applied {one_line(path)}" for path in written] or ["Nothing was applied."]
    emit({"pid": report.pid, "applied": written, "ignored": left}, "\n".join(lines))
    if left:
        tell(f"  agentctl apply {report.pid} --ignored  # also the {len(left)} that git ignores")


@command(app)
def discard(pid: Pid) -> None:
    """Drop a process's changes."""
    with libos.Kernel() as kernel:
        kernel.discard(pid)
        pid = kernel.show(pid).pid
    emit({"pid": pid}, f"Discarded the changes of {pid}.")
