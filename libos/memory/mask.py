"""The whiteouts that take from an overlay all that its command may not see.

The *veil* lies on the branch's layers and hides stored entries. The *mask* lies between those
and the real folder, and lets through only what is live and not hidden.
"""

import os
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR
from typing import Any

from libos import limits
from libos.memory import disk, gitdata, paths, statcache
from libos.memory.checkout import Step
from libos.memory.nodes import EMPTY, LIVE, Entry, held, is_folder, table_of
from libos.memory.trees import Trees

Hidden = Callable[[str, bool], bool]
Withholds = Callable[[str], bool]
"""Whether a folder is hidden all the same. Unlike those of `Hidden`, its answers are not kept."""
Marks = dict[str, Any]
"""By name: "hidden", "live", or the marks of a folder that is live, holds git's objects or has
marks beneath it."""

WORTH_SAVING = 200  # names judged in one scan


def mark(trees: Trees, hidden: Hidden, path: str, old: bytes, new: bytes, known: Marks) -> Marks:
    """The marks of the table `new`, given those of `old`."""
    marks = dict(known)
    for name, before, after in trees.differences(old, new):
        child, inner = paths.join(path, name), marks.pop(name, {})
        if after == LIVE:
            marks[name] = "live"
        elif held(after) and hidden(child, is_folder(after)):
            marks[name] = "hidden"
        elif after and is_folder(after):
            table, inner = (table_of(before), inner) if isinstance(inner, dict) else (EMPTY, {})
            inner = mark(trees, hidden, child, table, after.digest, inner)
            if inner or after.live or gitdata.owner_of_objects(child):
                marks[name] = inner
    return marks


def veil(trees: Trees, path: str, table: bytes, marks: Marks, withholds: Withholds) -> list[Step]:
    steps: list[Step] = []
    for name, inner in sorted(marks.items()):
        if inner == "live":
            continue
        child = paths.join(path, name)
        if inner == "hidden" or withholds(child):
            steps.append((child, None))
        elif (entry := trees.get(table, name)) and (
            beneath := veil(trees, child, entry.digest, inner, withholds)
        ):
            steps += [(child, Entry("folder", entry.mode, time=entry.time)), *beneath]
    return steps


class Mask:
    """Takes one `lstat` per real folder that shows through, and lists those that have changed."""

    def __init__(
        self,
        trees: Trees,
        folder: Path,
        shared: Path | None,
        hidden: Hidden,
        withholds: Withholds,
        cache: Path,
    ) -> None:
        self._withholds = withholds
        self._trees, self._folder, self._shared, self._hidden = trees, folder, shared, hidden
        self._cache, self._known = cache, _remembered(cache)
        self._started, self._judged = time.time_ns(), 0
        self._used: list[Any] = []
        self.hid: list[str] = []
        self.indexes: list[str] = []

    def steps(self, table: bytes, marks: Marks) -> list[Step] | None:
        """None if nothing shows through, so that the real folder is no layer at all."""
        if len(self._known) > limits.CACHED_FOLDERS:
            self._known.clear()
        with disk.opened(self._folder, ".") as self._top:
            steps = self._scan((".", table, False), marks) if marks else None
        if self._judged > WORTH_SAVING:
            statcache.save(self._cache, dict(self._used))
        return steps[1:] if steps else steps

    def _scan(self, key: tuple[str, bytes, bool], marks: Marks) -> list[Step] | None:
        path, _, live = key
        if self._withholds(path):
            self.hid.append(path)
            return None
        try:
            in_shared = self._shared and f"{path}/".startswith(".git/")
            found = os.lstat(f"{self._shared}{path[4:]}" if in_shared else path, dir_fd=self._top)
            stamp = (found.st_mode, 0, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)
            row = self._known.get(key)
            if row is None or row[0] != stamp:
                if not S_ISDIR(found.st_mode) or path.count("/") >= limits.FOLDER_DEPTH:
                    return None
                settled = statcache.settled(stamp, self._started)
                row = self._known[key] = (stamp if settled else None, *self._list(key, marks))
        except OSError as error:
            if error.errno not in disk.UNREADABLE:
                raise
            self.hid += [path] * (live and error.errno not in disk.ABSENT)
            return None
        self._used.append((key, row))
        _, covered, hid, indexes, folders, shows = row
        if live and not (covered or indexes or folders):
            return []
        self.hid += hid
        self.indexes += indexes
        steps: list[Step] = [(child, None) for child in covered]
        for name, inner in folders:
            beneath = self._scan(inner, marks[name] if inner[1] else {})
            shows = shows or beneath is not None
            steps += [(inner[0], None)] if beneath is None else beneath
        if not (shows or live):
            return None
        return steps and [(path, Entry("folder", stamp[0] & 0o777, time=stamp[3])), *steps]

    def _list(self, key: tuple[str, bytes, bool], marks: Marks) -> tuple[Any, ...]:
        """Paths to cover, those of them that are hidden, git's indexes, folders to scan, and
        whether any file shows through."""
        path, table, live = key
        covered, hid, indexes, folders, shows = [], [], [], [], False
        entries = self._trees.entries(table)
        with disk.opened(self._folder, path) as handle:
            for real in sorted(os.scandir(handle), key=lambda real: real.name):
                name, child = real.name, paths.join(path, real.name)
                entry = entries.get(name, LIVE if live else None)
                is_dir = real.is_dir(follow_symlinks=False) or (child == ".git" and self._shared)
                if entry == LIVE:
                    self._judged += 1
                    plain = is_dir or real.is_symlink() or real.is_file(follow_symlinks=False)
                    if not plain or self._hidden(child, bool(is_dir)):
                        covered.append(child)
                        hid.append(child)
                    elif is_dir:
                        folders.append((name, (child, EMPTY, True)))
                    else:
                        shows = True
                        indexes += [child] * gitdata.is_index(child)
                elif entry and is_dir and isinstance(marks.get(name), dict):
                    folders.append((name, (child, entry.digest, entry.live)))
                elif not held(entry) or is_folder(entry):  # a stored file covers for itself
                    covered.append(child)
        return covered, hid, indexes, folders, shows


@lru_cache(maxsize=8)
def _remembered(cache: Path) -> dict[Any, Any]:
    return statcache.load(cache) or {}
