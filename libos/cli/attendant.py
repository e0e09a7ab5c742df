"""Puts a running process's requests to the person at the terminal, one at a time.

It has a thread of its own, so that the process's other calls go on meanwhile.
"""

import os
import queue
import select
import signal
import termios
import threading

import libos
from libos.cli.arguments import parse_json
from libos.cli.output import tell
from libos.cli.progress import Progress
from libos.cli.rendering import action, brief, one_line, request_text

_POLL_SECONDS = 0.1


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


class _Moot(Exception):
    """The request was answered elsewhere or withdrawn, or the run is over."""


class Attendant:
    def __init__(self, kernel: "libos.Kernel", pid: str, progress: Progress) -> None:
        self.requests: queue.SimpleQueue[libos.Request | None] = queue.SimpleQueue()
        self._kernel, self._pid, self._progress = kernel, pid, progress
        self._seen: set[str] = set()
        self._notice = ""
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._error: Exception | None = None

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self.requests.put(None)
        self._thread.join()
        if self._error:
            raise self._error

    def _attend(self) -> None:
        try:
            while request := self._next():
                if has_terminal() and not request.needs:  # which are for others to answer
                    with self._progress.held():
                        self._put(request)
                else:
                    self._progress.line(f"{request_text(request)}\n{request.advice}")
        except Exception as error:
            self._error = None if isinstance(error, EOFError) else error
            if not self._over.is_set():
                # Nobody will answer, so stop as Ctrl-C does, which leaves the process resumable.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _next(self) -> "libos.Request | None":
        while not self._over.is_set():
            try:
                request = self.requests.get(timeout=5 * _POLL_SECONDS)
            except queue.Empty:
                self._look()
                continue
            if request is None:
                break
            if request.id not in self._seen:
                self._seen.add(request.id)
                return request
        return None

    def _look(self) -> None:
        """Descendants that are evicted, or that a server runs, announce nothing here."""
        report, pid = self._kernel.show(self._pid), self._pid
        for request in self._kernel.requests_below(pid):
            self.requests.put(request)
        notice = ""
        if report.state == "paused":
            why = f"{one_line(report.error)}\n" if report.error else ""
            notice = f"{why}Paused. `agentctl resume {pid}` in another terminal carries it on"
        elif "mail" in report.waits_for and not report.children:
            notice = f"Waiting for a message. `agentctl send {pid} VALUE` sends one"
        if notice and notice != self._notice:
            self._progress.line(f"{notice}, and Ctrl-C leaves it.", "yellow")
        self._notice = notice

    def _put(self, request: "libos.Request") -> None:
        if not self._is_open(request):
            return
        termios.tcflush(0, termios.TCIFLUSH)  # what was typed before this was shown is no answer
        tell(f"\n{request_text(request)}")
        while self._is_open(request):
            try:
                self._ask(request)
                return
            except libos.BadInput as error:
                tell(str(error), "red")
            except _Moot:
                return

    def _ask(self, request: "libos.Request") -> None:
        kernel, id = self._kernel, request.id
        if request.kind == "question":
            kernel.answer(id, self._read(request, "Your answer:"))
        elif request.kind == "approval":
            what = brief(action(request.op, request.target), 60)
            words = ("yes", "no", *["remember"] * bool(request.remember))
            if (word := self._choose(request, f"Approve {what}?", *words)) == "no":
                kernel.reject(id)
            else:
                kernel.approve(id, remember=word == "remember")
        else:
            outcome = self._choose(request, "What became of it?", "done", "retry", "failed")
            if outcome == "done":
                text = self._read(request, "Its result as JSON, or nothing:") or "null"
                kernel.resolve(id, "done", parse_json("The result", text))
            else:
                kernel.resolve(id, "retry" if outcome == "retry" else "failed")

    def _choose(self, request: "libos.Request", question: str, *words: str) -> str:
        """There is no default: a stray Enter decides nothing."""
        while True:
            typed = self._read(request, f"{question} [{'/'.join(words)}]").lower()
            for word in words:
                if typed in (word, word[0]):
                    return word

    def _read(self, request: "libos.Request", prompt: str) -> str:
        tell(f"{prompt} ", "bold", end="")
        while not select.select([0], [], [], _POLL_SECONDS)[0]:
            if not self._is_open(request):
                still_waits = self._waits(request)
                tell("" if still_waits else "\nIt was answered elsewhere, or withdrawn.")
                raise _Moot
        line = os.read(0, 65536)
        if not line.endswith(b"\n"):
            tell("")
            raise EOFError
        return line.decode(errors="replace").strip()

    def _is_open(self, request: "libos.Request") -> bool:
        return not self._over.is_set() and self._waits(request)

    def _waits(self, request: "libos.Request") -> bool:
        return any(each.id == request.id for each in self._kernel.approvals(request.pid))
