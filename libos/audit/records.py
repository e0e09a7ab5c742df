"""Reading records back. Each is checked against its seal, and a payload against its leaf.

A record of the kind `erase` says that the payloads of its process's earlier records are gone, but
for those of other `erase` records. In place of each, the table has that record's position.
"""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import orjson

from libos.audit.keys import Key
from libos.audit.store import Store
from libos.audit.values import thaw
from libos.errors import Erased

Leaf = dict[str, Any]
SALT = 16
NO_SEAL = bytes(16)
STUB = 8  # bytes of the position that replaces a payload, which is longer for its salt
ERASED = "(erased)"  # what is shown in place of text

# A column can hold any type in SQLite. Casting keeps an altered row from raising a TypeError.
_SEALED = """CAST(leaf AS BLOB), mac,
    (SELECT CAST(mac AS BLOB) FROM records WHERE position = r.position - 1)"""
_CHAIN = f"""WITH RECURSIVE chain(position) AS (
        SELECT CAST(? AS BIGINT) UNION ALL SELECT previous FROM records JOIN chain USING (position)
        WHERE previous < position)
    SELECT position, {_SEALED} FROM chain JOIN records r USING (position)"""
_LEAF = f"SELECT {_SEALED} FROM records r WHERE position = ?"
_PAGE = """SELECT position, CAST(leaf AS BLOB), CAST(mac AS BLOB),
        CASE WHEN length(payload) < 8192 THEN CAST(payload AS BLOB) END
    FROM records WHERE position >= ? AND position < ? ORDER BY 1 LIMIT 1000"""
_PAYLOAD = f"SELECT {_SEALED}, CAST(payload AS BLOB) FROM records r WHERE position = ?"


def erases(order: Leaf, leaf: Leaf) -> bool:
    """Whether the first record accounts for the second having no payload."""
    own = order.get("kind") == "erase" and order["pid"] == leaf.get("pid")
    return own and leaf["seq"] < order["seq"] and leaf["kind"] != "erase" and "payload" in leaf


class Records:
    """`key` may be None only in a transaction that has already verified the whole log."""

    _order: tuple[int, Leaf] = (-1, {})  # the `erase` record that was last looked up

    partial = False  # they are a bundle's

    def __init__(self, store: Store, key: Key | None) -> None:
        self.store = store
        self.key = key

    def open(self, position: int, leaf: Leaf, payload: bytes | None) -> bytes | None:
        """A stored payload without its salt: empty if the record has none, None if erased."""
        if leaf.get("payload") == (None if payload is None else sha256(payload).hexdigest()):
            return (payload or b"")[SALT:]
        if payload and len(payload) == STUB:
            at = int.from_bytes(payload, signed=True)
            if self._order[0] != at or not erases(self._order[1], leaf):
                rows = self._query(_LEAF, at)
                self._order = at, self._unseal(at, *rows[0]) if rows else {}
            if erases(self._order[1], leaf):
                return None
        raise self.store.tampered(f"the payload of record {position} was changed or removed")

    def chain(self, last: int) -> list[tuple[int, Leaf]]:
        """The records of the process whose latest is at `last`, oldest first."""
        rows = sorted(self._query(_CHAIN, last))
        records = [(row[0], self._unseal(*row)) for row in rows]
        pid = records[0][1].get("pid") if records else None
        if not pid or any(
            leaf.get("seq") != seq or leaf["pid"] != pid for seq, (_, leaf) in enumerate(records)
        ):
            raise self.store.tampered(f"a record is missing before record {last}")
        return records

    def scan(self) -> Iterator[tuple[int, Leaf]]:
        """Every record of the log."""
        return ((position, leaf) for position, leaf, _ in self.stream(0, 2**62))

    def stream(self, start: int, stop: int) -> Iterator[tuple[int, Leaf, bytes | None]]:
        """The records between two positions, each with its payload unless large or erased."""
        before = self.seal_at(start - 1)
        while rows := self._query(_PAGE, start, stop):
            for position, line, seal, payload in rows:
                if position != start:
                    raise self.store.tampered(f"record {start} is missing")
                leaf = self._unseal(position, line, seal, before)
                yield start, leaf, payload and self.open(start, leaf, payload)
                start, before = start + 1, seal
        if start < stop and self._query("SELECT 1 FROM records WHERE position > ? LIMIT 1", start):
            raise self.store.tampered(f"record {start} is missing")

    def leaf(self, position: int) -> Leaf:
        for row in self._query(_LEAF, position):
            return self._unseal(position, *row)
        raise self.store.tampered(f"record {position} is missing")

    def held_from(self, position: int) -> int:
        """That position or, in a bundle that lacks its record, the next that it has."""
        return position

    def pages(self, start: int, stop: int, size: int) -> Iterator[int]:
        """As `range`, but it skips a bundle's gaps."""
        while (start := self.held_from(start)) < stop:
            yield start
            start += size

    def holds(self, position: int) -> bool:
        return self.held_from(position) == position

    def time_at(self, position: int) -> int:
        return int(self.leaf(self.held_from(position)).get("time", 0))

    def seal_at(self, position: int) -> bytes:
        rows = self._query("SELECT CAST(mac AS BLOB) FROM records WHERE position = ?", position)
        return bytes(rows[0][0]) if rows else NO_SEAL

    def read(self, position: int) -> tuple[Leaf, Any]:
        """A record's leaf and the value of its payload. Raises Erased."""
        leaf, data = self.stored(position)
        if data is None:
            step = f"Step {leaf['step']} of process" if "step" in leaf else "Process"
            raise Erased(f"{step} {leaf['pid']} was erased: record {position} has no payload.")
        return leaf, thaw(data) if data else None

    def read_or(self, position: int, erased: Any) -> tuple[Leaf, Any]:
        """As `read`, with a value that stands in for an erased one."""
        leaf, data = self.stored(position)
        return leaf, erased if data is None else thaw(data) if data else None

    def is_erased(self, position: int) -> bool:
        return self.stored(position)[1] is None

    def erasure_of(self, position: int) -> tuple[int, Leaf] | None:
        """The `erase` record that took its payload."""
        leaf, data = self.stored(position)
        return self._order if data is None and erases(self._order[1], leaf) else None

    def stored(self, position: int) -> tuple[Leaf, bytes | None]:
        rows = self._query(_PAYLOAD, position)
        if not rows:
            raise self.store.tampered(f"record {position} is missing")
        leaf = self._unseal(position, *rows[0][:3])
        return leaf, self.open(position, leaf, rows[0][3])

    def _unseal(self, position: int, line: bytes, seal: bytes, before: bytes | None) -> Leaf:
        if self.key and seal != self.key.seal(position, before or NO_SEAL, line):
            raise self.store.tampered(f"record {position} was not written with its key")
        leaf: Leaf = orjson.loads(line)
        return leaf

    def _query(self, sql: str, *positions: int) -> list[Any]:
        return self.store.query(sql, positions)
