"""The windows of a policy's `over` rules, as a fold over the whole log.

They count what was admitted under any policy, so editing a rule resets nothing. Reading a day's
records takes long, so what each stretch of the log adds is kept, under the key's seal. A stretch
that is missing or fails its seal is read again: no change to that table can lower a count.
"""

from bisect import bisect_right
from functools import lru_cache, partial
from hmac import compare_digest
from typing import TYPE_CHECKING, Any

import cbor2

from libos.audit.keys import NO_RECORD
from libos.audit.records import Leaf
from libos.kernel import tracking
from libos.policy.windows import Counters

if TYPE_CHECKING:
    from libos.kernel.journal import Journal

STRETCH = 256  # records
IDLE_RECORDS = 50_000  # after which windows that no decision has asked for are let go


def first_after(journal: "Journal", time: int) -> int:
    log = journal.log
    return bisect_right(range(log.tree.size), time, 1, key=log.time_at)


class Tally:
    def __init__(self, journal: "Journal", counters: Counters) -> None:
        self._journal, self._counters = journal, counters
        self._origin = lru_cache(4096)(partial(tracking.find_origin, journal))
        self.windows = counters.windows()
        self.asked = size = journal.log.tree.size
        self._unsaved: dict[int, list[Any]] = {}
        self._saved = first_after(journal, journal.now - counters.longest) // STRETCH
        for stretch in range(self._saved, size // STRETCH + 1):
            if (entries := self._load(stretch)) is not None:
                for time, id, key, amount in entries:
                    self.windows[id].add(time, tuple(key) if type(key) is list else key, amount)
                self._saved = stretch + 1
                continue
            for record in journal.log.stream(stretch * STRETCH, (stretch + 1) * STRETCH):
                self.fold(*record)
            self.save(min(stretch + 1, size // STRETCH))

    def fold(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        record = position, leaf, payload
        for entry in tracking.counted(self._journal, self._counters, self._origin, *record):
            time, id, key, amount = entry
            self.windows[id].add(time, key, amount)
            self._unsaved.setdefault(position // STRETCH, []).append(entry)

    def is_idle(self, position: int) -> bool:
        return position - self.asked > IDLE_RECORDS

    def save(self, stretches: int) -> None:
        """Keep the stretches before that one, if this transaction writes."""
        journal, id = self._journal, self._counters.id
        if self._saved >= stretches or not journal.store.writing:
            return
        rows = []
        for stretch in range(self._saved, stretches):
            data = cbor2.dumps(self._unsaved.pop(stretch, []))
            rows.append(
                (id, stretch, journal.now + self._counters.longest, self._seal(stretch, data), data)
            )
        journal.store.write(
            "DELETE FROM tallies WHERE id = ? AND stretch = ?", [r[:2] for r in rows]
        )
        journal.store.write("INSERT INTO tallies VALUES (?, ?, ?, ?, ?)", rows)
        journal.store.write("DELETE FROM tallies WHERE until < ?", [(journal.now,)])
        self._saved = stretches

    def _load(self, stretch: int) -> Any:
        sql = (
            "SELECT CAST(mac AS BLOB), CAST(data AS BLOB) FROM tallies WHERE id = ? AND stretch = ?"
        )
        for mac, data in self._journal.store.query(sql, (self._counters.id, stretch)):
            if compare_digest(mac, self._seal(stretch, data)):
                return cbor2.loads(data)
        return None

    def _seal(self, stretch: int, data: bytes) -> bytes:
        """It covers the stretch's last record too, so it fits no other history."""
        log = self._journal.log
        last = log.seal_at((stretch + 1) * STRETCH - 1)
        return log.key.seal(
            NO_RECORD, bytes.fromhex(f"{self._counters.id}{stretch:016x}"), last + data
        )


def windows_for(journal: "Journal", counters: Counters) -> Any:
    size, tallies = journal.log.tree.size, journal.tallies
    if (tally := tallies.get(counters.id)) is None:
        tally = tallies[counters.id] = Tally(journal, counters)
    if tally.asked // STRETCH != size // STRETCH:
        tally.asked = size
        tally.save(size // STRETCH)
    return tally.windows
