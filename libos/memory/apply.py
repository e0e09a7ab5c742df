"""The only code that writes to the user's folder: check, stage, then rename."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from libos.audit.store import Store
from libos.errors import BadInput
from libos.memory import disk, paths
from libos.memory.changes import Change
from libos.memory.nodes import Entry
from libos.memory.plan import Plan

# A folder left behind loses nothing, whereas stopping would leave the changes half made.
_FOLDER_STAYS = (errno.ENOTEMPTY, errno.EACCES, errno.EPERM, errno.EBUSY, *disk.ABSENT)


def apply(store: Store, folder: Path, changes: Sequence[Change]) -> list[str]:
    """Makes the changes that the folder doesn't have yet, and returns their paths."""
    home = os.path.relpath(os.path.realpath(store.home), os.path.realpath(folder))
    for change in changes:
        if home in paths.lineage(change.path):
            raise BadInput(f"Nothing was applied, because {change.path!r} is inside the store.")
    if not os.path.isdir(folder):
        raise BadInput(f"Nothing was applied, because the workspace {folder} no longer exists.")
    with open(store.home / "apply.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # What a killed apply had staged.
        for path in {step for c in changes if c.new for step in paths.lineage(c.path)}:
            _unstage(folder, path)
        plan = Plan(store, folder, changes)
        tops = sorted({top for top, _, _ in plan.create})
        try:
            _stage(store, folder, plan)
            plan.confirm()
            removed = _commit(folder, plan, tops)
        except BaseException:
            for top in tops:
                _unstage(folder, top)
            raise
    written = {change.path for _, change, _ in plan.create}
    removed &= {change.path for change in changes}
    return sorted(written | removed | plan.unlink | plan.chmod.keys())


def _staged(path: str) -> str:
    """Beside its destination, so on the same file system, and the same name on every attempt."""
    return paths.join(paths.parent(path), f".libos-{sha256(os.fsencode(path)).hexdigest()[:32]}")


def _stage(store: Store, folder: Path, plan: Plan) -> None:
    """Writes all that needs space. A new folder is staged whole, with its contents."""
    made: set[str] = set()
    for top, change, new in plan.create:
        entries = [*(Entry("folder", mode) for mode in change.parents), new]
        steps = list(zip(paths.lineage(change.path), entries, strict=True))
        for step, entry in steps[top.count("/") :]:
            path = _staged(top) + step[len(top) :]
            if path not in made:
                with disk.opened(folder, paths.parent(path), step) as handle:
                    _create(store, handle, paths.name(path), entry)
                if entry.kind == "folder":
                    _chmod(folder, path, entry.mode)
                    made.add(path)
    _sync(folder, made)


def _create(store: Store, handle: int, name: str, entry: Entry) -> None:
    if entry.kind == "folder":
        os.mkdir(name, 0o700, dir_fd=handle)
    elif entry.kind == "link":
        os.symlink(store.blob(entry.digest.hex()), os.fsencode(name), dir_fd=handle)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, 0o600, dir_fd=handle), "wb") as file:
            file.write(store.blob(entry.digest.hex()))
            file.flush()
            os.fchmod(file.fileno(), entry.mode)
            os.fsync(file.fileno())


def _commit(folder: Path, plan: Plan, tops: list[str]) -> set[str]:
    """Returns the folders that it removed."""
    for path in plan.unlink:
        with disk.opened(folder, paths.parent(path), path) as handle:
            os.unlink(paths.name(path), dir_fd=handle)
    removed = set()
    for path in sorted(plan.vacate, reverse=True):
        try:
            with disk.opened(folder, paths.parent(path), path) as handle:
                os.rmdir(paths.name(path), dir_fd=handle)
            removed.add(path)
        except OSError as error:
            if error.errno not in _FOLDER_STAYS:
                raise
    for path in tops:
        with disk.opened(folder, paths.parent(path), path) as handle:
            staged = paths.name(_staged(path))
            os.rename(staged, paths.name(path), src_dir_fd=handle, dst_dir_fd=handle)
    for path, mode in plan.chmod.items():
        _chmod(folder, path, mode)
    _sync(folder, {paths.parent(path) for path in (*plan.unlink, *removed, *tops)} - removed)
    return removed


def _chmod(folder: Path, path: str, mode: int) -> None:
    """A folder stays open to its owner, and keeps the group bit that it inherited."""
    with disk.opened(folder, path) as handle:
        os.fchmod(handle, mode | stat.S_IRWXU | os.fstat(handle).st_mode & stat.S_ISGID)


def _sync(folder: Path, folders: set[str]) -> None:
    for path in folders:
        with disk.opened(folder, path) as handle:
            os.fsync(handle)


def _unstage(folder: Path, path: str) -> None:
    staged = _staged(path)
    if found := disk.look(folder, staged):
        with suppress(FileNotFoundError), disk.opened(folder, paths.parent(path)) as handle:
            if found.kind == "folder":
                shutil.rmtree(paths.name(staged), dir_fd=handle)
            else:
                os.unlink(paths.name(staged), dir_fd=handle)
