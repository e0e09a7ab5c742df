"""A process's branch of its workspace."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import libos
from libos.cli.arguments import Pid
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, tell
from libos.cli.parameters import argument, flag
from libos.cli.rendering import applied_text, one_line

if TYPE_CHECKING:
    from libos.memory.changes import Change

_RUN_BY_GIT = re.compile(r"/hooks/.*(?<!\.sample)$|/config[^/]*$", re.IGNORECASE)


@command(app)
def diff(
    pid: Pid,
    other: Annotated[
        str | None, argument("OTHER", "Compare with this. PID@STEP works too.")
    ] = None,
    everything: Annotated[
        bool, flag("Also show git's own files and ignored ones in full.", "--all")
    ] = False,
) -> None:
    """Show the changes that `apply` would write, and those set aside."""
    with libos.Kernel() as kernel:
        rows = _rows(kernel, kernel.diff(pid, other), None, everything)
        text = _text(rows)
        if other is None and ("@" not in pid or pid in (p.name for p in kernel.ps(all=True))):
            asides = {aside.step: aside for aside in kernel.show(pid).asides}
            for step, changes in kernel.diff_aside(pid).items():
                rows += (more := _rows(kernel, changes, asides[step], everything))
                text += (
                    f"[set aside at step {step}: {one_line(asides[step].reason)}]\n{_text(more)}"
                )
    emit(rows, text)
    if not rows and not is_json():
        tell("No changes.")


def _rows(
    kernel: "libos.Kernel", changes: list["Change"], aside: Any, everything: bool
) -> list[dict[str, Any]]:
    held = set(aside.held if aside else ())
    return [
        {"path": change.path, "kind": change.kind, "ignored": change.ignored, "git": change.git}
        | {"aside": aside and aside.step, "permitted": change.path not in held}
        | {"patch": kernel.patch(change) if everything or not _is_bulk(change, held) else None}
        for change in changes
    ]


def _is_bulk(change: "Change", held: set[str]) -> bool:
    """What is counted and not shown: one install or commit can change thousands of these."""
    return change.path not in held and (
        change.ignored or (change.git and not _RUN_BY_GIT.search(change.path))
    )


def _text(rows: list[dict[str, Any]]) -> str:
    text = "".join(
        "[not permitted: never applied]\n" * (not row["permitted"])
        + "[ignored by git: applied only with --ignored]\n" * row["ignored"]
        + row["patch"]
        for row in rows
        if row["patch"]
    )
    bulk = Counter((row["path"].split("/")[0], row["ignored"]) for row in rows if not row["patch"])
    for (top, ignored), count in bulk.items():
        what = "ignored by git: applied only with --ignored" if ignored else "git's own data"
        text += f"[{count} changed in {one_line(top)}, {what}. --all shows them]\n"
    return text


@command(app)
def apply(
    pid: Pid,
    ignored: Annotated[bool, flag("Also write paths that git ignores.")] = False,
    permitted: Annotated[bool, flag("Also take what is permitted of changes set aside.")] = False,
    undo: Annotated[bool, flag("Take back its latest apply.")] = False,
) -> None:
    """Write a process's changes to its folder, all or none."""
    if undo and (ignored or permitted):
        raise libos.BadInput("--undo takes back a whole apply, so it goes with no other option.")
    with libos.Kernel() as kernel:
        aside = kernel.diff_aside(pid).values() if permitted else ()
        written = kernel.undo(pid) if undo else kernel.apply(pid, ignored, permitted)
        report = kernel.show(pid)
        left = [change.path for change in kernel.diff(pid) if change.ignored]
    if undo:
        return emit({"pid": report.pid, "undone": written}, applied_text(written, "Restored"))
    omitted = sorted({change.path for changes in aside for change in changes} - {*written, *left})
    lines = [applied_text(written, "Applied") or "Nothing was applied."]
    lines += [f"Left out {one_line(path)}" for path in omitted]
    value = {"pid": report.pid, "applied": written, "ignored": left, "left_out": omitted}
    emit(value, "\n".join(lines))
    if left:
        tell(f"  agentctl apply {report.pid} --ignored  # also the {len(left)} that git ignores")
    if report.asides:
        tell(f"  agentctl apply {report.pid} --permitted  # also what may be of those set aside")


@command(app)
def discard(pid: Pid) -> None:
    """Drop a process's changes."""
    with libos.Kernel() as kernel:
        kernel.discard(pid)
        pid = kernel.show(pid).pid
    emit({"pid": pid}, f"Discarded the changes of {pid}.")


@command(app)
def gc() -> None:
    """Free the files and cached layers that no record refers to."""
    with libos.Kernel() as kernel:
        freed = kernel.gc()
    emit(freed._asdict(), f"Freed {freed.bytes / 2**20:.1f} MiB, with {freed.blobs} stored files.")
