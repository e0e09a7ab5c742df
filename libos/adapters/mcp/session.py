"""One client's conversation with its servers: where each message goes, and its reply."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from typing import Any

from libos import limits
from libos.adapters.mcp import wire
from libos.adapters.mcp.calls import Guard, said
from libos.adapters.mcp.judged import PARAMS, Judged, Request, is_judged
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.servers import LISTS, Servers
from libos.adapters.mcp.wire import BAD_PARAMS, INTERNAL, Fault, Json, Send, amend, part
from libos.errors import Deferred, Denied, LibosError
from libos.kernel.failures import summary
from libos.tools.results import explain

CANCELLED = "notifications/cancelled"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
_TO_ALL = ("initialize", "server/discover", "ping", "logging/setLevel")
log = logging.getLogger("libos")
Task = asyncio.Task[None]


class Session:
    """`push` takes the messages that belong to no request."""

    def __init__(self, guard: Guard, push: Send) -> None:
        self._guard, self._push = guard, push
        self._servers = Servers(guard, self._heard)
        self._judged = Judged(guard, self._servers)
        self.tasks: dict[Task, tuple[Link | None, Any]] = {}  # who asked, and under which id
        self._answers: dict[Any, asyncio.Future[Json]] = {}  # that the client owes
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
        elif len(self.tasks) >= limits.MCP_REQUESTS:
            if id is not None:
                request.send(Fault(INTERNAL, f"{limits.MCP_REQUESTS} requests are open.").reply(id))
        elif id is not None:
            work = partial(self._answer, request, self._greeted)
            task = self._start(None, id, self._reply(message, request.send, work))
            self._greeted = task if method == "initialize" else self._greeted
            return task
        elif not is_judged(method):
            self._start(None, None, self._notify(message, self._greeted))
        return None

    async def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        await self._judged.tasks.close()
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
                response = wire.success(wire.complete(message, said(text, failed=True)))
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
        if odd := wire.lookalike(part(message, "params"), PARAMS):
            raise Fault(BAD_PARAMS, f"The parameter {odd} is spelt in the wrong case.")
        if method in ("tools/call", "resources/read", "prompts/get"):
            attempt = self._judged.call if method == "tools/call" else self._judged.read
            return await self._guard.patiently(partial(attempt, request), partial(_tell, request))
        if method == "tools/list":
            return wire.success(await servers.list_tools(message))
        if is_judged(method):
            raise Fault(wire.NO_METHOD, f"There is no method {method[:200]!r}.")
        if method in _TO_ALL:
            return wire.success(await servers.to_all(message, request.send))
        if servers.only:
            return await self._judged.relay(servers.only, message, request.send)
        if method in LISTS:
            return wire.success(await servers.list_others(message))
        if method == "subscriptions/listen":
            return await self._listen(message, request.send)
        return await self._route(message, request.send)

    async def _route(self, message: Json, send: Send) -> Json:
        """Among several servers: to the one that has what it names, or the first that knows it."""
        params, links = part(message, "params"), self._servers.links
        ref = part(params, "ref")
        if isinstance(name := ref.get("name"), str):
            link, name = await self._servers.owner(name, message, is_prompt=True)
            links, message = [link], amend(message, ref={**ref, "name": name})
        elif isinstance(uri := (ref or params).get("uri"), str):
            links = [(await self._servers.owner(uri, message, is_prompt=False))[0]]
        elif owners := [it for it, id in self._judged.tasks.known if id == params.get("taskId")]:
            links = owners[:1]
        for link in links:
            response = await self._judged.relay(link, message, send)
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
        return wire.success(wire.complete(message, {"_meta": meta}))

    def _heard(self, link: Link, message: Json, send: Send | None) -> None:
        send = send or self._push
        if message["method"] == CANCELLED:
            self._cancel(link, message)
        elif "id" not in message and message["method"].startswith("notifications/tasks"):
            if len(self.tasks) < limits.MCP_REQUESTS:
                self._start(None, None, self._judged.notice(link, message, send))
        elif "id" not in message:
            if not is_judged(message["method"]):
                send(message)
        elif sum(asker is link for asker, _ in self.tasks.values()) >= limits.MCP_SERVER_REQUESTS:
            link.tell(
                Fault(INTERNAL, f"{limits.MCP_SERVER_REQUESTS} requests are open.").reply(
                    message["id"]
                )
            )
        else:
            ask = partial(self._ask_client, message, send)
            work = partial(self._judged.serve, link, message, ask)
            transport = link.transport  # the answer is for this run of the server, and no later one

            def answer(response: Json) -> None:
                if link.transport is transport:
                    link.tell(response)

            self._start(link, message["id"], self._reply(message, answer, work))

    async def _ask_client(self, message: Json, send: Send, _: Json) -> Json:
        id = next(self._ids)
        answer = self._answers[id] = asyncio.Future[Json]()
        try:
            send({**message, "id": id})
            return await answer
        except asyncio.CancelledError:
            send(wire.compose(CANCELLED, requestId=id))
            raise
        finally:
            del self._answers[id]


def _tell(request: Request, why: str) -> None:
    if (token := part(request.message, "params", "_meta").get("progressToken")) is not None:
        notice = wire.compose(
            "notifications/progress", progressToken=token, progress=0, message=why
        )
        request.send(notice)


def _waits(deferred: Deferred) -> str:
    return f"{deferred} That is for the user to do. Tell them, and then make the same call again."
