"""Writes entries out as real files, into a folder that nothing else is using."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from hashlib import sha256
from itertools import islice
from pathlib import Path

from libos import limits
from libos.audit.store import Store
from libos.memory import disk, paths
from libos.memory.nodes import Entry, held

BATCH_FILES, SMALL_BYTES = 128, 64 * limits.KIB

Step = tuple[str, Entry | None]
"""A path and what to put there. None is a whiteout: in an overlay it hides the layers below."""


def check_out(
    store: Store,
    folder: Path,
    steps: Iterable[Step],
    into: Path,
    placed: Callable[[str, int], None] = lambda path, top: None,
) -> list[str]:
    """Folders come before what they hold. Returns the live files that couldn't be read.

    `placed` is called with each path, and a handle on `into`, while all modes still let it in.
    """
    folders, unread = [], []
    top = os.open(into, paths.FOLDER_FLAGS)
    try:
        for path, entry, data in with_content(store, steps):
            if entry is None:
                os.mknod(path, stat.S_IFCHR, 0, dir_fd=top)
            elif entry.kind == "folder":
                os.mkdir(path, 0o700, dir_fd=top)
                folders.append((path, entry))
            elif data is not None:
                create(top, path, entry, [data])
            elif not _copy(folder, top, path, entry):
                unread.append(path)
                continue
            placed(path, top)
        for path, entry in reversed(folders):
            os.utime(path, ns=(entry.time, entry.time), dir_fd=top)
            os.chmod(path, entry.mode, dir_fd=top)
    finally:
        os.close(top)
    return unread


def with_content(
    store: Store, steps: Iterable[Step]
) -> Iterator[tuple[str, Entry | None, bytes | None]]:
    """Each step, with what the store has of a file or link. One query serves many small ones."""
    rest = iter(steps)
    while batch := [*islice(rest, BATCH_FILES)]:
        own = {path: it for path, it in batch if it and held(it) and it.kind != "folder"}
        small = [it.digest.hex() for it in own.values() if it.size <= SMALL_BYTES]
        sql = f"SELECT CAST(data AS BLOB) FROM blobs WHERE digest IN ({','.join('?' * len(small))})"
        rows = store.query(sql, small) if small else []
        found = {sha256(data).digest(): data for (data,) in rows}
        for path, entry in batch:
            data = None
            if path in own and (data := found.get(digest := own[path].digest)) is None:
                data = store.blob(digest.hex())  # which says so if it is missing or changed
            yield path, entry, data


def create(
    top: int | None,
    path: str,
    entry: Entry,
    pieces: Iterable[bytes],
    written: Callable[[int], object] = int,
) -> None:
    """Makes a new file or link, with the entry's mode and time. A file is `written` while open."""
    if entry.kind == "link":
        os.symlink(b"".join(pieces), os.fsencode(path), dir_fd=top)
        os.utime(path, ns=(entry.time, entry.time), dir_fd=top, follow_symlinks=False)
        return
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=top)
    try:
        for data in pieces:
            while data:
                data = data[os.write(file, data) :]
        os.fchmod(file, entry.mode)
        os.utime(file, ns=(entry.time, entry.time))
        written(file)
    finally:
        os.close(file)


def _copy(folder: Path, top: int, path: str, entry: Entry) -> bool:
    with ExitStack() as opened:
        pieces: Iterable[bytes]
        try:
            if entry.kind == "link":
                pieces, found = [disk.content(folder, path, "link")], disk.status(folder, path)
            else:
                source = opened.enter_context(disk.open_file(folder, path))
                pieces, found = disk.pieces(source), os.fstat(source.fileno())
        except OSError as error:
            if error.errno in disk.UNREADABLE:
                return False
            raise
        create(top, path, entry._replace(time=found.st_mtime_ns if found else 0), pieces)
    return True
