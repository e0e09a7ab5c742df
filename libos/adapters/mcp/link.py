"""The connection to one server. It is opened when needed, and again after it has broken."""

import asyncio
import itertools
import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from libos import limits
from libos.adapters.mcp import wire
from libos.adapters.mcp.config import Server
from libos.adapters.mcp.wire import INTERNAL, SUBSCRIPTION, Fault, Json, Lost, Send, amend, part

if TYPE_CHECKING:
    from libos.adapters.mcp.remote import Remote


_MEANT = re.compile(rb'\s*[\[{](\s*"id")?')
log = logging.getLogger("libos")


class Asked(NamedTuple):
    answer: "asyncio.Future[Json]"
    message: Json  # as its client sent it
    send: Send | None  # to that client


class Child:
    """A server on stdio."""

    def __init__(self, link: "Link") -> None:
        server = self._server = link.server
        self._process = process = subprocess.Popen(
            server.words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=server.cwd,
            env=server.env,
            start_new_session=True,
        )
        self._ends = [each for each in (process.stdout, process.stdin) if each]
        source, sink = (each.fileno() for each in self._ends)
        self._pipes = wire.Pipes(source, sink, link.hear, lambda: link.close("has stopped"))
        self.send = self._pipes.send

    def cancel(self, notice: Json, asked: Asked) -> None:
        self.send(notice)

    def close(self) -> None:
        self._pipes.close()
        for each in self._ends:
            each.close()
        threading.Thread(target=self._end, name="libos-mcp-exit", daemon=False).start()

    def _end(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(
                    limits.MCP_SANDBOX_EXIT_SECONDS
                    if self._server.sandbox
                    else limits.MCP_EXIT_SECONDS
                )
            with suppress(OSError):
                os.killpg(self._process.pid, number)
        self._process.wait()


class Link:
    """`heard` gets the server's own messages, and the way to the client that they are for."""

    is_ours = False

    def __init__(
        self, name: str, server: Server, heard: Callable[["Link", Json, Send | None], None]
    ) -> None:
        self.name, self.server, self._heard = name, server, heard
        self.greeting: Json | None = None  # the client's `initialize`, to repeat after a restart
        self.schemas: dict[str, Json] = {}  # of its tools' arguments
        self.due = 0.0  # when its tools have to be listed again
        self.asked: dict[int, Asked] = {}
        self.transport: Child | Remote | None = None
        self._ids, self._opening = itertools.count(1), asyncio.Lock()
        self._unasked, self._since = 0, 0.0
        self._doubts: dict[int, asyncio.TimerHandle] = {}  # by request

    async def ask(self, message: Json, send: Send | None = None) -> Json:
        """The whole response, under an id of ours. Raises Fault if there is none."""
        if self.transport is None or self._opening.locked():
            async with self._opening:
                if self.transport is None:
                    await self._open(message)
        return await self._exchange(message, send)

    async def listing(self, request: Json, key: str) -> Json:
        """The result of a request for a list, with the items of every page."""
        items, request = list[Json](), {**request}
        for _ in range(limits.MCP_PAGES):
            result = wire.result_of(await self.ask(request))
            items += filter(part, wire.items(result, key))
            if not (cursor := result.pop("nextCursor", None)):
                return result | {key: items}
            request = amend(request, cursor=cursor)
        raise Fault(INTERNAL, f"The server {self.name} lists more than {limits.MCP_PAGES} pages.")

    def tell(self, message: Json) -> None:
        if self.transport:
            self.transport.send(message)

    def close(self, why: str | None = None) -> None:
        """With a `why` it is the server's doing."""
        transport, self.transport, self.due = self.transport, None, 0
        said = f"The server {self.name} {why or 'was closed'}."
        if transport:
            transport.close()
            log.log(logging.WARNING if why else logging.DEBUG, said)
        for id in [*self.asked]:
            self.fail(id, Lost(INTERNAL, said))

    def fail(self, id: int | None, fault: Fault) -> None:
        if id in self.asked and not (answer := self.asked[id].answer).done():
            answer.set_exception(fault)

    async def _open(self, first: Json) -> None:
        self._unasked = 0
        if self.server.url:
            from libos.adapters.mcp.remote import Remote

            self.transport = Remote(self)
        else:
            try:
                self.transport = Child(self)
            except (OSError, ValueError) as error:
                raise Fault(INTERNAL, f"The server {self.name} can't start: {error}.") from None
        if self.greeting and first["method"] != "initialize":
            try:
                wire.result_of(await self._exchange(self.greeting, None))
            except BaseException as error:
                self.close()
                if isinstance(error, Lost):  # but the request itself was never sent
                    raise Fault(INTERNAL, str(error)) from None
                raise
            self.tell(wire.compose("notifications/initialized"))

    async def _exchange(self, message: Json, send: Send | None) -> Json:
        if self.transport is None:
            raise Fault(INTERNAL, f"The server {self.name} has stopped.")
        id, answer = next(self._ids), asyncio.get_running_loop().create_future()
        asked = self.asked[id] = Asked(answer, message, send)
        if "progressToken" in (meta := part(message, "params", "_meta")):
            message = amend(message, _meta={**meta, "progressToken": id})  # clients' can clash
        try:
            self.transport.send({**message, "id": id})
            return await asked.answer
        except asyncio.CancelledError as error:
            if self.transport and answer.cancelled() and message["method"] != "initialize":
                notice = part(error.args[0] if error.args else None)
                notice = amend(notice or wire.compose("notifications/cancelled"), requestId=id)
                self.transport.cancel(notice, asked)
            raise
        finally:
            del self.asked[id]
            self._excuse(id)

    def hear(self, raw: bytes | None, during: int | None = None) -> None:
        """`during` is the request on whose HTTP stream it came, or 0 for the server's own."""
        if raw and not _is_meant(raw):  # a stray print, or a line of its log
            if self._count(raw) < 10 and not raw.isspace():
                log.warning("The server %s printed %r", self.name, raw[:200])
            if not raw.isspace():
                self._suspect(during)
            return
        try:
            message = wire.parse(raw)
        except Fault as fault:  # there is no telling which request it has answered
            why = f"broke the protocol. {str(fault).removesuffix('.')}"
            if during:
                return self.fail(during, Lost(INTERNAL, f"The server {self.name} {why}."))
            return self.close(why)
        if "method" in message:
            self._count(raw)
            return self._pass_on(message, during) if self.transport else None
        id = during or message.get("id")
        if (asked := self._find(id)) is None or asked.answer.done():
            self._count(raw)
            return
        if part(message, "result", "_meta").get(SUBSCRIPTION) == id:
            message["result"]["_meta"][SUBSCRIPTION] = asked.message.get("id")
        asked.answer.set_result(message)

    def _suspect(self, during: int | None) -> None:
        """It may have been an answer, unless a real one or word of progress follows in time."""
        seconds, loop = limits.MCP_STRAY_SECONDS, asyncio.get_running_loop()
        why = f"The server {self.name} printed what is not JSON-RPC, and no answer in {seconds} s."
        for id, asked in self.asked.items():
            if during in (None, id) and not _listens(asked):
                self._excuse(id)
                self._doubts[id] = loop.call_later(seconds, self.fail, id, Lost(INTERNAL, why))

    def _excuse(self, id: int) -> None:
        if doubt := self._doubts.pop(id, None):
            doubt.cancel()

    def _find(self, id: object) -> Asked | None:
        return self.asked.get(id) if type(id) is int else None

    def _count(self, raw: bytes | None) -> int:
        if (now := time.monotonic()) > self._since + limits.MCP_FLOOD_SECONDS:
            self._unasked, self._since = 0, now
        self._unasked += 1 + len(raw or b"") // limits.MCP_FLOOD_UNIT_BYTES
        if self._unasked > limits.MCP_FLOOD_MESSAGES:
            most, seconds = limits.MCP_FLOOD_MESSAGES, limits.MCP_FLOOD_SECONDS
            self.close(f"sent over {most:,} messages in {seconds} s, so it was cut")
        return self._unasked

    def _pass_on(self, message: Json, during: int | None) -> None:
        """Under the ids that the client knows."""
        method, params = message["method"], part(message, "params")
        if method == "notifications/tools/list_changed":
            self.due = 0
        if method == "notifications/progress":
            if not (asked := self._find(params.get("progressToken"))):
                return
            self._excuse(params["progressToken"])
            params["progressToken"] = part(asked.message, "params", "_meta").get("progressToken")
        elif SUBSCRIPTION in (meta := part(params, "_meta")):
            if not (asked := self._find(meta[SUBSCRIPTION])):
                return
            meta[SUBSCRIPTION] = asked.message.get("id")
        elif during is not None:
            asked = self._find(during)
        else:  # stdio doesn't say, so it is for the latest request
            calls = (e for e in reversed(self.asked.values()) if e.send and not _listens(e))
            asked = next(calls, None)
        ended = self._find(params.get("requestId")) if method == "notifications/cancelled" else None
        if ended and _listens(ended):
            return self.fail(params["requestId"], Fault(INTERNAL, "The subscription has ended."))
        self._heard(self, message, asked.send if asked else None)


def _is_meant(raw: bytes) -> bool:
    """Whether it is an attempt at JSON-RPC."""
    start = _MEANT.match(raw)
    return bool(start and (start[1] or b'"jsonrpc"' in raw))


def _listens(asked: Asked) -> bool:
    return bool(asked.message["method"] == "subscriptions/listen")
