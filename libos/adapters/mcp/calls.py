"""An MCP request as a call through the gate."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from libos.adapters.mcp import maps, wire
from libos.adapters.mcp.config import REFERENCE, Config, Server
from libos.adapters.mcp.maps import Map, Touch
from libos.adapters.mcp.wire import Fault, Json, Lost, part
from libos.adapters.paths import Paths, authority_of
from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.errors import BadInput, Deferred, ToolError
from libos.kernel.history import EXTERNAL, READ
from libos.kernel.primitives.hosted import HostedCall
from libos.kernel.process import Process
from libos.kernel.state import State
from libos.policy.policy import Policy

NOTE_BYTES = 512  # room in a result for saying that it was cut
POLL_SECONDS = 0.1  # how often a call that waits looks for its answer

log = logging.getLogger("libos")
T = TypeVar("T")


class Guard:
    """What all the calls of one process to its servers share."""

    def __init__(self, proc: Process, config: Config, file: str | None, root: str | None) -> None:
        self.proc, self.config = proc, config
        self.paths = Paths(proc, root, filter(None, [file]), config.others) if root else None
        self.files = asyncio.Lock()
        self.keys: dict[bytes, str] = {}  # of the calls to libos's own tools that wait
        self.servers = {
            name: self._sandboxed(server) if server.sandbox else server
            for name, server in config.servers.items()
        }
        self.bases = {name: each.folder or each.cwd for name, each in config.servers.items()}
        # The operator's command says which server it is. What a server says of a tool doesn't.
        self.references = {n for n, s in config.servers.items() if REFERENCE.search(str(s.words))}

    def _sandboxed(self, server: Server) -> Server:
        """As `agentctl exec`: a process of its own, on a branch, under the same policy."""
        run = self.proc.run
        if not self.paths:
            raise BadInput("A server in the sandbox needs a workspace. Name one: --workspace.")
        if not run.policy.path and run.policy.base.digest != Policy.permissive().digest:
            raise BadInput("A server in the sandbox needs the policy to be a file.")
        options = [f"--workspace={self.paths.root}", *(f"--env={name}" for name in server.env)]
        options += [f"--policy={run.policy.path}"] if run.policy.path else []
        options += server.sandbox if isinstance(server.sandbox, list) else []
        words = [sys.executable, "-P", "-m", "libos.cli", "exec", *options, "--", *server.words]
        place = run.journal.store.place
        env = {**os.environ, **server.env, "LIBOS_HOME": str(place.home)}
        env["LIBOS_DATABASE_URL"] = place.url
        return server.model_copy(update={"command": words, "args": [], "env": env})

    async def patiently(
        self, attempt: Callable[[], Awaitable[T]], waits: Callable[[str], None]
    ) -> T:
        """Waits for a person only as long as a client would. The request outlasts the wait."""
        journal, deadline, told = self.proc.run.journal, time.monotonic() + self.config.wait, None
        query = "SELECT 1 FROM requests WHERE id = ?"
        while True:
            try:
                return await attempt()
            except Deferred as deferred:
                if told != (told := deferred.id):
                    log.warning("%s", deferred)
                    waits(str(deferred))
                while True:
                    if time.monotonic() >= deadline:
                        raise
                    await asyncio.sleep(POLL_SECONDS)
                    if not journal.read(lambda id: journal.store.query(query, (id,)), told):
                        break

    def effect(self, server: str, tool: str) -> str:
        shipped = server in self.references and maps.READS.fullmatch(tool)
        return READ if shipped or tool in self.servers[server].reads else EXTERNAL

    def fit(self, result: Json, is_tools: bool) -> Json:
        """Within the size limit. A structure can't be cut and still fit its schema, so it goes."""
        if (size := len(wire.dump(result))) <= (most := self.config.max_result):
            return result
        note = f"The result is {size:,} bytes, and the limit is {most:,}."
        if not is_tools or "content" not in result:
            raise Fault(wire.REFUSED, note)
        blocks = wire.items(result, "content")
        text = "\n".join(str(block["text"]) for block in blocks if "text" in part(block))
        if structured := "structuredContent" in result:
            text = text or wire.dump(result["structuredContent"]).decode()
        text, room = text[:most], most - NOTE_BYTES
        while (length := len(wire.dump(text))) > room:
            text = text[: len(text) * room // length]
        note = f"[The tool ran, but this is cut. {note} Ask for less.]"
        kept = {"resultType": "complete"} if "resultType" in result else {}
        return said(text, note, failed=structured or result.get("isError") is True) | kept


def said(*texts: str, failed: bool) -> Json:
    return {"content": [{"type": "text", "text": text} for text in texts], "isError": failed}


class McpCall(HostedCall):
    """`ask` sends the judged arguments and gives the response, whose `result` is recorded."""

    response: Json = {}  # noqa: RUF012 (it is replaced, never changed)
    rest: Json | None = None  # the request's other parameters, for the record
    fault: Fault | None = None
    follow: Callable[[Json], Awaitable[Json]] | None = None  # from a task's start to its end
    _touched: list[Action] | Exception

    def __init__(
        self,
        guard: Guard,
        target: str,
        args: Json,
        ask: Callable[[Json], Awaitable[Json]],
        effect: str = READ,
        kinds: Map | None = None,
    ) -> None:
        super().__init__(guard.proc.run, Action("tool", target, args), ask, effect)
        self._guard, self._kinds, self.is_async = guard, kinds, True

    def survey(self) -> None:
        """Before the gate, as to run git or walk a folder there would hold up the whole store."""
        if self._kinds and not self.run.replaying:
            try:
                self._touched = self._touch().actions
            except Exception as error:
                self._touched = error

    def actions(self, state: State) -> list[Action]:
        if not self._kinds:
            return super().actions(state)
        if isinstance(self._touched, Exception):
            raise self._touched
        return [*super().actions(state), *self._touched]

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        super().annotate(actions, notes)
        if self.rest:
            notes["params"] = self.rest

    def _touch(self) -> Touch:
        base = self._guard.bases[self.target.partition("/")[0]]
        authority = authority_of(self.run)
        return Touch(self._kinds or {}, self.args, self._guard.paths, base, authority)

    async def perform(self) -> Json:
        touch, guard = None, self._guard
        if not self._kinds or {*self._kinds.values()} == {"url"}:
            self.response = await self._function(self._touch().args if self._kinds else self.args)
        else:  # one at a time, or a move could put a link where a read has just been judged
            async with guard.files:
                if (touch := await asyncio.to_thread(self._touch)).actions != self._touched:
                    raise Fault(wire.REFUSED, "Its files have just changed. Make the call again.")
                self.response = await self._function(touch.args)
        if self.follow:
            self.response = await self.follow(self.response)
        result = wire.result_of(self.response)
        if touch and guard.paths:
            result = touch.sifted(result)
            read = (it.target for it in touch.actions if it[::2] == ("fs.read", {"do": "read"}))
            self.extras |= guard.paths.labels({*read, *touch.shown})
        return guard.fit(result, ":" not in self.target)

    async def make(self) -> Json:
        """For a client: with the server's own error, and a cancellation that it hears at once."""
        if self._kinds:
            await asyncio.to_thread(self.survey)
        try:
            return part(await self._guard.proc._make(self))
        except asyncio.CancelledError as error:
            if self.started and self.task and not self.task.cancelling():
                self.task.cancel(*error.args)
            raise
        except ToolError:
            if self.fault:
                raise self.fault from None
            raise
        except Deferred as doubt:
            if self.fault:
                raise Fault(wire.INTERNAL, f"{self.fault} {doubt}") from None
            raise

    async def respond(self) -> Json:
        try:
            result = await self.make()
        except Fault as fault:
            return fault.reply()
        return self.response | wire.success(result)

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, Fault):
            return super().fail(error)
        self.cause = self.fault = error
        if not (isinstance(error, Lost) and self.effect == EXTERNAL):  # else it is unknown
            self.end_with(ToolError(str(error), str(error.code)))

    def present(self, value: Any, notes: Any) -> Any:
        """A person who says that an unknown call was done may give any value, or none."""
        if self.effect == EXTERNAL and not isinstance(value, dict):
            return said("Done." if value is None else str(value), failed=False)
        return value
