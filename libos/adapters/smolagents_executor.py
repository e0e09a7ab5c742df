"""A CodeAgent's steps as `code` calls. Their variables are kept, and their tool calls gated."""

import base64
import pickle
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
from smolagents.utils import truncate_content

from libos import limits
from libos.adapters.arguments import digest
from libos.adapters.core import REFUSED, Turn, active, explain
from libos.adapters.smolagents_tools import arguments_of, call
from libos.audit.values import freeze, thaw
from libos.errors import BadInput, LibosError, ToolError, Unrecordable
from libos.kernel import failures
from libos.kernel.primitives.code import CodeCall
from libos.kernel.state import State


class SandboxExecutor(PythonExecutor):  # type: ignore[misc]
    """`timeout` is for one step, in seconds. The time that its tools take doesn't count."""

    def __init__(self, timeout: float | None = limits.CODE_SECONDS, shown_chars: int = 50_000):
        self.timeout, self.shown_chars = timeout or limits.CODE_MAX_SECONDS, shown_chars
        self.tools: dict[str, Any] = {}
        self.state: dict[str, Any] = {}  # where smolagents looks for a failed step's output
        self.kept: list[str] = []  # a guest's pickle, which the host never loads
        self.sent: dict[str, Any] = {}  # for the next step to add

    def send_tools(self, tools: dict[str, Any]) -> None:
        self.tools = tools

    def send_variables(self, variables: dict[str, Any]) -> None:
        try:
            self.sent |= thaw(freeze(variables, "additional_args"))
        except Unrecordable as error:
            raise BadInput(f"Only plain data goes into the sandbox. {error}") from None

    def __call__(self, code_action: str) -> CodeOutput:
        if (turn := active()) is None:
            raise BadInput("SandboxExecutor runs only in an agent that libos governs.")
        self.state.clear()
        step = _Step(turn, self, code_action)
        proc = turn.proc.keyed(turn.key(digest("code", step.args)))
        try:
            outcome = proc.sync(step.made_by(proc))
        except REFUSED as error:
            raise InterpreterError(explain(error)) from None
        if not step.started:  # it came from the record, and with it the calls that it made
            for action in outcome["calls"]:
                turn.key(action, step.key)
        logs = self.state["_print_outputs"] = truncate_content(outcome["logs"], self.shown_chars)
        if "kept" in outcome:
            self.kept, self.sent = [outcome["kept"]], {}
        if "error" in outcome:
            raise InterpreterError(outcome["error"])
        final = "answer" in outcome
        return CodeOutput(outcome.get("answer" if final else "output"), logs, final)


class _Step(CodeCall):
    """What rules and approvers see is the model's own source, and not what runs it."""

    def __init__(self, turn: Turn, executor: SandboxExecutor, source: str) -> None:
        super().__init__(turn.proc, source, "python", executor.timeout, None)
        self._turn, self._tools, self._calls = turn, executor.tools, list[str]()
        sent = base64.b64encode(zlib.compress(pickle.dumps(executor.sent))).decode()
        self._pickles, self._given = [*executor.kept, sent], digest(executor.kept, executor.sent)

    async def made_by(self, proc: Any) -> Any:
        return await proc._make(self)

    def binding(self, state: State) -> str:
        return digest(state.tree, self._given)

    def perform(self) -> Any:
        guest, library = _sources()
        tools = {name: [*tool.inputs] for name, tool in self._tools.items()}
        args = {"source": self.args["source"], "tools": tools, "pickles": self._pickles}
        entry = {"function": "step", "args": {**args, "cloudpickle": library}}
        result = self.run_guest(guest, entry=entry, timeout=self.args["timeout"])
        match self.returned:
            case [{"kept": str()} as outcome] if result.ok:
                pass
            case _:
                outcome = {"error": result.error or "The code ended before its last line."}
        return {**outcome, "logs": result.stdout + result.stderr, "calls": self._calls}

    def _syscall(self, name: str, args: dict[str, Any]) -> Any:
        if name != "call" or (tool := self._tools.get(args["name"])) is None or not self._guest:
            return super()._syscall(name, args)
        judged = arguments_of(tool, args["args"])
        self._calls.append(digest(tool.name, judged))
        try:
            with self._guest.paused():
                return call(self._turn, tool, judged, at=self.key)
        except LibosError:
            raise
        except Exception as error:
            raise ToolError(failures.summary(error), type(error).__name__) from None

    def present(self, value: Any, notes: Any) -> Any:
        return value


@cache
def _sources() -> list[str]:
    files = Path(__file__).with_name("smolagents_guest.py"), Path(cloudpickle.cloudpickle.__file__)
    return [file.read_text("utf-8") for file in files]
