"""What a branch has changed. Only trees and ignore rules are read, never a live file."""

import difflib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from libos import limits
from libos.audit.store import Store
from libos.memory import nodes, paths
from libos.memory.ignores import Ignores
from libos.memory.nodes import EMPTY, LIVE, Entry, Root
from libos.memory.trees import Trees

PATCH_BYTES = 1 * limits.MIB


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
        return _is_folder(self.old or self.new)


def diff(store: Store, folder: Path, base: str, tree: str) -> list[Change]:
    """The changes from `base` to `tree`, by path.

    A folder that comes or goes is listed only if no change beneath it implies that. A path that
    turns from a folder into a file, or back, is deleted and added.
    """
    trees, ignores = Trees(store), Ignores(folder)
    before, after = trees.root(base), trees.root(tree)
    pairs = {path: (old, new) for path, old, new in _pairs(trees, before.files, after.files)}
    for path, earlier, seen in trees.differences(before.seen, after.seen):
        if earlier is None:
            pairs[path] = (seen, pairs.get(path, (None, None))[1])
    new_folders = {
        path: ignores.covers(path, True)
        for path, (old, new) in pairs.items()
        if _is_folder(new) and not _is_folder(old)
    }
    changes: list[Change] = []
    implied: set[tuple[str, bool]] = set()
    for path in sorted(pairs, reverse=True):  # so that a folder comes after all that it holds
        if not 0 < len(paths.split(path)) <= 2 * paths.FOLDER_DEPTH:
            raise nodes.malformed()
        for old, new in _sides(*pairs[path]):
            is_folder = _is_folder(old or new)
            ignored = ignores.covers(path, is_folder)
            if not (is_folder and (path, ignored) in implied) or (old and new):
                above = paths.lineage(path)[:-1]
                brings = tuple(step for step in above if new_folders.get(step) == ignored)
                modes = _modes(trees, after.files, path)
                changes.append(Change(path, old, new, ignored, modes, brings))
            implied.add((paths.parent(path), ignored))
    return changes[::-1]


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
        if old and old.live:
            lines.append("[the old content is not in the store, so it is not shown]")
        lines += _hunks(store, None if old and old.live else old, new)
    return "\n".join(lines) + "\n"


def _hunks(store: Store, old: Entry | None, new: Entry | None) -> list[str]:
    if old and new and old.digest == new.digest:
        return []
    if any(entry and entry.size > PATCH_BYTES for entry in (old, new)):
        return [f"[too large to show: over {PATCH_BYTES:,} bytes]"]
    sides = []
    for entry in (old, new):
        data = store.blob(entry.digest.hex()) if entry else b""
        if b"\0" in data:
            return ["[binary files differ]"]
        *lines, last = data.decode(errors="backslashreplace").split("\n")
        sides.append([*lines, f"{last}\n\\ No newline at end of file"] if last else lines)
    return list(difflib.unified_diff(sides[0], sides[1], lineterm=""))[2:]


def _pairs(
    trees: Trees, before: bytes, after: bytes
) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    stack, count = [(".", before, after)], 0
    while stack:
        path, before, after = stack.pop()
        for name, old, new in trees.differences(before, after):
            if (count := count + 1) > 4 * limits.WORKSPACE_FILES:
                raise nodes.malformed()
            child = paths.join(path, name)
            yield child, _held(old), _held(new)
            stack.append((child, _table(old), _table(new)))


def _sides(old: Entry | None, new: Entry | None) -> list[tuple[Entry | None, Entry | None]]:
    """The changes that lead from `old` to `new`, last first."""
    if old and new and _is_folder(old) != _is_folder(new):
        return [(None, new), (old, None)]
    if old == new or (old and new and _is_folder(old) and old.mode == new.mode):
        return []
    return [(old, new)]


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
        inner = _replace(trees, _table(above), steps[1:], entry, unmade)
        mode = above.mode if above and _is_folder(above) else 0o755
        entry = Entry("folder", mode, inner) if inner or steps[0] not in unmade else None
    return trees.update(table, {name: entry})


def _held(entry: Entry | None) -> Entry | None:
    """The entry, if the tree holds something of its own there."""
    if entry and (entry.kind == "folder" or (entry.kind in ("file", "link") and not entry.live)):
        return entry
    return None


def _table(entry: Entry | None) -> bytes:
    return entry.digest if entry and entry.kind == "folder" else EMPTY


def _is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "folder"
