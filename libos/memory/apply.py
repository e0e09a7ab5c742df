"""The only way into the user's folder: check, journal, stage, then rename. All or nothing."""

import fcntl
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from libos.audit.store import Store
from libos.errors import BadInput, LibosError
from libos.memory import backup, disk, gitdata, paths, private, swaps
from libos.memory.backup import Content
from libos.memory.changes import Change
from libos.memory.checkout import create
from libos.memory.nodes import Entry
from libos.memory.plan import Plan
from libos.memory.removal import remove
from libos.memory.swaps import Journal

SYNCS_AT_ONCE = 8
_WRITTEN_BY_GIT = re.compile(r"\.git/(?!hooks(/|$))", re.IGNORECASE)


class Applied(NamedTuple):
    paths: list[str]
    undo: str
    label: str = ""
    undone: bool = False
    """Whether it is the undoing of that apply that was finished."""


Record = Callable[[Applied], object]
"""Called once the folder has changed. Until it returns, `recover` would report the same."""


def apply(
    store: Store, folder: Path, changes: Sequence[Change], *, label: str, record: Record = bool
) -> Applied:
    """Makes the changes that the folder doesn't have yet. `label` is for `recover` to give back."""
    home = os.path.relpath(os.path.realpath(store.root), os.path.realpath(folder))
    linked = gitdata.shared_folder(folder)
    for change in changes:
        path, refusal = change.path, ""
        if home in paths.lineage(path):
            refusal = "is inside the store"
        elif change.new and change.new.live and not change.is_folder:
            refusal = "has content that is not in the store"
        elif linked and change.old and re.fullmatch(r"\.git/worktrees/[^/]+/gitdir", path):
            refusal = "ties a worktree to its repository"
        elif change.new and change.new.kind == "link" and _WRITTEN_BY_GIT.search(path):
            refusal = "is a link among git's own files, which your git would write through"
        if refusal:
            raise BadInput(f"Nothing was applied, because {path!r} {refusal}.")
    # Files get the present time, so that build tools notice them, but keep their order.
    times = sorted({change.new.time for change in changes if change.new})
    now = dict(zip(times, range(time.time_ns() - len(times), 2**64), strict=False))
    changes = [replace(c, new=c.new and c.new._replace(time=now[c.new.time])) for c in changes]

    def content(entry: Entry) -> Iterator[bytes]:
        yield store.blob(entry.digest.hex())

    with _alone(store):
        return _report(store, _transact(store.home, folder, changes, content, label, None), record)


def undo(store: Store, folder: Path, undo: str, *, record: Record = bool) -> list[str]:
    """Puts back what an apply replaced, or raises Conflict and changes nothing."""
    with _alone(store):
        place = store.home / "undo" / undo
        if not re.fullmatch("[0-9a-f]+", undo) or not (place / "changes").exists():
            raise BadInput("There is nothing to undo: that apply was undone already, or freed.")
        applied = swaps.read(store.home, undo)
        if applied.folder != Path(os.path.realpath(folder)):
            raise BadInput(f"Nothing was undone, because that was applied to {applied.folder}.")
        journal = _transact(store.home, folder, *backup.restoring(place), applied.label, undo)
        return _report(store, journal, record).paths


def recover(store: Store, *, record: Record = bool) -> list[Applied]:
    """Finishes or takes back what a kill interrupted, and returns what it finished."""
    if not swaps.pending(store.home):
        return []
    with _alone(store):
        done = [id for id, step in swaps.pending(store.home).items() if step == "done"]
        return [_report(store, swaps.read(store.home, id), record) for id in done]


@contextmanager
def _alone(store: Store) -> Iterator[None]:
    """With the lock, whatever is pending was left by a dead process."""
    home = store.home
    try:
        with private.pinned(store), open(home / "apply.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for id, step in swaps.pending(home).items():
                journal = swaps.read(home, id)
                if step == "staging":
                    _abandon(home, journal)
                elif step == "swapping" and journal.folder.is_dir():
                    try:
                        _swap(home, journal, strict=False)
                    except BadInput:
                        continue  # it was taken back
                elif step == "done":
                    swaps.tidy(journal)
            yield
    except OSError as error:
        raise LibosError(
            f"An apply was interrupted: {error}. Mend that and run `agentctl doctor`, which "
            "finishes it or takes it back."
        ) from error


def _transact(
    home: Path,
    folder: Path,
    changes: Sequence[Change],
    content: Content,
    label: str,
    undoes: str | None,
) -> Journal:
    folder = Path(os.path.realpath(folder))
    if not folder.is_dir():
        raise BadInput(f"Nothing was changed, because the workspace {folder} no longer exists.")
    journal = None
    try:
        plan = Plan(folder, changes, lambda entry: b"".join(content(entry)))
        id = f"{time.time_ns():016x}{secrets.token_hex(4)}"
        journal = Journal(id, label, folder, plan.paths, plan.swaps, plan.chmod, undoes)
        swaps.begin(home, journal)
        with _syncing() as sync:
            written = _stage(journal, plan, content, sync)
        if not undoes:
            backup.keep(home / "undo" / id, journal, written, content)
        plan.confirm()
    except BaseException as error:
        if journal:
            _abandon(home, journal)
        raise _explained(error) from None
    swaps.advance(home, id, "staging", "swapping")
    _swap(home, journal, strict=True)
    return journal


def _swap(home: Path, journal: Journal, strict: bool) -> None:
    placed: dict[str, Entry] = {}
    try:
        swaps.forward(journal, strict, placed)
    except BaseException as error:
        swaps.backward(journal, placed)
        swaps.advance(home, journal.id, "swapping", "staging")
        _abandon(home, journal)
        raise _explained(error) from None
    swaps.advance(home, journal.id, "swapping", "done")
    swaps.tidy(journal)


def _abandon(home: Path, journal: Journal) -> None:
    swaps.tidy(journal)
    (home / "applying" / f"{journal.id}.staging").unlink(missing_ok=True)
    remove(home / "undo" / journal.id)


def _report(store: Store, journal: Journal, record: Record) -> Applied:
    home = store.home
    applied = Applied(
        journal.paths, journal.undoes or journal.id, journal.label, bool(journal.undoes)
    )
    record(applied)
    swaps.advance(home, journal.id, "done", None)
    if journal.undoes:
        (home / "applying" / f"{journal.undoes}.done").unlink(missing_ok=True)
        remove(home / "undo" / journal.undoes)
        remove(home / "undo" / journal.id)
    return applied


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, OSError):
        return BadInput(f"Nothing was changed: {error}. Check free space and permissions.")
    return error


@contextmanager
def _syncing() -> Iterator[Callable[[int], None]]:
    """Gives a way to have an open file synced by the block's end. A disk does several at once."""
    begun: deque[Future[None]] = deque()

    def finish(file: int) -> None:
        try:
            os.fsync(file)
        finally:
            os.close(file)

    def sync(file: int) -> None:
        begun.append(pool.submit(finish, os.dup(file)))
        if len(begun) > 2 * SYNCS_AT_ONCE:
            begun.popleft().result()

    with ThreadPoolExecutor(SYNCS_AT_ONCE, "libos-sync") as pool:
        yield sync
    for each in begun:
        each.result()


def _stage(
    journal: Journal, plan: Plan, content: Content, sync: Callable[[int], None]
) -> dict[str, Entry]:
    """Writes all that needs space. A new folder is staged whole, with its contents."""
    staged = {swap.path: journal.staged(number) for number, swap in enumerate(journal.swaps)}
    written: dict[str, Entry] = {}
    folders = set()
    for top, change, new in plan.create:
        entries = [*(Entry("folder", mode) for mode in change.parents), new]
        steps = list(zip(paths.lineage(change.path), entries, strict=True))
        for step, entry in steps[top.count("/") :]:
            if step not in written:
                written[step], path = entry, staged[top] + step[len(top) :]
                with disk.opened(journal.folder, paths.parent(path), step) as handle:
                    if entry.kind == "folder":
                        os.mkdir(paths.name(path), 0o700, dir_fd=handle)
                    else:
                        create(handle, paths.name(path), entry, content(entry), sync)
                if entry.kind == "folder":
                    swaps.chmod(journal.folder, path, entry.mode)
                folders.add(paths.parent(path))
    swaps.sync(journal.folder, folders)
    return written
