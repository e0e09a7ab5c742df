"""Compares changes with the real folder: what is left to do, and what the user has changed."""

import errno
import os
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from libos.errors import Conflict
from libos.memory import disk, gitdata, gitindex, paths, swaps
from libos.memory.changes import Change
from libos.memory.nodes import Entry, alike


class Plan:
    """Making one writes nothing, and raises Conflict unless every change can be made."""

    def __init__(
        self, folder: Path, changes: Sequence[Change], content: Callable[[Entry], bytes]
    ) -> None:
        self._folder, self._content = folder, content
        self._real = {change.path: disk.look(folder, change.path) for change in changes}
        self._wanted = {step for c in changes if c.new for step in paths.lineage(c.path)}
        self._conflicts: set[str] = set()
        self._unlink: set[str] = set()
        self._vacate: set[str] = set()
        """Folders to remove, unless the user has something in them."""
        self.chmod: dict[str, tuple[int, int]] = {}
        self.create: list[tuple[str, Change, Entry]] = []
        """The first path on the way that is not a real folder, the change, and what to write."""
        for change in changes:
            if change.old and not change.new:
                self._plan_deletion(change, change.old)
        self._leaving = {(path.casefold(), self._real[path]) for path in self._unlink}
        # Where names ignore case, a folder that is renamed that way is still needed.
        needed = {paths.parent(path).casefold() for path in self._wanted}
        for path in sorted(self._vacate, reverse=True):
            if path.casefold() not in needed and not self._lacks(path):
                inside = {f"{path}/{name}" for name in disk.listing(folder, path)}
                self._unlink |= {path} if inside <= self._unlink else set()
        for change in changes:
            if change.new:
                self._plan_write(change, change.new)
        self._refuse(self._conflicts)
        written = {change.path for _, change, _ in self.create}
        self.paths = sorted(written | self.chmod.keys() | (self._unlink & self._real.keys()))
        self.swaps = self._swaps()

    def _swaps(self) -> list[swaps.Swap]:
        """Deletions come first. A folder that goes with all that it holds is one swap."""
        tops = {top for top, _, _ in self.create}
        replaced = self._unlink | {change.path for _, change, _ in self.create if change.old}
        gone = {path for path in self._unlink - tops if paths.parent(path) not in self._unlink}
        found = []
        for path in (*sorted(gone), *sorted(tops)):
            real = disk.look(self._folder, path) if path in replaced else None
            before = swaps.state(self._folder, path, real)
            self._refuse(before.keys() - replaced)
            found.append(swaps.Swap(path, before, path in tops))
        return found

    def confirm(self) -> None:
        """Staging takes time, and the user may have saved a file meanwhile."""
        self._refuse(
            {p for p, real in self._real.items() if not alike(disk.look(self._folder, p), real)}
        )

    def _plan_deletion(self, change: Change, old: Entry) -> None:
        path, real = change.path, self._real[change.path]
        self._vacate.update(paths.lineage(path)[len(change.parents) : -1])
        if real is None:
            return
        if (real.kind == "folder") != change.is_folder:
            if path not in self._wanted:
                self._conflicts.add(path)
        elif change.is_folder:
            self._vacate.add(path)
        elif self._holds(path, real, old):
            with disk.opened(self._folder, paths.parent(path), path) as handle:
                if not os.access(".", os.W_OK, dir_fd=handle):
                    raise paths.failure(errno.EACCES, path)
            self._unlink.add(path)
        else:
            self._conflicts.add(path)

    def _plan_write(self, change: Change, new: Entry) -> None:
        path, old, real = change.path, change.old, self._real[change.path]
        # Where names ignore case, the new name of a renamed file finds the old file.
        if (path.casefold(), real) in self._leaving:
            real = None
        if path in self._unlink:
            real = None
        if real is None:
            top = next(step for step in paths.lineage(path) if step == path or self._lacks(step))
            blocked = top != path and top not in self._unlink and disk.look(self._folder, top)
            if old or blocked:
                self._conflicts.add(top if blocked else path)
            self.create.append((top, change, new))
            return
        # The user's chmod stands, unless the branch has one of its own.
        mode = new.mode if old and (old.kind, old.mode) != (new.kind, new.mode) else real.mode
        if mode == real.mode and self._holds(path, real, new):
            return
        if not old or not self._holds(path, real, old) or real.mode not in (old.mode, mode):
            self._conflicts.add(path)
        elif change.is_folder:
            self.chmod[path] = real.mode, mode
        else:
            self.create.append((path, change, new._replace(mode=mode)))

    def _holds(self, path: str, real: Entry, entry: Entry) -> bool:
        if real.kind != entry.kind or real.kind == "folder":
            return real.kind == entry.kind
        if entry.live and real.digest == entry.digest:
            return True
        try:
            if real.kind == "file" and gitdata.is_index(path):
                staged = gitindex.staged(disk.content(self._folder, path))
                return staged == (
                    entry.digest if entry.live else gitindex.staged(self._content(entry))
                )
            if entry.live:
                return False
            return sha256(disk.content(self._folder, path, real.kind)).digest() == entry.digest
        except OSError:
            return False  # it has become special, too large or unreadable

    def _lacks(self, path: str) -> bool:
        real = disk.look(self._folder, path)
        return real is None or real.kind != "folder"

    def _refuse(self, conflicts: set[str]) -> None:
        if names := sorted(conflicts):
            raise Conflict(
                f"Nothing was changed, because the folder has changed since at {paths.some(names)}."
                " Put those paths back as they were and try again, or take what you need from "
                "the diff.",
                names,
            )
