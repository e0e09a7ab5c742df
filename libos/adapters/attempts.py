"""Running a framework's tool, once the gate has let it."""

from collections.abc import Awaitable, Callable
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from libos.adapters import outcomes
from libos.audit.values import freeze
from libos.errors import Deferred, Unrecordable
from libos.kernel.primitives.hosted import Paused
from libos.kernel.primitives.tool import _may_have_landed

if TYPE_CHECKING:
    from libos.adapters.turns import Turn

Args = dict[str, Any]
Kinds = tuple[type[BaseException], ...]
NESTED = (
    "The tool that made this call was interrupted. It runs again from its top if its effect is "
    "idempotent, or else after `agentctl resolve --retry`."
)


class Attempt:
    """A tool's function, inside its own turn, with what comes out of it made fit to record."""

    pause: BaseException | None = None

    def __init__(
        self,
        turn: "Turn",
        function: Callable[[Args], Any],
        pauses: Kinds,
        signals: Kinds,
        classes: tuple[type, ...],
        shown: Callable[[Any], Any] | None,
    ) -> None:
        self._turn, self._function, self._shown = turn, function, shown
        self._pauses, self._signals, self._classes = pauses, signals, (*classes, *signals)
        self._caught_kinds: Kinds = (Exception, *signals, *pauses)

    def fitted(self) -> Callable[[Args], Any]:
        return self._awaiting if iscoroutinefunction(self._function) else self._blocking

    def _blocking(self, args: Args) -> Any:
        with self._turn.running():
            try:
                value = self._function(args)
            except self._caught_kinds as error:
                value = self._caught(error)
        return self._awaited(value) if hasattr(type(value), "__await__") else self._packed(value)

    async def _awaiting(self, args: Args) -> Any:
        return await self._awaited(self._function(args))

    async def _awaited(self, work: Awaitable[Any]) -> Any:
        with self._turn.running():
            try:
                value = await work
            except self._caught_kinds as error:
                value = self._caught(error)
        return self._packed(value)

    def _caught(self, error: BaseException) -> BaseException:
        if isinstance(error, self._pauses) and not isinstance(error, self._signals):
            self.pause = error
        if inner := self._turn.deferred:  # not its own choice, so its effect says if it runs again
            raise Deferred(f"{inner} {NESTED}", inner.id) from None
        if self.pause:
            raise Paused("The tool has paused.")
        # A timeout is no less a doubt for being called a retry.
        if isinstance(error, self._signals) and not _may_have_landed(error):
            return error
        raise error

    def _packed(self, value: Any) -> Any:
        packed = outcomes.pack(value, self._classes)
        if self._shown and type(packed) is not str:
            try:
                freeze(packed)
            except Unrecordable:
                return outcomes.pack(self._shown(value), self._classes)
        return packed
