"""`model`: one reply from a language model."""

import asyncio
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from libos.audit.records import Leaf
from libos.audit.values import freeze, thaw
from libos.capabilities.action import Action
from libos.errors import BadInput, InvalidCall, ModelError
from libos.kernel.call import Call
from libos.kernel.recorded import CONVERSATION
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.models.draft import BYTES_PER_TOKEN
from libos.models.reply import Reply

if TYPE_CHECKING:
    from libos.models.providers import Providers

# By journal, so that a new kernel reads the SDKs' variables afresh, and then by event loop.
_providers: weakref.WeakKeyDictionary[Any, dict[asyncio.AbstractEventLoop, "Providers"]]
_providers = weakref.WeakKeyDictionary()


class ModelCall(Call):
    """Each message and tool is frozen apart, as that is how the transcript keeps them."""

    op = "model"
    leaves = is_async = True
    _streamed = 0

    def __init__(
        self, run: Run, model: str, messages: Sequence[Any], tools: Sequence[Any], options: Leaf
    ) -> None:
        args = {
            name: [freeze(item, f"{name}[{at}]") for at, item in enumerate(items)]
            for name, items in zip(CONVERSATION, (messages, tools), strict=True)
        }
        super().__init__(run, model, {"options": options})
        self.args |= args
        self._plain = {**self.args, **{name: [*map(thaw, args[name])] for name in CONVERSATION}}

    def actions(self, state: State) -> list[Action]:
        from libos.models.providers import check_name

        try:
            check_name(self.target)
        except BadInput as error:
            raise InvalidCall(str(error)) from None
        return [Action(self.op, self.target, self._plain)]

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        """What was judged is the request itself, thawed."""

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        new: dict[bytes, int] = {}
        runs = {name: state.transcript.pack(self.args[name], new) for name in CONVERSATION}
        leaf["messages"], notes["new"] = len(new), [*new]
        return freeze({**self.args, **runs})

    async def perform(self) -> Any:
        from libos.models.providers import Providers

        by_loop = _providers.setdefault(self.run.journal, {})
        for loop in [loop for loop in by_loop if loop.is_closed()]:
            del by_loop[loop]
        providers = by_loop.setdefault(asyncio.get_running_loop(), Providers())
        messages, tools, options = (self._plain[name] for name in (*CONVERSATION, "options"))
        return await providers.complete(self.target, messages, tools, options, self._on_text)

    def _on_text(self, text: str) -> None:
        self._streamed += len(text)
        if self.run.watch.text:
            self.run.watch.text(text)

    def abandoned(self) -> Leaf:
        """The server bills a stream that is dropped, and never says how much."""
        if not self.started or self.outcome:
            return {}
        sent = sum(len(item) for name in CONVERSATION for item in self.args[name])
        return {"charges": {"tokens": 1 + (sent + self._streamed) // BYTES_PER_TOKEN}}

    def succeed(self, value: Any) -> None:
        super().succeed(value)
        self.extras.update(messages=1, charges={"tokens": sum(value["tokens"].values())})

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        if isinstance(error, ModelError) and error.tokens:
            self.extras["charges"] = {"tokens": error.tokens}

    def present(self, value: Any, notes: Any) -> Reply:
        return Reply(value)


async def close_clients(journal: object) -> None:
    """Close the connections that were opened on this event loop."""
    if providers := _providers.get(journal, {}).pop(asyncio.get_running_loop(), None):
        await providers.aclose()
