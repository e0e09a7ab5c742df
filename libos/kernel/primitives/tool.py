"""`tool`: a function of the host's."""

import asyncio
from typing import TYPE_CHECKING, Any

from libos.audit.values import freeze
from libos.capabilities.action import Action
from libos.errors import ToolError, Unrecordable
from libos.kernel import failures
from libos.kernel.call import UNWINDING, Call
from libos.kernel.history import EXTERNAL
from libos.kernel.state import State
from libos.kernel.tools import exact

if TYPE_CHECKING:
    from libos.kernel.process import Process

# How a lost answer looks in the standard library, and by name in the common HTTP clients.
_LOST = ("Timeout", "RemoteProtocolError", "ReadError", "Disconnected", "IncompleteRead")


class HostCode(Call):
    """Runs a function of the host's, whose exception is its outcome unless it leaves a doubt."""

    leaves = True

    def unrecordable(self, error: Unrecordable) -> None:
        self.end_with(ToolError(f"The tool ran. {error}", "Unrecordable"))

    def fail(self, error: BaseException) -> None:
        if isinstance(error, UNWINDING) or not _is_the_tools_own(error):
            return super().fail(error)
        self.cause = error
        if not (self.effect == EXTERNAL and _may_have_landed(error)):
            self.end_with(ToolError(failures.summary(error), type(error).__name__))


class ToolCall(HostCode):
    op = "tool"
    plain = True

    def __init__(self, process: "Process", name: str, args: dict[str, Any]) -> None:
        self._process = process
        self._tool = tool = process.run.tools[name]
        self.effect, self.is_async = tool.effect, tool.is_async
        super().__init__(process.run, name, tool.recordable(args) if tool.rich else args)

    def actions(self, state: State) -> list[Action]:
        self._arguments, judged = self._tool.check(self.args)
        return [Action("tool", self.target, judged)]

    def perform(self) -> Any:
        tool = self._tool
        if tool.process_parameter:
            return tool.function(
                **self._arguments, **{tool.process_parameter: self._process.inside(self)}
            )
        return tool.function(**self._arguments)

    def succeed(self, value: Any) -> None:
        tool, name = self._tool, f"The result of {self.target}"
        try:
            if tool.returns is None:
                return self.end(None, freeze(value, name))
            data = freeze(value, name, exact)
            tool.check_result(value, data)
            self.end(None, data, {"type": tool.returns_name})
        except Unrecordable as error:
            self.unrecordable(error)

    def present(self, value: Any, notes: Any) -> Any:
        if notes and self._tool.returns_name != notes["type"]:
            raise lost_type(self, notes)
        return self._tool.rebuild(value, strict=bool(notes))


def lost_type(call: Call, notes: Any) -> Unrecordable:
    return Unrecordable(
        f"Step {call.number} recorded a {notes['type']}, which the tool {call.target} no "
        "longer declares that it returns. Restore that type."
    )


def _is_the_tools_own(error: BaseException) -> bool:
    """A tool can exit, or await a cancelled task, without anyone having interrupted it."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio._get_running_loop() and asyncio.current_task()
        return not (task and task.cancelling())
    return isinstance(error, Exception | SystemExit)


def _may_have_landed(error: BaseException) -> bool:
    """A timeout or a lost connection, however deeply a client library has wrapped it.

    A refused connection excuses the errors that were raised from it, and no other.
    """
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop()) in seen:
            continue
        seen.add(id(error))
        named = any(word in type(error).__name__ for word in _LOST)
        if named or (isinstance(error, ConnectionError | TimeoutError) and not _refused(error)):
            return True
        pending += filter(None, (error.__cause__, error.__context__))
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return False


def _refused(error: BaseException) -> bool:
    vague = type(error) is ConnectionError and error.__cause__ is not None
    return isinstance(error.__cause__ if vague else error, ConnectionRefusedError)
