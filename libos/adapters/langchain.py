"""LangChain and LangGraph: `agent = govern(create_agent(...), "policy.yaml")`, or any graph.

The gate is in `BaseTool` itself, between validating the arguments and running the function. So it
is inside all middleware, and meets the tools of subgraphs and of agents that a tool starts. Outside
a governed run, the classes work as they did.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from contextvars import ContextVar, Token
from functools import cache, partial, wraps
from inspect import getclosurevars, signature
from typing import Any, NamedTuple, TypeVar
from weakref import finalize

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, ToolMessage, convert_to_messages
from langchain_core.runnables.config import ensure_config, merge_configs, var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _get_runnable_config_param, _stringify
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import _get_all_injected_args
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, Overwrite, Send, TimeoutPolicy

from libos.adapters.arguments import digest, with_defaults
from libos.adapters.core import REFUSED, Hold, Sessions, Turn, active, explain, failure, ungateable
from libos.adapters.once import once
from libos.errors import BadInput, Deferred

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])
KEY = "libos"  # in the value of our interrupts
OWN_TYPES = ("function", "custom", "bash_", "text_editor_", "memory_")  # which a BaseTool runs
OWN_KEYS = {"name", "title", "function", "function_declarations", "toolSpec", "cachePoint"}
ENTRIES = ("invoke", "ainvoke", "run", "arun")
METHODS = {*ENTRIES, "_run", "_arun"}
HOSTED_OPTIONS = ("mcp_servers", "web_search_options")
HOSTED_KEYS = {"tools", *HOSTED_OPTIONS}


def govern(graph: Graph, policy: Any = None, **options: Any) -> Graph:
    """A copy of a compiled graph, each of whose threads is a session. See `Sessions`."""
    if not isinstance(graph, Pregel):
        raise BadInput(f"govern() takes a compiled graph, not {graph!r:.80}. Call .compile().")
    _install()
    _check(graph)
    sessions, kind = Sessions(policy, **options), type(graph)

    def hold(input: Any, config: Any) -> Hold:
        thread = ensure_config(config)["configurable"].get("thread_id")
        if input is None or (isinstance(input, Command) and input.resume is not None):
            return sessions.turn(thread, resumed=True)
        return sessions.turn(thread, goal=_goal(input))

    def stream(self: Any, input: Any, config: Any = None, **more: Any) -> Iterator[Any]:
        config, more = _settled(self, config, more)
        held = hold(input, config)

        def steps() -> Iterator[Any]:
            given = _next(input, self.get_state(config)) if _may_wait(self, input) else input
            yield from kind.stream(self, given, config, **more)

        yield from held.stream(steps())

    async def astream(self: Any, input: Any, config: Any = None, **more: Any) -> AsyncIterator[Any]:
        config, more = _settled(self, config, more)

        async def steps() -> AsyncIterator[Any]:
            given = _next(input, await self.aget_state(config)) if _may_wait(self, input) else input
            run: Any = kind.astream(self, given, config, **more)
            async with aclosing(run):
                async for step in run:
                    yield step

        held: Any = hold(input, config).astream(steps())
        async with aclosing(held):
            async for step in held:
                yield step

    governed = graph.copy()
    governed.__class__ = type(kind.__name__, (kind,), {"stream": stream, "astream": astream})
    return governed


def _settled(graph: Any, config: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A model's reply is saved before its calls run, or a crash could have it asked anew."""
    if graph.checkpointer and not options.get("durability"):
        options = options | {"durability": "sync"}
    named = {"configurable": (graph.config or {}).get("configurable", {})}
    return (merge_configs(named, config) if named["configurable"] else config), options  # type: ignore[arg-type]


def _goal(input: Any) -> str:
    """The last message of the input, if that is the user's."""
    given: Any = input.update if isinstance(input, Command) else input
    given = (
        given.get("messages") if isinstance(given, Mapping) else getattr(given, "messages", given)
    )
    try:
        last = convert_to_messages(given[-1:] if isinstance(given, list) else [given])
    except (ValueError, NotImplementedError):
        return ""
    return "".join(message.text for message in last if isinstance(message, HumanMessage))


def _may_wait(graph: Any, input: Any) -> bool:
    turn = active()
    return bool(input is not None and graph.checkpointer and not _config() and turn and turn.waits)


def _next(input: Any, state: Any) -> Any:
    """What a thread that may be at a pause of ours goes on with."""
    ours = [it.value for it in state.interrupts if isinstance(it.value, dict) and KEY in it.value]
    if ours and not isinstance(input, Command):  # LangGraph would drop the call, unanswered
        raise Deferred(f"{ours[0]['reason']} Then resume with the input None.", ours[0][KEY])
    if ours and len(ours) == len(state.interrupts) and not (input.update or input.goto):
        return None  # a value means nothing to our pause, and must not answer a later `interrupt()`
    return input


def _config() -> Any:
    return var_child_runnable_config.get() or {}


def _check(graph: Pregel[Any, Any, Any, Any]) -> None:
    for each in (graph, *(sub for _, sub in graph.get_subgraphs(recurse=True))):
        if not isinstance(each, Pregel):
            raise ungateable(f"the graph {each.name}", "it runs on another machine")
        for node in each.nodes.values():
            function: Any = getattr(node.bound, "func", None)
            if isinstance(node.bound, ToolNode):
                for tool in node.bound.tools_by_name.values():
                    _prepare(tool)
            elif getattr(function, "__qualname__", "").startswith("create_agent."):
                made = getclosurevars(function).nonlocals
                _check_model(made.get("model"), {"tools": made.get("default_tools")})


def _check_model(model: Any, options: dict[str, Any]) -> None:
    fields = getattr(model, "__dict__", {})
    for given in (
        options,
        fields,
        fields.get("model_kwargs") or {},
        fields.get("extra_body") or {},
    ):
        if HOSTED_KEYS.isdisjoint(given):
            continue
        for name in filter(given.get, HOSTED_OPTIONS):
            raise ungateable(f"the model's {name}")
        for tool in (each for each in given.get("tools") or () if isinstance(each, dict)):
            kind = tool.get("type", "object")
            if not (kind.startswith(OWN_TYPES) or (kind == "object" and OWN_KEYS & tool.keys())):
                raise ungateable(f"the tool {tool.get('type') or [*tool]}")


def _checking(method: Any) -> Any:
    @wraps(method)
    def checked(model: Any, /, *args: Any, **options: Any) -> Any:
        if active():
            _check_model(model, options)
        return method(model, *args, **options)

    return checked


class _Pending(NamedTuple):
    turn: Turn
    tool: BaseTool
    given: Any
    id: str | None


class _Refusal(Exception):
    """Carries the text for the model past the tool's own handling of errors."""

    def said(self, tool: BaseTool, id: str | None) -> Any:
        if id is None:
            return str(self)
        return ToolMessage(str(self), tool_call_id=id, name=tool.name, status="error")


_hiding: dict[int, set[Any]] = {}  # by a tool's id, as it has no hash
_pending: ContextVar[_Pending | None] = ContextVar("libos.langchain", default=None)


@once
def _install() -> None:
    for name in ("generate", "agenerate", "stream", "astream"):
        setattr(BaseChatModel, name, _checking(getattr(BaseChatModel, name)))
    run, arun, inject = BaseTool.run, BaseTool.arun, ToolNode._inject_tool_args

    @wraps(inject)
    def checked(node: ToolNode, call: Any, runtime: Any, tool: BaseTool | None = None) -> Any:
        if tool and active():
            _prepare(tool)
        return inject(node, call, runtime, tool)

    @wraps(run)
    def gated_run(tool: BaseTool, tool_input: Any, *args: Any, **more: Any) -> Any:
        token = _announce(tool, tool_input, id := more.get("tool_call_id"))
        try:
            return run(tool, tool_input, *args, **more)
        except _Refusal as error:
            return error.said(tool, id)
        finally:
            _pending.reset(token)

    @wraps(arun)
    async def gated_arun(tool: BaseTool, tool_input: Any, *args: Any, **more: Any) -> Any:
        token = _announce(tool, tool_input, id := more.get("tool_call_id"))
        try:
            return await arun(tool, tool_input, *args, **more)
        except _Refusal as error:
            return error.said(tool, id)
        finally:
            _pending.reset(token)

    ToolNode._inject_tool_args = checked  # type: ignore[method-assign, assignment]
    BaseTool.run, BaseTool.arun = gated_run, gated_arun  # type: ignore[method-assign, assignment]


def _announce(tool: BaseTool, given: Any, id: str | None) -> Token[_Pending | None]:
    if turn := active():
        _prepare(tool)
    return _pending.set(_Pending(turn, tool, given, id) if turn else None)


def _prepare(tool: BaseTool) -> None:
    if not (_gate(type(tool)) and vars(tool).keys().isdisjoint(METHODS)):
        raise ungateable(f"the tool {tool.name}", "it replaces a method on the way to its `_run`")


@cache
def _gate(kind: Any) -> bool:
    if not all(getattr(kind, name).__module__.startswith("langchain_core.") for name in ENTRIES):
        return False
    run, arun = kind._run, kind._arun

    @wraps(run)
    def gated_run(tool: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        pending = _pending.get()
        if not pending or pending.tool is not tool:
            return run(tool, *args, **kwargs)
        return pending.turn.proc.sync(_call(pending, run, args, kwargs, is_async=False))

    @wraps(arun)
    async def gated_arun(tool: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        pending = _pending.get()
        if not pending or pending.tool is not tool:
            return await arun(tool, *args, **kwargs)
        return await _call(pending, arun, args, kwargs, is_async=True)

    kind._run, kind._arun = gated_run, gated_arun
    return True


async def _call(
    pending: _Pending, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_async: bool
) -> Any:
    turn, tool, given, id = pending
    _pending.set(None)  # in a context that is this call's alone
    named = dict(zip(tool.args, args, strict=False)) | kwargs if args else kwargs
    hidden = _hidden(tool, run)
    judged = with_defaults(tool.args_schema, named, given)
    for name in hidden.intersection(judged):
        del judged[name]
    declared = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or run

    def blocking(_: object) -> Any:
        return run(tool, *args, **kwargs)

    async def awaiting(_: object) -> Any:
        return await run(tool, *args, **kwargs)

    try:
        return await turn.call(
            tool.name,
            judged,
            awaiting if is_async else blocking,
            id=id,
            at=_config().get("metadata", {}).get("langgraph_step", ""),
            declared=declared,
            effect="idempotent" if _is_graph(declared) else None,  # its calls have keys
            pauses=(GraphBubbleUp,),
            signals=(ParentCommand,),
            classes=(Send, Overwrite, TimeoutPolicy),
            shown=_stringify if tool.response_format == "content" else None,
            plain=partial(_value, tool),
        )
    except REFUSED as error:
        raise _Refusal(explain(error)) from None
    except Deferred as deferred:
        value = {KEY: deferred.id, "tool": tool.name, "args": judged, "reason": str(deferred)}
        raise GraphInterrupt([Interrupt(value, id=digest(deferred.id, id) * 2)]) from None


def _value(tool: BaseTool, result: Any) -> Any:
    if tool.response_format != "content" and isinstance(result, tuple) and result:
        result = result[0]
    if isinstance(result, ToolMessage):
        return failure(result.text) if result.status == "error" else result.content
    return result


def _is_graph(function: Any) -> bool:
    """Whether it is what a graph's `as_tool` made."""
    if not getattr(function, "__qualname__", "").startswith("convert_runnable_to_tool."):
        return False
    runnable = getclosurevars(function).nonlocals["runnable"]
    return isinstance(getattr(runnable, "bound", runnable), Pregel)


def _hidden(tool: BaseTool, run: Any) -> set[Any]:
    """The parameters that the framework or the application fills in, and no model."""
    key = id(tool)
    if key not in _hiding:
        own = {"run_manager"} & signature(run).parameters.keys()
        injected = _get_all_injected_args(tool).all_injected_keys
        _hiding[key] = {*own, _get_runnable_config_param(run), *injected}
        finalize(tool, _hiding.pop, key, None)
    return _hiding[key]
