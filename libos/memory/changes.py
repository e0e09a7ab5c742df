"""What a branch has changed. No live file is read but ignore rules and git's config."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from libos import limits
from libos.audit.store import Store
from libos.memory import gitdata, paths
from libos.memory.compare import Pair, compare, own
from libos.memory.hunks import hunks
from libos.memory.ignores import Ignores
from libos.memory.nodes import LIVE, Entry, Root, alike, held, is_folder, table_of
from libos.memory.repositories import inert, only_tracks
from libos.memory.trees import Trees


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    old: Entry | None
    new: Entry | None
    ignored: bool
    parents: tuple[int, ...]
    """The modes of the folders above `path`, from the top, as far as the new tree has them."""
    brings: tuple[str, ...]
    """The new folders above `path` that no change of their own adds."""

    @property
    def kind(self) -> str:
        return "added" if self.old is None else "deleted" if self.new is None else "modified"

    @property
    def is_folder(self) -> bool:
        return is_folder(self.old or self.new)

    @property
    def git(self) -> bool:
        return gitdata.holds(self.path)


def diff(store: Store, folder: Path, base: str, tree: str) -> list[Change]:
    """The changes from any tree to any other, by path.

    A folder that comes or goes is listed only if no change beneath it implies that. A path that
    turns from a folder into a file, or back, is deleted and added.
    """
    trees, ignores = Trees(store), Ignores(store.local(folder))
    after = trees.root(tree)
    pairs = compare(trees, trees.root(base), after)
    new_folders = {
        path: ignores.covers(path, True)
        for path, (old, new) in pairs.items()
        if is_folder(new) and not is_folder(old)
    }
    changes = []
    for path, old, new, ignored in _listed(pairs, ignores.covers):
        brings = tuple(up for up in paths.lineage(path)[:-1] if new_folders.get(up) == ignored)
        changes.append(Change(path, old, new, ignored, _modes(trees, after.files, path), brings))
    return changes


def touched(store: Store, folder: Path, before: str, after: str) -> list[tuple[str, str, bool]]:
    """The paths of `diff`, each with "write" or "delete", and whether the change is `inert`."""
    trees, folder = Trees(store), store.local(folder)
    root = trees.root(after)

    @cache
    def is_live(path: str) -> bool:
        entry = own(trees, root.files, path)
        return bool(entry and entry.live)

    found = []
    for path, old, new, _ in _listed(compare(trees, trees.root(before), root), lambda *_: False):
        repository = re.match(r"(?is).*?\.git(?=/)", path)
        theirs = bool(repository and is_live(repository[0]))
        excused = inert(store, path, old, new, theirs) or only_tracks(store, folder, path, old, new)
        found.append((path, "write" if new else "delete", excused))
    return found


def _listed(
    pairs: dict[str, Pair], ignores: Callable[[str, bool], bool]
) -> list[tuple[str, Entry | None, Entry | None, bool]]:
    listed = []
    implied: set[tuple[str, bool]] = set()
    for path in sorted(pairs, reverse=True):  # so that a folder comes after all that it holds
        for old, new in _sides(*pairs[path]):
            ignored = ignores(path, is_folder(old or new))
            if not (is_folder(old or new) and (path, ignored) in implied) or (old and new):
                listed.append((path, old, new, ignored))
            implied.add((paths.parent(path), ignored))
    return listed[::-1]


def without(store: Store, tree: str, changes: Iterable[Change]) -> str:
    """The base for the next `diff`, once `tree` has been applied except for `changes`."""
    trees = Trees(store)
    files, seen = trees.root(tree)
    unseen: dict[str, None] = {}
    for change in sorted(changes, key=lambda change: change.old is not None):
        old = change.old
        if old and old.live and old.kind != "folder":
            old, unseen[change.path] = LIVE, None
        files = _replace(trees, files, paths.lineage(change.path), old, change.brings)
    return trees.commit(Root(files, trees.update(seen, unseen)))


def patch(store: Store, change: Change) -> str:
    """The change as a unified diff, with a note in brackets for what that can't show."""
    old, new = change.old, change.new
    name = change.path if change.path.isprintable() else ascii(os.fsencode(change.path))[1:]
    lines = [f"--- a/{name}" if old else "--- /dev/null"]
    lines.append(f"+++ b/{name}" if new else "+++ /dev/null")
    if old and new and (old.kind, old.mode) != (new.kind, new.mode):
        lines.append(f"[{old.kind} {old.mode:03o} becomes {new.kind} {new.mode:03o}]")
    elif (entry := old or new) and entry.kind != "file":
        lines.append(f"[{entry.kind} {change.kind}]")
    if not change.is_folder:
        for side, entry in (("old", old), ("new", new)):
            if entry and entry.live:
                lines.append(f"[the {side} content is not in the store, so it is not shown]")
        lines += _hunks(store, held(old), held(new))
    return "\n".join(lines) + "\n"


def _hunks(store: Store, old: Entry | None, new: Entry | None) -> list[str]:
    if old and new and old.digest == new.digest:
        return []
    if any(entry and entry.size > limits.PATCH_BYTES for entry in (old, new)):
        return [f"[too large to show: over {limits.PATCH_BYTES:,} bytes]"]
    sides = []
    for entry in (old, new):
        data = store.blob(entry.digest.hex()) if entry else b""
        if b"\0" in data:
            return ["[binary files differ]"]
        sides.append(data.decode(errors="backslashreplace"))
    return hunks(*sides)


def _sides(old: Entry | None, new: Entry | None) -> list[tuple[Entry | None, Entry | None]]:
    """The changes that lead from `old` to `new`, last first."""
    if old and new and is_folder(old) != is_folder(new):
        return [(None, new), (old, None)]
    return [] if alike(old, new) else [(old, new)]


def _modes(trees: Trees, table: bytes, path: str) -> tuple[int, ...]:
    modes = []
    for name in paths.split(path)[:-1]:
        entry = trees.get(table, name)
        if entry is None or entry.kind != "folder":
            break
        modes.append(entry.mode)
        table = entry.digest
    return tuple(modes)


def _replace(
    trees: Trees, table: bytes, steps: list[str], entry: Entry | None, unmade: tuple[str, ...]
) -> bytes:
    """Sets the last of `steps`, and drops the `unmade` folders that this leaves empty."""
    name = paths.name(steps[0])
    if len(steps) > 1:
        above = trees.get(table, name)
        inner = _replace(trees, table_of(above), steps[1:], entry, unmade)
        above = above if above and is_folder(above) else Entry("folder", 0o755)
        entry = above._replace(digest=inner) if inner or steps[0] not in unmade else None
    return trees.update(table, {name: entry})
