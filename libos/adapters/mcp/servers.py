"""One client's servers as a whole: what goes to all of them, and whose each name is."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from os.path import commonprefix

from libos import limits
from libos.adapters.mcp import wire
from libos.adapters.mcp.calls import Guard
from libos.adapters.mcp.catalog import Catalog, Tool, beside, permissible
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.wire import BAD_PARAMS, INTERNAL, NO_METHOD, Fault, Json, Send

LISTS = {
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}
log = logging.getLogger("libos")
Results = dict[Link, Json]


class Servers:
    def __init__(self, guard: Guard, heard: Callable[[Link, Json, Send | None], None]) -> None:
        self.links = [Link(name, server, heard) for name, server in guard.servers.items()]
        if guard.config.builtin:
            from libos.adapters.mcp.builtin import Builtin

            self.links.append(Builtin(guard))
        self.only = self.links[0] if len(self.links) == 1 else None
        self._run, self._heard = guard.proc.run, heard
        self.catalogs = {link: Catalog(link, self._run) for link in self.links}
        self._tools: dict[str, tuple[Link, str]] = {}  # by the name that the client sees
        self._listed: dict[str, dict[str, tuple[Link, str]]] = {method: {} for method in LISTS}
        self._stateless: set[Link] = set()

    async def each(self, ask: Callable[[Link], Awaitable[Json]], whole: bool = False) -> Results:
        """Unless it has to be `whole`, a server that fails is left out, if any other answers."""

        async def one(link: Link) -> Json | Fault:
            try:
                async with asyncio.timeout(None if self.only else limits.MCP_SLOW_SECONDS):
                    return await ask(link)
            except TimeoutError:
                return Fault(
                    INTERNAL, f"The server {link.name} took over {limits.MCP_SLOW_SECONDS} s."
                )
            except Fault as fault:
                return fault

        ends = dict(zip(self.links, await asyncio.gather(*map(one, self.links)), strict=True))
        faults = {link: end for link, end in ends.items() if isinstance(end, Fault)}
        if faults and (whole or len(faults) == len(ends)):
            raise next(iter(faults.values()))
        for link, fault in faults.items():
            if fault.code != NO_METHOD:
                log.warning("Leaving out the server %s: %r", link.name, str(fault)[:500])
        return {link: end for link, end in ends.items() if isinstance(end, dict)}

    async def to_all(self, request: Json, send: Send | None = None) -> Json:
        """If one server can't be stateless, the client falls back to a handshake with all."""
        method = request["method"]

        async def ask(link: Link) -> Json:
            if method == "initialize":
                if link in self._stateless or (link.greeting and not self.only):
                    link.close()  # a server keeps to the revision that it began with
                    self._stateless.discard(link)
                link.greeting = request
            try:
                result = wire.result_of(await link.ask(request, send))
            except Fault as fault:
                if method == "initialize" and fault.code != INTERNAL:
                    link.greeting = None
                raise
            if method == "server/discover":
                self._stateless.add(link)
            return result

        results = await self.each(ask, whole=method == "server/discover")
        merged = _merge([*results.values()])
        if self.only or method not in ("initialize", "server/discover"):
            return merged
        said = [
            f"{k.name}: {v['instructions']}" for k, v in results.items() if v.get("instructions")
        ]
        merged |= {"instructions": "\n\n".join(said)} if said else {}
        if method == "initialize":
            version = min(str(each.get("protocolVersion")) for each in results.values())
            return merged | {"protocolVersion": version, "serverInfo": wire.LIBOS}
        lists = [wire.items(each, "supportedVersions") for each in results.values()]
        shared = [version for version in lists[0] if all(version in each for each in lists)]
        return merged | {
            "supportedVersions": shared,
            "_meta": {f"{wire.META}serverInfo": wire.LIBOS},
        }

    async def list_tools(self, request: Json) -> Json:
        results = await self._refresh(request, lambda _: True)
        tools = {
            shown: (link, self.catalogs[link].tools[name])
            for shown, (link, name) in self._tools.items()
            if link in results
        }
        allowed = permissible(self._run, [tool.target for _, tool in tools.values()])
        merged = _merge([*results.values()])
        merged["tools"] = [
            {**tool.definition, "name": shown}
            for shown, (link, tool) in tools.items()
            if link.is_ours or tool.target in allowed
        ]
        if "cacheScope" in merged:  # the list follows the policy and the pins
            merged |= {"cacheScope": "private", "ttlMs": 0}
        return merged

    async def tool(self, shown: str, request: Json) -> tuple[Link, Tool]:
        """Only a tool that its server lists can be called, as only that one is pinned."""
        owner, name = self._tools.get(shown, (None, ""))
        tool = owner and self.catalogs[owner].tools.get(name)
        held = tool and tool.held
        if not (owner and tool) or held or self.catalogs[owner].is_stale:
            await self._refresh(beside(request, "tools/list"), lambda each: owner in (None, each))
            # A clash that began in this very moment leaves the call with the server it was for.
            owner, name = (owner, name) if owner else self._tools.get(shown, (None, ""))
            if not (owner and (tool := self.catalogs[owner].tools.get(name))):
                raise Fault(BAD_PARAMS, f"Unknown tool: {shown[:200]}")
        if held and not tool.held and owner.greeting:  # the client still has the old definition
            self._heard(owner, wire.compose("notifications/tools/list_changed"), None)
        return owner, tool

    async def _refresh(self, request: Json, wanted: Callable[[Link], bool]) -> Results:
        links = [*filter(wanted, self.links)]
        try:
            if len(links) == 1:
                return {links[0]: await self.catalogs[links[0]].refresh(request)}
            return await self.each(lambda link: self.catalogs[link].refresh(request))
        finally:
            self._tools = self._name({link: [*e.tools] for link, e in self.catalogs.items()})

    def _name(self, names: dict[Link, list[str]]) -> dict[str, tuple[Link, str]]:
        """A name that two servers have, or that could pass for one such, gets a prefix."""
        counts = Counter(name for each in names.values() for name in {*each})
        prefixes = () if self.only else tuple(f"{link.name}__" for link in self.links)
        return {
            f"{link.name}__" * (counts[name] > 1 or name.startswith(prefixes)) + name: (link, name)
            for link, each in names.items()
            for name in each
        }

    async def list_others(self, request: Json) -> Json:
        key, field = LISTS[method := request["method"]]
        results = await self.each(lambda link: link.listing(request, key))
        items = {(link, str(e.get(field))): e for link, got in results.items() for e in got[key]}
        if field == "name":
            found = self._name({link: [n for at, n in items if at is link] for link in results})
        else:  # a URI is the resource's own, so the first server that has it keeps it
            found = {}
            for link, uri in items:
                found.setdefault(uri, (link, uri))
        self._listed[method] = found
        merged = [{**items[own], field: shown} for shown, own in found.items()]
        return _merge([*results.values()]) | {key: merged}

    async def owner(self, shown: str, request: Json, is_prompt: bool) -> tuple[Link, str]:
        """Of a prompt or a resource. An unlisted URI goes where the most of it is known."""
        if self.only:
            return self.only, shown
        methods = [method for method in LISTS if (method == "prompts/list") == is_prompt]
        if not any(shown in self._listed[method] for method in methods):
            asks = (self.list_others(beside(request, method)) for method in methods)
            await asyncio.gather(*asks, return_exceptions=True)
        known = {name: own for method in methods for name, own in self._listed[method].items()}
        if shown in known:
            return known[shown]
        common = {commonprefix([shown, uri]): own[0] for uri, own in known.items()}  # noqa: RUF071
        if is_prompt or ":" not in (best := max(common, key=len, default="")):
            raise Fault(BAD_PARAMS, f"No server has {shown[:200]}.")
        return common[best], shown


def _merge(objects: list[Json]) -> Json:
    """Key by key. Of values that aren't objects, the first that is true."""
    merged: Json = {}
    for key, value in (item for each in objects for item in each.items()):
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge([merged[key], value])
        elif not merged.get(key):
            merged[key] = value
    return merged
