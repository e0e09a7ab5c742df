"""CrewAI: `govern(crew, "policy.yaml")`, for a crew, an agent or a flow.

CrewAI runs a tool even if a hook fails, so the gate is no hook: it stands in for the tool's
function wherever an agent calls one. Outside a governed run, the classes work as they did.
"""

import asyncio
import json
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from crewai import Agent, BaseLLM, Crew
from crewai.agents import step_executor
from crewai.agents.agent_executor import AgentExecutor
from crewai.agents.cache.cache_handler import CacheHandler
from crewai.flow.runtime import Flow
from crewai.hooks.dispatch import HookAborted
from crewai.tools import BaseTool
from crewai.tools.agent_tools.base_agent_tools import BaseAgentTool
from crewai.tools.base_tool import Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_failure import ToolFailure, failure_from_exception
from crewai.utilities import agent_utils
from crewai.utilities.string_utils import sanitize_tool_name
from pydantic import create_model

from libos.adapters import core
from libos.adapters.arguments import validated
from libos.adapters.core import REFUSED, Hold, Sessions, Turn, active, explain, failure, ungateable
from libos.adapters.once import once
from libos.errors import BadInput, LibosError
from libos.kernel.call import UNWINDING

__all__ = ["govern", "sandbox_tools"]

Runner = TypeVar("Runner")
KEY = "_libos"  # among the private attributes of what is governed, which its copies share
_ENTRIES = {  # each with the name of the argument that holds the user's words
    Crew: {"kickoff": "inputs", "akickoff": "inputs", "replay": ""},
    Flow: {"kickoff_async": "inputs", "resume_async": "feedback"},
    Agent: {"kickoff": "messages", "kickoff_async": "messages", "handle_turn": "message"}
    | {"message": "content", "execute_task": "", "aexecute_task": ""},
}
_sanitized = lru_cache(maxsize=1024)(sanitize_tool_name)
_id: ContextVar[str | None] = ContextVar("libos.crewai", default=None)
_halts: WeakKeyDictionary[Turn, LibosError] = WeakKeyDictionary()
"""What ends a run before its next model call. CrewAI would make a tool's error into text."""


def govern(runner: Runner, policy: Any = None, **options: Any) -> Runner:
    """The same crew, whose runs are one session unless `conversation` names it. See `Sessions`."""
    if not isinstance(runner, tuple(_ENTRIES)):
        raise BadInput(f"govern() takes a Crew, an Agent or a Flow, not {runner!r:.80}.")
    _install()
    _check(runner)
    sessions, id = Sessions(policy, **options), os.urandom(8).hex()
    _private(runner)[KEY] = lambda **how: sessions.turn(id, **how)
    return runner


def sandbox_tools(*names: str) -> list[BaseTool]:
    """libos's own tools: those named, or all."""
    return [_tool(function) for function in core.sandbox_tools(*names)]


def _tool(function: Any) -> BaseTool:
    own = function.__libos_builtin__.model_fields
    fields: Any = {name: (field.annotation, field) for name, field in own.items()}
    schema = create_model(function.__name__, **fields)
    return Tool(
        name=function.__name__, description=function.__doc__, func=function, args_schema=schema
    )


def _private(runner: Any) -> Any:
    return runner.__pydantic_private__


def _check(runner: Any) -> None:
    if isinstance(runner, Crew):
        members = (*runner.agents, *(task.agent for task in runner.tasks), runner.manager_agent)
        for agent in filter(None, members):
            _check(agent)
        _check_model(runner.manager_llm)
    elif isinstance(runner, Agent):
        if runner.a2a:
            raise ungateable(f"the a2a agents of {runner.role}", "they run on other machines")
        _check_model(runner.llm)
    elif not isinstance(runner, Flow):
        raise ungateable(f"a {type(runner).__name__}", "another framework runs its tools")


def _check_model(llm: Any) -> None:
    fields = getattr(llm, "__dict__", {})  # pydantic is slow to say that it has no such attribute
    if hosted := fields.get("builtin_tools"):
        raise ungateable(f"the built-in tools {', '.join(hosted)}")
    for name in {"tools", "web_search_options"}.intersection(fields.get("additional_params") or ()):
        raise ungateable(f"the {name} of the model {llm.model}")


def _goal(given: Any) -> str:
    if isinstance(given, list):
        given = given[-1].get("content") if given and given[-1].get("role") == "user" else ""
    values = given.values() if isinstance(given, Mapping) else [given]
    return "\n".join(str(value) for value in values if isinstance(value, str | int | float))


def _entry(method: Any, parameter: str) -> Any:
    def hold(runner: Any, args: Any, more: dict[str, Any]) -> Hold | None:
        turn = _private(runner).get(KEY)
        if turn or active():
            _check(runner)
        given = args[0] if args else more.get(parameter or "task")
        if not turn:
            return None
        after = None if parameter else getattr(given, "description", given)
        return turn(goal=_goal(given) if parameter else "", after=after)  # type: ignore[no-any-return]

    @wraps(method)
    def blocking(runner: Any, *args: Any, **more: Any) -> Any:
        if _starts_again(runner, method) or not (held := hold(runner, args, more)):
            return method(runner, *args, **more)
        with held, _Halting():
            return method(runner, *args, **more)

    @wraps(method)
    async def awaiting(runner: Any, *args: Any, **more: Any) -> Any:
        if _starts_again(runner, method) or not (held := hold(runner, args, more)):
            return await method(runner, *args, **more)
        async with held:
            with _Halting():
                return await method(runner, *args, **more)

    return awaiting if iscoroutinefunction(method) else blocking


def _starts_again(runner: Any, method: Any) -> bool:
    """It returns a stream or a coroutine at once, which comes back here to do the work."""
    if isinstance(runner, Agent):
        return method.__name__ == "kickoff" and asyncio._get_running_loop() is not None
    return bool(runner.stream) and method.__name__.endswith(("kickoff", "kickoff_async"))


def _halt() -> LibosError | None:
    return (turn.deferred or _halts.get(turn)) if (turn := active()) else None


class _Halting:
    """Raises what halts the run, whatever the block has made of it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception | None) and (halt := _halt()):
            raise halt


@once
def _install() -> None:
    for kind, entries in _ENTRIES.items():
        for name, parameter in entries.items():
            setattr(kind, name, _entry(getattr(kind, name), parameter))
    execute, execute_step = (
        AgentExecutor._execute_single_native_tool_call,
        step_executor.execute_single_native_tool_call,
    )
    invoke, ainvoke, read = CrewStructuredTool.invoke, CrewStructuredTool.ainvoke, CacheHandler.read
    before_step = agent_utils._setup_before_llm_call_hooks
    before_model = BaseLLM._invoke_before_llm_call_hooks

    def gated_execute(executor: Any, call: Any) -> Any:
        return _calling(call, executor._available_functions, partial(execute, executor, call))

    def gated_step(call: Any, **how: Any) -> Any:
        return _calling(call, how["available_functions"], partial(execute_step, call, **how))

    def gated_invoke(tool: Any, input: Any, *args: Any, **more: Any) -> Any:
        if not active():
            return invoke(tool, input, *args, **more)
        given = json.loads(input) if isinstance(input, str) else input
        run = partial(invoke, tool, given, *args, **more)
        return _call(tool._original_tool or tool, given, run)

    async def gated_ainvoke(tool: Any, *args: Any, **more: Any) -> Any:
        if not active():
            return await ainvoke(tool, *args, **more)
        return await asyncio.to_thread(gated_invoke, tool, *args, **more)

    def checked(executor: Any, *args: Any, **more: Any) -> Any:
        if not active() and (crew := getattr(executor, "crew", None)) and _private(crew).get(KEY):
            raise HookAborted("A task of a governed crew runs only in that crew's kickoff.")
        _before_asking(getattr(executor, "llm", None))
        return before_step(executor, *args, **more)

    def checked_model(llm: Any, *args: Any, **more: Any) -> Any:
        _before_asking(llm)
        return before_model(llm, *args, **more)

    def uncached(handler: Any, *args: Any, **more: Any) -> Any:
        return None if active() else read(handler, *args, **more)

    AgentExecutor._execute_single_native_tool_call = gated_execute
    step_executor.execute_single_native_tool_call = gated_step
    CrewStructuredTool.invoke, CrewStructuredTool.ainvoke = gated_invoke, gated_ainvoke
    agent_utils._setup_before_llm_call_hooks, CacheHandler.read = checked, uncached
    BaseLLM._invoke_before_llm_call_hooks = checked_model
    Crew.copy, Agent.copy = _sharing(Crew.copy), _sharing(Agent.copy)


def _before_asking(llm: Any) -> None:
    if turn := active():
        try:
            _check_model(llm)
        except BadInput as error:
            _halts[turn] = error
    if halt := _halt():
        raise HookAborted(str(halt))  # the one error after which an agent doesn't try again


def _sharing(copy: Any) -> Any:
    @wraps(copy)
    def governed_copy(runner: Any) -> Any:
        made = copy(runner)
        _private(made)[KEY] = _private(runner).get(KEY)
        return made

    return governed_copy


def _calling(call: Any, functions: dict[str, Any], execute: Callable[[], Any]) -> Any:
    for name, function in [*functions.items()] if active() else ():
        if getattr(function, "func", None) is not _native:  # it is still the tool's own `run`
            functions[name] = partial(_native, function)
    token = _id.set((agent_utils.extract_tool_call_info(call) or [None])[0])
    try:
        return execute()
    finally:
        _id.reset(token)


def _native(run: Any, /, **given: Any) -> Any:
    return _call(run.__self__, given, partial(run, **given))


def _call(tool: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
    """Failures are returned. For one that is raised, CrewAI may run the tool five times more."""
    if not (turn := active()):
        return run()
    args, model = given, tool.args_schema
    if model and model.__pydantic_fields__:  # without any, a tool takes whatever it is given
        args = validated(model, given)

    def function(_: Any) -> Any:
        _id.set(None)
        with _Halting():  # delegation makes a coworker's error into text
            return run()

    try:
        return turn.call_sync(
            _sanitized(tool.name),
            args,
            function,
            id=_id.get(),
            declared=getattr(tool, "func", None) or tool._run,
            effect="idempotent" if isinstance(tool, BaseAgentTool) else None,  # its calls have keys
            shown=tool.format_output_for_agent,
            plain=lambda value: failure(value.message) if isinstance(value, ToolFailure) else value,
        )
    except REFUSED as error:
        return ToolFailure(message=explain(error))
    except Exception as error:
        if isinstance(error, (*UNWINDING, BadInput)):
            _halts[turn] = error
        return failure_from_exception(error)
