"""Backups, which hold no secret and so can't sign, and going on from one under a new name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from libos.audit.evidence import named_key
from libos.audit.keys import KEY_FILE, NEXT_FILE, Key, despite_rotation, settle, sync_path
from libos.audit.log import Log
from libos.audit.merkle import Frontier
from libos.audit.records import NO_SEAL, Leaf, Records
from libos.audit.store import DATABASE, Place, Store
from libos.audit.verify import Progress, Verified
from libos.errors import BadInput, StoreError
from libos.kernel import index
from libos.kernel.state import OVER, fold_state
from libos.kernel.verification import verify
from libos.memory.objects import value_of, words_of
from libos.memory.objects_audit import found_at

TABLES = {"records": "position", "head": "one", "blobs": "digest", "processes": "first"}
TABLES |= {"requests": "id", "objects": "position", "types": "digest", "stains": ""}
"""With the first column of each, if that is its key. `tallies` and `leases` make themselves."""


def copy_tables(source: Store, target: Store) -> None:
    """Inside a transaction of each. The target is empty, and either may be of either kind."""
    for table in TABLES:
        for rows in _pages(source, table):
            target.write(f"INSERT INTO {table} VALUES (?{', ?' * (len(rows[0]) - 1)})", rows)
    records = Records(source, None)
    for position, *_ in (row for rows in _pages(source, "objects") for row in rows):
        if not (found := found_at(records, position)).deleted:
            target.add_words(words_of(found, value_of(records, found)))


def _pages(store: Store, table: str, columns: str = "*") -> Iterator[list[Any]]:
    key = TABLES[table]
    order = f"ORDER BY {key} LIMIT 32" if key else ""  # a row can be large
    rows = store.query(f"SELECT {columns} FROM {table} {order}")
    while rows:
        yield rows
        sql = f"SELECT {columns} FROM {table} WHERE {key} > ? {order}"
        rows = store.query(sql, rows[-1][:1]) if key else []


def back_up(place: Place, folder: Path, progress: Progress = lambda *_: None) -> Verified:
    """Others go on writing meanwhile. The folder appears whole and verified, or not at all."""
    if os.path.lexists(folder) or not folder.parent.is_dir():
        raise BadInput(f"A backup can't be made at {folder}. Name a new folder in one that exists.")
    with TemporaryDirectory(prefix=f"{folder.name}.partial-", dir=folder.parent) as scratch:
        draft = Place(Path(scratch, "store"))
        with closing(place.open()) as source, closing(draft.open()) as copy:
            key, note = despite_rotation(source, lambda: _copy_signed(source, copy))
        verified = verify(draft, key, note, None, progress)
        (draft.home / "lock").unlink()
        sync_path(draft.home / DATABASE)
        sync_path(draft.home)
        draft.home.rename(folder)
    sync_path(folder.parent)
    return verified


def _copy_signed(source: Store, copy: Store) -> tuple[str, str]:
    """Returns the public key and the head."""
    with source.transaction(write=False), copy.transaction(write=True):
        log = Log(source)
        source.sync()  # no head may leave before its records are durable
        note = log.key.signer.sign_head(log.tree.size, log.tree.root())
        copy_tables(source, copy)
        copy.write("UPDATE head SET note = ?", [[note.encode()]])
    return str(log.key.signer.verifier), note


def restore(place: Place, backup: Path, now: int, **how: Any) -> tuple[Verified, list[str]]:
    """Into a place with no records, all or nothing. `how` and the result are `take_over`'s."""
    if not (backup / DATABASE).is_file():
        raise BadInput(f"{backup} has no {DATABASE}. Name a folder from `agentctl audit backup`.")
    with closing(place.open()) as target:
        _check_empty(target)
        for left in target.home.glob("restoring-*"):
            shutil.rmtree(left)
        with TemporaryDirectory(prefix="restoring-", dir=target.home) as scratch:
            draft = Place(Path(scratch))
            for path in (backup / DATABASE, *backup.glob(f"{DATABASE}-wal")):
                shutil.copyfile(path, draft.home / path.name)
            try:
                result = take_over(draft, now, **how)
            except StoreError as error:
                raise type(error)(str(error).replace(scratch, str(backup))) from None
            with closing(draft.open()) as source, source.transaction(write=False):
                with target.transaction(write=True):
                    _check_empty(target)
                    copy_tables(source, target)
                    Key.load(source).save(target.home / NEXT_FILE)
                with target.transaction(write=True):
                    settle(target)
    return result


def _check_empty(store: Store) -> None:
    if store.query("SELECT 1 FROM records LIMIT 1"):
        raise BadInput(
            f"There is a store at {store.place} already, and restoring replaces nothing. "
            "Point LIBOS_HOME or LIBOS_DATABASE_URL at a new place."
        )


def take_over(
    place: Place,
    now: int,
    key: str | None = None,
    head: str | None = None,
    outside: Any = None,
    trust_unsigned: bool = False,
    progress: Progress = lambda *_: None,
) -> tuple[Verified, list[str]]:
    """Verify a store that may be out of date, and let it go on under a new name and key.

    Returns what was verified, with the new key, and the processes that are now held.
    """
    with closing(place.open()) as store:
        key = str(named_key(store)) if key is None else key
        verified = verify(place, key, head, None, progress, restoring=True)
        old = None
        with suppress(StoreError):
            old = Key.load(store)
        old = old if old and old.has(verified.key) else None
        unchecked = 0 if old else verified.records - verified.signed
        if unchecked and not trust_unsigned:
            raise BadInput(
                f"The last {unchecked} records are not signed, and only the old key can check "
                f"them. Put it at {store.home / KEY_FILE}, or give --trust-unsigned."
            )
        with store.taking_over():
            log = _Resealed(store, Key.make(outside=outside), old)
            if log.tree.size != verified.records:
                raise BadInput(f"The store at {place} is being written. Stop all that use it.")
            new = str(log.key.signer.verifier)
            leaf = {"kind": "key", "time": now, "key": new, "was": verified.key, "restored": 1}
            log.append(leaf | ({"unchecked": unchecked} if unchecked else {}), None, None)
            held = _hold(log, verified.records, now)
            log.flush(sign=True)
            store.write("DELETE FROM tallies", [()])
            log.key.save(store.home / NEXT_FILE)
        with store.transaction(write=True):
            settle(store)
    return replace(verified, key=new), held


class _Resealed(Log):
    """No earlier secret is needed to read it, and none can write to it."""

    def __init__(self, store: Store, key: Key, old: Key | None) -> None:
        self.store, self.key, self._rows = store, key, []
        self.tree, self._seal, self.signed, before = Frontier(), NO_SEAL, 0, NO_SEAL
        for rows in _pages(store, "records", "position, CAST(leaf AS BLOB), mac"):
            seals = []
            for position, line, seal in rows:
                if old and seal != old.seal(position, before, line):
                    raise store.tampered(f"record {position} was not written with its key")
                self.tree.append(line)
                self._seal, before = key.seal(position, self._seal, line), seal
                seals.append((self._seal, position))
            store.write("UPDATE records SET mac = ? WHERE position = ?", seals)


def _hold(log: Log, size: int, now: int) -> list[str]:
    """Give each unfinished process a `restore` record. Resuming the top one frees its tree."""
    store, held = log.store, dict[str, None]()

    def chain(pid: str) -> list[tuple[int, Leaf]]:
        return log.chain(index.rows(store, log.tree.size, "pid = ?", pid)[0].last)

    index.advance(store, index.tail(store, size))
    for row in index.listed(store, f"state NOT IN {OVER}"):
        state = fold_state(log, chain, row.pid)
        leaf: Leaf = {"kind": "restore", "pid": row.pid, "seq": state.seq + 1, "time": now}
        leaf["as"] = "tree" if state.parent in held else "restore"
        leaf |= {"root": state.root} if state.root != row.pid else {}
        state.fold(log.append(leaf, None, state.last), leaf)
        index.update(store, [state])
        held[row.pid] = None
    return [*held]
