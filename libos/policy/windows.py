"""`over`: counts and sums of the actions that were admitted within a length of time."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import ROUND_CEILING, Decimal
from hashlib import sha256
from typing import Any

from libos.capabilities.arguments import MISSING, number, only, reach
from libos.capabilities.globs import fold
from libos.policy.clauses import Clause
from libos.policy.index import Matcher
from libos.policy.provenance import EXACT, as_text
from libos.policy.situation import Actor, Facts

UNIT = 10**9  # sums are kept in whole billionths, so that 0.1 + 0.2 is not over 0.3
LARGEST = 10**24
UNKNOWN = 10 * LARGEST * UNIT  # an amount that is over any limit
SCOPES = ("store", "tree", "process")
Entry = tuple[str, Hashable, int]
"""What one action adds: to which window, under which key, and how much."""


def units(value: Any) -> int | None:
    """None for what is negative, not finite or not a number."""
    if type(value) is int:
        return None if value < 0 else value * UNIT
    if (value := number(value)) is None or value < 0:
        return None
    exact = Decimal(str(min(value, LARGEST)))
    return int(EXACT.multiply(exact, UNIT).to_integral_value(ROUND_CEILING, EXACT))


def _size(value: Any) -> int | None:
    if isinstance(value, str | bytes):
        return len(value if isinstance(value, bytes) else value.encode()) * UNIT
    return 0 if value is None else None


class Window:
    __slots__ = ("_entries", "_per", "_totals", "has_erased")

    def __init__(self, per: int) -> None:
        self._per, self.has_erased = per, False
        self._entries: deque[tuple[int, Hashable, int]] = deque()  # each with the time that it ends
        self._totals: dict[Hashable, int] = {}

    def add(self, time: int, key: Hashable, amount: int) -> None:
        self._totals[key] = self.total(key, time) + amount
        if type(key) is tuple and None in key:
            self.has_erased = True
        self._entries.append((time + self._per, key, amount))

    def total(self, key: Hashable, now: int) -> int:
        entries, totals = self._entries, self._totals
        while entries and entries[0][0] <= now:
            _, old, amount = entries.popleft()
            if left := totals.pop(old) - amount:
                totals[old] = left
        return totals.get(key, 0)


class Over:
    def __init__(
        self, counted: Any, measure: str, field: str, most: int, per: int, scope: str, by: list[str]
    ) -> None:
        """`counted` says which actions count. Rules that differ only in `most` share a window."""
        self.id = sha256(ascii([counted, measure, field, per, scope, by]).encode()).hexdigest()[:16]
        self.most, self.per, self.scope, self.measure = most, per, scope, measure
        self.amount = _amount({"sum": units, "bytes": _size}.get(measure), field)
        self.key = _key([*map(_key_part, by), *([_SCOPES[scope]] if scope != "store" else [])])

    def exceeded(self, facts: Facts) -> bool:
        amount, key = self.amount(facts), self.key(facts)
        _, _, _, _, now, situation = facts
        if amount is None or key is None:
            return True
        if situation.again and now - situation.again < self.per:
            amount = 0  # it is in the window already
        elif situation.pending:
            amount += situation.pending.get((self.id, key), 0)
        window = situation.windows.get(self.id)
        if window is not None:
            amount += window.total(key, now) + (self.erased(facts) if window.has_erased else 0)
        return amount > self.most

    def erased_key(self, actor: Actor) -> Hashable:
        """What an erased call went `by` is gone, so it counts for all in its scope."""
        return None, "" if self.scope == "store" else getattr(actor, self.scope)

    def erased(self, facts: Facts) -> int:
        """What erased calls may have added."""
        window = facts[5].windows.get(self.id)
        return window.total(self.erased_key(facts[5].actor), facts[4]) if window else 0


def _amount(
    measure: Callable[[Any], int | None] | None, field: str
) -> Callable[[Facts], int | None]:
    if measure is None:
        return lambda _: UNIT
    steps = field.split(".")
    if "." not in field and field != "*":
        return lambda facts: measure(facts[2].get(field, MISSING))
    if "*" not in steps:
        return lambda facts: measure(only(facts[2], steps))

    def total(facts: Facts) -> int | None:
        amounts = [*map(measure, reach(facts[2], steps))]
        return None if None in amounts else sum(filter(None, amounts))

    return total


def _key(by: list[Callable[[Facts], str | None]]) -> Callable[[Facts], Hashable]:
    """Gives None if a value that it goes by is missing."""

    def key(facts: Facts) -> Hashable:
        parts = tuple([part(facts) for part in by])
        return None if None in parts else parts

    return by[0] if len(by) == 1 else key if by else lambda _: ()


_SCOPES: dict[str, Callable[[Facts], str | None]] = {
    "tree": lambda facts: facts[5].actor.tree,
    "process": lambda facts: facts[5].actor.process,
}


def _key_part(name: str) -> Callable[[Facts], str | None]:
    """Two spellings of one name must not get a limit each."""
    if name == "target":
        # A file's name may not be UTF-8, and a key has to be stored.
        return lambda facts: fold(facts[1]).encode(errors="backslashreplace").decode()
    of_context = name.startswith("context.")
    field = name.removeprefix("context." if of_context else "args.")
    steps, nested = field.split("."), "." in field

    def part(facts: Facts) -> str | None:
        data = facts[3] if of_context else facts[2]
        value = only(data, steps) if nested else data.get(field)
        text = value if type(value) is str else as_text(value)
        return text and fold(text.strip())

    return part


class Counters:
    """Every `over` of a policy."""

    def __init__(self, counted: Iterable[tuple[Clause, Over]]) -> None:
        distinct = {over.id: (clause, over) for clause, over in counted}
        self._matcher = Matcher([*distinct.values()])
        self.pers = {id: over.per for id, (_, over) in distinct.items()}
        self.ops = self._matcher.ops
        self.id = sha256(" ".join(sorted(distinct)).encode()).hexdigest()[:32]
        self.longest = max(self.pers.values(), default=0)

    def windows(self) -> dict[str, Window]:
        return {id: Window(per) for id, per in self.pers.items()}

    def entries(self, facts: Facts) -> Sequence[Entry]:
        """An amount that trips a rule may still be approved. It never takes anything off."""
        found = []
        now, again = facts[4], facts[5].again
        for over, judged in self._matcher.matching(facts):
            amount, key = over.amount(judged), over.key(judged)
            if amount and key is not None and not (again and now - again < over.per):
                found.append((over.id, key, amount))
        return found

    def about(self, ops: Iterable[str]) -> list[Over]:
        return [
            over for it, over in self._matcher.items if any(op in it.selector.ops for op in ops)
        ]

    def hold(self, facts: Facts) -> None:
        """Count an action against those that follow it in the same call."""
        situation = facts[5]
        pending = situation.pending if isinstance(situation.pending, dict) else {}
        for id, key, amount in self.entries(facts):
            pending[id, key] = pending.get((id, key), 0) + amount
        situation.pending = pending
