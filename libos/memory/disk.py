"""Reads the user's real folder, one directory handle at a time, so that no link is followed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from libos import limits
from libos.memory import gitdata, paths
from libos.memory.nodes import Entry

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""What opening a folder gives when nothing, a file or a link is in its place."""
UNREADABLE = (*ABSENT, errno.EACCES, errno.EPERM, errno.EINVAL, errno.EFBIG)
"""Faults of one path, unlike EIO or a full disk."""
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


@contextmanager
def opened(folder: Path, path: str, about: str = "") -> Iterator[int]:
    """A handle on the folder at `path`. Any OSError meanwhile names `about`, or else `path`."""
    names = paths.split(path)
    if names[:1] == [".git"] and (shared := gitdata.shared_folder(folder)):
        folder, names = shared, names[1:]
    try:
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in names:
                outer, handle = handle, os.open(name, paths.FOLDER_FLAGS, dir_fd=handle)
                os.close(outer)
            yield handle
        finally:
            os.close(handle)
    except OSError as error:
        raise OSError(error.errno, error.strerror, about or path) from None


def status(folder: Path, path: str) -> os.stat_result | None:
    try:
        if path == ".git" and (shared := gitdata.shared_folder(folder)):
            return os.stat(shared)
        with opened(folder, paths.parent(path), path) as handle:
            return os.lstat(paths.name(path), dir_fd=handle)
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise


def look(folder: Path, path: str) -> Entry | None:
    """The live entry for whatever is at `path` now."""
    found = status(folder, path)
    return _entry(found) if found else None


def listing(folder: Path, path: str) -> dict[str, Entry]:
    try:
        with opened(folder, path) as handle:
            return {name: _entry(found) for name, found in statuses(handle)}
    except OSError as error:
        if error.errno in ABSENT:
            return {}
        raise


def statuses(handle: int) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(handle) as children:
        for child in children:
            try:
                yield child.name, child.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue


def content(folder: Path, path: str, kind: str = "file") -> bytes:
    """A file's bytes, or with the kind "link" a link's target."""
    name = paths.name(path)
    with opened(folder, paths.parent(path), path) as handle:
        if kind == "file":
            # Merely opening a device or a FIFO has effects.
            _check_readable(os.lstat(name, dir_fd=handle), name)
        return content_at(handle, name, kind)


def open_file(folder: Path, path: str) -> BinaryIO:
    """A regular file of any size."""
    name = paths.name(path)
    with opened(folder, paths.parent(path), path) as handle:
        if not stat.S_ISREG(os.lstat(name, dir_fd=handle).st_mode):
            raise paths.failure(errno.EINVAL, name, "Not a regular file")
        return open(os.open(name, _FILE_FLAGS, dir_fd=handle), "rb")


def pieces(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(limits.MIB), b"")


def content_at(handle: int, name: str, kind: str) -> bytes:
    if kind == "link":
        return os.readlink(os.fsencode(name), dir_fd=handle)
    file = os.open(name, _FILE_FLAGS, dir_fd=handle)
    try:
        found = os.fstat(file)
        _check_readable(found, name)
        chunks, left = [], found.st_size
        while left and (chunk := os.read(file, left)):
            chunks.append(chunk)
            left -= len(chunk)
        return b"".join(chunks)
    finally:
        os.close(file)


def _check_readable(found: os.stat_result, name: str) -> None:
    if not stat.S_ISREG(found.st_mode):
        raise paths.failure(errno.EINVAL, name, "Not a regular file")
    if found.st_size > limits.FILE_BYTES:
        raise paths.failure(errno.EFBIG, name)


def _entry(found: os.stat_result) -> Entry:
    mode = found.st_mode & 0o777
    if stat.S_ISDIR(found.st_mode):
        return Entry("folder", mode, live=True, time=found.st_mtime_ns)
    # Only what `undo` can put back, so that a branch can be applied again after it.
    fingerprint = sha256(b"%d %d %d" % (found.st_mode, found.st_size, found.st_mtime_ns)).digest()
    kind = "link" if stat.S_ISLNK(found.st_mode) else "file"
    return Entry(kind, mode, fingerprint, live=True, time=found.st_ctime_ns)
