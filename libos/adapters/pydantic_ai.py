"""Pydantic AI: `agent = govern(Agent(...), "policy.yaml")`.

The gate is where the tool manager calls a toolset. So it is inside every capability's hooks,
and meets the tools of agents that a tool starts. Outside a governed run, the classes work as they
did.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import wraps
from typing import Any, NoReturn, TypeVar

from pydantic_ai import Agent, DeferredToolRequests, ToolReturn, _output
from pydantic_ai._agent_graph import resolve_conversation_id
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, TextContent, UserPromptPart
from pydantic_ai.models import Model
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.tool_manager import ToolManager

from libos.adapters.core import REFUSED, Sessions, Turn, active, explain, ungateable
from libos.adapters.once import once
from libos.errors import BadInput, Deferred

Governed = TypeVar("Governed", bound=Agent[Any, Any])
OWN_KINDS = ("tool_search", "memory")  # native tools whose work a function tool does


def govern(agent: Governed, policy: Any = None, **options: Any) -> Governed:
    """The same agent, each of whose `conversation_id`s is a session. See `Sessions`."""
    if not isinstance(agent, Agent):
        raise BadInput(
            f"govern() takes an Agent, not {agent!r:.80}. Govern it before it is wrapped."
        )
    _install()
    _check(agent.root_capability.get_native_tools(), ())
    sessions, start = Sessions(policy, **options), agent.iter

    @asynccontextmanager
    async def held(user_prompt: Any = None, **more: Any) -> AsyncIterator[Any]:
        if whole := more.get("conversation"):
            history, id = whole.messages, whole.conversation_id
        else:
            history = more.get("message_history") or []
            id = resolve_conversation_id(more.get("conversation_id"), history)
            more["conversation_id"] = id
        goal, resumed = _goal(user_prompt, history)
        async with sessions.turn(id, goal=goal, resumed=resumed) as turn:
            if resumed:
                turn.add_goal(_text(user_prompt))
            async with start(user_prompt, **more) as run:
                yield run
            turn.paused = not run.result or isinstance(run.result.output, DeferredToolRequests)

    def realtime(*_: Any, **__: Any) -> NoReturn:
        raise ungateable("a realtime session", "it has no turns")

    vars(agent).update(iter=held, realtime=realtime)
    return agent


def _text(content: Any) -> str:
    parts = [content] if isinstance(content, str) else content or ()
    texts = (part.content if isinstance(part, TextContent) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _goal(prompt: Any, history: list[ModelMessage]) -> tuple[str, bool]:
    """The message that began this turn, and whether the turn is already under way."""
    answered: set[Any] = set()
    unanswered = False
    for message in reversed(history):
        if isinstance(message, ModelResponse):
            unanswered = any(call.tool_call_id not in answered for call in message.tool_calls)
            break
        answered |= {getattr(part, "tool_call_id", None) for part in message.parts}
    if prompt is not None and not unanswered:
        return _text(prompt), False
    for message in reversed(history):
        asked = [part for part in message.parts if isinstance(part, UserPromptPart)]
        # What a tool returns can come as a user's part too, beside its result.
        if asked and not any(hasattr(part, "tool_call_id") for part in message.parts):
            return _text(asked[-1].content), message is not history[-1]
    return "", bool(history)


def _check(native: Sequence[Any], functions: Sequence[Any]) -> None:
    for tool in native:
        if isinstance(tool, AbstractNativeTool) and tool.kind not in OWN_KINDS:
            raise ungateable(type(tool).__name__)
    for tool in functions:
        if tool.kind == "external":
            raise ungateable(f"the external tool {tool.name}", "it runs outside the agent")


@once
def _install() -> None:
    execute, prepare = ToolManager._raw_execute, Model.prepare_request
    output = _output.execute_output_function

    @wraps(prepare)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        settings, parameters = prepare(model, *args, **kwargs)
        if active():
            _check(parameters.native_tools, parameters.function_tools)
            for name in filter((settings or {}).get, ["openai_native_tools"]):
                raise ungateable(f"the {name} in the model settings")
        return settings, parameters

    @wraps(execute)
    async def gated(manager: Any, validated: Any, **how: Any) -> Any:
        if (turn := active()) and validated.tool.tool_def.kind != "output":
            real, manager = manager, object.__new__(type(manager))
            vars(manager).update(vars(real), toolset=_Gated(turn, real.toolset))
        return await execute(manager, validated, **how)

    @wraps(output)
    async def gated_output(schema: Any, **how: Any) -> Any:
        return await output(_GatedOutput(schema) if active() else schema, **how)  # type: ignore[arg-type]

    vars(_output)["execute_output_function"] = gated_output
    Model.prepare_request = checked  # type: ignore[method-assign, assignment]
    ToolManager._raw_execute = gated  # type: ignore[method-assign, assignment]


class _Gated:
    def __init__(self, turn: Turn, toolset: Any) -> None:
        self._turn, self._toolset = turn, toolset

    async def call_tool(self, name: str, args: dict[str, Any], ctx: Any, tool: Any) -> Any:
        source = tool
        while hasattr(source, "source_tool"):
            source = source.source_tool
        schema = getattr(getattr(source, "call_func", None), "__self__", None)
        try:
            return await _call(
                self._turn,
                name,
                args,
                ctx,
                schema,
                lambda: self._toolset.call_tool(name, args, ctx, tool),
            )
        except REFUSED as error:
            raise ToolFailed(explain(error)) from None
        except Deferred as deferred:
            if self._turn.in_tool:  # a sub-agent can't pause, so its caller does
                raise
            raise ApprovalRequired({"libos": deferred.id, "reason": str(deferred)}) from None


class _GatedOutput:
    """An output function is a tool too, though the framework can't pause at one."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema

    async def call(self, args: dict[str, Any], ctx: Any) -> Any:
        schema, turn = self._schema, active()
        name = schema.function.__name__
        try:
            return turn and await _call(
                turn, name, args, ctx, schema, lambda: schema.call(args, ctx)
            )
        except REFUSED as error:
            raise ModelRetry(explain(error)) from None


async def _call(
    turn: Turn,
    name: str,
    args: dict[str, Any],
    ctx: Any,
    schema: Any,
    work: Callable[[], Awaitable[Any]],
) -> Any:
    async def run(_: object) -> Any:
        return await work()

    if schema and ctx._tool_call:  # a default that is made anew has no value in the JSON schema
        listed = schema.json_schema
        fields, required = listed.get("properties", {}), listed.get("required", ())
        if len(fields) > len(required):
            made = {name for name, it in fields.items() if "default" not in it}
            made = made.difference(required, ctx._tool_call.args_as_dict())
            args = {name: value for name, value in args.items() if name not in made}
    messages = ctx.messages
    replies = (at for at in reversed(range(len(messages))) if messages[at].kind == "response")
    return await turn.call(
        name,
        args,
        run,
        id=ctx.tool_call_id,
        at=next(replies, ""),
        declared=getattr(schema, "function", None),
        pauses=(ApprovalRequired,),
        afresh=True,
        signals=(ModelRetry, ToolFailed, CallDeferred),
        plain=lambda value: value.return_value if isinstance(value, ToolReturn) else value,
    )
