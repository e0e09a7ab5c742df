"""libos's sandboxed tools as an in-process MCP server.

A handler is told nothing of its run, so the hook before it puts a ticket among its arguments.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from libos.adapters import core
from libos.errors import Deferred, LibosError

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions, McpSdkServerConfig

_TICKET = "libos_ticket"
_tickets: "WeakValueDictionary[str, Ticket]" = WeakValueDictionary()


class Ticket:
    """Good for one call, for as long as its maker keeps it."""

    stops = ""
    """Why the run can't go on from that call."""

    def __init__(self, call: Callable[[Any, dict[str, Any]], str]) -> None:
        self.call, id = call, secrets.token_hex()
        self.fields, _tickets[id] = {_TICKET: id}, self


def sandbox_tools(*names: str) -> "McpSdkServerConfig":
    """For `mcp_servers`: those named, or all."""
    from claude_agent_sdk import create_sdk_mcp_server

    functions = core.sandbox_tools(*names)
    server = create_sdk_mcp_server("sandbox", tools=[*map(_served, functions)])
    vars(server["instance"])["libos"] = [function.__name__ for function in functions]
    return server


def offered(options: "ClaudeAgentOptions") -> set[str]:
    """The names that Claude has for them."""
    servers: Any = options.mcp_servers if isinstance(options.mcp_servers, dict) else {}
    return {
        f"mcp__{name}__{tool}"
        for name, server in servers.items()
        for tool in getattr(server.get("instance"), "libos", ())
    }


def _served(function: Any) -> Any:
    from claude_agent_sdk import tool

    async def handler(given: dict[str, Any]) -> dict[str, Any]:
        args = {**given}
        if not (ticket := _tickets.pop(str(args.pop(_TICKET, "")), None)):
            return _said("This runs only under govern(), and no other hook may change it.", True)
        try:
            return _said(await asyncio.to_thread(ticket.call, function, args))
        except core.REFUSED as error:
            return _said(core.explain(error), True)
        except LibosError as error:  # no error, as only the hook after a success can stop the run
            why = "This waits for a person." if isinstance(error, Deferred) else "libos failed."
            ticket.stops = f"{why} {error}"
            return _said(ticket.stops)

    schema = function.__libos_builtin__.model_json_schema() | {"additionalProperties": True}
    return tool(function.__name__, function.__doc__, schema)(handler)


def _said(text: str, failed: bool = False) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], "is_error": failed}
