"""One connection to PostgreSQL, on which statements wait until a result is needed.

They then go as one message, which the server reads whole before it runs any of it. So a writer that
freezes while sending has either not taken the log's lock, or is idle with it and gets timed out.
It raises psycopg's own errors.
"""

import re
import select
import struct
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from libos.audit.server import Connection, psycopg

_FAILED = psycopg.pq.ExecStatus.FATAL_ERROR
_PREPARED = 500  # statements of one connection
_FOLLOW = b"PREPARE follow AS SELECT follow($1, $2, $3, $4, $5)"
_BINARY = [1] * 5
_BIGINT, _BYTEA = 20, 17
_NUMBER, _FIELD = struct.Struct(">iiq").pack, struct.Struct(">ii").pack
_ARRAY = struct.Struct(">iiIii").pack


class Link:
    def __init__(self, db: Connection) -> None:
        self.db, self._wire = db, db.pgconn
        self._quote = psycopg.pq.Escaping(db.pgconn).escape_literal
        self._loader = psycopg.adapt.Transformer(db)
        self._names: dict[str, bytes] = {}  # of prepared statements
        self.records: list[Sequence[Any]] = []  # they and the head go in before all that waits
        self.head: bytes | None = None
        self.waiting: list[bytes] = []
        self.size = 0  # of their values
        db.execute(_FOLLOW)
        [(self._row_type,)] = db.execute("SELECT 'records'::regtype::oid").fetchall()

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
        return b"NULL" if value is None else b"E'\\\\x%s'" % bytes(value).hex().encode()

    def run(self, statements: bytes) -> None:
        _checked(self._wire.exec_(statements))

    def ahead(self, statements: bytes) -> None:
        """Run these before anything that waits."""
        if self.records or self.head:
            self.run(statements)
        else:
            self.waiting.insert(0, statements)

    def _take(self) -> bytes:
        message, self.waiting, self.size = b";".join(self.waiting), [], 0
        return message

    def send(self) -> list[Any]:
        """The rows of the last statement. A cursor would double the time that this takes."""
        if self.records or self.head:
            result = self._send_after_records(self.waiting.pop())
        else:
            result = _checked(self._wire.exec_(self._take()))
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def follow(self, position: int, seal: bytes) -> bool:
        """Take the log's lock and run all that waits, if the log ends with that record."""
        values = self._arguments(position.to_bytes(8), seal)
        result = self._wire.exec_prepared(b"follow", values, _BINARY)
        return bool(_checked(result).get_value(0, 0) == b"t")

    def _send_after_records(self, last: bytes) -> Any:
        """In a transaction that has the log's lock."""
        wire = self._wire
        wire.enter_pipeline_mode()
        wire.send_query_prepared(b"follow", self._arguments(None, None), _BINARY)
        wire.send_query_params(last, None)
        wire.pipeline_sync()
        _, _, result, _, end = (self._next_result() for _ in range(5))  # None follows a result
        if not end or end.status != psycopg.pq.ExecStatus.PIPELINE_SYNC:
            raise psycopg.OperationalError("the server's answer broke off")
        wire.exit_pipeline_mode()
        return result

    def _arguments(self, position: bytes | None, seal: bytes | None) -> Any:
        records, head, self.records, self.head = self.records, self.head, [], None
        return position, seal, self._packed(records), head, self._take() or None

    def _next_result(self) -> Any:
        wire = self._wire
        while (unsent := wire.flush()) or wire.is_busy():
            (poll := select.poll()).register(wire.socket, select.POLLIN | select.POLLOUT * unsent)
            poll.poll()
            wire.consume_input()
        result = wire.get_result()
        return result and _checked(result)

    def _packed(self, records: Sequence[Any]) -> bytes:
        """In the server's binary form of `records[]`, which it takes in three times as fast."""
        parts = [_ARRAY(1, 0, self._row_type, len(records), 1)]
        for position, previous, *blobs in records:
            before = _FIELD(_BIGINT, -1) if previous is None else _NUMBER(_BIGINT, 8, previous)
            fields = [b"\0\0\0\6", _NUMBER(_BIGINT, 8, position), before]
            for blob in blobs:
                fields += _FIELD(_BYTEA, -1 if blob is None else len(blob)), blob or b""
            row = b"".join(fields)
            parts += len(row).to_bytes(4), row
        return b"".join(parts)

    def reset(self) -> None:
        """Roll back. Which of its statements got as far as being prepared isn't known."""
        self._names.clear()
        self.records, self.head = [], None
        self.waiting = [b"ROLLBACK;DEALLOCATE ALL", _FOLLOW]
        self.send()


def _checked(result: Any) -> Any:
    if result.status == _FAILED:
        raise psycopg.errors.error_from_result(result)
    return result


def _translate(sql: str) -> str:
    """SQLite's CROSS JOIN only fixes the order of a join."""
    numbers = count(1)
    numbered = re.sub(r"\?([0-9]*)", lambda found: f"${found[1] or next(numbers)}", sql)
    return numbered.replace("CROSS JOIN", "JOIN")
