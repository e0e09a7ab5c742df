"""Who gets the next slot of something scarce: a weighted fair queue, in one OS process.

Each family has a virtual time, which advances by how long it holds slots, over its weight. The
family that is furthest behind goes next. Nothing here waits: a ticket is told when its turn comes.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any, NamedTuple

from libos import limits
from libos.documents import Problem

SPARE_FROM = 4  # slots; a pool this large keeps its last for a family that holds none

_order = count()


class Share(NamedTuple):
    family: str
    weight: float = 1
    priority: int = 0


def share_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the first process of the family, which its children carry and can't change."""
    own = spec["settings"]
    return spec.get("share") or {"weight": own.get("weight", 1), "priority": own.get("priority", 0)}


def setting_problems(key: str, value: Any) -> Iterator[Problem]:
    if key == "resources":
        if not isinstance(value, Mapping):
            yield (), "expected amounts by name, such as {GPU: 1}"
        for name, amount in value.items() if isinstance(value, Mapping) else ():
            if type(name) is not str or type(amount) not in (int, float) or not 0 < amount < 2**53:
                yield (name,), "expected a name, and a number above 0"
    elif key == "priority":
        if type(value) is not int or abs(value) > limits.PRIORITY_RANGE:
            yield (
                (),
                f"expected a whole number from -{limits.PRIORITY_RANGE} to {limits.PRIORITY_RANGE}",
            )
    elif (
        type(value) not in (int, float)
        or not 1 / limits.WEIGHT_RANGE <= value <= limits.WEIGHT_RANGE
    ):
        yield (), f"expected a number from {1 / limits.WEIGHT_RANGE} to {limits.WEIGHT_RANGE}"


class _Family:
    __slots__ = ("holds", "line", "listed", "share", "time")

    def __init__(self, share: Share) -> None:
        self.share, self.time, self.holds = share, 0.0, 0
        self.line: list[tuple[float, int, Ticket]] = []
        self.listed = False  # among those that have a line


class Ticket:
    """A place in line, and then a slot. `then` is called once: at its turn, or if it leaves."""

    def __init__(self, pool: "Pool", share: Share, priority: int = 0, left: float = inf) -> None:
        """`left` is the seconds until its deadline."""
        self.pool, self.share = pool, share
        urgency = max(1 - left / limits.URGENT_SECONDS, 0)
        self.rank = pool.clock() - (priority + urgency) * limits.PRIORITY_SECONDS
        self.then: Callable[[], object] | None = None  # set while it is in line
        self.since: float | None = None  # set while it holds a slot
        self.paid = 0.0  # in advance, as how long it will hold the slot is not known
        self.loans = 0
        self.lent = False


class Pool:
    def __init__(self, limit: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit, self.clock = limit, clock
        self.held = 0
        self.shut = False
        self._lock = threading.RLock()
        self._families: dict[str, _Family] = {}
        self._next: list[tuple[float, int, _Family]] = []
        self._time = 0.0  # virtual; a family that was idle has saved nothing up
        self._usual = 0.0  # seconds for which a slot is held, as a moving average
        self._crowd = 64  # families, at which the idle ones are next forgotten

    def enter(self, ticket: Ticket, then: Callable[[], object] | None) -> bool:
        """True if it has a slot at once. With no `then` it can't wait, and gets one regardless."""
        with self._lock:
            family = self._family(ticket.share)
            if then is None or (not self._next and self._has_room(family)):
                self._take(family, ticket)
                return True
            ticket.then = then
            heappush(family.line, (ticket.rank, next(_order), ticket))
            if not family.listed:
                self._list(family)
        self.advance()
        return False

    def leave(self, ticket: Ticket) -> None:
        """Give up the slot or the place in line, if it has either."""
        self.withdraw(ticket)
        with self._lock:
            ticket.lent = False
            self._give_back(ticket)
        self.advance()

    def withdraw(self, ticket: Ticket) -> None:
        with self._lock:
            then, ticket.then = ticket.then, None
        if then:
            then()

    def lend(self, ticket: Ticket) -> None:
        """Its call only waits. `recall` takes the slot back at once, over the limit if need be."""
        with self._lock:
            ticket.loans += 1
            ticket.lent |= self._give_back(ticket)
        self.advance()

    def recall(self, ticket: Ticket) -> None:
        with self._lock:
            ticket.loans -= 1
            if ticket.lent and not ticket.loans:
                ticket.lent = False
                self._take(self._family(ticket.share), ticket)

    def advance(self) -> None:
        turns = []
        with self._lock:
            while self._next:
                family = self._next[0][2]
                while family.line and family.line[0][2].then is None:
                    heappop(family.line)
                if family.line and not self._has_room(family):
                    break
                heappop(self._next)
                family.listed = False
                if family.line:
                    ticket = heappop(family.line)[2]
                    turns.append(ticket.then)
                    ticket.then = None
                    self._take(family, ticket)
                if family.line:
                    self._list(family)
        for then in filter(None, turns):
            then()

    def _has_room(self, family: _Family) -> bool:
        spare = self.limit >= SPARE_FROM and family.holds > 0
        return not self.shut and self.held + spare < int(self.limit)

    def _family(self, share: Share) -> _Family:
        if share.family not in self._families:
            if len(self._families) >= self._crowd:
                self._families = {
                    name: it
                    for name, it in self._families.items()
                    if it.holds or it.listed or (self._next and it.time > self._time)
                }
                self._crowd = 2 * len(self._families) + 64
            self._families[share.family] = _Family(share)
        family = self._families[share.family]
        if not family.listed:
            family.time = max(family.time, self._time)
        return family

    def _list(self, family: _Family) -> None:
        """Priority is a head start of a few turns, so it changes the order and not the shares."""
        family.listed = True
        start = family.time - family.share.priority * self._step()
        heappush(self._next, (start, next(_order), family))

    def _step(self) -> float:
        return self._usual or 0.001

    def _take(self, family: _Family, ticket: Ticket) -> None:
        ahead = max(family.share.priority, 0) * self._step()
        self._time = max(self._time, family.time - ahead)
        ticket.since, ticket.paid = self.clock(), self._step()
        family.time += ticket.paid / family.share.weight
        family.holds += 1
        self.held += 1

    def _give_back(self, ticket: Ticket) -> bool:
        if ticket.since is None or ticket.share.family not in self._families:
            return False
        family = self._families[ticket.share.family]
        seconds, ticket.since = min(self.clock() - ticket.since, limits.LONGEST_HOLD_SECONDS), None
        family.time += (seconds - ticket.paid) / family.share.weight
        self._usual += (seconds - self._usual) / (8 if self._usual else 1)
        family.holds -= 1
        self.held -= 1
        return True


pools: dict[Any, Pool] = {}
os.register_at_fork(after_in_child=pools.clear)
