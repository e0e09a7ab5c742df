"""Moving a SQLite store into PostgreSQL under its own name and key, so with one history only.

The commit of a `moved` record to SQLite decides it. Until then that is the store. From then on it
takes no record, and whoever opens the target first finishes the copy if a kill has cut that short.
"""

import time
from contextlib import ExitStack, closing
from typing import Any

from libos.audit.keys import KEY_FILE, settle, sync_path, write_durably
from libos.audit.log import Log, moved_to
from libos.audit.store import MOVING, Place, Store
from libos.audit.verify import Progress, Verified
from libos.errors import BadInput, StoreError
from libos.kernel import erasing, index
from libos.kernel.backups import copy_tables
from libos.kernel.owners import Owners
from libos.kernel.questions import catalog
from libos.kernel.verification import verify
from libos.memory import gc, swaps

_FILES = (KEY_FILE, "undo", "stat-cache", "layers", "webhook-*")


def move(place: Place, progress: Progress = lambda *_: None) -> Verified:
    """From the place's folder to its URL."""
    if not (old := Place(place.home)).exists():
        raise BadInput(f"There is no SQLite store at {old} to move. Check LIBOS_HOME.")
    with closing(old.open()) as source, closing(place.open()) as target:
        if not moved_to(source):
            _check_empty(target)
            verify(old, None, None, None, progress)
            with ExitStack() as alone:  # no `apply` begins, and no `gc`
                gc.wait_for_pins(alone, source)
                write_durably(target.home / MOVING, b"")
                _carry(source, target, begins=True)
        finish(target)
        if not _has_it(target, source):
            raise BadInput(
                f"The store at {old} has moved already, and {place} does not have it. Give the URL "
                "that it went to. If that is lost: unset LIBOS_DATABASE_URL, and run "
                "`agentctl audit restore --in-place`."
            )
    return verify(place, None, None, None, progress)


def finish(target: Store) -> None:
    if (old := Place(target.root)).exists() and (target.home / MOVING).exists():
        with closing(old.open()) as source:
            _carry(source, target, begins=False)


def _carry(source: Store, target: Any, begins: bool) -> None:
    with target.transaction(write=True):
        target.query("SELECT set_config('idle_in_transaction_session_timeout', '0', true)")
        with source.transaction(write=True):
            if begins and not moved_to(source):
                _hand_over(source, target.id)
            if moved_to(source) != target.id:
                return
            if not _has_it(target, source):
                _check_empty(target)
                copy_tables(source, target)
                target.query("SELECT 1")  # so that whatever the server refuses is refused by now
        source.sync()
        try:
            for path in [path for name in _FILES for path in source.home.glob(name)]:
                path.rename(target.home / path.name)
            for folder in (target.home, target.home.parent, source.home):
                sync_path(folder)
        except OSError as error:
            raise StoreError(f"The move is unfinished: {error}. Mend that and retry.") from error
    catalog.forget(source.home)
    (target.home / MOVING).unlink(missing_ok=True)


def _hand_over(source: Store, id: str) -> None:
    owners = Owners(source.home)
    for row in index.listed(source, "owner IS NOT NULL"):
        if owners.alive(row.owner):
            raise BadInput(f"Nothing was moved, as process {row.pid} is running. Stop it first.")
    for note in erasing.unfinished(source.home):
        raise BadInput(f"Nothing was moved. {note} Run that without LIBOS_DATABASE_URL.")
    if swaps.pending(source.home):
        raise BadInput(
            "Nothing was moved, as an `apply` is half done. `agentctl doctor` finishes it. Run "
            "that without LIBOS_DATABASE_URL."
        )
    settle(source)
    log = Log(source)
    index.advance(source, index.tail(source, log.tree.size))
    log.append({"kind": "moved", "time": time.time_ns() // 1_000_000, "to": id}, None, None)
    log.flush(sign=True)


def _has_it(target: Store, source: Store) -> bool:
    [last] = source.query("SELECT position, leaf FROM records ORDER BY position DESC LIMIT 1")
    return target.query("SELECT position, leaf FROM records WHERE position = ?", last[:1]) == [last]


def _check_empty(target: Store) -> None:
    if target.query("SELECT 1 FROM records LIMIT 1"):
        raise BadInput(
            f"There is a store at {target.place} already, and moving replaces nothing. Name "
            "another database, or add ?store=NAME to the URL."
        )
