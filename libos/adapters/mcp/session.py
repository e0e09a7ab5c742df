"""One client's conversation with its servers: what passes the gate, and what only passes."""

import asyncio
import itertools
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from libos.adapters.mcp import headers, maps, wire
from libos.adapters.mcp.calls import Guard, McpCall, said
from libos.adapters.mcp.catalog import beside, escape
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.servers import LISTS, Servers
from libos.adapters.mcp.wire import BAD_PARAMS, INTERNAL, Fault, Json, Send, amend, part
from libos.errors import Deferred, Denied, LibosError
from libos.kernel.failures import summary
from libos.tools.results import explain

OPEN_REQUESTS = 1024  # of one client
SERVER_REQUESTS = 64  # that one server can have open, or put in one result

CANCELLED = "notifications/cancelled"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
_TO_ALL = ("initialize", "server/discover", "ping", "logging/setLevel")
_JUDGED = {"tools/call", "tools/list", "resources/read", "prompts/get"}
_JUDGED |= {"sampling/createmessage", "elicitation/create", "roots/list"}
_PARAMS = frozenset(("name", "arguments", "uri", "_meta"))
log = logging.getLogger("libos")
Task = asyncio.Task[None]


class Request(NamedTuple):
    message: Json
    send: Send
    headers: Mapping[str, str] | None = None  # of a stateless request over HTTP


class Session:
    """`push` takes the messages that belong to no request."""

    def __init__(self, guard: Guard, push: Send) -> None:
        self._guard, self._push = guard, push
        self._servers = Servers(guard, self._heard)
        self.tasks: dict[Task, tuple[Link | None, Any]] = {}  # who asked, and under which id
        self._answers: dict[Any, asyncio.Future[Json]] = {}  # that the client owes
        self._task_owners: dict[str, Link] = {}
        self._greeted: Task | None = None
        self._ids = itertools.count(1)

    def receive(self, request: Request) -> Task | None:
        message = request.message
        method, id = message.get("method"), message.get("id")
        if method is None:
            if wire.is_id(id) and (answer := self._answers.get(id)) and not answer.done():
                answer.set_result(message)
        elif method == CANCELLED:
            self._cancel(None, message)
        elif len(self.tasks) >= OPEN_REQUESTS:
            if id is not None:
                request.send(Fault(INTERNAL, f"{OPEN_REQUESTS} requests are open.").reply(id))
        elif id is not None:
            work = partial(self._answer, request, self._greeted)
            task = self._start(None, id, self._reply(message, request.send, work))
            self._greeted = task if method == "initialize" else self._greeted
            return task
        elif not _is_judged(method):
            self._start(None, None, self._notify(message, self._greeted))
        return None

    async def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        for link in self._servers.links:
            link.close()

    def _start(self, asker: Link | None, id: Any, work: Any) -> Task:
        task: Task = asyncio.create_task(work, context=Context())  # inside no other call
        self.tasks[task] = asker, id
        task.add_done_callback(self.tasks.pop)
        return task

    def _cancel(self, asker: Link | None, notice: Json) -> None:
        if wire.is_id(id := part(notice, "params").get("requestId")):
            for task in (task for task, key in self.tasks.items() if key == (asker, id)):
                task.cancel(notice)

    async def _notify(self, message: Json, after: Task | None) -> None:
        if after and not after.done():
            await asyncio.wait([after])
        for link in self._servers.links:
            link.tell(message)

    async def _reply(self, message: Json, send: Send, work: Callable[[], Awaitable[Json]]) -> None:
        try:
            response = await work()
        except Fault as fault:
            response = fault.reply()
        except (Denied, Deferred) as refusal:
            text = explain(refusal) if isinstance(refusal, Denied) else _waits(refusal)
            response = Fault(wire.REFUSED, text).reply()
            if message["method"] == "tools/call":  # for the model to read
                response = _success(wire.complete(message, said(text, failed=True)))
        except Exception as error:
            log.debug("request failed", exc_info=error)
            text = str(error) if isinstance(error, LibosError) else summary(error)
            response = Fault(INTERNAL, text).reply()
        send({**response, "id": message["id"]})

    async def _answer(self, request: Request, after: Task | None) -> Json:
        if after and not after.done():
            await asyncio.wait([after])
        message, servers = request.message, self._servers
        method = message["method"]
        if odd := wire.lookalike(part(message, "params"), _PARAMS):
            raise Fault(BAD_PARAMS, f"The parameter {odd} is spelt in the wrong case.")
        if method in ("tools/call", "resources/read", "prompts/get"):
            attempt = self._call if method == "tools/call" else self._read
            return await self._guard.patiently(partial(attempt, request), partial(_tell, request))
        if method == "tools/list":
            return _success(await servers.list_tools(message))
        if _is_judged(method):
            raise Fault(wire.NO_METHOD, f"There is no method {method[:200]!r}.")
        if method in _TO_ALL:
            return _success(await servers.to_all(message, request.send))
        if servers.only:
            return await self._relay(servers.only, message, request.send)
        if method in LISTS:
            return _success(await servers.list_others(message))
        if method == "subscriptions/listen":
            return await self._listen(message, request.send)
        return await self._route(message, request.send)

    async def _call(self, request: Request) -> Json:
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

    async def _read(self, request: Request) -> Json:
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
                args, kinds = {key: own, "path": unquote(host + url.path)}, {"path": "list"}
        return await self._gated(link, McpCall(self._guard, target, args, ask, kinds=kinds), params)

    async def _gated(self, link: Link, call: McpCall, params: Json) -> Json:
        call.rest = {key: params[key] for key in params.keys() - _PARAMS}
        try:
            result = await call.make()
            response = call.response | _success(result)
        except Fault as fault:
            response = fault.reply()
        return await self._inspected(link, response)

    async def _relay(self, link: Link, message: Json, send: Send) -> Json:
        response = await link.ask(message, send)
        if message["method"].startswith("tasks/") and "result" in response:
            response["result"] = self._guard.fit(response["result"], is_tools=True)
        return await self._inspected(link, response)

    async def _inspected(self, link: Link, response: Json) -> Json:
        """A response can carry requests of the server's, and each has to pass."""
        result = part(response, "result")
        requests = [*part(result, "inputRequests").values()]
        if isinstance(urls := part(response, "error", "data").get("elicitations"), list):
            requests += [{"method": "elicitation/create", "params": each} for each in urls]
        if len(requests) > SERVER_REQUESTS:
            raise Fault(INTERNAL, f"The server {link.name} asks over {SERVER_REQUESTS} things.")
        for each in map(part, requests):
            await self._serve(link, each, _left_to_the_client)
        if isinstance(id := (part(result, "task") or result).get("taskId"), str):
            self._task_owners.setdefault(id, link)
        return response

    async def _route(self, message: Json, send: Send) -> Json:
        """Among several servers: to the one that has what it names, or the first that knows it."""
        params, links = part(message, "params"), self._servers.links
        ref = part(params, "ref")
        if isinstance(name := ref.get("name"), str):
            link, name = await self._servers.owner(name, message, is_prompt=True)
            links, message = [link], amend(message, ref={**ref, "name": name})
        elif isinstance(uri := (ref or params).get("uri"), str):
            links = [(await self._servers.owner(uri, message, is_prompt=False))[0]]
        elif owner := self._task_owners.get(str(params.get("taskId"))):
            links = [owner]
        for link in links:
            response = await self._relay(link, message, send)
            if part(response, "error").get("code") != wire.NO_METHOD:
                break
        return response

    async def _listen(self, message: Json, send: Send) -> Json:
        """Several servers' streams as one, with one acknowledgement."""

        def forward(heard: Json) -> None:
            if heard["method"] != ACKNOWLEDGED:
                send(heard)

        meta, wanted = {wire.SUBSCRIPTION: message["id"]}, part(message, "params", "notifications")
        send(wire.compose(ACKNOWLEDGED, _meta=meta, notifications=wanted))
        streams = (link.ask(message, forward) for link in self._servers.links)
        await asyncio.gather(*streams, return_exceptions=True)
        return _success(wire.complete(message, {"_meta": meta}))

    def _heard(self, link: Link, message: Json, send: Send | None) -> None:
        send = send or self._push
        if message["method"] == CANCELLED:
            self._cancel(link, message)
        elif "id" not in message:
            if not _is_judged(message["method"]):
                send(message)
        elif sum(asker is link for asker, _ in self.tasks.values()) >= SERVER_REQUESTS:
            link.tell(Fault(INTERNAL, f"{SERVER_REQUESTS} requests are open.").reply(message["id"]))
        else:
            ask = partial(self._ask_client, message, send)
            work = partial(self._serve, link, message, ask)
            transport = link.transport  # the answer is for this run of the server, and no later one

            def answer(response: Json) -> None:
                if link.transport is transport:
                    link.tell(response)

            self._start(link, message["id"], self._reply(message, answer, work))

    async def _serve(
        self, link: Link, message: Json, ask: Callable[[Json], Awaitable[Json]]
    ) -> Json:
        """A request of the server's own: for sampling, elicitation, roots or anything else."""
        if message.get("method") == "ping":
            return await ask({})

        def attempt() -> Awaitable[Json]:
            return McpCall(self._guard, _target(link, message), part(message, "params"), ask).make()

        return _success(await self._guard.patiently(attempt, lambda _: None))

    async def _ask_client(self, message: Json, send: Send, _: Json) -> Json:
        id = next(self._ids)
        answer = self._answers[id] = asyncio.get_running_loop().create_future()
        try:
            send({**message, "id": id})
            return await answer
        except asyncio.CancelledError:
            send(wire.compose(CANCELLED, requestId=id))
            raise
        finally:
            del self._answers[id]


def _is_judged(method: str) -> bool:
    """Without an id or in another case, a lenient peer could still carry one of these out."""
    return method.strip().casefold() in _JUDGED


def _ask(link: Link, request: Request, own: Json, args: Json) -> Awaitable[Json]:
    """Under the server's own name for it, with the arguments that were judged."""
    given = {"arguments": args} if args or "arguments" in request.message["params"] else {}
    return link.ask(amend(request.message, **own, **given), request.send)


def _ask_as_it_is(link: Link, request: Request, _: Json) -> Awaitable[Json]:
    return link.ask(request.message, request.send)


async def _left_to_the_client(_: Json) -> Json:
    return _success({})


def _target(link: Link, message: Json) -> str:
    """With a colon, which a tool's target never has."""
    group, _, rest = str(message.get("method")).partition("/")
    return f"{link.name}/{escape(group)}:{escape(rest)}"


def _success(result: Json) -> Json:
    return {"jsonrpc": "2.0", "result": result}


def _tell(request: Request, why: str) -> None:
    if (token := part(request.message, "params", "_meta").get("progressToken")) is not None:
        notice = wire.compose(
            "notifications/progress", progressToken=token, progress=0, message=why
        )
        request.send(notice)


def _waits(deferred: Deferred) -> str:
    return f"{deferred} That is for the user to do. Tell them, and then make the same call again."
