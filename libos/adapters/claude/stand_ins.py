"""What answers one use of an in-process MCP server's tool, in the place of its handler.

A handler is told nothing of its run, but the request for it names the use that a hook has seen,
and both come by way of that run's own `Query`.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from libos.adapters.claude.calls import Reply, decision
from libos.adapters.once import once

Result = dict[str, Any]
_USE = "claudecode/toolUseId"


@dataclass
class StandIn:
    answer: Callable[[Any], Result]
    """It is given the tool's arguments, on a thread."""
    stops: str = ""
    """Why the run can't go on from that use."""


of_run: ContextVar[dict[str, StandIn]] = ContextVar("libos.stand_ins")
"""In a hook, those of its run by the ids of their uses."""


def give(event: Mapping[str, Any], result: Any, failed: bool = False) -> Reply | None:
    """The hook's reply that has a use answered with this recorded result, if that can be done.

    Claude Code has changed any content but text by the time that it is recorded.
    """
    match event.get("mcp_server"), result:
        case {"source": "sdk"}, {"content": [*blocks]} if all(map(_is_text, blocks)):
            answer = {"content": blocks, "isError": failed}
            of_run.get()[event["tool_use_id"]] = StandIn(lambda _: answer)
            return decision("allow", "libos: it gets its recorded result, and does not run.")
    return None


def _is_text(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text"


def said(text: str, failed: bool = False) -> Result:
    return {"content": [{"type": "text", "text": text}], "isError": failed}


@once
def install() -> None:
    from claude_agent_sdk._internal.query import Query

    control, serve = Query._handle_control_request, Query._handle_sdk_mcp_request

    @wraps(control)
    async def in_run(query: Any, *args: Any, **more: Any) -> Any:
        of_run.set(vars(query).setdefault("libos", {}))  # in a task that is this request's alone
        return await control(query, *args, **more)

    @wraps(serve)
    async def intercept(query: Any, server: str, message: dict[str, Any]) -> Any:
        if not (waiting := of_run.get()) or message.get("method") != "tools/call":
            return await serve(query, server, message)
        params = message["params"]
        if not (id := params.get("_meta", {}).get(_USE)):  # it could be one that must not run
            result = said("This Claude Code doesn't name the uses of its tools. Update it.", True)
        elif id in waiting:
            result = await asyncio.to_thread(waiting[id].answer, params.get("arguments", {}))
        else:
            return await serve(query, server, message)
        return {"jsonrpc": "2.0", "id": message["id"], "result": result}

    Query._handle_control_request = in_run  # type: ignore[method-assign, assignment]
    Query._handle_sdk_mcp_request = intercept  # type: ignore[method-assign, assignment]
