"""Compares changes with the real folder: what is left to do, and what the user has changed."""

import errno
import os
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from libos.audit.store import Store
from libos.errors import Conflict
from libos.memory import disk, gitdata, paths
from libos.memory.changes import Change
from libos.memory.nodes import Entry, alike


class Plan:
    """Making one writes nothing, and raises Conflict unless every change can be made."""

    def __init__(self, store: Store, folder: Path, changes: Sequence[Change]) -> None:
        self._store, self._folder = store, folder
        self._real = {change.path: disk.look(folder, change.path) for change in changes}
        self._wanted = {step for c in changes if c.new for step in paths.lineage(c.path)}
        self._conflicts: set[str] = set()
        self.unlink: set[str] = set()
        self.vacate: set[str] = set()
        """Folders to remove, unless the user has something in them."""
        self.chmod: dict[str, int] = {}
        self.create: list[tuple[str, Change, Entry]] = []
        """The first path on the way that is not a real folder, the change, and what to write."""
        for change in changes:
            if change.old and not change.new:
                self._plan_deletion(change, change.old)
        self._leaving = {(path.casefold(), self._real[path]) for path in self.unlink}
        for change in changes:
            if change.new:
                self._plan_write(change, change.new)
        self._refuse(self._conflicts)

    def confirm(self) -> None:
        """Staging takes time, and the user may have saved a file meanwhile."""
        self._refuse(
            {p for p, real in self._real.items() if not alike(disk.look(self._folder, p), real)}
        )

    def _plan_deletion(self, change: Change, old: Entry) -> None:
        path, real = change.path, self._real[change.path]
        self.vacate.update(paths.lineage(path)[len(change.parents) : -1])
        if real is None:
            return
        if (real.kind == "folder") != change.is_folder:
            if path not in self._wanted:
                self._conflicts.add(path)
        elif change.is_folder:
            self.vacate.add(path)
        elif self._holds(path, real, old):
            with disk.opened(self._folder, paths.parent(path), path) as handle:
                if not os.access(".", os.W_OK, dir_fd=handle):
                    raise paths.failure(errno.EACCES, path)
            self.unlink.add(path)
        else:
            self._conflicts.add(path)

    def _plan_write(self, change: Change, new: Entry) -> None:
        path, old, real = change.path, change.old, self._real[change.path]
        # Where names ignore case, the new name of a renamed file finds the old file.
        if (path.casefold(), real) in self._leaving:
            real = None
        if real and real.kind == "folder" and not change.is_folder and self._empties(path):
            real = None
        if real is None:
            top = next(step for step in paths.lineage(path) if step == path or self._lacks(step))
            blocked = top != path and top not in self.unlink and disk.look(self._folder, top)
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
            self.chmod[path] = mode
        else:
            self.create.append((path, change, new._replace(mode=mode)))

    def _holds(self, path: str, real: Entry, entry: Entry) -> bool:
        if real.kind != entry.kind or real.kind == "folder":
            return real.kind == entry.kind
        if entry.live and real.digest == entry.digest:
            return True
        try:
            if real.kind == "file" and gitdata.is_index(path):
                staged = gitdata.staged(disk.content(self._folder, path))
                known = None if entry.live else self._store.blob(entry.digest.hex())
                return staged == (entry.digest if known is None else gitdata.staged(known))
            if entry.live:
                return False
            return sha256(disk.content(self._folder, path, real.kind)).digest() == entry.digest
        except OSError:
            return False  # it has become special, too large or unreadable

    def _lacks(self, path: str) -> bool:
        real = disk.look(self._folder, path)
        return real is None or real.kind != "folder"

    def _empties(self, path: str) -> bool:
        """Whether the deletions leave nothing of this real folder."""
        return path in self.vacate and all(
            self._empties(f"{path}/{name}")
            if real.kind == "folder"
            else f"{path}/{name}" in self.unlink
            for name, real in disk.listing(self._folder, path).items()
        )

    def _refuse(self, conflicts: set[str]) -> None:
        if conflicts:
            names = sorted(conflicts)
            more = f" and {len(names) - 10} more" if len(names) > 10 else ""
            raise Conflict(
                f"Nothing was applied, because the folder has changed since at "
                f"{', '.join(map(repr, names[:10]))}{more}. Put those paths back as they were "
                "and apply again, or take what you need from the diff.",
                names,
            )
