"""The servers of an image's `mcp` file, as tools named `server/tool`.

What they offer is one recorded step, so a replay needs no server, and a resume starts each only
when a call has no record.
"""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from copy import copy
from functools import cached_property, partial
from typing import Any, TypeVar

from libos.adapters.mcp import config, maps, wire
from libos.adapters.mcp.calls import Guard, McpCall
from libos.adapters.mcp.catalog import Tool, permissible
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.servers import Servers
from libos.adapters.mcp.wire import Fault, Json, Send, part
from libos.errors import Deferred, Denied, LibosError, ToolError
from libos.kernel.call import Call
from libos.kernel.primitives.tool import ToolCall
from libos.kernel.process import Process
from libos.kernel.runner import Program, late_outcomes
from libos.kernel.threads import threads
from libos.kernel.tools import HostTool

T = TypeVar("T")
_HELLO = {"protocolVersion": wire.HANDSHAKE, "capabilities": {}, "clientInfo": wire.LIBOS}
_ENVELOPE = {wire.VERSION: wire.STATELESS, wire.CAPABILITIES: {}}


def names(file: str) -> list[str]:
    return [*config.read(file, live=False).servers]


async def run(file: str, program: Program, proc: Process, goal: str) -> Any:
    connected = Connected(proc.run)
    connected.image, connected.clients = proc.image, Clients(proc, file)
    try:
        for offer in await proc._make(Offers(connected.clients)):
            proc.run.tools[offer["name"]] = Offered(offer)
        return await program(connected, goal)
    finally:
        if "servers" in vars(connected.clients):
            await late_outcomes(proc.run)
            await _apart(connected.clients.close())


async def _apart(work: Coroutine[Any, Any, T]) -> T:
    """On the one loop that has the connections, whichever loop or thread makes the call."""
    future = Context().run(asyncio.run_coroutine_threadsafe, work, threads.loop())
    return await asyncio.wrap_future(future)


class Clients:
    def __init__(self, proc: Process, file: str) -> None:
        self.proc, self._file = proc, file
        self._meta: dict[Link, Json] = {}  # what each server's revision adds to a request
        self._greeting = asyncio.Lock()
        settings = config.Config() if proc.run.replaying else config.read(file)
        settings.builtin = False
        self.guard = Guard(
            proc, settings, file, None if proc.run.replaying else proc.run.spec["workspace"]
        )

    @cached_property
    def servers(self) -> Servers:
        return Servers(self.guard, _refuse)

    async def tools(self, link: Link, fresh: bool = False) -> dict[str, Tool]:
        async with self._greeting:
            if link not in self._meta:
                greeting = wire.compose("initialize", **_HELLO)
                if "result" in await link.ask(greeting):
                    link.greeting, self._meta[link] = greeting, {}
                    link.tell(wire.compose("notifications/initialized"))
                else:
                    self._meta[link] = {"_meta": _ENVELOPE}
        catalog = self.servers.catalogs[link]
        if fresh or catalog.is_stale:
            await catalog.refresh(wire.compose("tools/list", **self._meta[link]))
        return catalog.tools

    async def offers(self) -> list[Json]:
        found = []
        for link, tools in (await self.servers.each(self.tools, whole=True)).items():
            allowed = permissible(self.proc.run, [tool.target for tool in tools.values()])
            for name, (target, definition, _) in tools.items():
                offer = {"name": target, "description": str(definition.get("description") or "")}
                offer |= {"tool": name, "effect": self.guard.effect(link.name, name)}
                more = {"parameters": part(definition, "inputSchema"), "map": self._map(link, name)}
                found += [offer | more] * (target in allowed)
        return found

    def _map(self, link: Link, name: str) -> maps.Map:
        declared = part(link.schemas[name], "properties")
        return maps.find(name, declared, link.schemas, link.server.map)

    async def ask(self, offer: Json, args: Json) -> Json:
        server, name = offer["name"].partition("/")[0], offer["tool"]
        link = next((each for each in self.servers.links if each.name == server), None)

        async def unheld(link: Link) -> None:
            tool = (await self.tools(link)).get(name)
            if tool and tool.held:
                tool = (await self.tools(link, fresh=True)).get(name)
            if tool is None or tool.held:
                raise tool.held if tool and tool.held else Denied(f"{server} no longer has {name}.")

        try:
            if link is None:
                raise Denied(f"{self._file} no longer has the server {server}.")
            await self.guard.patiently(partial(unheld, link), lambda _: None)
        except (Deferred, Denied, Fault) as error:  # nothing was sent, so nothing is in doubt
            raise Fault(wire.REFUSED, str(error)) from None
        return await link.ask(
            wire.compose("tools/call", name=name, arguments=args, **self._meta[link])
        )

    async def close(self) -> None:
        for link in self.servers.links:
            link.close()


def _refuse(link: Link, message: Json, _: Send | None) -> None:
    if "id" in message:
        refusal = Fault(wire.NO_METHOD, "This client takes no requests.").reply(message["id"])
        pong = {"jsonrpc": "2.0", "id": message["id"], "result": {}}
        link.tell(pong if message["method"] == "ping" else refusal)


class Offers(Call):
    op, judged, leaves, is_async = "tool", False, True, True

    def __init__(self, clients: Clients) -> None:
        super().__init__(clients.proc.run, "mcp/tools:list", {})
        self._clients = clients

    async def perform(self) -> list[Json]:
        try:
            return await _apart(self._clients.offers())
        except (Fault, LibosError) as error:
            raise ToolError(str(error), type(error).__name__) from None


class Offered(HostTool):
    def __init__(self, offer: Json) -> None:
        def function(**_: Any) -> None:
            raise LibosError("A registered tool with grants of its own can't call an MCP server.")

        super().__init__(function)
        self.name, self.offer = offer["name"], offer

    def describe(self) -> Json:
        return {key: self.offer[key] for key in ("name", "description", "parameters")}


class ServedCall(McpCall):
    async def perform(self) -> Json:
        return await _apart(super().perform())


class Connected(Process):
    clients: Clients

    def _twin(self) -> Process:
        return copy(self)

    def _make(self, call: Call) -> Coroutine[Any, Any, Any]:
        if isinstance(call, ToolCall) and isinstance(tool := self.run.tools[call.target], Offered):
            offer, clients = tool.offer, self.clients
            ask = partial(clients.ask, offer)
            call = ServedCall(
                clients.guard, call.target, call.args, ask, offer["effect"], offer["map"]
            )
            call.survey()
        return super()._make(call)

    def call_sync(self, name: str, /, **args: Any) -> Any:
        return self.sync(self.call(name, **args))
