"""An investigator's questions. None of them appends a record."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

import libos
from libos.cli.arguments import parse_pairs
from libos.cli.commands import app, command
from libos.cli.output import emit, table, tell
from libos.cli.rendering import local_time, step_row

if TYPE_CHECKING:
    from libos.kernel.questions.search import Hit


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@contextmanager
def asking() -> Iterator["libos.Kernel"]:
    """A kernel that shows a bar while a question waits for the index."""
    with libos.Kernel() as kernel, ExitStack() as stack:
        bars: list[Any] = []

        def progress(done: int, total: int) -> None:
            if not bars and done < total and os.isatty(2):
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
                bars.extend([bar, bar.add_task("Indexing new records", total=total)])
            if bars:
                bars[0].update(bars[1], completed=done)

        kernel.progress = progress
        yield kernel


def hits_text(hits: Iterable["Hit"]) -> str:
    header = ("TIME", "PID", "NAME", "STEP", "VERDICT", "OUTCOME", "RULES", "ACTION")
    rows = [(local_time(it.step.time), it.pid, it.name, *step_row(it.step)) for it in hits]
    return table([header, *rows]) if rows else ""


@command(app)
def search(
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="Words in an argument or a result.")
    ] = None,
    op: Annotated[str | None, _text("OP", "Such as tool or fs.read.")] = None,
    target: Annotated[str | None, _text("PATTERN", "In which * stands for any text.")] = None,
    verdict: Annotated[str | None, _text("WORD", "permit, defer or deny.")] = None,
    rule: Annotated[str | None, _text("ID", "A rule that decided, or would have.")] = None,
    label: Annotated[str | None, _text("NAME", "A label that it had or took.")] = None,
    context: Annotated[list[str] | None, _text("K=V", "A fact about the run.")] = None,
    pid: Annotated[str | None, _text("ID", "Only this process.")] = None,
    since: Annotated[str | None, _text("TIME", "Such as 2030-01-31T09:00, or 2h ago: 2h.")] = None,
    until: Annotated[str | None, _text("TIME", "Likewise.")] = None,
    limit: Annotated[int, _text("N", "How many steps.")] = 50,
    before: Annotated[int | None, _text("N", "Where the page before left off.")] = None,
) -> None:
    """Find steps in any run, latest first."""
    given = locals() | {"context": parse_pairs("--context", context)}
    with asking() as kernel:
        found = kernel.search(**given)
    emit(found, hits_text(found.hits) or "No step matches.")
    if found.before:
        tell(f"There are more. Add --before {found.before} for the next page.")
