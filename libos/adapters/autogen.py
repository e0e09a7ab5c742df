"""AutoGen: `govern(agent, "policy.yaml")`, for an AgentChat agent or team.

The gate is where `AssistantAgent` executes a call, so it meets every workbench and handoff, and
those of agents that a tool starts. Outside a governed run, the classes work as they did.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, TypeVar

from autogen_agentchat import agents
from autogen_agentchat.base import ChatAgent, Response, TaskResult, Team
from autogen_agentchat.messages import ToolCallExecutionEvent
from autogen_agentchat.teams import BaseGroupChat
from autogen_agentchat.teams._group_chat._base_group_chat_manager import BaseGroupChatManager
from autogen_core.code_executor import CodeExecutor
from autogen_core.models import FunctionExecutionResult
from autogen_core.tools import BaseTool, StaticWorkbench
from pydantic import ValidationError

from libos.adapters import core
from libos.adapters.arguments import validated
from libos.adapters.core import Sessions, Turn, active, explain, failure, ungateable
from libos.adapters.once import once
from libos.errors import BadInput, Deferred, InvalidCall
from libos.kernel.call import UNWINDING

__all__ = ["govern", "sandbox_tools"]

Runner = TypeVar("Runner", bound=ChatAgent | Team)
_ANSWERS = {Response, TaskResult}  # `isinstance` is slow with pydantic's classes
_ended: ContextVar[dict[str, Any]] = ContextVar("libos.autogen")
"""The `value` or the `error` of the tool that is running, of which AutoGen keeps only the text."""


def govern(runner: Runner, policy: Any = None, **options: Any) -> Runner:
    """The same agent or team, which is one session unless `conversation` names it."""
    _install()
    _members(runner)
    sessions, id, is_team = (
        Sessions(policy, **options),
        os.urandom(8).hex(),
        isinstance(runner, Team),
    )
    name = "run_stream" if is_team else "on_messages_stream"
    start = getattr(runner, name)

    async def stream(*args: Any, **more: Any) -> AsyncIterator[Any]:
        task = args[0] if args else more.get("task" if is_team else "messages")
        steps: Any = _repeatable(runner, partial(start, *args, **more))
        async with aclosing(sessions.turn(id, goal=_goal(task)).astream(steps)) as held:  # type: ignore[type-var]
            async for step in held:
                if not _ANSWERS.isdisjoint(type(step).__mro__):  # its reader may stop here
                    await anext(held, None)
                yield step

    async def on_messages(*args: Any, **more: Any) -> Any:
        return [step async for step in stream(*args, **more)][-1]

    vars(runner).update({name: stream} | ({} if is_team else {"on_messages": on_messages}))
    return runner


def sandbox_tools(*names: str) -> list[BaseTool[Any, Any]]:
    """libos's own tools: those named, or all."""
    return [*map(_SandboxTool, core.sandbox_tools(*names))]


class _SandboxTool(BaseTool[Any, Any]):
    def __init__(self, function: Any) -> None:
        super().__init__(function.__libos_builtin__, str, function.__name__, function.__doc__)
        self._func = function

    async def run(self, args: Any, cancellation_token: Any) -> Any:
        return self._func()


def _goal(task: Any) -> str:
    last = task[-1] if isinstance(task, list | tuple) and task else task
    if getattr(last, "source", None) == "user":
        last = last.content
    parts = last if isinstance(last, list) else [last]
    return "\n".join(part for part in parts if isinstance(part, str))


async def _repeatable(runner: Any, start: Any) -> AsyncIterator[Any]:
    """A run that libos stops leaves the agents as they were, to be given the same task again."""
    saved = [(each, await each.save_state()) for each in (runner, *_helpers(runner))]
    try:
        async with aclosing(start()) as steps:
            async for step in steps:
                yield step
    except Exception as error:
        stop = _waiting() or error  # of which a team passes on only the text
        if isinstance(stop, UNWINDING):
            for each, state in saved:
                if isinstance(each, Team):
                    await each.reset()
                await each.load_state(state)
        raise stop from stop.__cause__


def _waiting() -> Deferred | None:
    return turn.deferred if (turn := active()) else None


def _members(runner: Any) -> list[Any]:
    """Its assistants, but for those behind a tool. Raises if any part can't be gated."""
    inner: list[Any] = []
    if isinstance(runner, BaseGroupChat):
        if not runner._embedded_runtime:
            raise ungateable(f"the team {runner.name}", "it has a runtime of its own")
        inner = runner._participants
    elif isinstance(runner, agents.AssistantAgent):
        if runner._execute_tool_call is not agents.AssistantAgent._execute_tool_call:
            raise _own_means(runner)
        for tool in _tools(runner):
            _check_tool(tool)
        return [runner]
    elif isinstance(runner, agents.SocietyOfMindAgent):
        inner = [runner._team]
    elif isinstance(runner, agents.MessageFilterAgent):
        inner = [runner._wrapped_agent]
    elif not isinstance(runner, agents.UserProxyAgent):
        raise _own_means(runner)
    return [member for each in inner for member in _members(each)]


def _own_means(what: Any) -> BadInput:
    return BadInput(
        f"libos can't gate a {type(what).__name__}, which acts by means of its own. Use an "
        "AssistantAgent with function tools, and sandbox_tools() to run code."
    )


def _tools(agent: Any) -> Iterator[Any]:
    static = (bench for bench in agent._workbench if isinstance(bench, StaticWorkbench))
    return (tool for bench in static for tool in bench._tools)


def _helpers(runner: Any) -> Iterator[Any]:
    for tool in (tool for member in _members(runner) for tool in _tools(member)):
        if helper := getattr(tool, "_task_runner", None):
            yield from (helper, *_helpers(helper))


def _check_tool(tool: Any) -> None:
    if (executor := getattr(tool, "_executor", None)) and isinstance(executor, CodeExecutor):
        raise _own_means(tool)
    if helper := getattr(tool, "_task_runner", None):
        _members(helper)


class _Halted(FunctionExecutionResult):
    """Carries an error out of a tool call. One that is raised there hangs the agent."""

    _error: BaseException


@once
def _install() -> None:
    kind: Any = agents.AssistantAgent
    execute, process = kind._execute_tool_call, kind._process_model_result
    execute_code, run_json = agents.CodeExecutorAgent.execute_code_block, BaseTool.run_json
    manager: Any = BaseGroupChatManager
    end_with_error = manager._signal_termination_with_error

    async def gated_execute(tool_call: Any, **how: Any) -> Any:
        if not (turn := active()):
            return await execute(tool_call, **how)
        named = {"name": tool_call.name, "call_id": tool_call.id}
        try:
            if how["cancellation_token"].is_cancelled():
                raise asyncio.CancelledError
            how["cancellation_token"].link_future(asyncio.current_task())  # each call has its own
            text, failed = await _call(turn, execute, tool_call, how)
        except asyncio.CancelledError:  # every call needs a result, or the next request is refused
            text, failed = "Error: The call was cancelled, and may have had its effect.", True
        except (*UNWINDING, BadInput) as error:
            halted = _Halted(content=str(error), is_error=True, **named)
            halted._error = error
            return tool_call, halted
        except Exception as error:
            text, failed = explain(error), True
        return tool_call, FunctionExecutionResult(content=text, is_error=failed, **named)

    async def halting_process(cls: Any, /, *, handoffs: Any, **how: Any) -> AsyncIterator[Any]:
        handoffs = dict(handoffs)
        async with aclosing(process.__func__(cls, handoffs=handoffs, **how)) as events:
            async for event in events:
                is_ours = type(event) is ToolCallExecutionEvent and active()
                for result in event.content if is_ours else ():
                    if type(result) is _Halted:
                        raise result._error
                    if result.is_error:  # AutoGen would hand off all the same
                        handoffs.pop(result.name, None)
                yield event

    @wraps(run_json)
    async def noting_value(tool: Any, *args: Any, **more: Any) -> Any:
        ended, token = _ended.get({}), _ended.set({})  # a tool that it calls is not this one
        try:
            ended["value"] = await run_json(tool, *args, **more)
        finally:
            _ended.reset(token)
        return ended["value"]

    @wraps(execute_code)
    async def refuse_code(agent: Any, *args: Any, **more: Any) -> Any:
        if active():
            raise _own_means(agent)
        return await execute_code(agent, *args, **more)

    async def forgetting_speakers(self: Any, error: Any) -> None:
        """Or the team's next run would wait for the agent that was stopped."""
        if active():
            self._active_speakers.clear()
        await end_with_error(self, error)

    manager._signal_termination_with_error = forgetting_speakers
    kind._execute_tool_call = staticmethod(gated_execute)
    kind._process_model_result = classmethod(halting_process)
    BaseTool.run_json = noting_value  # type: ignore[method-assign, assignment]
    agents.CodeExecutorAgent.execute_code_block = refuse_code  # type: ignore[method-assign, assignment]
    logging.getLogger("autogen_core").addFilter(  # to a team's runtime, a deferral is a crash
        lambda record: not (record.exc_info and _waiting())
    )


@cache
def _watch(kind: Any) -> None:
    """A workbench turns an exception into text, but one may leave the tool's effect in doubt."""
    if format_errors := getattr(kind, "_format_errors", None):

        def noting(bench: Any, error: Exception) -> Any:
            _ended.get({})["error"] = error
            return format_errors(bench, error)

        kind._format_errors = noting


async def _call(turn: Turn, execute: Any, call: Any, how: dict[str, Any]) -> Any:
    """The text for the model, and whether it is an error."""
    handoffs = [tool for tool in how["handoff_tools"] if tool.name == call.name]
    bench, tool = (None, handoffs[0]) if handoffs else await _find(call.name, how["workbench"])
    _check_tool(tool)
    try:
        args = json.loads(call.arguments)
        if tool:
            args = validated(tool.args_type(), args)
    except (json.JSONDecodeError, ValidationError) as error:
        raise InvalidCall(explain(error).removeprefix("Invalid call: ")) from None
    if not isinstance(args, dict):
        raise InvalidCall("The arguments must be one JSON object.")

    ended: dict[str, Any] = {}

    async def run(_: Any) -> Any:
        _ended.set(ended)  # in a task that is this call's alone
        _, result = await execute(call, **how | {"workbench": [bench]})
        if error := _waiting() or ended.get("error"):
            raise error
        return failure(result.content) if result.is_error else result.content

    effect: Any = "idempotent" if handoffs or hasattr(tool, "_task_runner") else None
    declared = getattr(tool, "_func", None) or getattr(tool, "run", None)
    about = {"declared": declared, "effect": effect, "plain": partial(ended.get, "value")}
    result = await turn.call(call.name, args, run, id=call.id, **about)
    failed = isinstance(result, dict) and result == failure(result.get("error"))
    return result["error"] if failed else str(result), failed


async def _find(name: str, benches: Any) -> tuple[Any, Any]:
    """The workbench that has it, and the tool itself unless that is a server's."""
    for bench in benches:
        _watch(bench.__class__)
        if not isinstance(bench, StaticWorkbench):
            if any(listed["name"] == name for listed in await bench.list_tools()):
                return bench, None
            continue
        for tool in bench._tools:  # to list them would make each one's schema anew
            if name == (getattr(bench._tool_overrides.get(tool.name), "name", None) or tool.name):
                return bench, tool
    raise InvalidCall(f"There is no tool {name!r}.")
