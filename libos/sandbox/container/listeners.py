"""Listen on the sandbox's own loopback from outside it. A socket keeps its network namespace."""

import contextlib
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from libos.errors import SandboxError

EXEC_CONNECTIONS = 256  # open at once; more wait in the backlog

Handler = Callable[[socket.socket], None]


def serve(pid: int, handlers: dict[int, Handler], stack: ExitStack) -> None:
    """Accept connections in the network namespace of `pid` until `stack` closes."""
    if not handlers:
        return
    servers = {fd: stack.enter_context(socket.socket(fileno=fd)) for fd in _bind(pid, handlers)}
    closing, closed = map(stack.enter_context, socket.socketpair())
    slots = threading.Semaphore(EXEC_CONNECTIONS)
    over = threading.Event()

    def handle(handler: Handler, connection: socket.socket) -> None:
        try:
            with connection:
                handler(connection)
        finally:
            slots.release()

    def accept() -> None:
        ready = select.poll()
        for fd in (*servers, closed.fileno()):
            ready.register(fd, select.POLLIN)
        # What a command sent just before it ended is still in the backlog, and is delivered.
        while waiting := [servers[fd] for fd, _ in ready.poll() if fd in servers]:
            for server in waiting:
                while not slots.acquire(timeout=0.05):
                    if over.is_set():
                        return
                with contextlib.suppress(ConnectionError):
                    job = (handlers[server.getsockname()[1]], server.accept()[0])
                    threading.Thread(target=handle, args=job, daemon=True).start()
                    continue
                slots.release()
            if over.is_set():
                return

    thread = threading.Thread(target=accept, name="libos-listeners", daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(closing.close)
    stack.callback(over.set)


def _bind(pid: int, handlers: dict[int, Handler]) -> list[int]:
    """Only a process with one thread may join a user namespace, so a new one does it."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        script = str(Path(__file__).with_name("netns.py"))
        command = [sys.executable, "-I", "-S", script, str(pid), *map(str, handlers)]
        done = subprocess.run(command, stdin=theirs.fileno(), capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise SandboxError(f"its network namespace can't be given listeners: {reason}")
        return [fd for _ in handlers for fd in socket.recv_fds(ours, 1, 1)[1]]
