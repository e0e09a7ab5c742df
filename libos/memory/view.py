"""A tree laid over the real folder: which entry each path has."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from libos.audit.store import Store
from libos.memory import disk, paths
from libos.memory.nodes import Entry
from libos.memory.trees import Trees


class View:
    """Its entries are files, links and folders only: live names have been looked up."""

    def __init__(self, store: Store, folder: Path, tree: str) -> None:
        self.store, self.folder = store, store.local(folder)
        self.trees = Trees(store)
        self.root = self.trees.root(tree)

    def chain(self, path: str) -> list[Entry | None]:
        """The entries from the top folder down to `path`."""
        entry: Entry | None = Entry("folder", 0, self.root.files)
        chain = [entry]
        for step in paths.lineage(path):
            if entry and entry.kind != "folder":
                raise paths.failure(errno.ENOTDIR, path)
            entry = entry and self.child(entry, step)
            chain.append(entry)
        return chain

    def child(self, above: Entry, path: str) -> Entry | None:
        own = self.trees.get(above.digest, paths.name(path))
        return self._shown(path, own) if own or above.live else None

    def note(self, entries: Mapping[str, Entry | None]) -> None:
        """Keeps the first sight of each live entry, for `apply` to tell if the user changed it."""
        first = {
            path: entry._replace(time=0)
            for path, entry in entries.items()
            if entry and entry.live and not self.trees.get(self.root.seen, path)
        }
        self.root = self.root._replace(seen=self.trees.update(self.root.seen, first))

    def find(self, path: str) -> Entry:
        entry = self.chain(path)[-1]
        if entry is None:
            raise paths.failure(errno.ENOENT, path)
        return entry

    def children(self, path: str, entry: Entry, live: bool = True) -> dict[str, Entry]:
        """By path. Without `live`, only what the tree itself holds."""
        real = disk.listing(self.folder, path) if live and entry.live else {}
        children = {paths.join(path, name): found for name, found in real.items()}
        for name, own in self.trees.entries(entry.digest).items():
            child = paths.join(path, name)
            children.pop(child, None)
            if (live or own.kind != "live") and (shown := self._shown(child, own)):
                children[child] = shown
        return children

    def descend(self, path: str, entry: Entry, live: bool) -> Iterator[tuple[str, Entry]]:
        """All at and beneath `path`, files in order of path. Closed folders count as empty."""
        stack = [(path, entry)]
        while stack:
            path, entry = stack.pop()
            yield path, entry
            if entry.kind == "folder":
                with suppress(PermissionError):
                    children = self.children(path, entry, live)
                    stack += sorted(children.items(), key=_order, reverse=True)

    def content(self, path: str, entry: Entry) -> bytes:
        if entry.live:
            return disk.content(self.folder, path, entry.kind)
        return self.store.blob(entry.digest.hex())

    def _shown(self, path: str, own: Entry | None) -> Entry | None:
        if own is None or own.kind == "live":
            return disk.look(self.folder, path)
        return None if own.kind == "gone" else own


def _order(child: tuple[str, Entry]) -> str:
    path, entry = child
    return f"{path}/" if entry.kind == "folder" else path
