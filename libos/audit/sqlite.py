"""The SQLite database under the log: its tables, its one lock and its sync."""

import fcntl
import os
import sqlite3
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from libos.audit.store import DATABASE, FORMAT, Place, Store, Words
from libos.errors import StoreError

WORDS = "fts5(space, text, content='', columnsize=0, tokenize='porter unicode61')"
SCHEMA = (
    # The payload comes last, so that reading leaves never touches its overflow pages.
    """CREATE TABLE records (position INTEGER PRIMARY KEY, previous INTEGER,
        leaf BLOB NOT NULL, node BLOB NOT NULL, mac BLOB NOT NULL, payload BLOB)""",
    "CREATE TABLE head (one INTEGER PRIMARY KEY CHECK (one = 1), note BLOB NOT NULL)",
    "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    # The rest are indexes: they help to find records and are never believed.
    "CREATE INDEX keys ON records (position) WHERE previous IS NULL AND payload IS NULL",
    """CREATE TABLE processes (first INTEGER PRIMARY KEY, pid TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL, parent TEXT, root TEXT NOT NULL, top TEXT NOT NULL,
        started INTEGER NOT NULL, state TEXT NOT NULL, owner TEXT, wake INTEGER,
        last INTEGER NOT NULL, steps INTEGER NOT NULL)""",
    "CREATE INDEX processes_by_name ON processes (name)",
    "CREATE INDEX unfinished ON processes (first) WHERE state NOT IN ('done', 'failed', 'killed')",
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


class SqliteStore(Store):
    """Every write and checkpoint holds a file lock. That orders writers in other OS processes,
    and rules out the race between a checkpoint and a commit that SQLite had until 3.51.2.

    Commits are not synced: `sync` does that, outside the file lock, for all that came before.
    """

    def __init__(self, place: Place) -> None:
        self._db: sqlite3.Connection | None = None
        self._files = ExitStack()
        self._unsynced: OSError | None = None
        self._dirty = False  # it has committed since its last sync
        super().__init__(place)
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
                files.callback((cursor := db.cursor()).close)  # or its statement keeps `db` open
                self._prepare(db)
                # SQLite keeps no POSIX lock on this file, so a second descriptor is safe.
                self._wal = _open(files, self.home / f"{DATABASE}-wal", os.O_RDONLY)
                self._folder: int | None = _open(files, self.home, os.O_RDONLY)
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)
                self._files, self._cursor, self._db = files.pop_all(), cursor, db
                return db
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            raise self._explain(error) from error

    def _prepare(self, db: sqlite3.Connection) -> None:
        (found,) = db.execute("PRAGMA user_version").fetchone()
        self.check_format(found)
        db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA checkpoint_fullfsync = ON;"
            "PRAGMA trusted_schema = OFF; PRAGMA journal_size_limit = 8388608;"
        )
        if not found:
            db.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {';'.join(SCHEMA)}; COMMIT")

    def _explain(self, error: Exception) -> StoreError:
        damaged = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
        if isinstance(error, UnicodeError) or str(error).startswith("Could not decode"):
            return self.tampered(f"{DATABASE} has text that is not UTF-8")
        if getattr(error, "sqlite_errorname", "").startswith(damaged):
            return self.tampered(f"{error}, in {DATABASE}")
        return StoreError(
            f"The store at {self.home} can't be used: {error}. "
            "Check free space and permissions, or set LIBOS_HOME to another folder."
        )

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        with self.lock:
            try:
                return (self._db or self._connect()).execute(sql, values).fetchall()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                raise self._explain(error) from error

    def write(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if self._db is None or not self.writing:
            raise RuntimeError("A write outside the store's lock")
        try:
            self._cursor.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def begin(self, write: bool) -> None:
        if self._db is None:
            self._connect()
        if write:
            if self._unsynced:
                raise self._explain(self._unsynced)
            self.writing = True
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        try:
            self._cursor.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def commit(self) -> None:
        try:
            self._cursor.execute("COMMIT")
        except sqlite3.Error as error:
            raise self._explain(error) from error
        if self.writing:
            self._dirty = True

    def end(self) -> None:
        try:
            if self._db and self._db.in_transaction:
                self.query("ROLLBACK")
        finally:
            if self.writing:
                self.writing = False
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    def in_transaction(self) -> bool:
        return bool(self._db and self._db.in_transaction)

    def announce(self) -> None:
        """Looking costs microseconds here, so the others just do that."""

    def sync(self) -> float:
        with self.syncing:
            began = time.monotonic()
            if self._db:  # else closing has done it
                self._sync()
            if self._unsynced:
                raise self._explain(self._unsynced)
            return time.monotonic() - began

    def _sync(self) -> None:
        self._dirty = False
        try:
            if sys.platform == "darwin":
                fcntl.fcntl(self._wal, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(self._wal)
            if self._folder is not None:  # the write-ahead file may be new
                os.fsync(self._folder)
                self._folder = None
        except OSError as error:
            # The system may have dropped the pages, and a second sync would not say so.
            self._unsynced = error

    def check_structure(self) -> None:
        own = "sql IS NOT NULL AND NOT (type = 'table' AND name GLOB 'words_*')"
        found = self.query(f"SELECT CAST(sql AS BLOB) FROM sqlite_master WHERE {own}")
        if {sql for (sql,) in found} != {sql.encode() for sql in SCHEMA if "CREATE" in sql}:
            raise self.tampered("its tables are not those that libos made")
        if (said := self.query("PRAGMA integrity_check(1)")[0][0]) != "ok":
            raise self.tampered(f"{DATABASE} is corrupt ({' '.join(said.split())})")

    def add_words(self, words: Words) -> None:
        self.write("INSERT INTO words (rowid, space, text) VALUES (?, ?, ?)", [words])

    def drop_words(self, words: Words) -> None:
        self.write("INSERT INTO words (words, rowid, space, text) VALUES ('delete',?,?,?)", [words])

    def scrub(self) -> list[str]:
        """`secure_delete` would miss the copies that moving rows has left in pages before now."""
        with self.transaction(write=True):
            self.query("INSERT INTO words (words) VALUES ('optimize')")
        with self.lock:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
            try:
                self.query("VACUUM")
                [(busy, _, _)] = self.query("PRAGMA wal_checkpoint(TRUNCATE)")
                self.sync()
            finally:
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)
        if busy:
            raise StoreError("Another program is still reading the store as it was.")
        return []

    def find_words(self, space: str | None, words: list[str], before: int) -> list[Any]:
        quoted = (word.replace('"', '""') for word in words)  # so that none is an operator
        terms = [*[f'space:"{space}"'] * bool(space), *(f'text:"{word}"' for word in quoted)]
        sql = """SELECT position, name FROM words JOIN objects ON position = words.rowid
            WHERE words MATCH ? AND words.rowid < ? ORDER BY words.rowid DESC LIMIT 128"""
        return self.query(sql, (" AND ".join(terms), before))

    def has_just_words(self, every: Iterable[Words]) -> bool:
        self.query(f"CREATE VIRTUAL TABLE temp.fresh_words USING {WORDS}")
        self.query("CREATE VIRTUAL TABLE temp.terms USING fts5vocab(main, words, instance)")
        self.query("CREATE VIRTUAL TABLE temp.fresh_terms USING fts5vocab(fresh_words, instance)")
        for words in every:
            self.query("INSERT INTO fresh_words (rowid, space, text) VALUES (?, ?, ?)", words)
        pairs = (("terms", "fresh_terms"), ("fresh_terms", "terms"))
        sql = "SELECT * FROM {} EXCEPT SELECT * FROM {} LIMIT 1"
        return not any(self.query(sql.format(*pair)) for pair in pairs)

    def close(self) -> None:
        with self.lock, self.syncing:
            if self._db:
                if self._dirty:
                    self._sync()
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)  # closing may checkpoint
                self._db = None
                self._files.close()

    __del__ = close


def _open(files: ExitStack, path: Path, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    files.callback(os.close, descriptor)
    return descriptor
