"""One request and its response. This is the edge: secrets go in here, and are taken out here."""

import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from libos import limits
from libos.capabilities.urls import origin_of
from libos.errors import NetError
from libos.network.messages import CHUNK_BYTES, HOP_BY_HOP, Headers, Pairs, Request
from libos.network.routes import Route
from libos.network.secrets import Secrets
from libos.network.wire import Switch, Wire, decode, is_readable

_COMPRESSED = ("gzip", "x-gzip", "deflate")
Idle = list[tuple[Route, float, Wire]]


class Pool:
    """Idle connections. They are closed when it is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: Idle = []
        self.close = weakref.finalize(self, _close, self._idle)

    def take(self, route: Route, seconds: float) -> Wire | None:
        with self._lock:
            for entry in reversed(self._idle):
                if entry[0] == route:
                    self._idle.remove(entry)
                    _, since, wire = entry
                    if time.monotonic() - since < seconds and not is_readable(wire.sock):
                        return wire
                    wire.sock.close()
        return None

    def give(self, route: Route, wire: Wire) -> None:
        with self._lock:
            self._idle.append((route, time.monotonic(), wire))
            if len(self._idle) > limits.POOLED_CONNECTIONS:
                self._idle.pop(0)[2].sock.close()


def _close(idle: Idle) -> None:
    for _, _, wire in idle:
        wire.sock.close()


class Exchange:
    """One attempt. With `plain`, or with any secret to look for, the body is decompressed."""

    def __init__(self, request: Request, secrets: Secrets, switch: Switch, plain: bool) -> None:
        self.request, self._secrets, self._switch = request, secrets, switch
        self._plain = plain or bool(secrets)
        self.sent = False  # some of the request may have reached the server
        self.status = 0
        self.headers: Pairs = []

    @contextmanager
    def open(self, route: Route, pool: Pool, seconds: float) -> Iterator[Iterator[bytes]]:
        """Sets `status` and `headers`, and gives the body as it arrives."""
        reads, deadline = self.request.reads, time.monotonic() + seconds
        idle = pool.take(route, limits.REUSE_SECONDS if reads else limits.REUSE_TO_WRITE_SECONDS)
        while True:
            wire = idle or Wire(route.open(self._switch))
            wire.deadline = deadline
            with ExitStack() as closing:
                closing.enter_context(wire.sock)
                with self._switch.holding(wire.sock):
                    try:
                        head = self._ask(wire, route)
                    except OSError:
                        if not (idle and reads):
                            raise
                        idle = None  # the server had given up on that connection
                        continue
                    yield self._read(wire, head)
                if not self._switch.is_cut and wire.next_cycle() and not wire.http.trailing_data[0]:
                    closing.pop_all()
                    pool.give(route, wire)
            return

    def _ask(self, wire: Wire, route: Route) -> Pairs:
        import h11

        request, secrets = self.request, self._secrets
        url, origin = request.url, origin_of(request.url)
        fields = {"host": origin.partition("//")[2], **request.headers}
        if secrets:
            fields["accept-encoding"] = "identity"
        elif self._plain:
            fields.setdefault("accept-encoding", "gzip")
        if request.size or not request.reads:
            fields["content-length"] = str(request.size)
        fields.setdefault("user-agent", "libos")
        headers = [(name.encode(), secrets.inject(url, value)) for name, value in fields.items()]
        target = url.removeprefix(origin)
        if route.upstream and route.scheme == "http":
            headers += [(name.encode(), value.encode()) for name, value in route.upstream.headers]
            target = url
        start = h11.Request(method=request.method, target=target, headers=headers)
        self.sent = True
        with suppress(ConnectionError):  # a server may answer, and hang up, before it has read all
            wire.send(start)
            for chunk in request.chunks():
                wire.send(h11.Data(chunk))
            wire.send(h11.EndOfMessage())
        response = wire.response()
        self.status = response.status_code
        return decode((secrets.scrub(k), secrets.scrub(v)) for k, v in response.headers.raw_items())

    def _read(self, wire: Wire, head: Pairs) -> Iterator[bytes]:
        request, secrets, fields = self.request, self._secrets, Headers.of(head)
        body, dropped = wire.body(), {*HOP_BY_HOP}
        if secrets.go_to(request.url):  # a session is as good as the secret that opened it
            dropped |= {"set-cookie", "set-cookie2"}
        if request.method != "HEAD" and self.status not in (204, 304):
            coding = fields.get("content-encoding", "").lower() or "identity"
            if self._plain and coding in _COMPRESSED:
                body = _inflate(body)
                dropped |= {"content-encoding", "content-length"}
            elif secrets and coding != "identity":
                raise NetError("its Content-Encoding can't be searched for secrets")
            if secrets or "transfer-encoding" in fields:
                dropped.add("content-length")
        self.headers = [(name, value) for name, value in head if name.lower() not in dropped]
        return self._scrub(body)

    def _scrub(self, body: Iterator[bytes]) -> Iterator[bytes]:
        scrubber = self._secrets.filter()
        yield from filter(None, map(scrubber.feed, body))
        if self._switch.is_cut:  # which looks like the end of a body that has no stated length
            raise ConnectionAbortedError("the call was stopped")
        if rest := scrubber.flush():
            yield rest


def _inflate(body: Iterator[bytes]) -> Iterator[bytes]:
    """A chunk at a time, however far the data expands."""
    inflater = None
    for data in body:
        full = False
        while data or full:
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # gzip or zlib, by its header
            try:
                yield (plain := inflater.decompress(data, CHUNK_BYTES))
            except zlib.error:
                raise NetError("its body is not compressed as it says") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            full = len(plain) == CHUNK_BYTES and not inflater.eof
    if inflater and not inflater.eof:
        raise NetError("its compressed body is cut short")
