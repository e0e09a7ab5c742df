"""The connections that a running command makes to libos. Their calls are nested in its own."""

import socket
import threading
from asyncio import CancelledError
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from libos import limits
from libos.errors import LibosError
from libos.kernel.call import UNWINDING, Call, current
from libos.kernel.callers import Blocking
from libos.kernel.flow import make
from libos.kernel.history import EXTERNAL
from libos.network.proxy import Client
from libos.network.wire import Switch

POLL_SECONDS = 0.05


class _ForClient(Blocking):
    """Waits only as long as somebody wants the answer."""

    def __init__(self, client: Client, switch: Switch) -> None:
        self._client, self._switch = client, switch

    async def wait(self, future: "Future[None]", timeout: float | None = None) -> bool:
        left = float("inf") if timeout is None else timeout
        while not await super().wait(future, min(left, POLL_SECONDS)):
            if self._switch.is_cut or self._client.has_left():
                raise CancelledError
            if (left := left - POLL_SECONDS) <= 0:
                return False
        return True


class Outlet:
    def __init__(self, outer: Call) -> None:
        self._outer, self._switch = outer, Switch()
        self._changed = threading.Condition()
        self._connections = 0
        self._calls: set[Call] = set()
        self.unwinding: LibosError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._switch.cut()
            for call in self._calls:
                if not self._may_finish(call):
                    call.abort()
            self._changed.wait_for(lambda: not self._connections, limits.PROXY_LATE_ANSWER_SECONDS)
            for call in self._calls:
                call.abort()
            self._changed.wait_for(lambda: not self._connections)

    def _may_finish(self, call: Call) -> bool:
        """An effect that is cut off unanswered would be unknown."""
        return call.effect == EXTERNAL

    def _accept(self, serve: Callable[[Client], None], sock: socket.socket) -> None:
        with self._changed:
            if self._switch.is_cut:
                return sock.close()
            self._connections += 1
        try:
            with suppress(OSError, CancelledError), sock, self._switch.holding(sock) as bare:
                if sock.family != socket.AF_UNIX:
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client = Client(sock, bare)
                try:
                    serve(client)
                finally:
                    client.wire.sock.close()
        except UNWINDING as error:
            self.unwinding = self.unwinding or error
            self._outer.abort()
        finally:
            with self._changed:
                self._connections -= 1
                self._changed.notify_all()

    async def _nested(self, call: Call, client: Client) -> Any:
        """It never suspends, so `finish` runs it."""
        with self._changed:
            if self._switch.is_cut:
                raise CancelledError
            self._calls.add(call)
        outside = current.set(self._outer)
        try:
            return await make(call, _ForClient(client, self._switch))
        finally:
            current.reset(outside)
            with self._changed:
                self._calls.remove(call)
