"""Stepping through a replay. Commands come from stdin, a line each."""

import os
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import libos
from libos.cli.arguments import parse_json
from libos.cli.output import emit, table, tell
from libos.cli.rendering import action, exact, one_line, step_row

if TYPE_CHECKING:
    from libos.kernel.replay import Replayed
    from libos.kernel.stepping import Stop

HELP = table(
    [
        ("next", "go to the next step, as Enter does"),
        ("continue [BREAK]", "go to the next breakpoint, or to this one"),
        ("show", "the whole action and its result"),
        ("files [PATH]", "the changes through this step, or one file as it was"),
        ("where", "the place in the program's own code"),
        ("fork [JSON]", "fork here, with this result if one is given"),
        ("quit", "leave"),
    ]
)
_WORDS = ("next", "continue", "show", "files", "where", "quit")
_SHORT = {word[0]: word for word in _WORDS} | {"": "next"}


def step_through(
    stops: "Generator[Stop, None, Replayed]", breaks: list[str], at_once: bool
) -> "Replayed | None":
    """None if the person left before its end."""
    stopped = False
    until: list[str] | None = None if at_once else breaks  # None for the very next step
    try:
        while True:
            try:
                stop = next(stops)
            except StopIteration as end:
                if breaks and not stopped:
                    tell("No step matched a breakpoint.", "yellow")
                return end.value  # type: ignore[no-any-return]
            if until is None or stop.matches(*until):
                stopped, until = True, _attend(stop, breaks)
    except EOFError:
        return None
    finally:
        stops.close()


def _attend(stop: "Stop", breaks: list[str]) -> list[str] | None:
    steps = (stop.step, *stop.inner)
    emit({"step": stop.step, "inner": stop.inner}, table(map(step_row, steps)))
    while True:
        if os.isatty(0):
            tell(f"(step {stop.step.step}) ", "bold", end="")
        line = sys.stdin.buffer.readline().decode(errors="replace")
        word, _, rest = line.strip().partition(" ")
        word, rest = _SHORT.get(word.lower(), word.lower()), rest.strip()
        if not line or word == "quit":
            raise EOFError
        if word in ("next", "continue"):
            return None if word == "next" else [rest] if rest else breaks
        try:
            _COMMANDS.get(word, _help)(stop, rest)
        except (libos.BadInput, libos.Denied, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            tell(one_line(str(error)), "red")


def _help(*_: object) -> None:
    tell(HELP)


def _show(stop: "Stop", rest: str) -> None:
    lines = []
    for step in (stop.step, *stop.inner):
        lines.append(f"{step.step} {action(step.op, step.target)}")
        lines += [f"  {exact(name)}: {exact(value)}" for name, value in step.args.items()]
        what = "invented result" if step.replaced else "result"
        lines += [f"  {what}: {exact(step.result)}"] if step.outcome == "ok" else []
        lines += [f"  {step.outcome}: {exact(step.error)}"] if step.error else []
    emit(stop.step, "\n".join(lines))


def _files(stop: "Stop", path: str) -> None:
    if path:
        data = stop.read(path)
        lines = data.decode(errors="backslashreplace").removesuffix("\n").split("\n")
        return emit({"path": path, "data": data}, "\n".join(f"  | {line}" for line in lines))
    rows = [(change.kind, change.path) for change in stop.changes()]
    return emit({"changes": rows}, table(rows) if rows else "No file has changed yet.")


def _where(stop: "Stop", rest: str) -> None:
    rows = [(f"{it.file}:{it.line}", it.function, it.text) for it in stop.where]
    emit({"where": [it._asdict() for it in stop.where]}, table(rows))


def _fork(stop: "Stop", result: str) -> None:
    pid = stop.fork(**({"result": parse_json("fork", result)} if result else {}))
    emit({"pid": pid}, f"Forked {pid}, which is paused. `agentctl resume {pid}` carries it on.")


_COMMANDS: dict[str, Callable[["Stop", str], None]]
_COMMANDS = {"show": _show, "files": _files, "where": _where, "fork": _fork}
