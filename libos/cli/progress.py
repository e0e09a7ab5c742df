"""A running process's steps and its model's words, on stderr as they happen."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import libos
from libos.cli.output import tell
from libos.cli.rendering import action, brief

_UNEVENTFUL = ("now", "random", "catalog")


class Progress:
    def __init__(self) -> None:
        self.last_reply = ""
        self._reply: list[str] = []
        self._lock = threading.RLock()
        self._held: list[tuple[str, str]] | None = None
        self._mid_line = False

    def text(self, piece: str) -> None:
        with self._lock:
            self._reply.append(piece)
            self._show(piece)

    def step(self, step: "libos.StepReport") -> None:
        if step.op == "model":
            with self._lock:
                self.last_reply, self._reply = "".join(self._reply), []
        # Code that reads a whole folder would bury all else. `log` has those reads.
        quiet = step.op in _UNEVENTFUL or (step.parent and step.op == "fs.read")
        if quiet and step.outcome == "ok":
            return
        line = f"{step.step:>5}  {step.outcome:<6}  {brief(action(step.op, step.target))}"
        if step.error:
            self.line(f"{line}: {brief(step.error, 400)}", "yellow")
        else:
            self.line(line, "dim")

    def line(self, text: str, style: str = "") -> None:
        with self._lock:
            self.end_line()
            self._show(f"{text}\n", style)

    def end_line(self) -> None:
        with self._lock:
            if self._mid_line:
                self._show("\n")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Other calls go on while a person decides, but nothing comes between action and prompt."""
        held: list[tuple[str, str]] = []
        with self._lock:
            self.end_line()
            self._held = held
        try:
            yield
        finally:
            with self._lock:
                self._held = None
                for text, style in held:
                    tell(text, style, end="")

    def _show(self, text: str, style: str = "") -> None:
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        if self._held is None:
            tell(text, style, end="")
        else:
            self._held.append((text, style))
