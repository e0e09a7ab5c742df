"""What a model call holds of the `tokens` and `usd` budgets, and what it is then charged."""

import asyncio
import re
from bisect import bisect_left
from concurrent.futures import Future
from functools import cached_property
from math import inf
from typing import Any

from libos.audit.records import Leaf
from libos.capabilities.ledger import Account
from libos.kernel import judge, lifecycle
from libos.kernel.call import Call
from libos.kernel.judge import Ruling
from libos.kernel.pricing import Price, price_of
from libos.limits import REPLY_TOKENS
from libos.models.draft import Draft, estimate

SHORTEST_CAP = 256  # tokens, down to which the usual cap is halved for a server that refuses it

_CAP_REFUSED = re.compile(r"max_(completion_|output_)?tokens|in the completion")
_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_priced: set[str] = set()  # models that have been looked up, so that it is quick now


class Meter:
    shortest = 1  # cap that the server accepts
    replies = 1  # to one request, each as long as the cap

    def __init__(self, call: Call, conversation: list[Any], options: Leaf) -> None:
        self._model, self._settings = call.target, call.run.spec["settings"]
        self.conversation, self._options = conversation, options
        self._cap = 0  # on the reply, if a budget calls for one
        self._price: Price | None = None

    @cached_property
    def _input(self) -> int:
        return estimate(self.conversation)

    def look_up(self) -> None:
        self._price = price_of(self._model, self._settings)

    async def load_price(self) -> None:
        """The first look-up imports the price list, which would stall the loop."""
        if self._model not in _priced:
            await asyncio.to_thread(self.look_up)
            _priced.add(self._model)
        self.look_up()

    def _most(self, output: int) -> dict[str, int]:
        """The cost of a reply of that length, if none of the input is in the server's cache."""
        output *= self.replies
        counts = {"input": self._input, "output": output}
        cost = {"tokens": self._input + output}
        if price := self._price:
            cost["usd"] = max(price(counts), price(counts | {"cache_write": self._input}))
        return cost

    def _fitting(self, account: Account, most: int, held: bool) -> int:
        """The longest reply, up to `most`, that the budgets allow."""
        left = {name: account.left(name, held) for name in ("tokens", "usd")}

        def too_long(output: int) -> bool:
            return any(cost > left[name] for name, cost in self._most(output).items())

        if not too_long(most):
            return most
        fitting = bisect_left(range(1, most), True, key=too_long)
        return fitting if fitting >= self.shortest else 0

    def afford(self, call: Call, account: Account) -> Ruling | None:
        if account.left("usd", False) < inf:
            self.look_up()
            if self._price is None:
                reason = (
                    f"libos knows no price for {call.target}, so it can't run under a `usd` "
                    "budget. Give one under `prices`, or use a `tokens` budget."
                )
                return Ruling("deny", [], reason, "budget")
        elif account.left("tokens", False) == inf:
            return None
        given = map(self._options.get, _CAPS)
        asked = [int(it) for it in given if isinstance(it, int | float) and 1 <= it < 2**40]
        longest = self._fitting(account, min(asked, default=REPLY_TOKENS), held=False)
        self._cap = self._fitting(account, longest, held=True) if longest else 0
        if self._cap < longest and not call.hurried:
            self._wait_for_holders(call, account)
        elif not self._cap:
            least = self._most(self.shortest)
            reasons = (judge.shortage(account, *cost) for cost in least.items())
            held = "Calls in flight hold the rest of the budget. Await this call to wait for them."
            return Ruling("deny", [], next(filter(None, reasons), held), "budget")
        return None

    def _wait_for_holders(self, call: Call, account: Account) -> None:
        """Calls in flight will give back most of what they hold, so that is no reason to refuse."""
        journal = call.run.journal
        settled: Future[None] = Future()
        settled.set_running_or_notify_cancel()
        call.crowded, call.parked = True, settled

        def wake() -> None:
            if not settled.done():
                settled.set_result(None)

        for pid in [*account.ledger.holds]:
            journal.followers.setdefault(pid, set()).add(wake)
            if not journal.owns(pid):
                lifecycle.bury(journal, journal.state(pid))

    def reservation(self) -> Leaf:
        """For the intent's leaf."""
        cap = {"cap": self._cap} if self._cap else {}
        return {"holds": self._most(self._cap), "floor": self._most(0), **cap}

    def cap(self, usual: str = "max_tokens") -> Leaf:
        """The options that keep the reply within the budget."""
        given = [name for name in _CAPS if self._options.get(name) is not None] or [usual]
        return dict.fromkeys(given if self._cap else (), self._cap)

    def shortens(self, refusal: str) -> bool:
        """A small model may refuse a cap that only the budget asked for."""
        ours = self._cap > SHORTEST_CAP and self._options.keys().isdisjoint(_CAPS)
        if ours and _CAP_REFUSED.search(refusal):
            self._cap //= 2
            return True
        return False

    def charges(self, draft: Draft | None) -> dict[str, int]:
        if draft is None:
            return {}
        tokens = draft.tokens()
        money = {"usd": self._price(tokens | draft.cached())} if self._price else {}
        return {"tokens": sum(tokens.values()), **money}
