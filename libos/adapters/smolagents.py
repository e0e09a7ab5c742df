"""smolagents: `govern(agent, "policy.yaml")`, for a `ToolCallingAgent` or a `CodeAgent`.

The gate is in the agents' classes, so it meets the tools of managed agents and of agents that a
tool starts. Outside a governed run, the classes work as they did.
"""

import os
import sys
from collections.abc import Iterator
from functools import wraps
from inspect import signature
from typing import Any, TypeVar

from smolagents import (
    AgentError,
    AgentToolExecutionError,
    CodeAgent,
    FinalAnswerStep,
    LocalPythonExecutor,
    MultiStepAgent,
    ToolCallingAgent,
)

from libos.adapters.core import Sessions, active, explain, ungateable
from libos.adapters.once import once
from libos.adapters.smolagents_executor import SandboxExecutor
from libos.adapters.smolagents_tools import arguments_of, call, check_tool, sandbox_tools
from libos.errors import BadInput, LibosError
from libos.kernel.call import UNWINDING

__all__ = ["SandboxExecutor", "govern", "sandbox_tools"]

Agent = TypeVar("Agent", bound=MultiStepAgent)


def govern(agent: Agent, policy: Any = None, **options: Any) -> Agent:
    """The same agent, whose runs are one session unless `conversation` names it. See `Sessions`."""
    _install()
    _prepare(agent, set())
    sessions, id, run = Sessions(policy, **options), os.urandom(8).hex(), agent.run

    @wraps(run)
    def governed(task: str, *args: Any, **more: Any) -> Any:
        given = signature(run).bind(task, *args, **more).arguments
        hold, before = sessions.turn(id, goal=task), [*agent.memory.steps]

        def steps() -> Iterator[Any]:
            _prepare(agent, set())
            try:
                result = run(task, *args, **more)
                yield from result if given.get("stream") else [result]
            except UNWINDING:  # the same task is given again, and must meet the same memory
                agent.memory.steps[:] = before
                raise

        stream = _answering_last(hold.stream(steps()))
        return stream if given.get("stream") else [*stream][-1]

    vars(agent).update(run=governed, _libos_governed=True)
    return agent


def _answering_last(steps: Iterator[Any]) -> Iterator[Any]:
    """The turn is over before the answer comes out, as its reader may stop there."""
    for step in steps:
        yield from [step, *steps] if isinstance(step, FinalAnswerStep) else [step]


def _prepare(agent: Any, seen: set[int]) -> None:
    if id(agent) in seen:
        return
    seen.add(id(agent))
    kind = CodeAgent if isinstance(agent, CodeAgent) else ToolCallingAgent
    for name in {"_step_stream", "process_tool_calls", "execute_tool_call"} & {*vars(kind)}:
        if getattr(getattr(agent, name, None), "__func__", None) is not vars(kind)[name]:
            raise ungateable(f"a {type(agent).__name__}", "it calls tools in a way of its own")
    for tool in agent.tools.values():
        check_tool(tool)
    for managed in agent.managed_agents.values():
        _prepare(managed, seen)
    if isinstance(agent, CodeAgent) and not isinstance(agent.python_executor, SandboxExecutor):
        agent.python_executor = _in_place_of(agent.python_executor)
        agent.python_executor.send_variables(agent.state)


def _in_place_of(local: Any) -> SandboxExecutor:
    if type(local) is not LocalPythonExecutor or local.additional_functions:
        raise BadInput(
            f"libos can't gate the code that this {type(local).__name__} runs. Leave out the "
            "agent's executor, executor_type and additional_functions, to use libos's sandbox."
        )
    for name in local.additional_authorized_imports:
        if name.partition(".")[0] not in sys.stdlib_module_names:
            raise BadInput(
                f"libos's sandbox has only the standard library, so code can't import {name!r}. "
                "Take it out of additional_authorized_imports, and use it in a tool."
            )
    return SandboxExecutor(local.timeout_seconds, local.max_print_outputs_length)


@once
def _install() -> None:
    execute = ToolCallingAgent.execute_tool_call

    @wraps(execute)
    def gated_execute(agent: Any, name: str, arguments: Any) -> Any:
        turn, tool = active(), {**agent.tools, **agent.managed_agents}.get(name)
        if not (turn and tool):
            return execute(agent, name, arguments)
        calls = agent._libos_step.model_output_message.tool_calls
        id = next((each.id for each in calls if each.function.arguments is arguments), None)
        try:
            args = arguments_of(tool, agent._substitute_state_variables(arguments))
            return call(turn, tool, args, id=id, at=agent.step_number, typed=True)
        except UNWINDING:
            raise
        except Exception as error:
            if len(calls) > 1:  # an error would hide from the model what the others have done
                return explain(error)
            text = explain(error)
        raise AgentToolExecutionError(text, agent.logger)

    ToolCallingAgent.execute_tool_call = gated_execute
    for kind in (ToolCallingAgent, CodeAgent):
        kind._step_stream = _gated(kind._step_stream)


def _gated(step_stream: Any) -> Any:
    @wraps(step_stream)
    def gated_step(agent: Any, memory_step: Any) -> Iterator[Any]:
        if active():
            _prepare(agent, set())
            agent._libos_step = memory_step
            if isinstance(agent, CodeAgent):
                agent.python_executor.send_tools({**agent.tools, **agent.managed_agents})
        elif "_libos_governed" in vars(agent):
            raise BadInput("A governed agent takes its steps in run(). Use run(task, stream=True).")
        try:
            yield from step_stream(agent, memory_step)
        except AgentError as error:
            cause = error.__cause__ or error.__context__
            if isinstance(cause, LibosError):
                raise cause from None  # or the model would be told, and the run go on
            raise

    return gated_step
