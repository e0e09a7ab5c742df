"""OpenAI Agents: `Runner = governed_runner("policy.yaml")`, in place of the SDK's `Runner`.

The gate is where the SDK invokes a function tool, so it meets the tools of MCP servers, of agents
that are handed to and of agents that a tool starts. Outside a governed run, nothing changes.
"""

import json
from contextvars import ContextVar
from functools import lru_cache, wraps
from inspect import getclosurevars
from typing import Any

import agents
from agents import FunctionTool, RunState, ToolApprovalItem
from agents.agent_tool_state import peek_agent_tool_run_result
from agents.mcp import _compat
from agents.run_context import _ApprovalRecord
from agents.run_internal import prompt_cache_key, tool_execution
from agents.tool import (
    FunctionToolResult,
    _FailureHandlingFunctionToolInvoker,
    _FunctionToolInvocationResult,
    _get_function_tool_invoke_context,
    _parse_function_tool_json_input,
)
from agents.tool_context import ToolContext

from libos.adapters.arguments import digest, with_defaults
from libos.adapters.core import REFUSED, Hold, Sessions, Turn, active, explain, failure, ungateable
from libos.adapters.once import once
from libos.errors import Deferred, LibosError

MARK = "libos "  # of an empty approval record, by which a saved RunState names its turn
_streamed: ContextVar[Hold | None] = ContextVar("libos.openai_agents", default=None)


def governed_runner(policy: Any = None, **options: Any) -> type[agents.Runner]:
    """A `Runner` for which each `session=` or `conversation_id=` is a session. See `Sessions`."""
    _install()
    sessions = Sessions(policy, **options)

    def hold(agent: Any, input: Any, more: dict[str, Any]) -> Hold:
        _check(agent, set())
        id = getattr(more.get("session"), "session_id", None) or more.get("conversation_id")
        if not isinstance(input, RunState):
            return sessions.turn(id, goal=_goal(input))
        marks = [it for it in getattr(input._context, "_approvals", ()) if str(it).startswith(MARK)]
        _, prefix, id = marks[-1].split(" ", 2) if marks else ("", True, id)
        return sessions.turn(id, resumed=prefix)

    class Runner(agents.Runner):
        @classmethod
        async def run(cls, starting_agent: Any, input: Any, **more: Any) -> Any:
            async with hold(starting_agent, input, more) as turn:
                return _marked(await super().run(starting_agent, input, **more), turn)

        @classmethod
        def run_sync(cls, starting_agent: Any, input: Any, **more: Any) -> Any:
            with hold(starting_agent, input, more) as turn:
                return _marked(super().run_sync(starting_agent, input, **more), turn)

        @classmethod
        def run_streamed(cls, starting_agent: Any, input: Any, *args: Any, **more: Any) -> Any:
            token = _streamed.set(hold(starting_agent, input, more))
            try:
                return super().run_streamed(starting_agent, input, *args, **more)
            finally:
                _streamed.reset(token)

    return Runner


def _goal(input: Any) -> str:
    last = input[-1] if isinstance(input, list) and input else {"role": "user", "content": input}
    content = last.get("content") if isinstance(last, dict) and last.get("role") == "user" else ""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "input_text")
    return content if isinstance(content, str) else ""


def _marked(result: Any, turn: Turn) -> Any:
    if result.interruptions:
        turn.paused = True
        mark = f"{MARK}{turn.prefix.partition('/')[0]} {turn.conversation}"
        result.context_wrapper._approvals[mark] = _ApprovalRecord()
    return result


def _check(agent: Any, seen: set[int]) -> None:
    if isinstance(agent, agents.Agent) and id(agent) not in seen:
        seen.add(id(agent))
        _check_tools(agent, agent.tools)
        for other in (*agent.handoffs, *(tool._agent_instance for tool in agent.tools)):  # type: ignore[union-attr]
            _check(other, seen)


def _check_tools(agent: Any, tools: list[Any]) -> None:
    for tool in tools:
        if not isinstance(tool, FunctionTool):
            raise ungateable(f"{type(tool).__name__}, of {agent.name}", "it is no function tool")
    for extra in (agent.model_settings.extra_body, agent.model_settings.extra_args):
        for name in {"tools", "web_search_options"}.intersection(extra or ()):
            raise ungateable(f"the {name} in the model settings of {agent.name}")


@once
def _install() -> None:
    module: Any = tool_execution
    batch, run_module = module._FunctionToolBatchExecutor, vars(agents.run)
    invoke, execute = module._invoke_function_tool_with_metadata, batch._execute_single_tool_body
    get_all_tools, start_streaming = agents.Agent.get_all_tools, run_module["start_streaming"]

    @wraps(get_all_tools)
    async def checked_tools(agent: Any, run_context: Any) -> Any:
        tools = await get_all_tools(agent, run_context)
        if active():
            _check_tools(agent, tools)
        return tools

    async def held_streaming(**how: Any) -> None:
        if not (hold := _streamed.get()):
            return await start_streaming(**how)  # type: ignore[no-any-return]
        _streamed.set(None)
        async with hold as turn:
            await start_streaming(**how)
            turn.paused |= _marked(how["streamed_result"], turn).final_output is None

    async def gated_invoke(*, function_tool: Any, context: Any, **how: Any) -> Any:
        if not (turn := active()):
            return await invoke(function_tool=function_tool, context=context, **how)
        gated = _Gated(turn, function_tool)
        result = await invoke(function_tool=gated.tool, context=context, **how)
        if isinstance(gated.error, REFUSED):
            return _FunctionToolInvocationResult(explain(gated.error), is_sdk_generated_error=True)
        if gated.error:
            raise gated.error
        return result

    async def pausing(self: Any, **how: Any) -> Any:
        try:
            return await execute(self, **how)
        except Deferred:
            return _interruption(self, how["func_tool"], how["task_state"].tool_run.tool_call)

    def steady_grouping(**ids: Any) -> Any:
        """A run with no session gets a random cache key, which no replay would send again."""
        (kind, value), turn = grouping(**ids), active()
        return kind, digest(turn.prefix) if turn and kind == "run" else value

    def noting_errors(result: Any) -> Any:
        """The SDK gives an MCP server's error as any other result."""
        if _compat.result_is_error(result):
            _mcp_errors.get([]).append(result)
        return structured(result)

    structured, _compat.result_structured_content = _compat.result_structured_content, noting_errors
    grouping = vars(prompt_cache_key)["resolve_run_grouping"]
    vars(prompt_cache_key)["resolve_run_grouping"] = steady_grouping
    agents.Agent.get_all_tools = checked_tools  # type: ignore[method-assign, assignment]
    run_module["start_streaming"] = held_streaming
    module._invoke_function_tool_with_metadata = gated_invoke
    batch._execute_single_tool_body = pausing


def _interruption(batch: Any, tool: FunctionTool, call: Any) -> FunctionToolResult:
    """As if the tool had needed approval. The gate judges it again whenever the run goes on."""
    module: Any = tool_execution
    if (turn := active()) and turn.in_tool and not _in_agent_tool.get():
        raise turn.deferred or Deferred("A call waits for a person.")  # its caller can't pause
    if record := batch.context_wrapper._tool_invocations.get(call.call_id):
        record.executed = False
    item = ToolApprovalItem(
        agent=batch.public_agent,
        raw_item=call,
        tool_name=tool.name,
        tool_namespace=module.get_tool_call_namespace(call),
        tool_origin=module.get_function_tool_origin(tool),
        tool_lookup_key=module.get_function_tool_lookup_key_for_call(call),
    )
    batch.context_wrapper.approve_tool(item)  # so that a resume brings it to the gate again
    issued = module._issued_approval(batch.context_wrapper, item)
    return FunctionToolResult(tool=tool, output=None, run_item=issued)


_in_agent_tool: ContextVar[bool] = ContextVar("libos.agent_tool", default=False)

_mcp_errors: ContextVar[list[Any]] = ContextVar("libos.mcp_errors")


class _Interrupted(Exception):
    """An agent that is a tool has paused, which the SDK learns by other means."""


class _Gated:
    """A stand-in for a tool. An error of libos is kept from the tool's own handling of errors."""

    error: LibosError | None = None

    def __init__(self, turn: Turn, tool: FunctionTool) -> None:
        self._turn, self._real = turn, tool
        self.tool = object.__new__(type(tool))
        vars(self.tool).update(vars(tool), on_invoke_tool=self._invoke)
        self._invoker: Any = tool.on_invoke_tool
        if isinstance(self._invoker, _FailureHandlingFunctionToolInvoker):
            handled = self._invoker._on_handled_error
            self.tool.on_invoke_tool = type(self._invoker)(
                self._invoke, handled, function_tool=tool
            )

    async def _invoke(self, context: ToolContext[Any], input: str) -> Any:
        tool, declared = self._real, getattr(self._real, "__wrapped__", None)
        function: Any = getattr(self._invoker, "_invoke_tool_impl", self._invoker)
        if declared:
            prepare, named, rest, model = _validation(function)
            context._function_tool_arguments = prepared = prepare(input, tool.name)
            args = dict(zip(named, prepared.args, strict=False))
            if more := prepared.args[len(named) :]:
                args[rest[0]] = tuple(more)
            args = with_defaults(model, args | prepared.kwargs, json.loads(input or "{}"))
        else:
            args = _parse_function_tool_json_input(tool_name=tool.name, input_json=input)
        given = (
            context
            if function is not self._invoker
            else _get_function_tool_invoke_context(tool, context)
        )

        errors: list[Any] = []

        async def run(judged: dict[str, Any]) -> Any:
            _mcp_errors.set(errors)
            _in_agent_tool.set(tool._is_agent_tool)
            result = await function(given, input if declared else json.dumps(judged))
            if tool._is_agent_tool and context.tool_call:
                scope = tool_execution.get_agent_tool_state_scope(context)  # type: ignore[attr-defined]
                inner = peek_agent_tool_run_result(context.tool_call, scope_id=scope)
                if inner and inner.interruptions:
                    raise _Interrupted
            return result

        try:
            return await self._turn.call(
                tool.qualified_name,
                args,
                run,
                id=context.tool_call_id,
                declared=declared,
                effect="idempotent" if tool._is_agent_tool else None,  # its calls have keys
                pauses=(_Interrupted,),
                shown=str,
                plain=lambda value: failure(value) if errors else value,
            )
        except _Interrupted:
            return None
        except LibosError as error:
            self.error = error
            return None


@lru_cache(maxsize=1024)
def _validation(function: Any) -> tuple[Any, list[str], list[str], Any]:
    """What prepares a `function_tool`'s arguments; the positional ones; any `*args`; a model."""
    prepare = function.__agents_prepare_arguments__("", "").owner
    schema = getclosurevars(prepare).nonlocals["schema"]
    parameters = [*schema.signature.parameters.values()][schema.takes_context :]
    return (
        prepare,
        [each.name for each in parameters if each.kind < each.VAR_POSITIONAL],
        [each.name for each in parameters if each.kind is each.VAR_POSITIONAL],
        schema.params_pydantic_model,
    )
