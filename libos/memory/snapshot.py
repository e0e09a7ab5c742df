"""Copies a folder into the store: first a survey that reads no file, then what has changed."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from libos import limits
from libos.audit.store import Store
from libos.errors import BadInput
from libos.memory import disk, paths, statcache, tracking
from libos.memory.ignores import EXCLUDE, Ignores
from libos.memory.nodes import EMPTY, INDEXES, LIVE, Entry, Root
from libos.memory.statcache import Remembered, Stamp
from libos.memory.trees import Trees

_NOTHING = Remembered(statcache.pack({}), set(), {}, EMPTY)
_SIZE = itemgetter(1)


def snapshot(
    store: Store, folder: Path, hidden: Callable[[str, bool], bool], view: str | None = None
) -> str:
    """The tree of `folder` as it is now. Nothing is read where `hidden(path, is_folder)`.

    With a `view`, which changes whenever `hidden` would answer differently, answers are reused.
    """
    folder = Path(os.path.realpath(folder))
    cache = statcache.location(store.home, folder)
    last_view, rows = statcache.load(cache) or (None, {})
    before = {path: Remembered(*row) for path, row in rows.items()}
    try:
        with ThreadPoolExecutor(1, "libos-snapshot") as writer, disk.opened(folder, ".") as handle:
            trees, same_view = Trees(store, writer), view is not None and view == last_view
            taking = _Snapshot(store, trees, folder, hidden, before, same_view)
            survey = taking.survey(handle, ".", same_rules=True)
            indexes = trees.update(EMPTY, taking.indexes)
            seen = {INDEXES: Entry("folder", digest=indexes)} if indexes else {}
            tree = trees.commit(Root(taking.copy(survey), trees.update(EMPTY, seen)))
    except OSError as error:
        raise BadInput(f"The workspace {folder} can't be read: {error}") from error
    if taking.after != before or view != last_view:
        statcache.save(cache, (view, {path: tuple(row) for path, row in taking.after.items()}))
    return tree


class _Survey(NamedTuple):
    path: str
    stamps: dict[str, Stamp]
    ignored: set[str]
    others: "dict[str, _Survey | None]"
    """Each subfolder, and None for each live name. The rest are files and links to copy."""
    unchanged: bool


class _Snapshot:
    def __init__(
        self,
        store: Store,
        trees: Trees,
        folder: Path,
        hidden: Callable[[str, bool], bool],
        before: dict[str, Remembered],
        same_view: bool,
    ) -> None:
        self.store, self.folder, self.hidden = store, folder, hidden
        self.before, self.same_view = before, same_view
        self.after: dict[str, Remembered] = {}
        self.indexes: dict[str, Entry] = {}
        self.trees = trees
        self.ignores = Ignores(folder)
        self.home = os.path.relpath(os.path.realpath(store.root), folder)
        self.started = time.time_ns()
        self.files = self.size = 0
        self.lost = store.missing_blobs(row.table.hex() for row in before.values() if row.table)
        if self.home == ".":
            raise BadInput(f"{folder} is the store. Name another folder as the workspace.")

    def survey(self, handle: int, path: str, same_rules: bool) -> _Survey:
        prefix = "" if path == "." else f"{path}/"
        stamps = _stamps(handle)
        if ".git" in stamps:
            self.indexes |= tracking.note(self.store.home, self.folder, path, self.hidden)
            # It is always live, and all that matters to the files is its ignore rules.
            with suppress(OSError):
                rules = os.lstat(EXCLUDE, dir_fd=handle)
                stamps[".git"] = (0, rules.st_size, 0, rules.st_mtime_ns, rules.st_ctime_ns)
        before = self.before.get(path, _NOTHING)
        same = statcache.pack(stamps) == before.stamps
        known = stamps if same else statcache.unpack(before.stamps)
        same_rules = same_rules and all(
            stamps.get(name, ()) == known.get(name, ()) for name in (".git", ".gitignore")
        )
        if unchanged := same_rules and same:
            ignored = before.ignored
        else:
            match = self.ignores.match
            ignored = {name for name in stamps if match(prefix + name, S_ISDIR(stamps[name][0]))}
        # What was copied under the same view isn't hidden.
        judged = known if self.same_view else {}
        fresh = () if judged is stamps else (n for n in stamps if judged.get(n) != stamps[n])
        others: dict[str, _Survey | None] = {}
        for name in {*fresh, *ignored, *before.others.keys() & stamps.keys()}:
            mode, size = stamps[name][:2]
            shown = judged.get(name) == stamps[name] and before.others.get(name)
            if name in ignored or (not shown and self.hidden(prefix + name, S_ISDIR(mode))):
                others[name] = None
            elif S_ISDIR(mode):
                others[name] = self._descend(handle, prefix + name, same_rules)
            elif not ((S_ISREG(mode) and size <= limits.FILE_BYTES) or S_ISLNK(mode)):
                others[name] = None
        self.size += sum(map(_SIZE, stamps.values())) - sum(_SIZE(stamps[name]) for name in others)
        self.files += len(stamps)
        if self.files > limits.WORKSPACE_FILES or self.size > limits.WORKSPACE_BYTES:
            raise BadInput(
                f"{self.folder} is too large for a workspace: it has over "
                f"{limits.WORKSPACE_FILES:,} files or {limits.WORKSPACE_BYTES:,} bytes. Name a "
                "smaller folder with --workspace, or list its large folders in a .gitignore."
            )
        return _Survey(path, stamps, ignored, others, unchanged)

    def _descend(self, outer: int, path: str, same_rules: bool) -> _Survey | None:
        if path == self.home or path.count("/") + 1 >= limits.FOLDER_DEPTH:
            return None
        try:
            handle = os.open(paths.name(path), paths.FOLDER_FLAGS, dir_fd=outer)
            try:
                return self.survey(handle, path, same_rules)
            finally:
                os.close(handle)
        except OSError as error:
            if error.errno in disk.UNREADABLE:
                return None
            raise

    def copy(self, survey: _Survey) -> bytes:
        others = {name: self.copy(sub) if sub else None for name, sub in survey.others.items()}
        before = self.before.get(survey.path, _NOTHING)
        if before.table.hex() in self.lost:
            before = _NOTHING
        if survey.unchanged and before is not _NOTHING and others == before.others:
            self.after[survey.path] = before
            return before.table
        stamps = {
            name: stamp if statcache.settled(stamp, self.started) else None
            for name, stamp in survey.stamps.items()
        }
        known, earlier = self.trees.entries(before.table), statcache.unpack(before.stamps)
        entries, unread = {}, []
        for name, stamp in survey.stamps.items():
            if name in others:
                table = others[name]
                entries[name] = (
                    LIVE
                    if table is None
                    else Entry("folder", stamp[0] & 0o777, table, time=stamp[3])
                )
            elif stamp == earlier.get(name) and name not in before.others:
                entries[name] = known[name]
            else:
                unread.append(name)
        entries.update(self._read(survey, unread))
        stamps.update({name: None for name in unread if entries[name] == LIVE})
        table = self.trees.update(EMPTY, entries)
        self.after[survey.path] = Remembered(statcache.pack(stamps), survey.ignored, others, table)
        return table

    def _read(self, survey: _Survey, names: list[str]) -> dict[str, Entry]:
        entries = dict.fromkeys(names, LIVE)
        with suppress(FileNotFoundError), disk.opened(self.folder, survey.path) as handle:
            for name in names:
                mode, _, _, written, _ = survey.stamps[name]
                kind = "link" if S_ISLNK(mode) else "file"
                try:
                    data = disk.content_at(handle, name, kind)
                except OSError as error:
                    if error.errno in disk.UNREADABLE:
                        continue
                    raise
                digest = self.trees.add(data)
                entries[name] = Entry(kind, mode & 0o777, digest, len(data), time=written)
        return entries


def _stamps(handle: int) -> dict[str, Stamp]:
    """Nearly all the time of a later snapshot is spent in this loop, so it calls no helper."""
    stamps = {}
    for name in os.listdir(handle):
        try:
            it = os.lstat(name, dir_fd=handle)
        except FileNotFoundError:
            continue
        stamps[name] = (
            (mode, 0, 0, it.st_mtime_ns, 0)
            if S_ISDIR(mode := it.st_mode)
            else (mode, it.st_size, it.st_ino, it.st_mtime_ns, it.st_ctime_ns)
        )
    return stamps
