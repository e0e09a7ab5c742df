"""A progress bar on stderr, for a terminal alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """It appears once there is work left to show, and goes at the end."""
    shown: list[Any] = []
    terminal = os.isatty(2)

    def progress(done: int, total: int) -> None:
        if terminal and not shown and done < total:
            from rich.console import Console
            from rich.progress import Progress

            display = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            shown.extend([display, display.add_task(title, total=total)])
        if shown:
            shown[0].update(shown[1], completed=done, total=total)

    with ExitStack() as stack:
        yield progress
