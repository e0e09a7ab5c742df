"""Run one command in a sandbox until it ends, passes a limit or is stopped."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from libos.errors import SandboxError
from libos.limits import MIB
from libos.sandbox.container.bubblewrap import Vacant
from libos.sandbox.container.running import KILLED, Running
from libos.sandbox.container.spec import Ended, Limits, Spec
from libos.sandbox.container.streams import Streams
from libos.sandbox.container.usage import Usage

POLL_SECONDS = 0.04


class Ready:
    """All that can be set up before a command is known. It serves one, until `stack` closes."""

    def __init__(self, spec: Spec, stack: ExitStack) -> None:
        with _setting_up():
            self.folders = [f"{spec.scratch}/home", f"{spec.scratch}/tmp"]
            for folder in self.folders:
                os.mkdir(folder)
            self.streams = Streams(spec, stack)
            self._vacant = None if spec.sandbox.image else Vacant(spec, self.streams, stack)

    def fits(self, spec: Spec) -> bool:
        return self._vacant is not None and not spec.sandbox.image and self._vacant.fits(spec)

    def start(self, spec: Spec, stack: ExitStack) -> Running:
        self.streams.serve(spec)
        if self._vacant:
            return self._vacant.start(spec, stack)
        from libos.sandbox.container import oci

        return oci.start(spec, self.streams, stack)


class Command:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._running: Running | None = None
        self._limit: str | None = None
        self._pauses = 0
        self._spent = 0.0
        self._mark = 0.0

    def run(self, ready: Ready | None = None) -> Ended:
        """Block until the command and all that it started have ended."""
        spec, began = self._spec, time.monotonic()
        if self._limit:
            return Ended(KILLED, b"", b"", self._limit, _explain(self._limit, spec.limits), {}, "")
        with ExitStack() as stack:
            ready = ready or Ready(spec, stack)
            with _setting_up():
                usage, streams = Usage(spec, ready.folders), ready.streams
                running = ready.start(spec, stack)
            self._supervise(running, streams, usage)
            try:
                code = running.finish(streams.drain())
            except SandboxError:
                if not self._limit:
                    raise
                code = KILLED
            streams.drain()
            streams.out.flush()
            streams.err.flush()
            passed = usage.last(running)
        limit = self._limit or passed or self._overflow(streams)
        return Ended(
            code or (KILLED if limit else 0),
            bytes(streams.out.kept),
            bytes(streams.err.kept),
            limit,
            limit and _explain(limit, spec.limits),
            {"ms": round((time.monotonic() - began) * 1000), **usage.peak},
            running.backend,
        )

    def stop(self) -> None:
        """End the command, from any thread."""
        self._end("stopped")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the timer, from any thread. The command itself runs on."""
        self._clock(+1)
        try:
            yield
        finally:
            self._clock(-1)

    def _supervise(self, running: Running, streams: Streams, usage: Usage) -> None:
        """Limits are watched on a second thread, which a stalled reader of ours can't hold up."""
        with self._lock:
            self._running, self._spent, self._mark = running, 0, time.monotonic()
            if self._limit:
                running.kill()
        watcher, over = None, threading.Event()
        # The thread starts late, as most commands are over by then.
        due = time.monotonic() + (0 if self._spec.inherit else POLL_SECONDS)
        with ExitStack() as threads:
            try:
                while True:
                    if not watcher and time.monotonic() >= due:
                        pool = threads.enter_context(ThreadPoolExecutor(1, "libos-limits"))
                        watcher = pool.submit(self._watch, running, usage, over)
                    if not streams.relay(running.ended, POLL_SECONDS):
                        break
                    if self._overflow(streams):
                        self._end("output")
            finally:
                over.set()
                with self._lock:
                    self._running = None
        if watcher:
            watcher.result()

    def _watch(self, running: Running, usage: Usage, over: threading.Event) -> None:
        seconds = self._spec.limits.seconds
        try:
            while not over.is_set():
                if seconds is not None and self._clock() > seconds:
                    self._end("time")
                elif passed := usage.poll(running):
                    self._end(passed)
                over.wait(POLL_SECONDS)
        except BaseException:
            self.stop()  # it must not run on unwatched
            raise

    def _end(self, limit: str) -> None:
        with self._lock:
            if not self._limit:
                self._limit = limit
                if self._running:
                    self._running.kill()

    def _clock(self, pauses: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            if not self._pauses:
                self._spent += now - self._mark
            self._mark = now
            self._pauses += pauses
            return self._spent

    def _overflow(self, streams: Streams) -> str | None:
        cut = streams.out.cut or streams.err.cut
        return "output" if cut and not self._spec.inherit else None


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(f"Nothing ran: the sandbox can't be set up: {error}") from error


def _explain(limit: str, limits: Limits) -> str:
    if limit == "stopped":
        return "The command was stopped before it finished."
    amount, advice = {
        "time": (f"{limits.seconds or 0:g} s", "Look for a loop or a prompt, do less in one call"),
        "memory": (f"{limits.memory / MIB:g} MiB", "Run fewer jobs at once, load less data"),
        "processes": (f"{limits.processes} processes and threads", "Run fewer jobs at once"),
        "disk": (f"{limits.disk / MIB:g} MiB", "Write less, delete temporary files sooner"),
        "output": (f"{limits.output:,} bytes", "Send it to a file, filter it with grep or tail"),
    }[limit]
    return f"The command hit its {limit} limit of {amount}. {advice}, or ask for a higher limit."
