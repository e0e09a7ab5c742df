"""The database under the log, whichever it is. Its SQL is what SQLite and PostgreSQL share."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import orjson

from libos.errors import BadInput, StoreError, Tampered

FORMAT = 1
DATABASE = "log.db"
URL_VARIABLE = "LIBOS_DATABASE_URL"  # which may have a password, and so is never passed on
MOVING = "moving"  # a file beside the key, while a SQLite store is on its way in
Words = tuple[int, str, str]
"""For the index of words: a record's position, a token for its namespace, and its text."""


class Disconnected(StoreError):
    """The database's server went away, and took the open transaction with it."""


@dataclass(frozen=True, repr=False)
class Place:
    home: Path
    url: str = ""  # of a PostgreSQL database

    def open(self) -> "Store":
        """Creates it if need be."""
        if self.url:
            from libos.audit.postgres import PostgresStore

            return PostgresStore(self)
        from libos.audit.sqlite import SqliteStore

        return SqliteStore(self)

    def exists(self) -> bool:
        if self.url:
            from libos.audit.server import Server

            return Server(self.url).has_store()
        return os.path.exists(self.home / DATABASE)

    def __str__(self) -> str:
        """Without any password."""
        if self.url:
            from libos.audit.server import Server

            return str(Server(self.url))
        return str(self.home)


class Store(ABC):
    """One connection, shared by all threads under `lock`."""

    remote = False
    evidence = False  # it is someone else's: read it, and follow no path that it names
    down = False  # its server was last found to be unreachable

    def __init__(self, place: Place) -> None:
        self.place = place
        self.root = place.home
        """What no grant may reach."""
        self.home = place.home
        """For its key and this machine's caches: `root`, or a folder in it."""
        self.lock = threading.RLock()
        self.syncing = threading.RLock()
        """Held for a sync, which needs no `lock`. Whoever needs both takes this one second."""
        self.writing = False
        with _forking:
            _stores.add(self)

    @abstractmethod
    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def write(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Run a statement once per row, inside a writing transaction."""

    @abstractmethod
    def begin(self, write: bool) -> None:
        """Start a transaction. The caller holds `lock` until it has called `end`."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """Drop whatever was not committed, and let other writers in."""

    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def sync(self) -> float:
        """Make every commit so far durable, other writers' too. Returns the seconds it cost."""

    @abstractmethod
    def announce(self) -> None:
        """This transaction has something that another writer may be waiting for."""

    @abstractmethod
    def add_words(self, words: Words) -> None: ...

    @abstractmethod
    def drop_words(self, words: Words) -> None:
        """Just as they were added."""

    @abstractmethod
    def scrub(self) -> list[str]:
        """Rewrite the database without what was deleted. Returns where that may still be."""

    @abstractmethod
    def find_words(self, space: str | None, words: list[str], before: int) -> list[Any]:
        """The position and name of the next objects that have all these, newest first."""

    @abstractmethod
    def has_just_words(self, every: Iterable[Words]) -> bool:
        """Whether the index of words is what these would make. Once for a connection."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect. The next use connects again."""

    def check_structure(self) -> None:  # noqa: B027 (a server answers for its own files)
        """Raise Tampered if the database could answer two queries of one table differently."""

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps other machines from collecting blobs. See memory/private.py."""
        yield

    def is_pinned_elsewhere(self) -> bool:
        """If not, no other machine can pin it until this transaction ends."""
        return False

    def drop_blobs(self, digests: Iterable[str]) -> None:
        self.write("DELETE FROM blobs WHERE digest = ?", zip(digests))

    def check_own(self) -> None:
        if self.evidence:
            raise BadInput(
                f"{self.place} is evidence, which can only be read: nothing in it runs or "
                "changes. For your own store, leave out --evidence and LIBOS_EVIDENCE."
            )

    def local(self, folder: Path) -> Path:
        """Where to look for the live files of a workspace that a record names."""
        return folder

    def tampered(self, fault: str) -> Tampered:
        return Tampered(
            f"The store at {self.place} is damaged or was altered: {fault}. Keep it as evidence, "
            "and restore a backup or set LIBOS_HOME to a new folder."
        )

    def check_format(self, found: int) -> None:
        if found > FORMAT:
            raise StoreError(
                f"The store at {self.place} has format {found}, and this libos reads up to "
                f"{FORMAT}. Upgrade libos; the store was not changed."
            )

    @contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        """A transaction of its own, or a part of the one that this thread has open."""
        with self.lock:
            if self.in_transaction():
                yield
                return
            try:
                self.begin(write)
                yield
                self.commit()
            finally:
                self.end()

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """A transaction that may replace seals, in which a copy becomes a store of its own."""
        with self.transaction(write=True):
            yield
        self.sync()

    def blob(self, digest: str) -> bytes:
        rows = self.query("SELECT CAST(data AS BLOB) FROM blobs WHERE digest = ?", (digest,))
        if not rows or sha256(rows[0][0]).hexdigest() != digest:
            raise self.tampered(f"blob {digest[:12]} is {'changed' if rows else 'missing'}")
        data: bytes = rows[0][0]
        return data

    def put_blobs(self, blobs: Mapping[str, bytes]) -> None:
        with self.transaction(write=True):
            self.write("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", blobs.items())

    def put_records(self, rows: Sequence[Sequence[Any]]) -> None:
        self.write("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", rows)

    def put_head(self, note: bytes) -> None:
        sql = "INSERT INTO head VALUES (1, ?) ON CONFLICT (one) DO UPDATE SET note = excluded.note"
        self.write(sql, ((note,),))

    def put_progress(self, rows: Sequence[tuple[int, int, str]]) -> None:
        self.write("UPDATE processes SET last = ?, steps = max(steps, ?) WHERE pid = ?", rows)

    def missing_blobs(self, digests: Iterable[str]) -> set[str]:
        sql = """SELECT value FROM json_each(?)
            WHERE NOT EXISTS (SELECT 1 FROM blobs WHERE digest = value)"""
        return {digest for (digest,) in self.query(sql, (orjson.dumps(list(digests)).decode(),))}


# A connection must not cross fork(), so every store disconnects first and stays locked meanwhile.
_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_forking = threading.Lock()
_held: list[Store] = []


@contextmanager
def disconnected(home: Path) -> Iterator[None]:
    """For reading a store's files: closing one would drop this OS process's locks on it."""
    with ExitStack() as held:
        with _forking:
            stores = [store for store in _stores if store.home.resolve() == home]
        for store in stores:
            held.enter_context(store.lock)
            store.close()
        yield


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store.lock.acquire()
        store.syncing.acquire()
        _held.append(store)
        store.close()


def _after_fork() -> None:
    while _held:
        store = _held.pop()
        store.syncing.release()
        store.lock.release()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
