"""Carries the changes between two trees over to a third."""

from collections import defaultdict
from collections.abc import Callable

from libos.audit.store import Store
from libos.errors import Conflict
from libos.memory import paths
from libos.memory.compare import compare, own
from libos.memory.nodes import EMPTY, GONE, LIVE, SPARED, Entry, Root, alike, held, is_folder
from libos.memory.trees import Trees


def rebase(
    store: Store, before: str, after: str, onto: str, keep: Callable[[str], bool] = all
) -> str:
    """`onto` with the changes from `before` to `after` at those paths of `touched` that are kept.

    A deleted folder stays for as long as anything in it does.
    """
    if onto == before and keep is all:
        return after
    trees = Trees(store)
    target = trees.root(onto)
    merge = _Merge(trees, trees.root(before), trees.root(after), keep)
    files = merge.table(".", Entry("folder", 0, target.files))
    if names := sorted(merge.conflicts):
        listed = paths.some(names)
        raise Conflict(f"Another change to {listed} came first, so this one was not made.", names)
    first = {
        path: note
        for path in merge.edited
        if (note := trees.get(merge.after.seen, path)) not in (None, SPARED)
        and not trees.get(target.seen, path)
    }
    return trees.commit(Root(files, trees.update(target.seen, first)))


class _Merge:
    def __init__(
        self, trees: Trees, before: Root, after: Root, keep: Callable[[str], bool]
    ) -> None:
        self.trees, self.before, self.after, self.keep = trees, before, after, keep
        self.pairs = compare(trees, before, after)
        self.beneath: dict[str, list[str]] = defaultdict(list)
        for path in self.pairs:
            self.beneath[paths.parent(path)].append(path)
        self.conflicts: list[str] = []
        self.edited: list[str] = []
        self.refused = 0

    def table(self, path: str, above: Entry, uncovered: bool = False) -> bytes:
        """An `uncovered` folder is new, at a path that the target still leaves to the real one."""
        edits = {}
        for child in self.beneath[path]:
            name = paths.name(child)
            now = self.trees.get(above.digest, name) or (LIVE if above.live or uncovered else None)
            now = None if now == GONE else now
            if (entry := self._entry(child, now)) != now:
                edits[name] = entry or (GONE if above.live else None)
                self.edited.append(child)
        return self.trees.update(above.digest, edits)

    def _entry(self, path: str, now: Entry | None) -> Entry | None:
        old, new = self.pairs[path]
        model = old if is_folder(old) else new
        if model is None or not is_folder(model):
            if alike(old, new):
                return new if now == old else now  # only its time has changed
            return self._replace(path, now, new) if self._kept(path) else now
        there = is_folder(now) or (now == LIVE and model.live)
        start = now if now and is_folder(now) else model._replace(digest=EMPTY, live=there)
        refused = self.refused
        folder = start._replace(digest=self.table(path, start, now == LIVE))
        partly = folder if folder != start else now
        if new and is_folder(new):
            if old and not is_folder(old) and not self._kept(path):
                return now
            if model is old and old.mode != new.mode and self._kept(path):
                self.conflicts += [path] * (start.mode not in (old.mode, new.mode))
                folder = folder._replace(mode=new.mode)
            elif folder == start and (
                model is old or self.refused > refused or not self._kept(path)
            ):
                return self._replace(path, now, None) if old and model is new and not there else now
            folder = folder._replace(time=max(folder.time, new.time))
            return folder if there or now is None else self._replace(path, now, folder)
        if self.refused > refused or ((new or not self.beneath[path]) and not self._kept(path)):
            return partly
        if not there:
            return new if now is None else self._replace(path, now, new)
        if any(map(held, self.trees.entries(folder.digest).values())):
            self.conflicts += [path] * bool(new)
            return partly
        return new

    def _replace(self, path: str, now: Entry | None, new: Entry | None) -> Entry | None:
        if not alike(now, new) and not alike(now, own(self.trees, self.before.files, path)):
            self.conflicts.append(path)
        return new

    def _kept(self, path: str) -> bool:
        kept = self.keep(path)
        self.refused += not kept
        return kept
