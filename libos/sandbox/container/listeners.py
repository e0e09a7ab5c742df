"""Listen on the sandbox's own loopback from outside it. A socket keeps its network namespace."""

import contextlib
import functools
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

from libos import limits
from libos.errors import SandboxError

Handler = Callable[[socket.socket], None]


def serve(sockets: list[socket.socket], handlers: dict[int, Handler], stack: ExitStack) -> None:
    """Accept connections until `stack` closes."""
    if not sockets:
        return
    servers = {server.fileno(): server for server in sockets}
    closing, closed = map(stack.enter_context, socket.socketpair())
    slots = threading.Semaphore(limits.PROXY_CONNECTIONS)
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


def bind(pid: int, ports: Collection[int], stack: ExitStack) -> list[socket.socket]:
    """Listen in the network namespace of `pid`.

    Only a process with one thread may join a user namespace, so the binder does it.
    """
    if not ports:
        return []
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            request = [" ".join(map(str, [pid, *ports])).encode()]
            try:
                socket.send_fds(_binder(), request, [theirs.fileno()])
            except ConnectionError:  # somebody has killed it
                _binder.cache_clear()
                socket.send_fds(_binder(), request, [theirs.fileno()])
        said, fds, _, _ = socket.recv_fds(ours, 4096, len(ports))
    if len(fds) < len(ports):
        reason = said.decode(errors="replace") or "no answer came"
        raise SandboxError(f"its network namespace can't be given listeners: {reason}")
    return [stack.enter_context(socket.socket(fileno=fd)) for fd in fds]


@functools.cache
def _binder() -> socket.socket:
    """It stays, as Python takes longer to start than a sandbox. It ends when this socket closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.run(
            [sys.executable, "-I", "-S", Path(__file__).with_name("netns.py")],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    return ours
