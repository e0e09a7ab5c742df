"""HTTP/1.1 on a blocking socket, for either end, and a way to cut sockets from another thread."""

import os
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.network.messages import CHUNK_BYTES, Pairs

if TYPE_CHECKING:
    import h11


class Switch:
    """Once cut, it ends whatever blocks on the sockets that it holds, and takes no more."""

    def __init__(self) -> None:
        self.is_cut = False
        self._lock = threading.Lock()
        self._held: set[socket.socket] = set()

    @contextmanager
    def holding(self, sock: socket.socket) -> Iterator[socket.socket]:
        # A descriptor of its own outlives a wrapping in TLS, and can't be closed under it.
        with socket.socket(fileno=os.dup(sock.fileno())) as twin:
            with self._lock:
                if self.is_cut:
                    raise ConnectionAbortedError("the call was stopped")
                self._held.add(twin)
            try:
                yield twin
            finally:
                with self._lock:
                    self._held.remove(twin)

    def cut(self) -> None:
        with self._lock:
            self.is_cut = True
            for twin in self._held:
                with suppress(OSError):
                    twin.shutdown(socket.SHUT_RDWR)


def is_readable(sock: socket.socket) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(0))


class Wire:
    """Whatever the other end does wrong is an OSError here."""

    def __init__(self, sock: socket.socket, server: bool = False) -> None:
        import h11

        self.sock = sock
        self.http = h11.Connection(h11.SERVER if server else h11.CLIENT, limits.HTTP_HEAD_BYTES)
        self.deadline = float("inf")

    def _arm(self) -> None:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        self.sock.settimeout(min(left, limits.SILENCE_SECONDS))

    def send(self, *events: "h11.Event") -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            self._arm()
            self.sock.sendall(data)

    def receive(self) -> Any:
        import h11

        data = None
        try:
            while (event := self.http.next_event()) is h11.NEED_DATA:
                self._arm()
                self.http.receive_data(data := self.sock.recv(CHUNK_BYTES))
        except h11.RemoteProtocolError as error:
            if data == b"":
                raise ConnectionError("the connection was closed early") from None
            # What follows the colon quotes the peer, in an escaping that no filter knows.
            raise Malformed(f"this is not valid HTTP/1.1: {str(error).split(':')[0]}") from None
        return event

    def response(self) -> "h11.Response":
        import h11

        while not isinstance(event := self.receive(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionError("the connection was closed early")
        return event

    def body(self) -> Iterator[bytes]:
        import h11

        while isinstance(event := self.receive(), h11.Data):
            yield bytes(event.data)

    def next_cycle(self) -> bool:
        """Get ready for another request, if the connection can carry one."""
        import h11

        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable


class Malformed(OSError):
    """The other end broke the protocol."""


def decode(headers: Any) -> Pairs:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def encode(headers: Pairs) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
