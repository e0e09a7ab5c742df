"""A server on streamable HTTP."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import httpx2

from libos import limits
from libos.adapters.mcp import headers, wire
from libos.adapters.mcp.headers import PROTOCOL, SESSION
from libos.adapters.mcp.wire import INTERNAL, Fault, Json, Lost, part

if TYPE_CHECKING:
    from libos.adapters.mcp.link import Asked, Link

RETRY_SECONDS = 1.0  # before a stream is taken up again, unless the server asks for longer

closing: set["asyncio.Task[None]"] = set()


@cache
def _trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


class Remote:
    def __init__(self, link: "Link") -> None:
        self._link, self._url = link, link.server.url
        self._client = httpx2.AsyncClient(
            headers={"accept": "application/json, text/event-stream", **link.server.headers},
            timeout=httpx2.Timeout(None, connect=limits.MCP_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
            verify=_trust(),
        )
        self._tasks: dict[asyncio.Task[None], int | None] = {}  # with the request of each
        self._greeted: asyncio.Task[None] | None = None

    def send(self, message: Json) -> None:
        method = message.get("method")
        id = message.get("id") if method else None
        task = self._start(self._post(message, id, self._greeted), id)
        if method == "notifications/initialized":
            self._greeted = task
            self._start(self._listen(task), None)

    def cancel(self, notice: Json, asked: "Asked") -> None:
        """To the stateless revision, closing the stream says it."""
        if not wire.is_stateless(asked.message):
            self.send(notice)
        for task, id in self._tasks.items():
            if id == notice["params"]["requestId"]:
                task.cancel()

    def close(self) -> None:
        for each in self._tasks:
            each.cancel()
        closing.add(task := asyncio.create_task(self._leave()))
        task.add_done_callback(closing.discard)

    async def _leave(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(httpx2.HTTPError):
            if SESSION in self._client.headers:
                await self._client.delete(self._url, timeout=RETRY_SECONDS)
        await self._client.aclose()

    def _start(self, work: Coroutine[Any, Any, None], id: int | None) -> "asyncio.Task[None]":
        self._tasks[task := asyncio.create_task(work)] = id
        task.add_done_callback(self._tasks.pop)
        return task

    async def _post(
        self, message: Json, id: int | None, after: "asyncio.Task[None] | None"
    ) -> None:
        link, stream, name = self._link, _Stream(), f"The server {self._link.name}"
        fault: Fault = Lost(INTERNAL, f"{name} ended its reply without an answer.")
        sent = {"content-type": "application/json", **self._routing(message)}
        if after and not after.done():
            await asyncio.wait([after])
        try:
            async with self._client.stream(
                "POST", self._url, content=wire.dump(message), headers=sent
            ) as response:
                status = response.status_code
                if status == 404 and SESSION in self._client.headers:
                    link.fail(id, Fault(INTERNAL, f"{name} has ended its session. Ask again."))
                    return link.close("has ended its session")
                if status >= 300:
                    advice = " Give it `headers` with a credential." * (status in (401, 403))
                    kind = Lost if status >= 500 else Fault
                    fault = kind(INTERNAL, f"{name} answered with HTTP {status}.{advice}")
                if message.get("method") == "initialize" and SESSION in response.headers:
                    self._client.headers[SESSION] = response.headers[SESSION]
                async for raw in stream.messages(response):
                    if id and (status < 300 or _is_error(raw)):
                        self._take(raw, id, message)
                    if not self._awaits(id):
                        return
            while id and stream.last and self._awaits(id):
                await asyncio.sleep(stream.retry)
                if not await self._get(stream, id):
                    break
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:  # its text could hold the address
            unsent = (
                isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) and not stream.last
            )
            why = f"{name} can't be reached: {type(error).__name__}."
            fault = (Fault if unsent else Lost)(INTERNAL, why)
        finally:
            link.fail(id, fault)

    def _take(self, raw: bytes | None, id: int, request: Json) -> None:
        self._link.hear(raw, id)
        if request["method"] == "initialize":
            with suppress(Fault):
                if version := part(wire.parse(raw), "result").get("protocolVersion"):
                    self._client.headers[PROTOCOL] = headers.encode(str(version))

    def _awaits(self, id: int | None) -> bool:
        return id in self._link.asked and not self._link.asked[id].answer.done()

    def _routing(self, message: Json) -> dict[str, str]:
        if "method" not in message or not wire.is_stateless(message):
            return {}
        wanted, params = headers.of_request(message), message["params"]
        if message["method"] == "tools/call":
            schema = self._link.schemas.get(params["name"], {})
            wanted |= headers.of_arguments(schema, params.get("arguments"))
        return {name: headers.encode(text) for name, text in wanted.items() if text is not None}

    async def _listen(self, after: "asyncio.Task[None]") -> None:
        await asyncio.wait([after])
        stream = _Stream()
        while True:
            with suppress(httpx2.HTTPError):
                if not await self._get(stream, 0):
                    return
            await asyncio.sleep(max(stream.retry, RETRY_SECONDS))

    async def _get(self, stream: "_Stream", id: int) -> bool:
        resumed = {"last-event-id": stream.last} if stream.last else {}
        async with self._client.stream("GET", self._url, headers=resumed) as response:
            if response.status_code != 200:
                return False
            async for raw in stream.messages(response):
                self._link.hear(raw, id)
                if id and not self._awaits(id):
                    break
        return True


def _is_error(raw: bytes | None) -> bool:
    with suppress(Fault):
        return "error" in wire.parse(raw)
    return False


class _Stream:
    """A reply's messages: its body, or the data of its events. None for one that is too large."""

    last = ""
    retry = RETRY_SECONDS

    async def messages(self, response: httpx2.Response) -> AsyncIterator[bytes | None]:
        most, body = limits.MCP_MESSAGE_BYTES, bytearray()
        if "text/event-stream" not in response.headers.get("content-type", ""):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > most:
                    break
            if body:
                yield None if len(body) > most else bytes(body)
            return
        try:
            async for event in httpx2.EventSource(response, most):
                if event.id.isascii() and event.id.isprintable():  # as it goes into a header
                    self.last = event.id.strip() or self.last
                if event.retry is not None:
                    self.retry = min(max(event.retry, 100), 10**6) / 1000
                if event.data.strip():
                    yield event.data.encode()
        except httpx2.SSEError:
            yield None
