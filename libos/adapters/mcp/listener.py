"""The gateway on streamable HTTP. Each handshake gets servers of its own, and the rest share."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from libos import limits
from libos.adapters.mcp import headers, wire
from libos.adapters.mcp.calls import Guard
from libos.adapters.mcp.headers import PROTOCOL, SESSION
from libos.adapters.mcp.judged import Request
from libos.adapters.mcp.session import Session
from libos.adapters.mcp.wire import INVALID, Fault, Json, part
from libos.errors import BadInput

QUIET_SECONDS = 15  # between signs of life on a stream

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_STATUS = dict.fromkeys((wire.MISMATCH, wire.NO_CAPABILITY, wire.BAD_VERSION), 400)
_STATUS[wire.NO_METHOD] = 404
Receive = Callable[[], Awaitable[Json]]
Emit = Callable[[Json], Awaitable[None]]


class Refusal(Fault):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(INVALID, message)
        self.status = status


class Outbox:
    """Messages on their way to the client. If it doesn't read them, notifications are dropped."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[tuple[Json, bytes] | None] = asyncio.Queue()
        self.size = 0

    def send(self, message: Json) -> None:
        if self.size < limits.MCP_MESSAGE_BYTES or "id" in message:
            self.size += len(data := wire.dump(message))
            self.queue.put_nowait((message, data))

    def end(self, _: object = None) -> None:
        self.queue.put_nowait(None)


class Listener:
    """An ASGI application."""

    def __init__(self, guard: Guard, token: str, hosts: Iterable[str]) -> None:
        self._guard, self._token = guard, token.encode()
        self._hosts = {*LOOPBACK, *(host.lower() for host in hosts)}
        self._shared = Session(guard, lambda _: None)
        self._sessions: dict[str, tuple[Session, Outbox]] = {}

    async def close(self) -> None:
        await asyncio.gather(self._shared.close(), *map(self._end, [*self._sessions]))

    async def _end(self, id: str) -> None:
        session, outbox = self._sessions.pop(id)
        outbox.end()
        await session.close()

    async def __call__(self, scope: Json, receive: Receive, emit: Emit) -> None:
        given: dict[str, str] = {}
        for raw, value in scope["headers"]:  # one that comes twice then matches nothing
            name, text = raw.decode("latin-1"), value.decode("latin-1").strip()
            given[name] = f"{given[name]}, {text}" if name in given else text
        id = None
        try:
            self._admit(scope["path"], given)
            if scope["method"] == "POST":
                message = wire.parse(await _body(receive, given))
                id = message.get("id")
                return await self._post(message, given, receive, emit)
            if scope["method"] not in ("GET", "DELETE") or SESSION not in given:
                raise Refusal(405, "Without a session, there is only POST.")
            _, outbox = self._find(given)
            if scope["method"] == "GET":
                return await _stream(outbox, receive, emit, {}, at_once=True)
            await self._end(given[SESSION])
            await _respond(emit, 200)
        except Fault as fault:
            status = fault.status if isinstance(fault, Refusal) else _STATUS.get(fault.code, 400)
            await _respond(emit, status, wire.dump(fault.reply(id)))

    def _admit(self, path: str, given: dict[str, str]) -> None:
        """A web page can reach loopback, but not under our host's name and origin."""
        for address in (f"//{given.get('host', '')}", given.get("origin", "//localhost")):
            with suppress(ValueError):
                if urlsplit(address).hostname in self._hosts:
                    continue
            raise Refusal(403, "This Host or Origin is not allowed. See --allow-host.")
        base, _, token = path.strip("/").partition("/")
        scheme, _, bearer = given.get("authorization", "").partition(" ")
        token = token or (bearer if scheme.lower() == "bearer" else "")
        if not hmac.compare_digest(token.encode(), self._token):
            raise Refusal(401, "Send the token: `Authorization: Bearer TOKEN`, or /mcp/TOKEN.")
        if base != "mcp":
            raise Refusal(404, "The gateway is at /mcp.")

    def _find(self, given: dict[str, str]) -> tuple[Session, Outbox]:
        if SESSION not in given:
            raise Refusal(400, "Begin with `initialize`, and send its Mcp-Session-Id.")
        if (id := given[SESSION]) not in self._sessions:
            raise Refusal(404, "This session has ended. Begin another.")
        self._sessions[id] = self._sessions.pop(id)
        return self._sessions[id]

    async def _begin(self) -> str:
        if len(self._sessions) >= limits.MCP_SESSIONS:
            idle = (id for id, (session, _) in self._sessions.items() if not session.tasks)
            if (oldest := next(idle, None)) is None:
                raise Refusal(503, f"{limits.MCP_SESSIONS} sessions are busy. Try again later.")
            await self._end(oldest)
        id, outbox = secrets.token_urlsafe(24), Outbox()
        self._sessions[id] = Session(self._guard, outbox.send), outbox
        return id

    async def _post(
        self, message: Json, given: dict[str, str], receive: Receive, emit: Emit
    ) -> None:
        method, extra = message.get("method"), {}
        stateless = given.get(PROTOCOL, wire.HANDSHAKE) not in wire.HANDSHAKES
        stateless = bool(method) and (stateless or wire.is_stateless(message))
        if stateless:
            if "id" not in message:
                return await _respond(emit, 202)
            _check_envelope(message, given)
            session = self._shared
        else:
            if method == "initialize":
                extra[SESSION] = given[SESSION] = await self._begin()
            session, _ = self._find(given)
        outbox = Outbox()
        task = session.receive(Request(message, outbox.send, given if stateless else None))
        if task is None and outbox.queue.empty():
            return await _respond(emit, 202)
        task.add_done_callback(outbox.end) if task else outbox.end()
        try:
            await _stream(outbox, receive, emit, extra, at_once=not stateless)
        finally:
            if task and stateless:  # to hang up is how it cancels
                task.cancel()


def _check_envelope(message: Json, given: dict[str, str]) -> None:
    meta = part(message, "params", "_meta")
    if missing := [key for key in (wire.VERSION, wire.CAPABILITIES) if key not in meta]:
        raise Fault(wire.BAD_PARAMS, f"params._meta lacks {' and '.join(missing)}.")
    headers.check(headers.of_request(message), given)
    if message["method"] == "initialize":
        raise Fault(wire.NO_METHOD, "A stateless client has no handshake.")
    if (version := meta[wire.VERSION]) != wire.STATELESS:
        fault = Fault(wire.BAD_VERSION, "Unsupported protocol version")
        fault.error["data"] = {"supported": [wire.STATELESS], "requested": version}
        raise fault


async def _body(receive: Receive, given: dict[str, str]) -> bytes:
    if given.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send Content-Type: application/json.")
    body = bytearray()
    while True:
        event = await receive()
        body += event.get("body", b"")
        if len(body) > limits.MCP_MESSAGE_BYTES:
            raise Refusal(413, wire.OVERSIZED)
        if not event.get("more_body"):
            return bytes(body)


async def _start(emit: Emit, status: int, fields: dict[str, str]) -> None:
    pairs = [(name.encode(), value.encode()) for name, value in fields.items()]
    await emit({"type": "http.response.start", "status": status, "headers": pairs})


async def _respond(emit: Emit, status: int, body: bytes = b"") -> None:
    fields = {"content-type": "application/json", "content-length": str(len(body))}
    await _start(emit, status, fields | ({"www-authenticate": "Bearer"} if status == 401 else {}))
    await emit({"type": "http.response.body", "body": body})


async def _stream(
    outbox: Outbox, receive: Receive, emit: Emit, extra: dict[str, str], at_once: bool
) -> None:
    """Unless it starts `at_once`, a response that comes first is plain JSON, with its status."""
    fields = {"content-type": "text/event-stream", "cache-control": "no-cache", **extra}
    gone: asyncio.Future[Any] = asyncio.ensure_future(receive())
    if started := at_once:
        await _start(emit, 200, fields)
    try:
        while True:
            taken = asyncio.ensure_future(outbox.queue.get())
            try:
                await asyncio.wait(
                    [taken, gone], timeout=QUIET_SECONDS, return_when="FIRST_COMPLETED"
                )
            finally:
                taken.cancel()
            if gone.done():
                return
            event = b": waiting\n\n"
            if taken.done():
                if (item := taken.result()) is None:
                    break
                message, data = item
                outbox.size -= len(data)
                if not started and "method" not in message:
                    code = part(message, "error").get("code")
                    return await _respond(
                        emit, _STATUS.get(code, 200) if type(code) is int else 200, data
                    )
                event = b"event: message\ndata: " + data + b"\n\n"
            if not started:
                await _start(emit, 200, fields)
                started = True
            await emit({"type": "http.response.body", "body": event, "more_body": True})
        await emit({"type": "http.response.body"}) if started else await _respond(emit, 503)
    finally:
        gone.cancel()


def bind(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 65536):
        raise BadInput(f"--listen takes PORT or HOST:PORT, not {address!r}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]") or "127.0.0.1", int(port)), family=family)
    except OSError as error:
        raise BadInput(f"Can't listen on {address}: {error.strerror}. Name another.") from None
