"""A running process's steps and its model's words, on stderr as they happen."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import libos
from libos.cli.output import new_line, tell
from libos.cli.rendering import action, brief, one_line, request_text

_UNEVENTFUL = ("now", "random", "catalog")
_NAMED = 20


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

    def event(self, own: str, text: str, pid: str | None, style: str) -> None:
        """Of a process other than the one that is being run, or a warning."""
        if pid != own:
            self.line(f"{'':>5}  {brief(text, 400)}", style)

    def refusal(self, step: "libos.StepReport") -> None:
        """Beside a command's own output, only what the command can't be trusted to mention."""
        if step.parent and step.outcome in ("denied", "rejected"):
            self._beside(f"libos refused {brief(action(step.op, step.target))}: {step.error}")
        elif step.op == "exec" and isinstance(step.result, dict):
            for note in step.result["notes"]:
                if " was not kept: " in note:
                    self.line(one_line(note), "yellow")

    def hidden(self, paths: list[str]) -> None:
        more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
        self.line(f"Hidden from it: {one_line(', '.join(paths[:_NAMED]))}{more}.", "dim")

    def beside_command(
        self, ask: Callable[["libos.Request"], None] | None, request: "libos.Request"
    ) -> None:
        """While a command runs it reads the terminal, so its requests are answered elsewhere."""
        if request.op == "net":
            self._beside(f"{request_text(request)}\nIn another terminal: {request.advice}")
        elif ask:
            ask(request)

    def _beside(self, text: str) -> None:
        with self._lock:
            for line in text.split("\n"):  # the terminal may be in raw mode
                tell(line, "yellow", end="")
                new_line()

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
