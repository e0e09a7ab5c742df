"""A store in PostgreSQL, for many machines.

Statements wait until a result is needed, and then go in one message. So a writer has the log's
lock for one round trip: from reading what it missed, to sending its records with the commit.
One that expects to have missed nothing sends just the second message, and the server checks that.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any, TypeVar
from unicodedata import combining, normalize

from libos import limits
from libos.audit.keys import sync_path
from libos.audit.link import Link, array
from libos.audit.migrations import MIGRATIONS, migrate
from libos.audit.server import Server, psycopg
from libos.audit.store import DATABASE, Disconnected, Place, Store, Words
from libos.errors import StoreError

T = TypeVar("T")
_MESSAGE_BYTES = 8 * limits.MIB
_TERMS = """ARRAY(SELECT DISTINCT coalesce((ts_lexize('stems', word))[1], word)
    FROM unnest(string_to_array(?1, ' ')) word ORDER BY 1)"""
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
        self._link: Link | None = None
        self._open = self._begun = self._broken = self._announces = self._copied = False
        super().__init__(place)
        self.server = Server(place.url)
        self._pins, self._collections, self._outrun = 0, 0, False
        self.id, self._cost = "", 0.0
        self._after: tuple[int, bytes] | None = None  # the log's end, yet to be confirmed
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

    def _connect(self) -> Link:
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
            link = Link(db)
            if self._pins:  # which went with the last connection
                db.execute(f"SELECT pg_advisory_lock_shared({_PIN})")
                self._outrun = db.execute(_COLLECTIONS).fetchall() != [(self._collections,)]
            unless.pop_all()
        self._session = session
        self._link, self.id, self.down = link, id, False
        return link

    def _connected(self) -> Link:
        if self._broken:
            raise StoreError(f"A transaction on {self.place} has failed.")
        try:
            return self._link or self._connect()
        except psycopg.Error as error:
            raise self._fail(error) from None

    def _exchange(self, trip: Callable[..., T], *arguments: Any) -> T:
        try:
            return trip(self._connected(), *arguments)
        except psycopg.Error as error:
            raise self._fail(error) from None
        except StoreError:
            raise
        except BaseException:
            self.down = True
            self.close()
            raise

    def _follow(self, end: tuple[int, bytes], begin: bool) -> None:
        self._after = None
        if not self._exchange(Link.follow, *end, begin):
            self._broken = True
            raise Overtaken(f"Another writer came first to the store at {self.place}.")

    def _send(self, sql: str = "", rows: Sequence[Sequence[Any]] = ()) -> list[Any]:
        """All that waits, and then this. A transaction is only planned until it comes here."""
        first = _BEGIN[self.writing] if self._open and not (self._begun or self._after) else b""
        self._begun = self._open
        if self._after:
            self._follow(self._after, begin=True)
        if sql:
            self._connected().add(sql, rows)
        return self._exchange(Link.send, first)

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
                    return self._send(sql, rows)
                except Disconnected:
                    if self._open:
                        raise
        raise AssertionError

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        return self._run(sql, [values])

    def write(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if not self.writing:
            raise RuntimeError("A write outside the store's lock")
        (link := self._connected()).add(sql, rows)
        if link.size > _MESSAGE_BYTES:
            self._send()

    def put_blobs(self, blobs: Mapping[str, bytes]) -> None:
        """Without the log's lock, and in one order, lest two writers wait for each other."""
        sql = "INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING"
        with self.lock:
            if self._open:
                self.write(sql, sorted(blobs.items()))
            elif blobs:
                self._run(sql, sorted(blobs.items()))

    def put_records(self, rows: Sequence[Sequence[Any]]) -> None:
        link = self._connected()
        for row in rows:
            link.records.append(row)
            link.size += len(row[2]) + len(row[5] or b"")
            if link.size > _MESSAGE_BYTES:
                self._send()

    def put_head(self, note: bytes) -> None:
        self._connected().head = note

    def put_progress(self, rows: Sequence[tuple[int, int, str]]) -> None:
        sql = """UPDATE processes SET last = a, steps = greatest(steps, b)
            FROM unnest(?1::BIGINT[], ?2::BIGINT[], ?3::TEXT[]) it (a, b, c)
            WHERE pid = ANY(?3) AND pid = c"""
        if rows:
            self.write(sql, [[*map(array, zip(*rows, strict=True))]])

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

    def begin_after(self, position: int, seal: bytes) -> None:
        """Start to write. Raises Overtaken later unless that record is the last."""
        self.begin(write=True)
        self._after = position, seal

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Its key goes in a new folder, as the original may still be in use."""
        id, trigger = os.urandom(8).hex(), b"ALTER TABLE records %s TRIGGER append_only"
        self._copied = False
        with self.transaction(write=True):
            self._connected().waiting += [
                trigger % b"DISABLE",
                b"DROP TABLE born;CREATE TABLE born ()",
            ]
            self.write("DELETE FROM leases", [()])
            self.query("UPDATE about SET id = ?, born = to_regclass('born')", [id])
            self.id, self.home = id, self.home.with_name(id)
            self.home.mkdir(mode=0o700)
            sync_path(self.home.parent)
            yield
            self._connected().waiting.append(trigger % b"ENABLE")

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
                if self._link and not self._pins:
                    self._send("SELECT pg_advisory_unlock_all()", [()])

    def is_pinned_elsewhere(self) -> bool:
        return self.query(f"SELECT pg_try_advisory_xact_lock({_PIN})") != [(True,)]

    def drop_blobs(self, digests: Iterable[str]) -> None:
        super().drop_blobs(digests)
        self.write("INSERT INTO collections DEFAULT VALUES", [()])

    def announce(self) -> None:
        self._announces = True

    def commit(self) -> None:
        link, began = self._connected(), time.monotonic()
        if self._announces:
            link.waiting.append(f"NOTIFY {self.server.schema}".encode())
        if self._after:
            self._follow(self._after, begin=False)
        else:
            link.waiting.append(b"COMMIT")
            self._send()
        self._begun, self._cost = False, time.monotonic() - began

    def end(self) -> None:
        link, unfinished = self._link, self._begun or self._broken
        self._after = None
        self._open = self._begun = self._broken = self._announces = self.writing = False
        if link and (unfinished or link.waiting or link.records or link.head):
            with suppress(StoreError):  # which has closed the connection
                self._exchange(Link.reset)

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
            link, self._link = self._link, None
            self._broken = self._open  # or the rest of it would run without the log's lock
            if link:
                link.db.close()

    __del__ = close


def _split(space: str | None, text: str) -> str:
    plain = (
        text if text.isascii() else "".join(c for c in normalize("NFD", text) if not combining(c))
    )
    words = {word[:100] for word in re.findall(r"[^\W_]+", plain.casefold())}
    return " ".join([*words, *[f"#{space}"] * bool(space)])
