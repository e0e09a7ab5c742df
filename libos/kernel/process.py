"""What an agent holds: its only way to act."""

import asyncio
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from libos.audit.values import freeze, thaw
from libos.capabilities.action import Action
from libos.errors import BadInput, InvalidCall
from libos.kernel import lifecycle
from libos.kernel.call import Call
from libos.kernel.callers import BLOCKING, finish, on_loop
from libos.kernel.extensions import Extensions
from libos.kernel.files import Files
from libos.kernel.flow import make
from libos.kernel.primitives.ambient import Catalog, Checkpoint, Now, Random, Restarting, Sleep
from libos.kernel.primitives.ask import Ask
from libos.kernel.primitives.code import CodeCall, CodeResult
from libos.kernel.primitives.exec import ExecCall, ExecResult, execute
from libos.kernel.primitives.fs import PathLike
from libos.kernel.primitives.hosted import HostedCall
from libos.kernel.primitives.model import ModelCall
from libos.kernel.primitives.tool import ToolCall
from libos.kernel.primitives.written import WrittenCall
from libos.kernel.run import Run
from libos.kernel.tools import Effect, Function, host_tool, simplify
from libos.models.reply import Reply
from libos.network.secrets import placeholders

if TYPE_CHECKING:
    from libos.kernel.images import Image
    from libos.kernel.primitives.memory import Memory
    from libos.network.messages import Response

T = TypeVar("T")
_blocking: ContextVar[int] = ContextVar("libos.blocking", default=0)  # the thread inside `sync`


class Restart(BaseException):
    """Unwinds a program that has called `proc.restart`."""


class Process(Extensions):
    image: "Image"
    """Only a process that was started from an image has one."""
    _key: str | None = None
    _within: Call | None = None

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def pid(self) -> str:
        """While the program of a fork goes over its source's past, it is the source's."""
        run, tape = self.run, self.run.scope.tape
        if run.eras and tape and run.spec["image"]:
            return next((pid for until, pid in run.eras if tape.position < until), run.pid)
        return run.pid

    @property
    def name(self) -> str:
        return str(self.run.spec["name"])

    @property
    def context(self) -> Mapping[str, Any]:
        return MappingProxyType(thaw(freeze(self.run.spec["context"])))

    @property
    def secrets(self) -> dict[str, str]:
        """A placeholder for each secret, which becomes its value in a header for its hosts."""
        return placeholders(self.run.spec["enclosure"].get("secrets", {}))

    @property
    def fs(self) -> Files:
        return Files(self)

    @property
    def memory(self) -> "Memory":
        from libos.kernel.primitives.memory import Memory

        return Memory(self)

    @property
    def bare(self) -> "Process":
        """This process without a key."""
        return self if self._key is None else self._with_key(None)

    def keyed(self, key: str) -> "Process":
        """For one call, which happens once: the same key gives its recorded result again."""
        if not isinstance(key, str) or not key:
            raise BadInput(f"A key is a string that names one action, not {key!r}.")
        return self._with_key(key)

    def _twin(self) -> "Process":
        return Process(self.run)

    def _with_key(self, key: str | None) -> "Process":
        process = self._twin()
        process._key, process._within = key, self._within
        return process

    def inside(self, call: Call) -> "Process":
        """For a tool, whose calls are its own from whichever thread it makes them."""
        process = self._twin()
        process._key, process._within = None, call
        return process

    def _make(self, call: Call) -> Coroutine[Any, Any, Any]:
        call.key, call.around = self._key, self._within
        blocking = _blocking.get() == threading.get_ident()
        return make(call, BLOCKING if blocking else on_loop(self.run.journal))

    def sync(self, call: Coroutine[Any, Any, T]) -> T:
        """Make any call from blocking code: `proc.sync(proc.fs.read("notes.md"))`."""
        outside = _blocking.set(threading.get_ident())
        try:
            return finish(call)
        finally:
            _blocking.reset(outside)

    async def call(self, name: str, /, **args: Any) -> Any:
        kind = ToolCall if name in self.run.tools else WrittenCall
        return await self._make(kind(self, name, args))

    def call_sync(self, name: str, /, **args: Any) -> Any:
        call = (ToolCall if name in self.run.tools else WrittenCall)(self, name, args)
        call.key, call.around = self._key, self._within
        return finish(make(call, BLOCKING))

    def call_plain(self, name: str, args: dict[str, Any]) -> Any:
        """`call_sync` for a caller that has none of the tool's types."""
        value, tool = self.call_sync(name, **args), self.run.tools.get(name)
        return thaw(freeze(value, simplify=simplify)) if tool and tool.returns else value

    async def perform(
        self,
        action: Action,
        function: Callable[[dict[str, Any]], Any],
        *,
        effect: Effect = "external",
        implied: Sequence[Action] = (),
    ) -> Any:
        """Run `function(args)` as this action, if it and the `implied` ones pass the gate."""
        return await self._make(HostedCall(self.run, action, function, effect, implied))

    def guard(self, function: Function) -> Function:
        """The same function, with the same signature, whose every call passes the gate."""
        tool = host_tool(function)
        lifecycle.add_tool(self.run, tool)
        parameters = tool.signature.parameters.values()
        visible = [each for each in parameters if each.name != tool.process_parameter]
        signature = tool.signature.replace(parameters=visible)
        names = [each.name for each in visible if each.kind is each.POSITIONAL_OR_KEYWORD]

        def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
            given = dict(zip(names, args, strict=False))
            if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
                raise InvalidCall(f"The arguments don't fit {tool.name}{signature}.")
            return given | kwargs

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return self.call_sync(tool.name, **named(args, kwargs))

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            return await self.call(tool.name, **named(args, kwargs))

        guarded: Any = functools.wraps(function)(awaiting if tool.is_async else blocking)
        guarded.__signature__ = signature
        del guarded.__wrapped__  # or a framework that unwraps its tools would call past the gate
        guarded.__annotations__ = _annotations(signature)
        return cast(Function, guarded)

    async def code(
        self,
        source: str,
        language: str = "python",
        timeout: float | None = None,
        argv: Sequence[str] | None = None,
    ) -> CodeResult:
        return cast(CodeResult, await self._make(CodeCall(self, source, language, timeout, argv)))

    async def exec(
        self,
        command: str | Sequence[PathLike],
        timeout: float | str | None = None,
        *,
        stdin: str | bytes | None = None,
        memory: int | str | None = None,
        processes: int | None = None,
        disk: int | str | None = None,
        output: int | str | None = None,
    ) -> ExecResult:
        """Run a command in the container: text under bash, or a list of words with no shell."""
        limits = {"memory": memory, "processes": processes, "disk": disk, "output": output}
        call = ExecCall(self, command, {"timeout": timeout, "stdin": stdin, **limits})
        return await execute(self, call)

    async def fetch(
        self,
        url: str,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        body: str | bytes | None = None,
    ) -> "Response":
        from libos.kernel.primitives.net import fetch

        return await fetch(self, url, method, headers, body)

    async def model(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        model: str | None = None,
        **options: Any,
    ) -> Reply:
        """`model` can be left out where the image, or the one grant of a model, names it."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        name = model or lifecycle.default_model(self.run.spec)
        call = ModelCall(self.run, self.run.model or name, messages, tools or (), options)
        call.named = name if self.run.model else call.target
        return cast(Reply, await self._make(call))

    async def ask(self, question: str, role: str = "user") -> str:
        return cast(str, await self._make(Ask(self.run, role, {"question": question})))

    async def now(self) -> float:
        """Seconds since the epoch."""
        return cast(float, await self._make(Now(self.run, "", {})))

    async def random(self) -> float:
        return cast(float, await self._make(Random(self.run, "", {})))

    async def sleep(self, seconds: float) -> None:
        await self._make(Sleep(self.run, "", {"seconds": seconds}))

    async def checkpoint(self, name: str) -> None:
        await self._make(Checkpoint(self.run, name, {}))

    async def restart(self, state: Any) -> NoReturn:
        """Run the program from its top with `state` as its goal. A resume replays from here."""
        call = Restarting(self.run, "", {"state": state})
        await self._make(call)
        self.run.goal, self.run.restarted = call.args["state"], self.run.scope.moves
        raise Restart

    async def catalog(self) -> dict[str, Any]:
        """The process's `grants`, the schemas of the `tools` that they cover, and its `skills`."""
        return cast(dict[str, Any], await self._make(Catalog(self.run, "", {})))

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """`asyncio.timeout` on a recorded timer: a replay times out at the same point, at once."""
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)

        async def expire() -> None:
            try:
                await self.bare._make(Sleep(self.run, "timeout", {"seconds": seconds}))
            finally:
                if not timer.cancelling():
                    limit.reschedule(loop.time())

        timer = loop.create_task(expire())
        try:
            async with limit:
                try:
                    yield
                finally:
                    timer.cancel()
                    await asyncio.wait([timer])
        finally:  # a timer that failed has ended the block too, but that is no timeout
            if timer.done() and not timer.cancelled() and (error := timer.exception()):
                raise error


def _annotations(signature: inspect.Signature) -> dict[str, Any]:
    hints = {name: each.annotation for name, each in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    return {name: hint for name, hint in hints.items() if hint is not signature.empty}
