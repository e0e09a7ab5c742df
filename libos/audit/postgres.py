"""A store in PostgreSQL, for many machines.

Statements wait until a result is needed, and then go in one message. So a writer has the log's
lock for one round trip: from reading what it missed, to sending its records with the commit.
One that expects to have missed nothing sends just the second message, and the server checks that.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from typing import Any
from unicodedata import combining, normalize

import orjson

from libos import limits
from libos.audit.keys import sync_path
from libos.audit.migrations import MIGRATIONS, migrate
from libos.audit.server import Connection, Server, psycopg
from libos.audit.store import DATABASE, Disconnected, Place, Store, Words
from libos.errors import StoreError

_FAILED = psycopg.pq.ExecStatus.FATAL_ERROR
_PREPARED = 500  # statements of one connection
_MESSAGE_BYTES = 8 * limits.MIB
_ROWS = 16
_RECORDS = "INSERT INTO records VALUES " + ",".join(["(?, ?, ?, ?, ?, ?)"] * _ROWS)
_TERMS = """ARRAY(SELECT DISTINCT coalesce((ts_lexize('stems', word))[1], word)
    FROM unnest(string_to_array(?1, ' ')) word ORDER BY 1)"""
_FOLLOW = b"PREPARE follow AS SELECT follow($1, $2, $3)"
_ABOUT = """SELECT id, born <> 'born'::regclass::oid, pid, backend_start
    FROM about, pg_stat_get_activity(pg_backend_pid())"""
_END = "SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(%s) WHERE backend_start = %s"
_PIN = "'collections'::regclass::oid::bigint"  # the number of an advisory lock
_COLLECTIONS = "SELECT count(*) FROM collections"
_BEGIN = {
    True: b"BEGIN;LOCK TABLE turn IN EXCLUSIVE MODE",
    False: b"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
    b"SET LOCAL idle_in_transaction_session_timeout = 0",
}


class Overtaken(Disconnected):
    """A writer took the log to be as it had left it, and it wasn't. Nothing was written."""


class PostgresStore(Store):
    remote = True

    def __init__(self, place: Place) -> None:
        self._db: Connection | None = None
        self._open = self._begun = self._broken = self._announces = self._copied = False
        super().__init__(place)
        self.server = Server(place.url)
        self._names: dict[str, bytes] = {}  # of prepared statements
        self._waiting: list[bytes] = []
        self._pins, self._collections, self._outrun = 0, 0, False
        self._size, self.id, self._cost = 0, "", 0.0
        self._after: bytes | None = None  # the log's end, while the server has yet to confirm it
        self._session: list[Any] = []  # the server's process for the latest connection
        try:
            with self.lock:
                self._connect()
            self.home = self.root / "stores" / self.id
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (self.home.parent, self.home):
                if not folder.exists():  # a key is about to be synced in it
                    folder.mkdir(mode=0o700, exist_ok=True)
                    sync_path(folder.parent)
        except psycopg.Error as error:
            raise StoreError(self.server.explain(error)) from None
        except OSError as error:
            raise StoreError(f"{self.home} can't be made: {error.strerror}.") from None

    def _connect(self) -> Connection:
        with ExitStack() as unless:
            db = unless.enter_context(self.server.connect())
            version = self.server.version(db) or (0 if self.id else migrate(self.server, db)[1])
            self.check_format(version)
            if 0 < version < len(MIGRATIONS):
                raise StoreError(
                    f"The store at {self.place} has format {version}. Stop its nodes, and run "
                    "`agentctl database migrate` as its owner."
                )
            id, self._copied, *session = (
                db.execute(_ABOUT).fetchall()[0] if version else ("", False)
            )
            if not re.fullmatch("[0-9a-f]{16}", id) or self.id not in ("", id):
                raise self.tampered("it was dropped or replaced")
            if self.down and self._session:  # a message may still be on its way to it
                db.execute(_END, self._session)
            db.execute(_FOLLOW)
            if self._pins:  # which went with the last connection
                db.execute(f"SELECT pg_advisory_lock_shared({_PIN})")
                self._outrun = db.execute(_COLLECTIONS).fetchall() != [(self._collections,)]
            unless.pop_all()
        self._session = session
        self._db, self.id, self._names, self.down = db, id, {}, False
        self._link, self._quote = db.pgconn, psycopg.pq.Escaping(db.pgconn).escape_literal
        self._loader = psycopg.adapt.Transformer(db)
        return db

    def _connected(self) -> None:
        if self._broken:
            raise StoreError(f"A transaction on {self.place} has failed.")
        try:
            if self._db is None:
                self._connect()
        except psycopg.Error as error:
            raise self._fail(error) from None

    def _add(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connected()
        if (name := self._names.get(sql)) is None:
            if len(self._names) >= _PREPARED:
                self._confirm()
                self._names.clear()
                self._waiting += [b"DEALLOCATE ALL", _FOLLOW]
            name = self._names[sql] = b"s%d" % len(self._names)
            self._waiting.append(b"PREPARE %s AS %s" % (name, _translate(sql).encode()))
        for row in rows:
            values = b",".join(map(self._literal, row))
            self._waiting.append(b"EXECUTE %s(%s)" % (name, values) if row else b"EXECUTE " + name)
            self._size += len(values)

    def _literal(self, value: Any) -> bytes:
        if isinstance(value, int):
            return b"%d" % value
        if isinstance(value, str):  # its text has no NUL
            return self._quote(value.replace("\0", "\ufffd").encode(errors="backslashreplace"))
        return b"NULL" if value is None else b"E'\\\\x%s'" % bytes(value).hex().encode()

    def _confirm(self, alone: bool = False) -> None:
        """Send what is waiting, to be run only if the log ends where it was taken to."""
        if self._after:
            self._connected()
            statements = self._quote(b";".join(self._waiting))
            follow, self._after = b"EXECUTE follow(%s,%s)" % (self._after, statements), None
            self._waiting = [follow] if alone else [b"BEGIN", follow]
            if self._send() != [(True,)]:
                self._broken = True
                raise Overtaken(f"Another writer came first to the store at {self.place}.")

    def _send(self) -> list[Any]:
        """The rows of the last statement. A cursor would double the time that this takes."""
        self._connected()
        message, self._waiting, self._size = b";".join(self._waiting), [], 0
        self._begun = self._open
        try:
            result = self._link.exec_(message)
            if result.status == _FAILED:
                raise psycopg.errors.error_from_result(result)
            if not result.ntuples:
                return []
            self._loader.set_pgresult(result)
            return self._loader.load_rows(0, result.ntuples, tuple)
        except BaseException as error:
            if isinstance(error, psycopg.Error):
                raise self._fail(error) from None
            self.down = True
            self.close()
            raise

    def _fail(self, error: psycopg.Error) -> StoreError:
        """Closing is the one sure way to know what is prepared, and that nothing is held."""
        # An error with no state is libpq's own, about the connection.
        lost = not (error.sqlstate and error.diag.severity_nonlocalized == "ERROR")
        self.down |= lost
        self.close()
        return (Disconnected if lost else StoreError)(self.server.explain(error))

    def attempts(self) -> Iterator[None]:
        """Turns for trying again after `Disconnected`. Raises StoreError when it gives up."""
        deadline = time.monotonic() + self.server.patience
        for turn in count():
            yield
            if time.monotonic() > deadline:
                raise StoreError(
                    f"The store at {self.place} has been unreachable for {self.server.patience:g} "
                    "s. Try again once its server is back."
                )
            time.sleep(min(0.02 * turn, 0.5))

    def _run(self, sql: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
        """Outside a transaction it is one of its own, and safe to repeat."""
        with self.lock:
            for _ in self.attempts():
                try:
                    self._confirm()
                    self._add(sql, rows)
                    return self._send()
                except Disconnected:
                    if self._open:
                        raise
        raise AssertionError

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        return self._run(sql, [values])

    def write(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if not self.writing:
            raise RuntimeError("A write outside the store's lock")
        self._add(sql, rows)
        if self._size > _MESSAGE_BYTES:
            self._confirm() if self._after else self._send()

    def put_blobs(self, blobs: Mapping[str, bytes]) -> None:
        """Without the log's lock, and in one order, lest two writers wait for each other."""
        sql = "INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING"
        with self.lock:
            if self._open:
                self.write(sql, sorted(blobs.items()))
            elif blobs:
                self._run(sql, sorted(blobs.items()))

    def put_records(self, rows: Sequence[Sequence[Any]]) -> None:
        """One statement for many rows costs the server half as much."""
        whole = len(rows) - len(rows) % _ROWS
        for at in range(0, whole, _ROWS):
            self.write(_RECORDS, [[*chain(*rows[at : at + _ROWS])]])
        super().put_records(rows[whole:])

    def put_progress(self, rows: Sequence[tuple[int, int, str]]) -> None:
        sql = """UPDATE processes SET last = a, steps = greatest(steps, b)
            FROM unnest(?1::BIGINT[], ?2::BIGINT[], ?3::TEXT[]) it (a, b, c)
            WHERE pid = ANY(?3) AND pid = c"""
        if rows:
            columns = (orjson.dumps(it).decode()[1:-1] for it in zip(*rows, strict=True))
            self.write(sql, [[f"{{{it}}}" for it in columns]])

    def begin(self, write: bool) -> None:
        self._connected()
        if write and self._copied:
            raise StoreError(
                f"The store at {self.place} was restored from a dump, and may be out of date. "
                "Run `agentctl audit restore --in-place` as its owner."
            )
        if write and self._outrun:
            raise StoreError(
                "While this machine was cut off from the store, another ran `gc`, which may have "
                "freed files that were not on record yet. Nothing was recorded. Try again."
            )
        self._open, self.writing = True, write
        self._waiting.append(_BEGIN[write])

    def begin_after(self, position: int, seal: bytes) -> None:
        """Start to write. Raises Overtaken later unless that record is the last."""
        self.begin(write=True)
        self._waiting.pop()  # `follow` takes the lock
        self._after = b"%d,%s" % (position, self._literal(seal))

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Its key goes in a new folder, as the original may still be in use."""
        id, trigger = os.urandom(8).hex(), b"ALTER TABLE records %s TRIGGER append_only"
        self._copied = False
        with self.transaction(write=True):
            self._waiting += [trigger % b"DISABLE", b"DROP TABLE born;CREATE TABLE born ()"]
            self.write("DELETE FROM leases", [()])
            self.query("UPDATE about SET id = ?, born = to_regclass('born')", [id])
            self.id, self.home = id, self.home.with_name(id)
            self.home.mkdir(mode=0o700)
            sync_path(self.home.parent)
            yield
            self._waiting.append(trigger % b"ENABLE")

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """The lock is the connection's, so a frozen machine keeps it and a dead one does not."""
        with self.lock:
            if not self._pins:
                # Counted before the lock is had, which errs on the safe side.
                sql = f"SELECT ({_COLLECTIONS}), pg_advisory_lock_shared({_PIN})"
                [(self._collections, _)] = self.query(sql)
            self._pins += 1
        try:
            yield
        finally:
            with self.lock, suppress(StoreError):
                self._pins -= 1
                self._outrun &= self._pins > 0
                if self._db and not self._pins:
                    self._confirm()
                    self._add("SELECT pg_advisory_unlock_all()", [()])
                    self._send()

    def is_pinned_elsewhere(self) -> bool:
        return self.query(f"SELECT pg_try_advisory_xact_lock({_PIN})") != [(True,)]

    def drop_blobs(self, digests: Iterable[str]) -> None:
        super().drop_blobs(digests)
        self.write("INSERT INTO collections DEFAULT VALUES", [()])

    def announce(self) -> None:
        self._announces = True

    def commit(self) -> None:
        if self._announces:
            self._waiting.append(f"NOTIFY {self.server.schema}".encode())
        began = time.monotonic()
        if self._after:
            self._confirm(alone=True)
        else:
            self._waiting.append(b"COMMIT")
            self._send()
        self._begun, self._cost = False, time.monotonic() - began

    def end(self) -> None:
        unfinished, self._waiting, self._after = self._begun or self._waiting, [], None
        self._open = self._begun = self._broken = self._announces = self.writing = False
        if unfinished and self._db:
            self._names.clear()
            self._waiting = [b"ROLLBACK;DEALLOCATE ALL", _FOLLOW]
            with suppress(StoreError):  # which has closed the connection
                self._send()

    def in_transaction(self) -> bool:
        return self._open

    def sync(self) -> float:
        """Every commit is synchronous: another node may build on it at once."""
        return self._cost

    def add_words(self, words: Words) -> None:
        self.write(f"INSERT INTO words VALUES (?2, {_TERMS})", [(_split(*words[1:]), words[0])])

    def drop_words(self, words: Words) -> None:
        self.write("DELETE FROM words WHERE position = ?", [words[:1]])

    def scrub(self) -> list[str]:
        old = self.root / DATABASE
        left = f"If this store was moved from {old}, that still has it all. Delete it."
        return self.server.scrub() + [left] * old.exists()

    def find_words(self, space: str | None, words: list[str], before: int) -> list[Any]:
        sql = f"""SELECT position, name FROM words JOIN objects USING (position)
            WHERE terms @> {_TERMS} AND position < ?2 ORDER BY position DESC LIMIT 128"""
        return self.query(sql, (_split(space, " ".join(words)), before))

    def has_just_words(self, every: Iterable[Words]) -> bool:
        sql = f"SELECT 1 FROM words WHERE position = ?2 AND terms = {_TERMS}"
        fits = [bool(self.query(sql, (_split(space, text), at))) for at, space, text in every]
        return all(fits) and self.query("SELECT count(*) FROM words") == [(len(fits),)]

    def close(self) -> None:
        with self.lock:
            db, self._db, self._waiting, self._size = self._db, None, [], 0
            self._broken = self._open  # or the rest of it would run without the log's lock
            if db:
                db.close()

    __del__ = close


def _translate(sql: str) -> str:
    """SQLite's CROSS JOIN only fixes the order of a join."""
    numbers = count(1)
    numbered = re.sub(r"\?([0-9]*)", lambda found: f"${found[1] or next(numbers)}", sql)
    return numbered.replace("CROSS JOIN", "JOIN")


def _split(space: str | None, text: str) -> str:
    plain = (
        text if text.isascii() else "".join(c for c in normalize("NFD", text) if not combining(c))
    )
    words = {word[:100] for word in re.findall(r"[^\W_]+", plain.casefold())}
    return " ".join([*words, *[f"#{space}"] * bool(space)])
