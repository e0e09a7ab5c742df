"""The SQLite database under the log: its tables, its one lock and its sync."""

import fcntl
import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import orjson

from libos.errors import StoreError, Tampered

FORMAT = 1
DATABASE = "log.db"
WORDS = "fts5(space, text, content='', columnsize=0, tokenize='porter unicode61')"
SCHEMA = (
    # The payload comes last, so that reading leaves never touches its overflow pages.
    """CREATE TABLE records (position INTEGER PRIMARY KEY, previous INTEGER,
        leaf BLOB NOT NULL, node BLOB NOT NULL, mac BLOB NOT NULL, payload BLOB)""",
    "CREATE TABLE head (one INTEGER PRIMARY KEY CHECK (one = 1), note TEXT NOT NULL)",
    "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    # The rest are indexes: they help to find records and are never believed.
    """CREATE TABLE processes (first INTEGER PRIMARY KEY, pid TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL, parent TEXT, root TEXT NOT NULL, top TEXT NOT NULL,
        started INTEGER NOT NULL, state TEXT NOT NULL, owner TEXT, wake INTEGER,
        last INTEGER NOT NULL, steps INTEGER NOT NULL)""",
    "CREATE INDEX processes_by_name ON processes (name)",
    "CREATE INDEX families ON processes (root) WHERE parent IS NOT NULL",
    "CREATE INDEX owned ON processes (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX sleepers ON processes (wake) WHERE wake IS NOT NULL",
    "CREATE TABLE requests (id TEXT PRIMARY KEY, pid TEXT NOT NULL) WITHOUT ROWID",
    "CREATE INDEX requests_by_pid ON requests (pid)",
    """CREATE TABLE objects (position INTEGER PRIMARY KEY, world TEXT NOT NULL,
        name TEXT NOT NULL, version INTEGER NOT NULL)""",
    "CREATE UNIQUE INDEX versions ON objects (world, name, version)",
    f"CREATE VIRTUAL TABLE words USING {WORDS}",
    "CREATE TABLE types (digest TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID",
    """CREATE TABLE stains (path TEXT, label TEXT, pid TEXT, PRIMARY KEY (path, label, pid))
        WITHOUT ROWID""",
    """CREATE TABLE tallies (id TEXT, stretch INTEGER, until INTEGER NOT NULL, mac BLOB NOT NULL,
        data BLOB NOT NULL, PRIMARY KEY (id, stretch))""",
    "CREATE INDEX tallies_by_age ON tallies (until)",
    f"PRAGMA user_version = {FORMAT}",
)


class Store:
    """One connection, shared by all threads under `lock`.

    Every write and checkpoint also holds a file lock. That orders writers in other OS processes,
    and rules out the race between a checkpoint and a commit that SQLite had until 3.51.2.
    Commits are not synced: `sync` does that, outside the file lock, for all that came before.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._files = ExitStack()
        self.writing = self.syncing = False
        self._unsynced: OSError | None = None
        with _forking:
            _stores.add(self)
        with self.lock:
            self._connect()

    def _connect(self) -> sqlite3.Connection:
        path = self.home / DATABASE
        try:
            with ExitStack() as files:
                self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock_file = _open(files, self.home / "lock", os.O_RDWR | os.O_CREAT)
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
                if not path.exists():
                    path.touch(0o600)
                db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                files.callback(db.close)
                self._prepare(db)
                # SQLite keeps no POSIX lock on this file, so a second descriptor is safe.
                self._wal = _open(files, self.home / f"{DATABASE}-wal", os.O_RDONLY)
                self._folder: int | None = _open(files, self.home, os.O_RDONLY)
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)
                self._files, self._db = files.pop_all(), db
                return db
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from error

    def _prepare(self, db: sqlite3.Connection) -> None:
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise StoreError(
                f"The store at {self.home} has format {found}, and this libos reads up to "
                f"{FORMAT}. Upgrade libos; the store was not changed."
            )
        db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA checkpoint_fullfsync = ON;"
            "PRAGMA trusted_schema = OFF; PRAGMA journal_size_limit = 8388608;"
        )
        if not found:
            db.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {';'.join(SCHEMA)}; COMMIT")

    def _explain(self, error: Exception) -> StoreError:
        damaged = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
        if getattr(error, "sqlite_errorname", "").startswith(damaged):
            return self.tampered(str(error))
        return StoreError(
            f"The store at {self.home} can't be used: {error}. "
            "Check free space and permissions, or set LIBOS_HOME to another folder."
        )

    def tampered(self, fault: str) -> Tampered:
        return Tampered(
            f"The store at {self.home} is damaged or was altered: {fault}. Keep it as evidence, "
            "and restore a backup or set LIBOS_HOME to a new folder."
        )

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        with self.lock:
            try:
                return (self._db or self._connect()).execute(sql, values).fetchall()
            except sqlite3.Error as error:
                raise self._explain(error) from error

    def write(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Run a statement once per row, inside a writing transaction."""
        if self._db is None or not self.writing:
            raise RuntimeError("A write outside the store's lock")
        try:
            self._db.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def begin(self, write: bool) -> None:
        """Start a transaction. The caller holds `lock` until it has called `end`."""
        if write:
            if self._db is None:
                self._connect()
            if self._unsynced:
                raise self._explain(self._unsynced)
            self.writing = True
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        self.query("BEGIN IMMEDIATE" if write else "BEGIN")

    def commit(self) -> None:
        self.query("COMMIT")

    def end(self) -> None:
        """Drop whatever was not committed, and let other writers in."""
        try:
            if self._db and self._db.in_transaction:
                self.query("ROLLBACK")
        finally:
            if self.writing:
                self.writing = False
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    @contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        """A transaction of its own, or a part of the one that this thread has open."""
        with self.lock:
            if self._db and self._db.in_transaction:
                yield
                return
            try:
                self.begin(write)
                yield
                self.commit()
            finally:
                self.end()

    def sync(self) -> None:
        """Make every commit so far durable, other writers' too."""
        with self.lock:
            if self._db is None:
                self._connect()
            self._sync(self._wal)

    def sync_later(self, stack: ExitStack) -> None:
        """Sync when `stack` closes, which needs no lock and so holds up no other thread.

        It gets a descriptor of its own, as a failure is reported once to each.
        """
        try:
            wal = _open(stack, self.home / f"{DATABASE}-wal", os.O_RDONLY)
        except OSError as error:
            raise self._explain(error) from error
        self.syncing = True
        stack.callback(setattr, self, "syncing", False)
        stack.callback(self._sync, wal)

    def _sync(self, wal: int) -> None:
        try:
            if sys.platform == "darwin":
                fcntl.fcntl(wal, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(wal)
            with self.lock:
                if self._db and self._folder is not None:  # the write-ahead file may be new
                    os.fsync(self._folder)
                    self._folder = None
        except OSError as error:
            # The system may have dropped the pages, and a second sync would not say so.
            self._unsynced = error
            raise self._explain(error) from error

    def blob(self, digest: str) -> bytes:
        rows = self.query("SELECT CAST(data AS BLOB) FROM blobs WHERE digest = ?", (digest,))
        if not rows or sha256(rows[0][0]).hexdigest() != digest:
            raise self.tampered(f"blob {digest[:12]} is {'changed' if rows else 'missing'}")
        data: bytes = rows[0][0]
        return data

    def put_blobs(self, blobs: Mapping[str, bytes]) -> None:
        with self.transaction(write=True):
            self.write("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", blobs.items())

    def missing_blobs(self, digests: Iterable[str]) -> set[str]:
        sql = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT digest FROM blobs)"
        return {digest for (digest,) in self.query(sql, (orjson.dumps(list(digests)).decode(),))}

    def close(self) -> None:
        """Disconnect. The next use connects again."""
        with self.lock:
            if self._db:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)  # closing may checkpoint
                self._db = None
                self._files.close()

    __del__ = close


def _open(files: ExitStack, path: Path, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    files.callback(os.close, descriptor)
    return descriptor


# A connection must not cross fork(), so every store disconnects first and stays locked meanwhile.
_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_forking = threading.Lock()
_held: list[Store] = []


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _held.append(store)
        store.close()


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
