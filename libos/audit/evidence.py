"""The private store that evidence is checked into, and the reading of a stranger's database."""

import os
import shutil
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from libos.audit.log import Log
from libos.audit.merkle import Frontier
from libos.audit.notes import Verifier
from libos.audit.records import NO_SEAL, Leaf, Records
from libos.audit.sqlite import SCHEMA, SqliteStore
from libos.audit.store import DATABASE, Place, Store, disconnected
from libos.audit.succession import key_records
from libos.errors import BadInput, Erased, StoreError, Tampered

WITHHELD = b"withheld"
"""In place of a payload that a bundle was made without."""
UNTRUSTED_KEY = (
    "The key came from the evidence itself, so anyone could have made all of it. Get the store's "
    "`agentctl audit key` by another way, and give it with --key."
)
_COPIED = {"records": SCHEMA[0], "head": SCHEMA[1], "blobs": SCHEMA[2]}
_RECORDS = """SELECT position, previous, CAST(leaf AS BLOB), node, mac, CAST(payload AS BLOB)
    FROM records WHERE position < ?"""


class EvidenceStore(SqliteStore):
    """It has no key. Once it is filled, nothing can be written to it."""

    def __init__(self, place: Place, filling: bool = False) -> None:
        super().__init__(place)
        self.evidence = not filling

    def begin(self, write: bool) -> None:
        if write:
            self.check_own()
        super().begin(write)

    def local(self, folder: Path) -> Path:
        (empty := self.home.parent / "workspace").mkdir(exist_ok=True)
        return empty

    def tampered(self, fault: str) -> Tampered:
        return Tampered(f"The evidence at {self.place} is damaged or was altered: {fault}.")

    def blob(self, digest: str) -> bytes:
        if self.evidence and self.missing_blobs([digest]):
            raise Erased(f"{self.place} was exported without that file or tree ({digest[:12]}).")
        return super().blob(digest)

    def check_room(self, size: int) -> None:
        if shutil.disk_usage(self.home).free < size:
            raise StoreError(
                f"Checking {self.place} takes up to {size:,} bytes in {self.home.parent}, which "
                "has less room. Set TMPDIR to a folder that has enough."
            )


class EvidenceLog(Log):
    """Records that were checked on their way in. A bundle's have gaps, where other runs were."""

    def __init__(self, store: Store) -> None:
        self.store, self.key, self._rows, self._seal = store, None, [], NO_SEAL  # type: ignore[assignment]
        [(self.signed,)] = store.query("SELECT max(position) + 1 FROM records")
        self.tree, self.partial = Frontier(self.signed), not self.seal_at(0)

    def is_current(self) -> bool:
        return True

    def open(self, position: int, leaf: Leaf, payload: bytes | None) -> bytes | None:
        return None if payload == WITHHELD else super().open(position, leaf, payload)

    def read(self, position: int) -> tuple[Leaf, Any]:
        sql = "SELECT 1 FROM records WHERE position = ? AND payload = ?"
        if self.store.query(sql, (position, WITHHELD)):
            raise Erased(
                f"{self.store.place} was exported without the payload of record {position}, of "
                f"process {self.leaf(position).get('pid')}. Ask for a bundle of that process."
            )
        return super().read(position)

    def held_from(self, position: int) -> int:
        [(held,)] = self._query("SELECT min(position) FROM records WHERE position >= ?", position)
        return position if held is None else int(held)

    def stream(self, start: int, stop: int) -> Iterator[tuple[int, Leaf, bytes | None]]:
        sql = """SELECT position, leaf, CASE WHEN length(payload) < 8192 THEN payload END
            FROM records WHERE position >= ? AND position < ? ORDER BY 1 LIMIT 1000"""
        while rows := self._query(sql, start, stop):
            for at, line, payload in rows:
                leaf = orjson.loads(line)
                yield at, leaf, payload and self.open(at, leaf, payload)
            start = rows[-1][0] + 1


def named_key(store: Store, latest: bool = False) -> Verifier:
    """The key that the records start from, at record 0 or a restore; or the one they lead to."""
    try:
        named = [Records(store, None).leaf(0), *(leaf for _, leaf in key_records(store))]
        return Verifier.parse([it for it in named if latest or "handover" not in it][-1]["key"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise store.tampered("record 0, or a later record of its key, names none") from None


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """Not a link, which could lead to the investigator's own files, nor a pipe or a device."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise BadInput(f"{path} is not a plain file, so it can't be evidence.")
        file = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
    except OSError as error:
        raise BadInput(
            f"{path} can't be read: {error.strerror}. Evidence is a file from "
            f"`agentctl audit export`, or a copy of a store's folder with its {DATABASE}."
        ) from None
    with file:
        yield file


def copy_store(folder: Path, store: EvidenceStore) -> int:
    """Take in a copy's signed records, head and blobs, unchecked. Returns how many are unsigned.

    SQLite opens only a copy of the copy, and reads only tables that are declared as ours are.
    """
    (scratch := store.home / "theirs").mkdir()
    try:
        with disconnected(folder):
            wal = [f"{DATABASE}-wal"] * os.path.lexists(folder / f"{DATABASE}-wal")
            for name in (DATABASE, *wal):
                with open_file(folder / name) as theirs, open(scratch / name, "wb") as ours:
                    store.check_room(3 * os.fstat(theirs.fileno()).st_size)
                    shutil.copyfileobj(theirs, ours)
        with closing(sqlite3.connect(scratch / DATABASE)) as db:
            return _copy_tables(db, store)
    except (sqlite3.Error, UnicodeError, MemoryError) as error:
        raise store.tampered(f"its {DATABASE} can't be read ({error})") from None
    finally:
        shutil.rmtree(scratch)


def _copy_tables(db: sqlite3.Connection, store: Store) -> int:
    db.executescript("PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON")
    store.check_format(db.execute("PRAGMA user_version").fetchone()[0])
    for name, sql in _COPIED.items():
        found = db.execute("SELECT sql FROM sqlite_master WHERE lower(name) = ?", (name,))
        if found.fetchall() != [(sql,)]:
            raise store.tampered(f"its table of {name} is not one that libos made")
    notes = db.execute("SELECT 1, CAST(note AS BLOB) FROM head LIMIT 1").fetchall()
    signed = 2**62
    with suppress(LookupError, ValueError, AttributeError):  # verifying says what is wrong with it
        signed = min(signed, max(1, int(notes[0][1].split(b"\n")[1])))
    blobs = "SELECT CAST(digest AS TEXT), CAST(data AS BLOB) FROM blobs NOT INDEXED"
    tables: list[tuple[str, Any]] = [
        ("head VALUES (?, ?)", notes),
        ("records VALUES (?, ?, ?, ?, ?, ?)", db.execute(_RECORDS, (signed,))),
        ("blobs VALUES (?, ?)", db.execute(blobs)),
    ]
    for into, rows in tables:
        try:
            store.write(f"INSERT INTO {into}", rows)
        except StoreError as error:
            if isinstance(error.__cause__, sqlite3.IntegrityError):
                raise error.__cause__ from None
            raise
    tail = db.execute("SELECT count(*) FROM records WHERE position >= ?", (signed,))
    return int(tail.fetchone()[0])
