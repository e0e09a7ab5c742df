"""Microsoft Agent Framework: `govern(agent, "policy.yaml")`, for an agent or a workflow.

The gate is in `FunctionTool` itself, between validating the arguments and running the function. So
it is inside all middleware, and meets the tools of MCP servers and of agents that a tool starts.
Outside a governed run, the classes work as they did.
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from agent_framework import (
    BaseChatClient,
    Content,
    FunctionTool,
    MiddlewareFailure,
    MiddlewareTermination,
    RawAgent,
    ResponseStream,
    Workflow,
    WorkflowAgent,
    _tools,
    normalize_messages,
    normalize_tools,
)
from agent_framework._mcp import MCPTool
from agent_framework.exceptions import UserInputRequiredException

from libos.adapters.arguments import digest, with_defaults
from libos.adapters.core import REFUSED, Sessions, Turn, active, explain, sandbox_tools, ungateable
from libos.adapters.once import once
from libos.errors import BadInput, Deferred, LibosError
from libos.kernel.call import UNWINDING
from libos.kernel.kernel import Kernel

__all__ = ["govern", "sandbox_tools"]

Runner = TypeVar("Runner", bound=RawAgent[Any] | Workflow | WorkflowAgent)
KEY = "libos"  # among the additional properties of a call that waits
_CODE_ACT = ("agent_framework_hyperlight", "agent_framework_monty")

_asked: ContextVar[Content | None] = ContextVar("libos.agent_framework", default=None)
_stretches: WeakKeyDictionary[Turn, tuple[str, Counter[Any]]] = WeakKeyDictionary()
"""What names the part of a turn since its last pause, and how often each id has come in it."""


def govern(runner: Runner, policy: Any = None, **options: Any) -> Runner:
    """The same agent, each of whose `AgentSession`s is a session. See `Sessions`."""
    _install()
    _check(runner)
    run: Any = runner.run
    sessions = Sessions(policy, **options)
    own_id = None if isinstance(runner, RawAgent) else runner.id  # a workflow keeps its state

    @wraps(run)
    def governed(*args: Any, stream: bool = False, **more: Any) -> Any:
        given = args[0] if args else more.get("messages", more.get("message"))
        goal, answers = _read(given, more)
        id = getattr(more.get("session"), "session_id", own_id)
        paused = (_marks(answer).get(f"{KEY}.turn") for answer in answers.values())
        resumed = next(filter(None, paused), bool(answers or more.get("checkpoint_id")))
        hold, results = sessions.turn(id, goal="" if resumed else goal, resumed=resumed), []

        async def steps() -> AsyncIterator[Any]:
            _check(runner)
            stretch = digest(sorted(answers), more.get("checkpoint_id"))
            _stretches[hold.turn] = stretch, Counter()
            if resumed:
                hold.turn.add_goal(goal)
            for answer in answers.values():
                _withdraw_if_declined(sessions.kernel, hold.turn, answer)
            try:
                started = run(*args, stream=stream, **more)
                if stream:
                    async for update in started:
                        yield update
                results.append(await (started.get_final_response() if stream else started))
            except Exception as error:
                if isinstance(error.__cause__, LibosError):  # which the framework has wrapped
                    raise error.__cause__ from None
                raise
            if hold.turn.deferred and id is None:  # the framework would ignore an answer
                raise hold.turn.deferred
            hold.turn.paused |= bool(_requests(results[0]))

        async def whole() -> Any:
            async with aclosing(hold.astream(steps())) as held:  # type: ignore[type-var]
                await anext(held, None)
            return results[0]

        if stream:
            return ResponseStream(hold.astream(steps()), finalizer=lambda _: results[0])
        return whole()

    vars(runner)["run"] = governed
    return runner


def _read(given: Any, more: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The user's new message, and the answers to the framework's requests by their ids."""
    try:
        last = normalize_messages(given)[-1:]
        contents = [content for message in last for content in message.contents]
    except (TypeError, AttributeError):  # a workflow takes any object
        last, contents = [], []
    answers = ("function_approval_response", "function_result")
    found = {str(it.id or it.call_id): it for it in contents if it.type in answers}
    goal = "".join(message.text for message in last if message.role == "user")
    return goal, found | dict(more.get("responses") or {})


def _marks(answer: Any) -> Any:
    return getattr(getattr(answer, "function_call", None), "additional_properties", {})


def _requests(result: Any) -> Any:
    return (
        getattr(result, "user_input_requests", None)
        or getattr(result, "get_request_info_events", list)()
    )


def _withdraw_if_declined(kernel: Kernel, turn: Turn, answer: Any) -> None:
    """The framework ends that call by itself, so an approver need not see it any more."""
    if (id := _marks(answer).get(KEY)) and not answer.approved:
        for request in kernel.approvals():
            if (request.id, request.pid) == (id, turn.proc.pid) and request.kind != "unknown":
                kernel.reject(request.id, by="user")


def _check(runner: Any) -> None:
    if isinstance(runner, Workflow):
        for executor in runner.executors.values():
            for part in ("_agent", "workflow"):
                if inner := getattr(executor, part, None):
                    _check(inner)
    elif isinstance(runner, WorkflowAgent):
        _check(runner.workflow)
    elif isinstance(runner, RawAgent):
        _check_options(runner.default_options)
    else:
        raise ungateable(f"a {type(runner).__name__}", "its tools don't run in this interpreter")


def _check_options(options: Mapping[str, Any]) -> None:
    for given in (options, options.get("extra_body") or {}):
        for name in ("web_search_options", "mcp_servers"):
            if given.get(name) is not None:
                raise ungateable(f"the option {name}")
        for tool in normalize_tools(given.get("tools")):
            if not isinstance(tool, FunctionTool | MCPTool):
                kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
                raise ungateable(f"the hosted tool {kind}")
            if isinstance(tool, FunctionTool):
                _check_tool(tool)


def _check_tool(tool: FunctionTool) -> None:
    if tool.declaration_only:
        raise ungateable(f"the tool {tool.name}", "it is only declared, and runs elsewhere")
    kind = type(tool)
    if kind.invoke is not FunctionTool.invoke or kind.__module__.startswith(_CODE_ACT):
        raise ungateable(f"the tool {tool.name}", "it runs by means of its own")
    if agent := getattr(tool, "_wrapped_agent", None):
        _check(agent)


class _Refusal(MiddlewareFailure):
    """Carries the text for the model, which of any other error hears only that there was one."""


@dataclass
class _Contents:
    parts: list[dict[str, Any]]


@once
def _install() -> None:
    tools: Any = _tools
    auto_invoke, invoke = tools._auto_invoke_function, FunctionTool._invoke_function
    get_response = BaseChatClient.get_response

    async def announced(function_call_content: Any, **how: Any) -> Any:
        call = function_call_content.function_call or function_call_content
        if turn := active():
            _asked.set(call)  # in a task that is this call's alone
        if turn and (tool := how["tool_map"].get(call.name)):
            _check_tool(tool)
        try:
            return await auto_invoke(function_call_content, **how)
        except _Refusal as refusal:
            text = refusal.args[0]
            return Content.from_function_result(
                call.call_id, id=call.id, result=text, exception=text
            )

    @wraps(invoke)
    async def gated_invoke(tool: FunctionTool, call_kwargs: Mapping[str, Any]) -> Any:
        if not (turn := active()):
            return await invoke(tool, call_kwargs)
        return await _call(turn, tool, invoke, call_kwargs)

    @wraps(get_response)
    def checked_response(client: Any, *args: Any, **more: Any) -> Any:
        if active():
            _check_options(more.get("options") or {})
        return get_response(client, *args, **more)

    tools._auto_invoke_function = announced
    FunctionTool._invoke_function = gated_invoke  # type: ignore[method-assign, assignment]
    BaseChatClient.get_response = checked_response  # type: ignore[method-assign, assignment]


async def _call(turn: Turn, tool: FunctionTool, invoke: Any, kwargs: Mapping[str, Any]) -> Any:
    call = _asked.get()
    args = {name: it for name, it in kwargs.items() if name != tool._context_parameter_name}
    stretch, seen = _stretches.setdefault(turn, ("", Counter()))
    id = call.call_id if call else None
    seen[id] += 1
    at = (call and call.additional_properties.get(f"{KEY}.at")) or f"{stretch}.{seen[id]}"

    async def run(_: Any) -> Any:
        _asked.set(None)
        value = await invoke(tool, kwargs)
        if (inside := active()) and inside.deferred:  # an agent that it started has paused
            raise inside.deferred
        return value

    try:
        result = await turn.call(
            tool.name,
            with_defaults(tool.input_model, args, args),
            run,
            id=id,
            at=at,
            declared=tool.func,
            effect="idempotent" if getattr(tool, "_wrapped_agent", None) else None,
            pauses=(UserInputRequiredException,),
            signals=(MiddlewareTermination,),
            classes=(Content,),
            shown=lambda value: _Contents([it.to_dict() for it in tool.parse_result(value)]),
        )
    except (*REFUSED, *UNWINDING, BadInput) as error:
        if call is None:  # the framework's loop is not the caller
            raise
        raise _signal(error, call, turn, at) from error
    return [*map(Content.from_dict, result.parts)] if isinstance(result, _Contents) else result


def _signal(error: LibosError, call: Content, turn: Turn, at: str) -> Exception:
    if isinstance(error, REFUSED):
        return _Refusal(explain(error))
    if not isinstance(error, Deferred):
        return MiddlewareFailure(str(error))
    call = deepcopy(call)
    name = turn.prefix.partition("/")[0]
    call.additional_properties |= {KEY: error.id, f"{KEY}.turn": name, f"{KEY}.at": at}
    request = Content.from_function_approval_request(
        str(call.id or call.call_id), call, additional_properties={"reason": str(error)}
    )
    return MiddlewareTermination(str(error), result=request)
