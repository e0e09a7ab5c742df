"""The windows of a policy's `over` rules, as a fold over the whole log.

They count what was admitted under any policy, so editing a rule resets nothing. Reading a day's
records takes long, so what each stretch of the log adds is kept, under the key's seal. A stretch
that is missing or fails its seal is read again: no change to that table can lower a count.

The totals of each span of stretches are kept too. They stand in for its entries for as long as no
window ends in the middle of them.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from hmac import compare_digest
from typing import TYPE_CHECKING, Any

import cbor2

from libos.audit.keys import NO_RECORD
from libos.audit.records import Leaf
from libos.kernel import tracking
from libos.kernel.history import NEVER
from libos.policy.windows import Counters

if TYPE_CHECKING:
    from libos.kernel.journal import Journal

STRETCH = 256  # records
SPAN = 32  # stretches
PAGE = 8  # stretches or spans that are read in one job, when there are many
IDLE_RECORDS = 50_000  # after which windows that no decision has asked for are let go


def first_after(journal: "Journal", time: int) -> int:
    log = journal.log
    return bisect_right(range(log.tree.size), time, 1, key=log.time_at)


class Tally:
    def __init__(self, journal: "Journal", counters: Counters) -> None:
        self._journal, self._counters = journal, counters
        self._origin = lru_cache(4096)(partial(tracking.find_origin, journal))
        self.windows = counters.windows()
        self.asked = journal.log.tree.size
        self.unsaved: dict[int, list[Any]] = {}
        self.exact_until = NEVER  # when the first entry of a span that it has as totals ages out
        self._spans = f"{counters.id}ff"  # their id in the table
        # Times are in order unless the clock has stepped back. What was kept before that knows.
        sql = "SELECT stretch FROM tallies WHERE id = ? AND until > ? ORDER BY stretch LIMIT 1"
        kept = journal.store.query(sql, (counters.id, journal.now))
        first = first_after(journal, journal.now - counters.longest) // STRETCH
        self.unread: int | None = min([first, *(max(at, 0) for (at,) in kept if type(at) is int)])
        """The next stretch, until it has read them all and so follows the log."""

    def read(self, most: int = NEVER) -> None:
        journal, stretch = self._journal, self.unread
        if stretch is None:
            return
        self.asked, end = journal.log.tree.size, journal.log.tree.size // STRETCH + 1
        del journal.tallies[self._counters.id]  # an error must not leave half of a stretch counted
        while stretch < end and (most := most - 1) >= 0:
            totals = self._totals(stretch)
            entries = self._load(self._counters.id, stretch) if totals is None else totals
            for time, id, key, amount in entries or ():
                self.windows[id].add(time, key, amount)
            if entries is None:
                for record in journal.log.stream(stretch * STRETCH, (stretch + 1) * STRETCH):
                    self._count(*record)
                self.save()
            stretch += 1 if totals is None else SPAN
        self.unread, journal.tallies[self._counters.id] = stretch if stretch < end else None, self

    def _totals(self, stretch: int) -> Any:
        """Of the span that starts here, if each window has all of it or none."""
        kept = None if stretch % SPAN else self._load(self._spans, stretch + SPAN - 1)
        if kept is None:
            return None
        (earliest, latest, totals), now = kept, self._journal.now
        ends = [earliest + per for per in self._counters.pers.values() if latest + per > now]
        if min(ends, default=NEVER) <= now:
            return None
        self.exact_until = min([self.exact_until, *ends])
        return [(latest, *total) for total in totals]

    def fold(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        if self.unread is None:
            self._count(position, leaf, payload)

    def _count(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        record, stretch = (position, leaf, payload), position // STRETCH
        unsaved = self.unsaved.setdefault(stretch, [])
        for entry in tracking.counted(self._journal, self._counters, self._origin, *record, NEVER):
            time, id, key, amount = entry
            self.windows[id].add(time, key, amount)
            unsaved.append(entry)

    def is_idle(self, position: int) -> bool:
        return position - self.asked > IDLE_RECORDS

    def save(self) -> None:
        """Keep the stretches that are complete, if this transaction writes."""
        journal, id = self._journal, self._counters.id
        for stretch in [*self.unsaved] if journal.store.writing else ():
            if (end := (stretch + 1) * STRETCH) <= journal.log.tree.size:
                entries = self.unsaved.pop(stretch)
                latest = max([journal.log.time_at(end - 1), *(entry[0] for entry in entries)])
                self._keep(id, stretch, latest, entries)
                if (stretch + 1) % SPAN == 0:
                    self._save_span(stretch)
                journal.store.write("DELETE FROM tallies WHERE until < ?", [(journal.now,)])

    def _save_span(self, last: int) -> None:
        totals, times = Counter[Any](), set()
        for stretch in range(last + 1 - SPAN, last + 1):
            if (entries := self._load(self._counters.id, stretch)) is None:
                return
            for time, id, key, amount in entries:
                totals[id, key] += amount
                times.add(time)
        times = times or {self._journal.now}
        listed = [(*whose, total) for whose, total in totals.items()]
        self._keep(self._spans, last, max(times), (min(times), max(times), listed))

    def _keep(self, id: str, stretch: int, latest: int, value: Any) -> None:
        store, data = self._journal.store, cbor2.dumps(value)
        row = id, stretch, latest + self._counters.longest, self._seal(id, stretch, data), data
        store.write("DELETE FROM tallies WHERE id = ? AND stretch = ?", [row[:2]])
        store.write("INSERT INTO tallies VALUES (?, ?, ?, ?, ?)", [row])

    def _load(self, id: str, stretch: int) -> Any:
        sql = (
            "SELECT CAST(mac AS BLOB), CAST(data AS BLOB) FROM tallies WHERE id = ? AND stretch = ?"
        )
        for mac, data in self._journal.store.query(sql, (id, stretch)):
            if compare_digest(mac, self._seal(id, stretch, data)):
                return cbor2.loads(data, immutable=True)  # so that a key is a tuple again
        return None

    def _seal(self, id: str, stretch: int, data: bytes) -> bytes:
        """It covers the stretch's last record too, so it fits no other history."""
        log = self._journal.log
        last = log.seal_at((stretch + 1) * STRETCH - 1)
        return log.key.seal(NO_RECORD, bytes.fromhex(f"{id}{stretch:016x}"), last + data)


def _tally(journal: "Journal", counters: Counters) -> Tally:
    tally = journal.tallies.get(counters.id)
    if tally is None or journal.now >= tally.exact_until:
        tally = journal.tallies[counters.id] = Tally(journal, counters)
    return tally


def is_far_behind(journal: "Journal", counters: Counters) -> bool:
    """If so, `prepare` it before a decision needs it."""
    unread = _tally(journal, counters).unread
    return unread is not None and unread + PAGE <= journal.log.tree.size // STRETCH


def prepare(journal: "Journal", counters: Counters) -> Iterator[None]:
    """Outside a job. It yields after each page, and keeps out other writers only to save one."""

    def read(_: None) -> Tally | None:
        if not is_far_behind(journal, counters):
            return None
        (tally := _tally(journal, counters)).read(PAGE)
        return tally

    while tally := journal.read(read):
        if tally.unsaved:
            journal.write(lambda _: _tally(journal, counters).save())
        yield


def windows_for(journal: "Journal", counters: Counters) -> Any:
    tally = _tally(journal, counters)
    if tally.unread is not None:
        tally.read()
    if tally.asked // STRETCH != (size := journal.log.tree.size) // STRETCH:
        tally.asked = size
        tally.save()
    return tally.windows
