"""A server's tools: their pinned definitions, their targets, and whether to show them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from urllib.parse import quote

from libos import limits
from libos.adapters.mcp import maps, pins, wire
from libos.adapters.mcp.calls import Guard, McpCall
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.wire import Json, part
from libos.capabilities.grants import Grant
from libos.errors import Deferred, Denied, InvalidCall
from libos.kernel import policies, registry
from libos.kernel.run import Run
from libos.policy.clues import Clues
from libos.policy.policy import Policy
from libos.policy.rules import Rule


class Tool(NamedTuple):
    target: str
    definition: Json
    held: Deferred | Denied | None

    def call(
        self, guard: Guard, link: Link, args: Json, ask: Callable[[Json], Awaitable[Json]]
    ) -> McpCall:
        if self.held:
            raise self.held
        name = self.definition["name"]
        if odd := wire.lookalike(args, part(link.schemas[name], "properties")):
            raise InvalidCall(f"The argument {odd} is spelt in the wrong case.")
        kinds = maps.find(name, args, link.schemas, link.server.map)
        return McpCall(guard, self.target, args, ask, guard.effect(link.name, name), kinds)


class Catalog:
    def __init__(self, link: Link, run: Run) -> None:
        self.link, self._pins = link, pins.Pins(run, link.name)
        self.tools: dict[str, Tool] = {}
        self._listing = asyncio.Lock()

    @property
    def is_stale(self) -> bool:
        return time.monotonic() > self.link.due or self._listing.locked()

    async def refresh(self, request: Json) -> Json:
        """The server's own result. It changes `tools`."""
        link = self.link
        async with self._listing:
            link.due = time.monotonic() + limits.MCP_RELIST_SECONDS
            try:
                result = await link.listing(request, "tools")
                named = {e["name"]: e for e in result["tools"] if isinstance(e.get("name"), str)}
                if len(named) > limits.MCP_TOOLS:
                    raise wire.Fault(
                        wire.INTERNAL, f"{link.name} has over {limits.MCP_TOOLS} tools."
                    )
                pinned = [*map(pins.Pinned, named.values())]
                if not link.is_ours:
                    pinned = await self._pins.check([*named.values()])
            except BaseException:
                link.due = 0
                raise
            self.tools = {
                name: Tool(f"{link.name}/{escape(name)}", *each)
                for name, each in zip(named, pinned, strict=True)
            }
            link.schemas = {name: part(each, "inputSchema") for name, each in named.items()}
        return result


def escape(name: str) -> str:
    """So that in a target it can't pass for another tool's name, or for a method."""
    return quote(name, safe="")


def beside(request: Json, method: str) -> Json:
    """A request of our own, in the revision of the client's."""
    meta = {k: v for k, v in part(request, "params", "_meta").items() if k.startswith(wire.META)}
    return wire.compose(method, _meta=meta) if wire.is_stateless(request) else wire.compose(method)


def permissible(run: Run, targets: list[str]) -> set[str]:
    """Those for which some arguments, at some time, could pass the grants and the policy."""
    journal, policy = run.journal, policies.in_force(run.policy)

    def live(_: None) -> list[Grant]:
        state = journal.state(run.pid)
        return run.authority(state, journal.account(state), None, history=False).live()

    def could(layer: Policy, near: Clues[Rule], target: str) -> bool:
        rules = [it for it in near.candidates(target) if it.selector.selects("tool", target, False)]
        denies = (rule for rule in rules if rule.effect == "deny")
        if any(not (rule.selector.tests or rule.clause.terms) for rule in denies):
            return False
        return layer.default != "deny" or any(rule.effect in ("permit", "defer") for rule in rules)

    grants = journal.read(live)
    found = {each for each in targets if registry.covered(grants, "tool", each)}
    for layer in policy.layers:
        about = (rule for rule in layer.in_force if "tool" in rule.selector.ops)
        near = Clues((it, rule) for rule in about for it in rule.selector.patterns["tool"][0])
        found = {each for each in found if could(layer, near, each)}
    return found
