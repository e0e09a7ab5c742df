"""An action that the host carries out itself, such as a framework's tool or an MCP request."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from libos.audit.records import Leaf
from libos.audit.values import freeze, thaw
from libos.capabilities.action import OPS, Action
from libos.documents import unknown
from libos.errors import BadInput, Deferred, Unrecordable
from libos.kernel.history import EXTERNAL, IDEMPOTENT, READ
from libos.kernel.primitives.fs import also
from libos.kernel.primitives.tool import HostCode
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.kernel.tools import simplify


class Paused(Deferred):
    """From a function that has stopped on purpose, and is written to be run again from its top.

    Its step stays open, with its approval, where any other interruption would leave a doubt.
    """


class HostedCall(HostCode):
    """`function` gets the arguments as they were judged. The `implied` actions must pass too."""

    def __init__(
        self,
        run: Run,
        action: Action,
        function: Callable[[dict[str, Any]], Any],
        effect: str,
        implied: Sequence[Action] = (),
    ) -> None:
        if action.op not in OPS or action.op == "model":
            raise BadInput(unknown("op", action.op, OPS.keys() - {"model"}))
        if effect not in (READ, IDEMPOTENT, EXTERNAL):
            raise BadInput(unknown("effect", effect, (READ, IDEMPOTENT, EXTERNAL)))
        self.op, self.effect, self._function = action.op, effect, function
        self.unsplit = action.op == "exec"
        self.is_async = inspect.iscoroutinefunction(function)
        super().__init__(run, action.target, dict(action.args), simplify)
        self._implied = [Action(op, at, thaw(freeze(dict(args)))) for op, at, args in implied]

    def actions(self, state: State) -> list[Action]:
        return [Action(self.op, self.target, self.args), *self._implied]

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        super().annotate(actions, notes)
        if len(actions) > 1:
            notes["also"] = also(actions[1:])

    def perform(self) -> Any:
        return self._function(thaw(self.frozen))

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        if isinstance(error, Paused):
            self.started = False

    def conclude(self, state: State, recorded: bool) -> None:
        """Spares the next keyed call reading this one's record back."""
        if self.key and state.keyed[len(state.keys) :] == [self.step]:
            state.keys[self.key] = self.number

    def succeed(self, value: Any) -> None:
        try:
            self.end(None, freeze(value, f"The result of {self.target}", simplify))
        except Unrecordable as error:
            self.unrecordable(error)
