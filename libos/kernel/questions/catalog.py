"""The search index: a file of its own, brought up to date by whoever asks a question.

No call writes to it, and building it never takes the log's lock. It holds hashes of terms and
positions in the log, and is never believed: what it finds is read from the log and tested again.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from libos import limits
from libos.audit.records import NO_SEAL, Records
from libos.audit.store import Store
from libos.errors import StoreError, Tampered
from libos.kernel.journal import Journal
from libos.kernel.questions.terms import Reader, Record, step_of

FILE = "search.db"
Progress = Callable[[int, int], object]
"""Gets how many records are done, and of how many."""

_BLOCK = 256  # records that are read in one job, and that share a row of `times`
_COMMIT = 64 * _BLOCK
_TABLES = {
    # It covers `size` records, the last with this seal, and was begun when the log had `born`.
    "about": "(size INTEGER PRIMARY KEY, seal BLOB, born INTEGER)",
    "terms": "(term INTEGER, position INTEGER, PRIMARY KEY (term, position)) WITHOUT ROWID",
    "times": "(block INTEGER PRIMARY KEY, earliest INTEGER, latest INTEGER)",
}
_TIMES = """INSERT INTO times VALUES (?1, ?2, ?2) ON CONFLICT (block) DO UPDATE
    SET earliest = min(earliest, ?2), latest = max(latest, ?2)"""


@lru_cache(2048)
def _hash(term: str) -> int:
    return int.from_bytes(blake2b(term.encode(), digest_size=6).digest(), signed=True)


def forget(home: Path) -> None:
    """Empty the index, leaving none of its bytes. The next question builds it again."""
    if (home / FILE).exists():
        with _opened(home / FILE) as db:
            with db:
                _empty(db)
            db.execute("VACUUM")


def _covers(log: Records, size: int, seal: bytes) -> bool:
    """Not if it is of another log, or of a later state of this one than was restored."""
    return seal == log.seal_at(size - 1) and (seal != NO_SEAL or log.store.evidence)


def _empty(db: sqlite3.Connection) -> None:
    for table in _TABLES:
        db.execute(f"DELETE FROM {table}")


def _connect(path: Path | None) -> sqlite3.Connection:
    """Without a path it is a temporary file, which no other program can open."""
    if path:
        path.touch(0o600)
    db = sqlite3.connect(path or "", timeout=limits.SEARCH_WAIT_SECONDS)
    db.executescript("PRAGMA trusted_schema = OFF; PRAGMA secure_delete = ON;")
    for table, columns in _TABLES.items():
        db.execute(f"CREATE TABLE IF NOT EXISTS {table} {columns}")
    return db


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(_connect(path)) as db:
            yield db
    except sqlite3.Error as error:
        advice = "Check free space, or delete it: the next search makes it again"
        raise StoreError(f"The search index {path} can't be used: {error}. {advice}.") from None


@contextmanager
def opened(journal: Journal) -> Iterator["Catalog"]:
    """For evidence it is in the private store, so a stranger's is never used."""
    with _opened(journal.store.home / FILE) as db:
        yield Catalog(journal, db)


class Behind(Exception):
    """The index was needed, and has to `catch_up` first, which can't be done inside a job."""


class Catalog:
    """A step's terms are all listed at its first record, and each of its records under `step`."""

    def __init__(self, journal: Journal, db: sqlite3.Connection) -> None:
        self.journal, self.db, self.reader = journal, db, Reader(journal)
        self._is_current = False

    def backlog(self) -> int:
        """About how many records it has yet to take in."""
        return self.journal.log.tree.size - self._about()[0]

    def catch_up(self, progress: Progress | None) -> None:
        self._update(self.journal.read(lambda _: self.journal.log.tree.size), progress)
        self._is_current = True

    def _about(self) -> tuple[int, bytes, int]:
        return self.db.execute("SELECT * FROM about").fetchone() or (0, b"", 0)

    def _update(self, size: int, progress: Progress | None = None) -> None:
        read, log = self.journal.read, self.journal.log
        rows: list[Any]
        times: list[Any]
        while True:
            done, seal, born = about = self._about()
            stale = bool(done) and not read(partial(_covers, log, done), seal)
            if done >= size and not stale:
                return
            rows, times, stop = [], [], done
            firsts: dict[str, int] = {}
            born = born if done else size
            while stop < min(size, done + _COMMIT) and len(rows) < 16 * _COMMIT and not stale:
                start = log.held_from(stop)
                stop = min(size, start // _BLOCK * _BLOCK + _BLOCK)
                stale = read(partial(self._take, rows, times, firsts, born), (start, stop))
            seal = read(log.seal_at, stop - 1)
            with self.db:
                self.db.execute("BEGIN IMMEDIATE")
                if self._about() != about:  # someone else has been at it
                    continue
                if stale:
                    _empty(self.db)
                    continue
                self.db.executemany("INSERT OR IGNORE INTO terms VALUES (?, ?)", sorted(rows))
                self.db.executemany(_TIMES, times)
                self.db.execute("DELETE FROM about")
                self.db.execute("INSERT INTO about VALUES (?, ?, ?)", (stop, seal, born))
            if progress:
                progress(stop, size)

    def _take(
        self,
        rows: list[Any],
        times: list[Any],
        firsts: dict[str, int],
        born: int,
        span: tuple[int, int],
    ) -> bool:
        """Whether it met an erasure of something that the index may still have."""
        seen = []
        for position, leaf, payload in self.journal.log.stream(*span):
            if leaf["kind"] == "erase" and position >= born:
                return True
            if (step := step_of(leaf)) is None:
                continue
            name = f"step {leaf['pid']} {step}"
            if name not in firsts:
                firsts[name] = next(self._own(leaf["pid"], step, position), (position,))[0]
            rows.append((_hash(name), position))
            if step:
                first, terms = firsts[name], self.reader.facts(position, leaf, payload)[0]
                rows += [(_hash(term), first) for term in (*terms, "steps")]
                seen.append(leaf["time"])
        times += [(span[0] // _BLOCK, pick(seen)) for pick in (min, max) if seen]
        return False

    def between(self, since: int, until: int) -> tuple[int, int]:
        """Positions outside which no step began in that time, even if the clock was set back."""
        sql = "SELECT min(block), max(block) FROM times WHERE latest >= ? AND earliest < ?"
        low, high = self.db.execute(sql, (since, until)).fetchone()
        return (0, 0) if low is None else (low * _BLOCK, (high + 1) * _BLOCK)

    def find(self, terms: Iterable[str], start: int, stop: int) -> Iterator[int]:
        """Where steps begin that may have all these terms, latest first."""
        if not self._is_current:
            raise Behind
        sql = "SELECT max(position) FROM terms WHERE term = ? AND position <= ?"
        hashes = [*map(_hash, terms)] or [_hash("steps")]
        at, agreed = stop - 1, 0
        while True:
            for term in hashes:
                (found,) = self.db.execute(sql, (term, at)).fetchone()
                if found is None or not start <= found <= at:
                    return
                at, agreed = found, agreed + 1 if found == at else 1
                if agreed == len(hashes):
                    yield at
                    at, agreed = at - 1, 0

    # Inside a job

    def _own(self, pid: str, step: int, until: int) -> Iterator[Record]:
        sql = "SELECT position FROM terms WHERE term = ? AND position <= ? ORDER BY position"
        for (position,) in self.db.execute(sql, (_hash(f"step {pid} {step}"), until)).fetchall():
            leaf = self.journal.log.leaf(position)
            if (leaf.get("pid"), step_of(leaf)) == (pid, step):
                yield position, leaf

    def records(self, pid: str, step: int, until: int = 2**62) -> list[Record]:
        """Those of one step, oldest first. A fork has its source's up to the cut."""
        own = [*self._own(pid, step, until)]
        start = self.reader.opening(pid)
        if start["kind"] != "fork" or not step:
            return own
        return self.records(start["source"], step, min(until, start["cut"])) + own


def check(store: Store) -> None:
    """Build the index afresh and compare, unless the next search would discard it anyway."""
    if not (path := store.home / FILE).exists():
        return
    fault = Tampered(
        f"The search index {path} differs from the records, so a search may have missed steps. "
        "Keep a copy as evidence and delete it: the next search makes it again."
    )
    log = Records(store, None)
    journal: Any = SimpleNamespace(store=store, log=log, read=lambda job, given: job(given))
    try:
        with closing(sqlite3.connect("")) as copy, closing(_connect(None)) as fresh:
            uri, wait = f"{path.as_uri()}?mode=ro", limits.SEARCH_WAIT_SECONDS
            with closing(sqlite3.connect(uri, timeout=wait, uri=True)) as db:
                db.backup(copy)
            schema = "SELECT sql FROM sqlite_schema"
            if not {*copy.execute(schema)} <= {*fresh.execute(schema)}:
                raise fault
            for table, columns in _TABLES.items():  # a kill can come before they are all made
                copy.execute(f"CREATE TABLE IF NOT EXISTS {table} {columns}")
            size, seal, born = Catalog(journal, copy)._about()
            later = (leaf["kind"] for _, leaf, _ in log.stream(max(size, born), 2**62))
            if size and (not _covers(log, size, seal) or "erase" in later):
                return
            if size:
                Catalog(journal, fresh)._update(size)
            rows = "SELECT * FROM terms", "SELECT * FROM times", "SELECT size, seal FROM about"
            pairs = (
                it for sql in rows for it in zip_longest(copy.execute(sql), fresh.execute(sql))
            )
            if any(ours != theirs for ours, theirs in pairs):
                raise fault
            if copy.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                raise fault
    except (sqlite3.Error, TypeError, ValueError):
        raise fault from None
