"""The only way to the terminal. Answers go to stdout; progress, advice and errors to stderr."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from libos.cli.rendering import harmless, one_line, to_json

_STDERR = 2
_stdout = 1
_json = False


def prepare() -> None:
    # If a standard stream is closed, a file of the store would get its number, and our text.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(spare)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # keeps an agent's prints in order with ours


def switch_to_json() -> None:
    """Whatever an agent's code or its subprocesses print now lands on stderr."""
    global _stdout, _json
    if not _json:
        _stdout, _json = os.dup(1), True
        os.dup2(_STDERR, 1)


def switch_back() -> None:
    global _json
    os.dup2(_stdout, 1)
    _json = False


def is_json() -> bool:
    return _json


def is_one_stream() -> bool:
    return os.path.sameopenfile(_stdout, _STDERR)


def emit(value: Any, text: str = "") -> None:
    """A command's answer: `value` with --json, and otherwise `text`."""
    if _json:
        verbatim(to_json(value) + "\n")
    elif text:
        verbatim(harmless(text).removesuffix("\n") + "\n")


def verbatim(text: str) -> None:
    """Only for text that no agent has had a say in, or that is escaped already."""
    _write(_stdout, text)


def tell(text: str, style: str = "", end: str = "\n") -> None:
    text = harmless(text)
    if style and os.isatty(_STDERR) and not os.environ.get("NO_COLOR"):
        from rich.style import Style

        text = Style.parse(style).render(text)
    with suppress(OSError):  # an agent must not fail because nobody is reading its progress
        _write(_STDERR, text + end)


def new_line() -> None:
    with suppress(OSError):
        _write(_STDERR, "\r\n" if os.isatty(_STDERR) else "\n")


def _write(descriptor: int, text: str) -> None:
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(text.encode())


def table(rows: Iterable[Sequence[object]]) -> str:
    """A line per row, with no cell cut or folded, so that grep works and an id can be copied."""
    from rich.cells import cell_len

    cells = [[one_line("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )
