"""A framework's tool call. Its result is the tool's plain value, which rules over history read.

Where the framework needs more than that, such as an object's class, the outcome's notes have it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from libos.adapters import outcomes
from libos.adapters.arguments import SCALARS
from libos.audit.values import freeze, thaw
from libos.capabilities.action import Action
from libos.errors import Deferred, Unrecordable
from libos.kernel.primitives.hosted import HostedCall, Paused
from libos.kernel.primitives.tool import _may_have_landed
from libos.kernel.tools import simplify

if TYPE_CHECKING:
    from libos.adapters.turns import Turn

Args = dict[str, Any]
Kinds = tuple[type[BaseException], ...]
NESTED = (
    "The tool that made this call was interrupted. It runs again from its top if its effect is "
    "idempotent, or else after `agentctl resolve --retry`."
)


def failure(said: object) -> dict[str, Any]:
    """The plain value of a tool that reports a failure. No rule takes it for a success."""
    return {"isError": True, "error": str(said)}


class Attempt(HostedCall):
    """`turn` is the tool's own.

    After one of `pauses` the framework runs the tool again, so its step stays open. One of
    `signals`, such as a request to retry, is its result, and is raised again from the record.
    A result is plain data, pydantic models, dataclasses or `classes`; `shown` makes that of any
    other, as the framework would for the model. `plain` takes the tool's own value, or a `failure`,
    out of the framework's wrapping.
    """

    pause: BaseException | None = None

    def __init__(
        self,
        turn: "Turn",
        action: Action,
        function: Callable[[Args], Any],
        effect: str,
        pauses: Kinds = (),
        signals: Kinds = (),
        classes: tuple[type, ...] = (),
        shown: Callable[[Any], Any] | None = None,
        plain: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        super().__init__(turn.proc.run, action, function, effect)
        self._turn, self._shown, self._plain = turn, shown, plain
        self._pauses, self.signals, self._classes = pauses, signals, (*classes, *signals)
        self._caught_kinds: Kinds = (Exception, *signals, *pauses)

    def perform(self) -> Any:
        if self.is_async:  # whose body starts only when it is awaited
            return self._awaited(super().perform())
        with self._turn.running():
            try:
                value = super().perform()
            except self._caught_kinds as error:
                value = self._caught(error)
        return self._awaited(value) if hasattr(type(value), "__await__") else value

    async def _awaited(self, work: Awaitable[Any]) -> Any:
        with self._turn.running():
            try:
                return await work
            except self._caught_kinds as error:
                return self._caught(error)

    def _caught(self, error: BaseException) -> BaseException:
        if isinstance(error, self._pauses) and not isinstance(error, self.signals):
            self.pause = error
        if inner := self._turn.deferred:  # not its own choice, so its effect says if it runs again
            raise Deferred(f"{inner} {NESTED}", inner.id) from None
        if self.pause:
            raise Paused("The tool has paused.")
        # A timeout is no less a doubt for being called a retry.
        if isinstance(error, self.signals) and not _may_have_landed(error):
            return error
        raise error

    def succeed(self, value: Any) -> None:
        plain = failure(value) if isinstance(value, self.signals) else self._plain(value)
        if plain is value and type(value) in SCALARS:
            return super().succeed(value)
        try:
            data = whole = self._whole(value)
            with suppress(Unrecordable):
                data = freeze(plain, simplify=simplify)
            self.end(None, data, None if data == whole else [thaw(whole)])
        except Unrecordable as error:
            self.unrecordable(error)

    def _whole(self, value: Any) -> bytes:
        packed = outcomes.pack(value, self._classes)
        if self._shown:
            with suppress(Unrecordable):
                return freeze(packed)
            packed = outcomes.pack(self._shown(value), self._classes)
        return freeze(packed, f"The result of {self.target}", simplify)

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        self.extras["raised"] = outcomes.name_of(type(error))

    def raised(self, _: None) -> str | None:
        """A job: the class of the error that is on record, if the tool raised it."""
        state = self.run.journal.state(self.run.pid)
        return state.records.read(state.steps[self.number - 1].outcome or -1)[0].get("raised")

    def present(self, value: Any, notes: Any) -> Any:
        return outcomes.unpack(notes[0] if notes else value)
