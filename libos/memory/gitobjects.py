"""A repository's objects hold each file that it tracks, so they are withheld if one is hidden."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from libos.audit.store import Store
from libos.memory import disk, gitdata, gitindex, paths, statcache, tracking
from libos.memory.nodes import Entry, is_folder
from libos.memory.view import View


class Withheld:
    """Goes by the real indexes, and by those in the `first` tree of a branch, which a parent may
    have written. The process can change neither. `view` changes whenever `hidden` would.

    It keeps its answers, so it serves one call.
    """

    def __init__(
        self, store: Store, folder: Path, first: str, hidden: Callable[[str, bool], bool], view: str
    ) -> None:
        self._store, self._folder, self._first = store, folder, first
        self._hidden, self._view = hidden, view
        self._causes: dict[str, str | None] = {}

    def cause(self, path: str) -> str | None:
        """If `path` is or lies in withheld objects, what their repository tracks."""
        if "/objects" not in path.lower():
            return None
        return next(filter(None, map(self.of_folder, paths.lineage(path))), None)

    def of_folder(self, path: str) -> str | None:
        """The same, for a walk that has asked about the folders above."""
        if not (git := gitdata.owner_of_objects(path)):
            return None
        if git not in self._causes:
            tree = View(self._store, self._folder, self._first)
            try:
                found = (self._tracked(tree, *index) for index in _indexes(tree, git))
                self._causes[git] = next(filter(None, found), None)
            except OSError as error:
                self._causes[git] = f"unknown files ({error.filename}: {error.strerror})"
        return self._causes[git]

    def _tracked(self, tree: View, index: str, entry: Entry) -> str | None:
        top = gitdata.top_of(tree.folder, paths.parent(index))

        def cache(topic: str) -> Path:
            about = f"{topic} {index} {top} {entry.live} {self._view}"
            return statcache.location(self._store.home, tree.folder, about)

        def judge() -> str | None:
            if (names := gitindex.files(tree.content(index, entry))) is None:
                return f"unknown files ({index} is sparse or damaged)"
            # An index changes often, and few of its names do.
            new = names - (statcache.load(cache("cleared")) or set())
            files = sorted(os.fsdecode(name) for name in new)
            files = files if top == "." else [f"{top}/{file}" for file in files]
            above = {step for at in {*map(paths.parent, files)} for step in paths.lineage(at)}
            for each, are_folders in (sorted(above), True), (files, False):
                if found := next((at for at in each if self._hidden(at, are_folders)), None):
                    return found
            if new:
                statcache.save(cache("cleared"), names)
            return None

        return tracking.kept(cache("withheld"), entry, b"", judge)


def _indexes(tree: View, git: str) -> Iterator[tuple[str, Entry]]:
    """Of every checkout that shares the objects, with the parts of a split index."""
    linked = _entries(tree, f"{git}/worktrees")
    for own in (git, *{path for path, entry in linked if is_folder(entry)}):
        for path, entry in _entries(tree, own):
            name = paths.name(path)
            if (name == "index" or name.startswith("sharedindex.")) and not is_folder(entry):
                yield path, entry


def _entries(tree: View, path: str) -> Iterator[tuple[str, Entry]]:
    """The real folder's, and then the tree's own."""
    yield from ((f"{path}/{name}", it) for name, it in disk.listing(tree.folder, path).items())
    with suppress(NotADirectoryError):
        if (entry := tree.chain(path)[-1]) and is_folder(entry):
            yield from tree.children(path, entry, live=False).items()
