"""`tool`, where the tool is one that an agent registered. It is judged as `code` too."""

from typing import TYPE_CHECKING, Any

from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.documents import unknown
from libos.errors import Denied, ToolError
from libos.kernel import arguments, registry
from libos.kernel.history import NEVER
from libos.kernel.primitives.code import Sandboxed
from libos.kernel.primitives.fs import also
from libos.kernel.primitives.tool import lost_type
from libos.kernel.state import State

if TYPE_CHECKING:
    from libos.kernel.process import Process


class RunsTool(Sandboxed):
    tool: dict[str, Any]  # the arguments of its registration
    digest: str

    def __init__(self, process: "Process", name: str, args: dict[str, Any]) -> None:
        self._caller = process.bare
        super().__init__(process.run, name, args)

    def code(self) -> Action:
        """What running its source with `proc.code` would be."""
        source = self.tool["source"]
        text = source if isinstance(source, str) else ""
        return Action("code", self.tool["language"], {"source": text})

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        notes["also"] = also(actions[1:])

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        if hasattr(self, "digest"):
            leaf["registered"] = self.digest
        return self.frozen

    def invoke(self, args: dict[str, Any] | None, turn: int = 0) -> Any:
        """Without `args`, only load it. Raises ToolError."""
        from libos.kernel.confined import confine
        from libos.kernel.wasi_tools import result_of

        source, language = self.tool["source"], self.tool["language"]
        self.process = confine(self._caller, self.target, self.tool["grants"])
        if args is not None:
            arguments.check(self.target, self.tool["schema"], args)
        if language == "wasm":
            return result_of(self.run_guest(source, turn, language=language, entry=args))
        entry = {"function": self.target, "args": args}
        error = self.run_guest(source, turn, language=language, entry=entry).error
        if error or not (self.returned or args is None):
            error = error or "The tool exited without returning."
            kind = error.rpartition("\n")[2].partition(":")[0]
            raise ToolError(error, kind if kind.replace(".", "").isidentifier() else "")
        return self.returned[0] if self.returned else None


class WrittenCall(RunsTool):
    op = "tool"

    def actions(self, state: State) -> list[Action]:
        # A call that is taken up again runs the version that it began with.
        began = state.steps[self.number - 1].first if self.number else NEVER
        tools = registry.entries(state, "tool", began)
        if self.target not in tools:
            missing = unknown("tool", self.target, [*self.run.tools, *tools])
            raise Denied(f"No grant allows this: {missing.removesuffix('?')}.")
        self.tool, self.digest = tools[self.target].args, tools[self.target].digest
        arguments.check_json(self.args, "The arguments")
        return [Action(self.op, self.target, self.args), self.code()]

    def perform(self) -> Any:
        return self.invoke(self.args)

    def present(self, value: Any, notes: Any) -> Any:
        if notes:  # it was a host tool then
            raise lost_type(self, notes)
        return value
