"""A process's own copy of the workspace. A change gives a new branch; the folder is untouched."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from libos import limits
from libos.audit.store import Store
from libos.memory import gitdata, paths
from libos.memory.checkout import with_content
from libos.memory.nodes import EMPTY, GONE, Entry, Root, alike
from libos.memory.resolve import resolve
from libos.memory.view import View

FILE_MODE = 0o644
NEW_FOLDER = Entry("folder", 0o755)


@dataclass(frozen=True, slots=True)
class Branch:
    """Every method but `resolve` takes resolved paths, and follows no link."""

    store: Store
    folder: Path
    tree: str

    def resolve(self, path: str, follow: bool = True) -> str:
        """The canonical form of `path`. Without `follow`, a link at its end is the path itself."""
        view = self._view()

        def target_of(step: str) -> str | None:
            try:
                entry = view.chain(step)[-1]
                if entry and entry.kind == "link":
                    return os.fsdecode(view.content(step, entry))
            except OSError:
                pass  # whatever is done with the path meets the same error, after the gate
            return None

        return resolve(view.folder, path, follow, target_of)

    def kind(self, path: str) -> str | None:
        """One of "file", "folder" and "link", or None. A socket or FIFO is an unreadable file."""
        try:
            return self._view().find(path).kind
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, path: str) -> bytes:
        view = self._view()
        entry = view.find(path)
        _require_file(path, entry)
        return view.content(path, entry)

    def list(self, path: str) -> list[tuple[str, str]]:
        view = self._view()
        entry = view.find(path)
        if entry.kind != "folder":
            raise paths.failure(errno.ENOTDIR, path)
        children = view.children(path, entry)
        return sorted((paths.name(child), found.kind) for child, found in children.items())

    def walk(self, path: str, live: bool = False) -> Iterator[str]:
        """Files and links, sorted. Live ones only with `live`, or if `path` is live itself."""
        view = self._view()
        entry = view.find(path)
        beneath = view.descend(path, entry, live or entry.live)
        return (step for step, found in beneath if found.kind != "folder")

    def contents(self, path: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
        """The `wanted` files of `walk`, each with what it holds."""
        view = self._view()
        top = view.find(path)
        beneath = view.descend(path, top, top.live)
        files = ((step, entry) for step, entry in beneath if entry.kind == "file" and wanted(step))
        for step, entry, data in with_content(self.store, files):
            with suppress(OSError):  # a live file that is special, too large or closed to us
                data = view.content(step, entry) if entry and data is None else data
            if data is not None:
                yield step, data

    def explore(self, path: str, enters: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
        """Each entry, live ones too, with whether it is a folder. It `enters` only some."""
        view = self._view()
        with suppress(FileNotFoundError, NotADirectoryError):
            stack = [(path, view.find(path))]
            while stack:
                path, entry = stack.pop()
                yield path, entry.kind == "folder"
                if entry.kind == "folder" and enters(path):
                    with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                        stack += view.children(path, entry).items()

    def write(self, path: str, data: bytes) -> "Branch":
        if len(data) > limits.FILE_BYTES:
            raise paths.failure(errno.EFBIG, path)
        view = self._view()
        old = view.chain(path)[-1]
        if old:
            _require_file(path, old)
        mode = old.mode if old else FILE_MODE
        new = Entry("file", mode, view.trees.add(data), len(data), time=time.time_ns())
        if alike(old, new):
            return self
        _put(view, path, new)
        return self._commit(view)

    def delete(self, path: str) -> "Branch":
        view = self._view()
        _remove(view, path)
        return self._commit(view)

    def move(
        self,
        source: str,
        destination: str,
        hidden: Callable[[str, bool], bool] = lambda path, is_folder: True,
    ) -> "Branch":
        """Live files that move are copied into the store, so none of them may be `hidden`."""
        view = self._view()
        entry = view.find(source)
        if view.chain(destination)[-1]:
            raise paths.failure(errno.EEXIST, destination)
        if source == "." or destination.startswith(f"{source}/"):
            raise paths.failure(errno.EINVAL, destination, "A folder can't move into itself")
        size = 0

        def copy(path: str, entry: Entry, depth: int) -> Entry:
            nonlocal size
            if entry.live and hidden(path, entry.kind == "folder"):
                raise paths.failure(errno.EACCES, path, "What can't be read can't be moved")
            if depth > limits.FOLDER_DEPTH:
                raise paths.failure(errno.ENAMETOOLONG, destination)
            if entry.kind == "folder":
                copies = {
                    paths.name(child): copy(child, found, depth + 1)
                    for child, found in view.children(path, entry).items()
                }
                return entry._replace(digest=view.trees.update(EMPTY, copies), live=False)
            if not entry.live:
                return entry
            data = view.content(path, entry)
            if (size := size + len(data)) > limits.WORKSPACE_BYTES:
                raise paths.failure(errno.EFBIG, source)
            return entry._replace(digest=view.trees.add(data), size=len(data), live=False)

        _put(view, destination, copy(source, entry, len(paths.split(destination))))
        _remove(view, source)
        return self._commit(view)

    def _view(self) -> View:
        return View(self.store, self.folder, self.tree)

    def _commit(self, view: View) -> "Branch":
        return Branch(self.store, self.folder, view.trees.commit(view.root))


def _require_file(path: str, entry: Entry) -> None:
    if entry.kind != "file":
        raise paths.failure(errno.EISDIR if entry.kind == "folder" else errno.ELOOP, path)


def _remove(view: View, path: str) -> None:
    if path == ".":
        raise paths.failure(errno.EBUSY, path, "The workspace itself can't be deleted")
    if path == ".git" and gitdata.shared_folder(view.folder):
        raise paths.failure(errno.EBUSY, path, "Other checkouts share this git data")
    view.note(dict(view.descend(path, view.find(path), live=True)))
    _put(view, path, None)


def _put(view: View, path: str, entry: Entry | None) -> None:
    """Sets or removes one entry, and makes the folders above it."""
    steps, chain = paths.lineage(path), view.chain(path)
    view.note(dict(zip(steps, chain[1:], strict=True)))
    table = EMPTY
    for step, found, old in reversed([*zip(steps, chain, chain[1:], strict=False)]):
        above = found or NEW_FOLDER
        if not (old and entry):
            above = above._replace(time=time.time_ns())
        edit = entry or (GONE if above.live else None)
        table = view.trees.update(above.digest, {paths.name(step): edit})
        entry = above._replace(digest=table)
    view.root = Root(table, view.root.seen)
