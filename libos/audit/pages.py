"""Reading many records that lie apart, a page at a time. Each is checked as if read alone."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from libos.audit.records import _SEALED, Leaf, Records

PAGE = 256  # records, of which only the payloads under 8 KiB come with it

_LINKS = """WITH RECURSIVE chain(position) AS (
        SELECT CAST(? AS BIGINT) UNION ALL SELECT previous FROM records JOIN chain USING (position)
        WHERE previous < position)
    SELECT position FROM chain"""
_SMALL = ", CASE WHEN length(payload) < 8192 THEN CAST(payload AS BLOB) END"


def _rows(records: Records, positions: Sequence[int], more: str = "") -> list[Any]:
    among = ", ".join("?" * len(positions))
    sql = f"SELECT position, {_SEALED}{more} FROM records r WHERE position IN ({among}) ORDER BY 1"
    return records.store.query(sql, positions)


def links(records: Records, last: int) -> Sequence[int]:
    """Where the records of one process are said to be, oldest first. `leaves` checks that."""
    return array("q", sorted(position for (position,) in records.store.query(_LINKS, (last,))))


def leaves(records: Records, pid: str, positions: Sequence[int]) -> Iterator[tuple[int, Leaf]]:
    """As `Records.chain`, without holding them all."""
    seq, unseal = 0, records._unseal
    for start in range(0, len(positions), PAGE):
        for position, line, seal, before in _rows(records, [*positions[start : start + PAGE]]):
            leaf = unseal(position, line, seal, before)
            if leaf.get("seq") != seq or leaf.get("pid") != pid:
                break
            yield position, leaf
            seq += 1
    if seq != len(positions):
        raise records.store.tampered(f"a record of process {pid} is missing")


class Ahead:
    """For payloads that are wanted in about the order of the log."""

    def __init__(self, records: Records, positions: Iterable[int]) -> None:
        self._records, self._positions = records, array("q", sorted(positions))
        self._next = 0
        self.page: dict[int, tuple[Leaf, bytes]] = {}

    def read(self, position: int) -> tuple[Leaf, bytes]:
        """Inside a transaction, unless the `page` has it. Raises Erased."""
        records = self._records
        start = bisect_left(self._positions, position)
        if position not in self.page and self._next <= start < len(self._positions):
            self._next, self.page = start + PAGE, {}
            wanted = [*self._positions[start : self._next]]
            for at, line, seal, before, payload in _rows(records, wanted, _SMALL):
                leaf = records._unseal(at, line, seal, before)
                if payload and (data := records.open(at, leaf, payload)):
                    self.page[at] = leaf, data
        if found := self.page.get(position):
            return found
        leaf, data = records.stored(position)
        return leaf, data or records.read(position)[1]
