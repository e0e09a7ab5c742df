"""Reads what a command left in its writable folder back into the branch. No link is followed."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from libos import limits
from libos.memory import disk, gitdata, gitindex, paths, tracking
from libos.memory.nodes import GONE, SPARED, Entry, alike, held, is_folder
from libos.memory.view import View
from libos.mounts import OPAQUE

Placed = dict[str, dict[str, tuple[int, ...] | None]]
"""For each folder that was copied there whole, the stamp of each name in it."""
_CHANGED_MEANWHILE = bytes(32)  # a fingerprint that no file has, so that `apply` refuses


class _Unfit(Exception):
    """A result that a branch can't hold."""


def stamp(found: os.stat_result) -> tuple[int, ...] | None:
    """None for a folder, whose status doesn't vouch for what it holds."""
    if stat.S_ISDIR(found.st_mode):
        return None
    return found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class Harvest:
    def __init__(
        self,
        view: View,
        hidden: Callable[[str, bool], bool],
        placed: Placed,
        indexes: Mapping[str, BinaryIO],
        marked: Mapping[str, set[bytes]],
        started: int,
        git: Path | None,
    ) -> None:
        self._view, self._hidden, self._placed = view, hidden, placed
        self._indexes, self._started, self._git = indexes, started, git
        self._marked = marked
        self._seen: dict[str, Entry] = {}
        self._spared: dict[str, Entry] = {}
        self._changes = self._bytes = 0
        self.skipped: dict[str, str] = {}

    def tree(self, upper: Path) -> str | None:
        """None if nothing but times has changed."""
        view = self._view
        with _opened(None, str(upper), paths.FOLDER_FLAGS) as handle:
            files = self._table(handle, ".", view.find("."), whole=False, blind=False)
        if not self._changes:
            return None
        view.note(self._seen)
        seen = view.trees.update(view.root.seen, self._spared)
        return view.trees.commit(view.root._replace(files=files, seen=seen))

    def _table(self, handle: int, path: str, above: Entry, whole: bool, blind: bool) -> bytes:
        """A `whole` folder lacks what was deleted. A `blind` one stands in for a hidden one."""
        view, placed = self._view, self._placed.get(path)
        found: dict[str, os.stat_result | None] = dict(disk.statuses(handle))
        whole = whole or placed is not None or OPAQUE in os.listxattr(handle)
        if whole and not blind:
            shown = map(paths.name, view.children(path, above)) if placed is None else placed
            found = dict.fromkeys(shown) | found
        if path == "." and self._git:
            if not ((link := found.get(".git")) and stat.S_ISREG(link.st_mode)):
                self.skipped[".git"] = "other checkouts share this git data"
            found[".git"] = os.lstat(self._git)
        edits: dict[str, Entry | None] = {}
        for name, status in found.items():
            if placed and status and placed.get(name) and placed[name] == stamp(status):
                continue
            child = paths.join(path, name)
            old = view.child(above, child)
            unseen = bool(old and (blind or self._hidden(child, is_folder(old))))
            changes = self._changes
            if status is None or (stat.S_ISCHR(status.st_mode) and not status.st_rdev):
                new = old if unseen else None
            else:
                try:
                    new = self._entry(handle, child, status, old, whole, unseen)
                except _Unfit as error:
                    self.skipped[child] = str(error)
                    continue
            if old is None and child in self._placed and changes == self._changes:
                continue  # it is the user who removed this live folder
            self._changes += not alike(old, new)
            if old and is_folder(old) and not is_folder(new):
                self._drop(child, old, unseen)
            retimed = old and new and old != new and (not old.live or old.digest != new.digest)
            if retimed or changes != self._changes:
                self._note(child, None if unseen and is_folder(old) and not is_folder(new) else old)
                edits[name] = new or (GONE if above.live else None)
        return view.trees.update(above.digest, edits)

    def _entry(
        self,
        outer: int,
        path: str,
        status: os.stat_result,
        old: Entry | None,
        whole: bool,
        unseen: bool,
    ) -> Entry | None:
        name, mode, time = paths.name(path), status.st_mode & 0o777, status.st_mtime_ns
        if path.count("/") >= limits.FOLDER_DEPTH or len(os.fsencode(path)) >= limits.PATH_BYTES:
            raise _Unfit("its path is too long")
        if self._changes > limits.WORKSPACE_FILES or self._bytes > limits.WORKSPACE_BYTES:
            raise _Unfit("the command wrote more than a workspace may hold")
        if stat.S_ISDIR(status.st_mode):
            folder = old if old and is_folder(old) else Entry("folder")
            name = str(self._git) if self._git and path == ".git" else name
            with _opened(outer, name, paths.FOLDER_FLAGS) as handle:
                table = self._table(handle, path, folder, whole, unseen)
            mode = folder.mode if unseen and folder is old else mode
            return folder._replace(mode=mode, digest=table, time=time)
        live = old if old and old.live and not is_folder(old) else None
        if live and unseen and live.time > self._started:
            raise _Unfit("a hidden file changed there while the command ran")
        if stat.S_ISLNK(status.st_mode):
            kind, data = "link", disk.content_at(outer, name, "link")
        elif stat.S_ISREG(status.st_mode):
            with _opened(outer, name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as handle:
                kind, file = "file", open(handle, "rb", closefd=False)  # noqa: SIM115
                if live and not unseen and live[:2] == (kind, mode) and self._same(path, file):
                    return old
                if status.st_size > limits.FILE_BYTES:
                    raise _Unfit(f"it has over {limits.FILE_BYTES:,} bytes")
                file.seek(0)
                data = file.read(status.st_size)
            if names := self._marked.get(path):
                data = gitindex.skipping(data, names.__contains__, False)[1]
        else:
            raise _Unfit("it is a socket, FIFO or device")
        if old and not unseen and self._repeats(path, old, kind, data):
            return old
        self._bytes += len(data)
        return Entry(kind, mode, self._view.trees.add(data), len(data), time=time)

    def _same(self, path: str, file: BinaryIO) -> bool:
        """Compared in pieces, since git touches packs of any size."""
        with suppress(OSError), disk.open_file(self._view.folder, path) as real:
            while (piece := real.read(limits.MIB)) == file.read(limits.MIB):
                if not piece:
                    return True
        return False

    def _repeats(self, path: str, old: Entry, kind: str, data: bytes) -> bool:
        """Whether this is a live link made again, or an index that git has only refreshed."""
        if old.kind == kind == "link" and old.live:
            return self._view.content(path, old) == data
        staged = old.kind == kind == "file" and gitdata.is_index(path) and self._staged(path, old)
        return bool(staged) and staged == gitindex.staged(data)

    def _staged(self, path: str, old: Entry) -> bytes | None:
        """What the index staged when the command started."""
        if not old.live:
            return gitindex.staged(self._view.content(path, old))
        if file := self._indexes.get(path):
            file.seek(0)
            return gitindex.staged(file.read(limits.FILE_BYTES))
        return None

    def _note(self, path: str, old: Entry | None) -> None:
        if old and old.live and not is_folder(old):
            doubt = _CHANGED_MEANWHILE if old.time > self._started else old.digest
            if staged := self._staged(path, old):
                # If the user has staged more since the snapshot, git saw the older files as edits.
                then = {digest for at, _, digest in tracking.noted(self._view) if at == path}
                staged = staged if then <= {staged} else _CHANGED_MEANWHILE
            self._seen[path] = old._replace(digest=staged or doubt)
        elif old:
            self._seen[path] = old

    def _drop(self, path: str, entry: Entry, unseen: bool) -> None:
        """Notes all that goes with a folder. What the command couldn't see, it didn't delete."""
        if unseen:
            if held(entry):
                self._spared[path] = SPARED
            return
        self._note(path, entry)
        if is_folder(entry):
            with suppress(PermissionError):
                for child, found in self._view.children(path, entry).items():
                    self._drop(child, found, self._hidden(child, is_folder(found)))


@contextmanager
def _opened(outer: int | None, name: str, flags: int) -> Iterator[int]:
    """Opens it whatever its mode, which is then put back: a hard link may be read next."""
    mode = os.lstat(name, dir_fd=outer).st_mode
    if stat.S_ISLNK(mode):
        raise paths.failure(errno.ELOOP, name)
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400
    if closed := mode & needed != needed:
        os.chmod(name, mode & 0o777 | needed, dir_fd=outer)
    handle = os.open(name, flags, dir_fd=outer)
    try:
        yield handle
    finally:
        if closed:
            os.fchmod(handle, mode & 0o777)
        os.close(handle)
