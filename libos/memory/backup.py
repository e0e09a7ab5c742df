"""What an apply replaced, kept in files beside its journal: some of it may be hidden."""

import os
import stat
from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from libos import limits
from libos.errors import BadInput
from libos.memory import disk, gitdata, gitindex, paths, swaps
from libos.memory.changes import Change
from libos.memory.nodes import EMPTY, Entry, is_folder

Content = Callable[[Entry], Iterator[bytes]]


def keep(place: Path, journal: swaps.Journal, written: dict[str, Entry], content: Content) -> None:
    """Saves the changes that lead back from `written`, and their content."""
    offsets: dict[str, int] = {}
    replaced: dict[str, Entry] = {}
    with open(place / "content", "xb") as pack:
        for path in (path for swap in journal.swaps for path in swap.before):
            start = pack.tell()
            if entry := _copy(journal.folder, path, pack):
                replaced[path], offsets[entry.digest.hex()] = entry, start
        pack.flush()
        os.fsync(pack.fileno())
    written = dict(written)
    for path, entry in written.items():
        if entry.kind == "file" and gitdata.is_index(path):
            staged = gitindex.staged(b"".join(content(entry)))
            written[path] = entry._replace(digest=staged, live=True)
    for path, (before, after) in journal.modes.items():
        replaced[path], written[path] = Entry("folder", before), Entry("folder", after | 0o700)
    swaps.save(place / "changes", [written, replaced, offsets])


def restoring(place: Path) -> tuple[list[Change], Content]:
    *sides, offsets = swaps.load(place / "changes")
    written, replaced = (
        {
            path: Entry(kind, mode, bytes.fromhex(digest), *rest)
            for path, (kind, mode, digest, *rest) in side.items()
        }
        for side in sides
    )
    changes = []
    for path in sorted(written.keys() | replaced.keys()):
        old, new = written.get(path), replaced.get(path)
        above = [replaced.get(step) for step in paths.lineage(path)[:-1]]
        modes = tuple(entry.mode if entry and is_folder(entry) else 0o755 for entry in above)
        if old and new and is_folder(old) != is_folder(new):
            changes.append(Change(path, old, None, False, modes, ()))
            old = None
        changes.append(Change(path, old, new, False, modes, ()))

    def content(entry: Entry) -> Iterator[bytes]:
        with open(place / "content", "rb") as pack:
            pack.seek(offsets[entry.digest.hex()])
            digest = sha256()
            for done in range(0, entry.size, limits.MIB):
                digest.update(piece := pack.read(min(limits.MIB, entry.size - done)))
                yield piece
        if digest.digest() != entry.digest:
            raise BadInput(f"Nothing was undone, because the copy in {place} is damaged.")

    return changes, content


def _copy(folder: Path, path: str, pack: BinaryIO) -> Entry | None:
    """None for a socket, FIFO or device, which has no content to put back."""
    found, digest, start = disk.status(folder, path), sha256(), pack.tell()
    if found is None:
        return None
    mode, time = stat.S_IMODE(found.st_mode), found.st_mtime_ns
    if stat.S_ISDIR(found.st_mode):
        return Entry("folder", mode & 0o777, EMPTY)
    if stat.S_ISLNK(found.st_mode):
        target = disk.content(folder, path, "link")
        return Entry("link", mode, sha256(target).digest(), pack.write(target), time=time)
    if not stat.S_ISREG(found.st_mode):
        return None
    with disk.open_file(folder, path) as file:
        for piece in disk.pieces(file):
            digest.update(piece)
            pack.write(piece)
    return Entry("file", mode & 0o777, digest.digest(), pack.tell() - start, time=time)
