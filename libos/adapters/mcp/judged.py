"""The requests that pass the gate: calls, reads, and all that a server asks of its client."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from libos import limits
from libos.adapters.mcp import headers, maps, wire
from libos.adapters.mcp.calls import Guard, McpCall
from libos.adapters.mcp.catalog import beside, escape
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.servers import Servers
from libos.adapters.mcp.tasks import Tasks
from libos.adapters.mcp.wire import BAD_PARAMS, INTERNAL, Fault, Json, Send, amend, part
from libos.errors import LibosError

_JUDGED = {"tools/call", "tools/list", "resources/read", "prompts/get"}
_JUDGED |= {"sampling/createmessage", "elicitation/create", "roots/list"}
PARAMS = frozenset(("name", "arguments", "uri", "_meta"))


class Request(NamedTuple):
    message: Json
    send: Send
    headers: Mapping[str, str] | None = None  # of a stateless request over HTTP


class Judged:
    def __init__(self, guard: Guard, servers: Servers) -> None:
        self._guard, self._servers = guard, servers
        self.tasks = Tasks()

    async def call(self, request: Request) -> Json:
        message, params = request.message, part(request.message, "params")
        name, args = params.get("name"), params.get("arguments") or {}
        if not (isinstance(name, str) and isinstance(args, dict)):
            raise Fault(BAD_PARAMS, "A tool call has a `name`, and an object of `arguments`.")
        link, tool = await self._servers.tool(name, message)
        name = tool.definition["name"]
        if request.headers is not None:
            headers.check(headers.of_arguments(link.schemas[name], args), request.headers)
        if link.is_ours:
            return await link.ask(amend(message, name=name))
        call = tool.call(self._guard, link, args, partial(_ask, link, request, {"name": name}))
        return await self._gated(link, call, params)

    async def read(self, request: Request) -> Json:
        message, params = request.message, part(request.message, "params")
        key = "name" if (is_prompt := message["method"] == "prompts/get") else "uri"
        if not isinstance(params.get(key), str):
            raise Fault(BAD_PARAMS, f"The request has no `{key}`.")
        link, own = await self._servers.owner(params[key], message, is_prompt)
        target, args, kinds = _target(link, message), {key: own}, maps.Map()
        ask = partial(_ask, link, request, {key: own})
        if is_prompt:  # the fetch server's prompt fetches, as its tool of that name does
            if (catalog := self._servers.catalogs[link]).is_stale:
                with suppress(Fault):
                    await catalog.refresh(beside(message, "tools/list"))
            args = part(params, "arguments")
            kinds = maps.find(own, args, catalog.tools, link.server.map)
            target = f"{target}:{escape(own)}"
        else:
            ask = partial(_ask_as_it_is, link, request)
            if link.server.map is not False and (url := urlsplit(own)).scheme == "file":
                if ".." in re.split(r"[/\\]", unquote(own)):
                    raise Fault(BAD_PARAMS, "Write a file's URI without `..`.")
                host = "" if url.netloc == "localhost" else url.netloc  # as in file://notes.txt
                args = {key: own, "path": (path := unquote(host + url.path))}
                kinds = {"path": "list" if os.path.isdir(path) else "read"}
        return await self._gated(link, McpCall(self._guard, target, args, ask, kinds=kinds), params)

    async def _gated(self, link: Link, call: McpCall, params: Json) -> Json:
        call.rest = {key: params[key] for key in params.keys() - PARAMS}
        if "task" in params or part(params, "_meta", wire.CAPABILITIES, "extensions"):
            return await self._inspected(link, await self.tasks.make(link, call))
        return await self._inspected(link, await call.respond())

    async def relay(self, link: Link, message: Json, send: Send) -> Json:
        response, params = await link.ask(message, send), part(message, "params")
        if message["method"] == "tasks/result":
            response = await self.tasks.ended(link, params.get("taskId"), response)
        elif message["method"].startswith("tasks/") and "result" in response:
            response["result"] = await self.tasks.told(link, response["result"])
        return await self._inspected(link, response)

    async def notice(self, link: Link, message: Json, send: Send) -> None:
        """Of a task's state. If it can't pass, the client learns why when it asks."""
        with suppress(Fault, LibosError):
            task = await self.tasks.told(link, part(message, "params"))
            await self._inspected(link, wire.success(task))
            send({**message, "params": task})

    async def _inspected(self, link: Link, response: Json) -> Json:
        """A response can carry requests of the server's, and each has to pass."""
        result = part(response, "result")
        requests = [*part(result, "inputRequests").values()]
        urls = wire.items(part(response, "error", "data"), "elicitations")
        requests += [{"method": "elicitation/create", "params": each} for each in urls]
        if len(requests) > limits.MCP_SERVER_REQUESTS:
            raise Fault(
                INTERNAL, f"The server {link.name} asks over {limits.MCP_SERVER_REQUESTS} things."
            )
        for each in map(part, requests):
            await self.serve(link, each, _left_to_the_client)
        return response

    async def serve(
        self, link: Link, message: Json, ask: Callable[[Json], Awaitable[Json]]
    ) -> Json:
        """A request of the server's own: for sampling, elicitation, roots or anything else."""
        if message.get("method") == "ping":
            return await ask({})

        def attempt() -> Awaitable[Json]:
            return McpCall(self._guard, _target(link, message), part(message, "params"), ask).make()

        return wire.success(await self._guard.patiently(attempt, lambda _: None))


def is_judged(method: str) -> bool:
    """Without an id or in another case, a lenient peer could still carry one of these out."""
    return method.strip().casefold() in _JUDGED


def _ask(link: Link, request: Request, own: Json, args: Json) -> Awaitable[Json]:
    """Under the server's own name for it, with the arguments that were judged."""
    given = {"arguments": args} if args or "arguments" in request.message["params"] else {}
    return link.ask(amend(request.message, **own, **given), request.send)


def _ask_as_it_is(link: Link, request: Request, _: Json) -> Awaitable[Json]:
    return link.ask(request.message, request.send)


async def _left_to_the_client(_: Json) -> Json:
    return wire.success({})


def _target(link: Link, message: Json) -> str:
    """With a colon, which a tool's target never has."""
    group, _, rest = str(message.get("method")).partition("/")
    return f"{link.name}/{escape(group)}:{escape(rest)}"
