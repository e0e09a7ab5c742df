"""Feed a command, and filter, show and keep what it prints.

It is given only new pipes and ptys: through /proc, a file or folder of ours could be opened anew.
"""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

from libos.sandbox.container.spec import Spec
from libos.sandbox.container.terminal import Terminal

CHUNK = 65536


class Output:
    def __init__(self, spec: Spec, shown_on: int) -> None:
        self.kept = bytearray()
        self.cut = False
        self._most = spec.limits.output
        self._filter = spec.scrub() if spec.scrub else None
        self._shown_on = shown_on if spec.inherit else None

    def feed(self, data: bytes) -> None:
        self._emit(self._filter.feed(data) if self._filter else data)

    def flush(self) -> None:
        if self._filter:
            with contextlib.suppress(OSError):
                self._emit(self._filter.flush())

    def _emit(self, data: bytes) -> None:
        room = self._most - len(self.kept)
        self.kept += data[:room]
        self.cut |= len(data) > room
        while data and self._shown_on is not None:
            try:
                data = data[os.write(self._shown_on, data) :]
            except BlockingIOError:
                select.select([], [self._shown_on], [])


class Streams:
    def __init__(self, spec: Spec, stack: ExitStack) -> None:
        on_terminal = spec.inherit and os.isatty(1)
        self.interactive = on_terminal and os.isatty(0)
        self._terminal = Terminal(self.interactive, stack) if on_terminal else None
        self._pipes: set[int] = set()
        self._stack = stack
        pty = (self._terminal.master, self._terminal.slave) if self._terminal else None
        self._input, stdin = pty if pty and self.interactive else self._pipe()[::-1]
        ours_out, stdout = pty or self._pipe()
        ours_err, stderr = pty if pty and os.isatty(2) else self._pipe()
        self._theirs = (stdin, stdout, stderr)
        self._ours = (ours_out, ours_err)
        for fd in (self._input, *self._ours):
            os.set_blocking(fd, False)
        self.serve(spec)

    def serve(self, spec: Spec) -> None:
        """Take this command's input, limit and filter. The pipes may have been made before it."""
        self.out, self.err = Output(spec, 1), Output(spec, 2)
        self._outputs = {self._ours[1]: self.err, self._ours[0]: self.out}
        self._reading = spec.inherit
        self._pending = memoryview(b"" if spec.inherit else spec.stdin)

    def spawn(
        self, argv: list[str], env: dict[str, str] | None = None, pass_fds: Sequence[int] = ()
    ) -> subprocess.Popen[bytes]:
        stdin, stdout, stderr = self._theirs
        self._process = subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=env,
            pass_fds=pass_fds,
            cwd="/",
            start_new_session=True,
        )
        for fd in self._theirs:
            self._close(fd)
        return self._process

    def relay(self, ended: int, seconds: float) -> bool:
        """Move what is ready within `seconds`. False once `ended` can be read."""
        if not self._pending and not self._reading:
            self._close(self._input)
        if self._terminal and self._terminal.resized():
            # An engine's client passes the size on, and rootless podman's can be a child of it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGWINCH)
        wanted = dict.fromkeys(self._outputs, select.POLLIN) | {ended: select.POLLIN}
        if self._pending:
            wanted[self._input] = wanted.get(self._input, 0) | select.POLLOUT
        elif self._reading:
            wanted[0] = select.POLLIN
        poll = select.poll()
        for fd, events in wanted.items():
            poll.register(fd, events)
        ready = dict(poll.poll(seconds * 1000))
        for fd in ready.keys() & self._outputs.keys():
            self._copy(fd)
        if self._pending and self._input in ready:
            self._send()
        elif self._reading and 0 in ready:
            self._pending = memoryview(_read(0) or b"")
            self._reading = bool(self._pending)
        return ended not in ready

    def drain(self) -> bytes:
        """Take what is left, and return where a back end's own complaint would be."""
        for fd in list(self._outputs):
            while self._copy(fd):
                pass
        return bytes(self.err.kept[:CHUNK] or self.out.kept[:CHUNK])

    def complaint(self) -> str:
        self._process.wait()
        return self.drain().decode(errors="replace")

    def _copy(self, fd: int) -> bool:
        data = _read(fd)
        try:
            if data:
                self._outputs[fd].feed(data)
        except OSError:  # nobody reads our own output any more, so the command gets SIGPIPE too
            data = b""
        if data == b"":
            del self._outputs[fd]
            self._close(fd)
        return bool(data)

    def _send(self) -> None:
        try:
            self._pending = self._pending[os.write(self._input, self._pending[:CHUNK]) :]
        except BlockingIOError:
            pass
        except OSError:  # the command has closed its input
            self._pending, self._reading = memoryview(b""), False

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        self._pipes.update(ends)
        for fd in ends:
            self._stack.callback(self._close, fd)
        return ends

    def _close(self, fd: int) -> None:
        if fd in self._pipes:
            self._pipes.remove(fd)
            os.close(fd)


def _read(fd: int) -> bytes | None:
    """None when there is nothing yet, and empty at the end."""
    try:
        return os.read(fd, CHUNK)
    except BlockingIOError:
        return None
    except OSError:  # a terminal that has hung up
        return b""
