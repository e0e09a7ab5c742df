"""The API on a thread, event loop and store connection of its own, where it holds up no process."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from libos.console import app
from libos.console.site import Site
from libos.kernel.kernel import Kernel

API_CONNECTIONS = 512
API_HEAD_SECONDS = 10  # to send a request's headers in, at least; and at most twice that


class _Bounded(H11Protocol):
    """Clients that say nothing must not use up the descriptors that processes need too."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check(len(self.connections) > API_CONNECTIONS, None)

    def _check(self, refuse: bool, before: object) -> None:
        idle = not self.cycle or self.cycle.response_complete
        if refuse or (idle and before == [self.cycle]):
            self.transport.abort()
        else:
            seen = [self.cycle] if idle else None
            self._timer = self.loop.call_later(API_HEAD_SECONDS, self._check, False, seen)

    def connection_lost(self, exc: Exception | None) -> None:
        if timer := vars(self).get("_timer"):
            timer.cancel()
        super().connection_lost(exc)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.create_server((host, port), family=family, backlog=API_CONNECTIONS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


@contextmanager
def serving(
    home: Path | None,
    sock: socket.socket,
    hosts: Iterable[str] = (),
    site: Site | None = None,
    database: str | None = None,
) -> Iterator[str]:
    """The API of the store at `home`, the console's `site`, or both. Gives its URL."""
    host, port = sock.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # not each malformed request
    database = site.kernel.place.url if site and database is None else database
    with sock, Kernel(home=home, database=database) if home else nullcontext() as kernel:
        application = app.create(kernel, [host, *hosts], site)
        config = uvicorn.Config(
            application,
            http=_Bounded,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([sock])), daemon=True)
        thread.start()
        try:
            yield f"http://{host}:{port}"
        finally:
            server.should_exit = True
            if kernel:
                application.state.news.closing = True
            thread.join()
