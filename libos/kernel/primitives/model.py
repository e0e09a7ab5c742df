"""`model`: one reply from a language model."""

import asyncio
import os
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from libos.audit.records import Leaf
from libos.audit.values import freeze, thaw
from libos.capabilities.action import Action
from libos.capabilities.ledger import Account
from libos.errors import BadInput, InvalidCall, ModelError
from libos.kernel import turns
from libos.kernel.admission import ModelPool
from libos.kernel.call import Call
from libos.kernel.judge import Ruling
from libos.kernel.metering import Meter
from libos.kernel.recorded import CONVERSATION, identity
from libos.kernel.run import Run
from libos.kernel.scheduler import Pool, pools
from libos.kernel.state import State
from libos.models.draft import Draft
from libos.models.reply import Reply
from libos.models.server import Listener

if TYPE_CHECKING:
    from libos.models.providers import Providers

# By journal, so that a new kernel reads the SDKs' variables afresh, and then by event loop.
_providers: weakref.WeakKeyDictionary[Any, dict[asyncio.AbstractEventLoop, "Providers"]]
_providers = weakref.WeakKeyDictionary()


class ModelCall(Call, Listener):
    """Each message and tool is frozen apart, as that is how the transcript keeps them."""

    op = "model"
    leaves = is_async = True
    _draft: Draft | None = None  # of the request that the server may be billing
    _sent = 0.0

    def __init__(
        self, run: Run, model: str, messages: Sequence[Any], tools: Sequence[Any], options: Leaf
    ) -> None:
        args = {
            name: [freeze(item, f"{name}[{at}]") for at, item in enumerate(items)]
            for name, items in zip(CONVERSATION, (messages, tools), strict=True)
        }
        super().__init__(run, model, {"options": options})
        self.args |= args
        self.named = self.target  # by the program. In a fork, another model may stand in for it
        self._plain = {**self.args, **{name: [*map(thaw, args[name])] for name in CONVERSATION}}
        self._meter = Meter(
            self, [self._plain[name] for name in CONVERSATION], self.args["options"]
        )

    def actions(self, state: State) -> list[Action]:
        from libos.models.providers import check_name

        try:
            check_name(self.target)
        except BadInput as error:
            raise InvalidCall(str(error)) from None
        return [Action(self.op, self.target, self._plain)]

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        """What was judged is the request itself, thawed."""
        if self.named != self.target:
            notes["target"], notes["resolved"] = self.named, self.target

    def identity(self) -> bytes:
        return identity(self.op, self.named, self.args, self.key)

    def afford(self, account: Account) -> Ruling | None:
        return self._meter.afford(self, account)

    def pool(self) -> Pool:
        key = self.target, self.server()
        return pools.get(key) or pools.setdefault(key, ModelPool())

    def server(self) -> str | None:
        from libos.models.providers import PROVIDERS

        return os.environ.get(PROVIDERS[self.target.partition(":")[0]].url_variable)

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        if leaf["verdict"] == "permit" or "approval" in leaf:
            self._draft = None
            leaf |= self._meter.reservation()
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
        meter, (messages, tools) = self._meter, self._meter.conversation
        await meter.load_price()
        while True:
            try:
                options = self.args["options"] | meter.cap()
                return await providers.complete(
                    self.target, messages, tools, options, self._on_text, self
                )
            except ModelError as error:
                if self._draft or not meter.shortens(str(error)):
                    raise

    async def sending(self, draft: Draft) -> None:
        """A request that the SDK repeats after a refusal waits for a slot again."""
        ticket = self.ticket
        if ticket and ticket.since is None and (turn := turns.enter(ticket, not self.hurried)):
            await asyncio.wrap_future(turn)
            if ticket.since is None:  # it was taken out of the line
                raise asyncio.CancelledError
        self._draft, self._sent = draft, time.monotonic()

    def refused(self, overloaded: bool, retry_after: float) -> None:
        self._draft = None
        if overloaded and self.ticket and isinstance(pool := self.ticket.pool, ModelPool):
            pool.refused(retry_after)
            pool.leave(self.ticket)

    def answering(self) -> None:
        if self.ticket and isinstance(pool := self.ticket.pool, ModelPool):
            pool.answered(time.monotonic() - self._sent)

    def _on_text(self, text: str) -> None:
        if self.run.watch.text:
            self.run.watch.text(text)

    def abandoned(self) -> Leaf:
        """The server bills a stream that is dropped, and never says how much."""
        return {"charges": self._meter.charges(None if self.outcome else self._draft)}

    def succeed(self, value: Any) -> None:
        super().succeed(value)
        self.extras.update(self.abandoned(), messages=1)

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        if isinstance(error, ModelError) and not error.tokens:  # no stream began
            self._draft = None
        self.extras.update(self.abandoned())

    def present(self, value: Any, notes: Any) -> Reply:
        return Reply(value)


async def close_clients(journal: object) -> None:
    """Close the connections that were opened on this event loop."""
    if providers := _providers.get(journal, {}).pop(asyncio.get_running_loop(), None):
        await providers.aclose()
