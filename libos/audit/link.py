"""One connection to PostgreSQL, on which statements wait until a result is needed.

They then go as one message, which the server reads whole before it runs any of it. So a writer that
freezes while sending has either not taken the log's lock, or is idle with it and gets timed out.
It raises psycopg's own errors.
"""

import re
from binascii import hexlify
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import orjson

from libos.audit.server import Connection, psycopg

_FAILED = psycopg.pq.ExecStatus.FATAL_ERROR
_PREPARED = 500  # statements of one connection
_FOLLOW = b"PREPARE follow AS SELECT follow($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"


class Link:
    def __init__(self, db: Connection) -> None:
        self.db, self._wire = db, db.pgconn
        self._quote = psycopg.pq.Escaping(db.pgconn).escape_literal
        self._loader = psycopg.adapt.Transformer(db)
        self._names: dict[str, bytes] = {}  # of prepared statements
        self.records: list[Sequence[Any]] = []  # they and the head go in before all that waits
        self.head: bytes | None = None
        self.waiting: list[bytes] = []
        self.size = 0  # of all their values
        db.execute(_FOLLOW)

    def add(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if (name := self._names.get(sql)) is None:
            if len(self._names) >= _PREPARED:
                self.waiting += [b"DEALLOCATE " + each for each in self._names.values()]
                self._names.clear()
            name = self._names[sql] = b"s%d" % len(self._names)
            self.waiting.append(b"PREPARE %s AS %s" % (name, _translate(sql).encode()))
        for row in rows:
            values = b",".join(map(self._literal, row))
            self.waiting.append(b"EXECUTE %s(%s)" % (name, values) if row else b"EXECUTE " + name)
            self.size += len(values)

    def _literal(self, value: Any) -> bytes:
        if isinstance(value, int):
            return b"%d" % value
        if isinstance(value, str):  # its text has no NUL
            return self._quote(value.replace("\0", "\ufffd").encode(errors="backslashreplace"))
        return b"NULL" if value is None else b"$$\\x%s$$" % hexlify(value)

    def send(self, first: bytes = b"") -> list[Any]:
        """The rows of the last statement. A cursor would double the time that this takes."""
        if self.records or self.head:
            values = b",".join(map(self._literal, self._take_records()))
            self.waiting.insert(0, b"EXECUTE follow(NULL,NULL,NULL,%s)" % values)
        result = _checked(self._wire.exec_(b";".join([first, self._take_waiting()])))
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def follow(self, position: int, seal: bytes, begin: bool) -> bool:
        """Take the log's lock and run all that waits, if the log ends with that record.

        It is a transaction of its own, unless it is to `begin` one.
        """
        if begin:
            _checked(self._wire.exec_(b"BEGIN"))
        given = [str(position), seal, self._take_waiting() or None, *self._take_records()]
        values: Any = [it.encode() if isinstance(it, str) else it for it in given]
        formats = [int(isinstance(it, bytes)) for it in given]
        result = _checked(self._wire.exec_prepared(b"follow", values, formats))
        return bool(result.get_value(0, 0) == b"t")

    def _take_waiting(self) -> bytes:
        message, self.waiting, self.size = b";".join(self.waiting), [], 0
        return message

    def _take_records(self) -> list[Any]:
        """One string of bytes and where to cut it, which the server takes in twice as fast."""
        records, head, self.records, self.head = self.records, self.head, [], None
        parts: list[bytes] = []
        cuts, start = [], 1
        for position, previous, leaf, node, seal, payload in records:
            cuts.append((position, previous, start, len(leaf), payload and len(payload)))
            parts += node, seal, leaf, payload or b""
            start += 48 + len(leaf) + len(payload or b"")
        columns = [*zip(*cuts, strict=True)] or [()] * 5
        return [head, b"".join(parts), *map(array, columns)]

    def reset(self) -> None:
        """Roll back. Which of its statements got as far as being prepared isn't known."""
        self._names.clear()
        self.records, self.head = [], None
        self.waiting = [b"ROLLBACK;DEALLOCATE ALL", _FOLLOW]
        self.send()


def array(values: Sequence[int | str | None]) -> str:
    return f"{{{orjson.dumps(values).decode()[1:-1]}}}"


def _checked(result: Any) -> Any:
    if result.status == _FAILED:
        raise psycopg.errors.error_from_result(result)
    return result


def _translate(sql: str) -> str:
    """SQLite's CROSS JOIN only fixes the order of a join."""
    numbers = count(1)
    numbered = re.sub(r"\?([0-9]*)", lambda found: f"${found[1] or next(numbers)}", sql)
    return numbered.replace("CROSS JOIN", "JOIN")
