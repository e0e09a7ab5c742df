"""What the last snapshot of a folder saw. Losing it costs only time."""

import marshal
import os
import sys
import tempfile
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

Stamp = tuple[int, int, int, int, int]
"""Mode, size, inode, and the times of the last write and the last change."""

SECOND = 10**9


class Remembered(NamedTuple):
    """One folder. A stamp is None if it can't vouch for the content."""

    stamps: dict[str, Stamp | None]
    ignored: set[str]
    others: dict[str, bytes | None]
    """The table of each subfolder, and None for each live name."""
    table: bytes


def settled(stamp: Stamp, started: int) -> bool:
    """Whether any edit after `started` must change the stamp: file times advance in ticks."""
    latest = max(stamp[3:])
    tick = SECOND // 20 if latest % SECOND else 3 * SECOND
    return latest + tick < started


def location(home: Path, folder: Path) -> Path:
    # marshal is the fastest to load, but its format belongs to one version of Python.
    key = os.fsencode(f"1 {sys.version} {folder}")
    return home / "stat-cache" / sha256(key).hexdigest()


def load(file: Path) -> dict[str, Remembered]:
    try:
        data = file.read_bytes()
    except OSError:
        return {}
    checksum, body = data[:32], memoryview(data)[32:]
    if sha256(body).digest() != checksum:
        return {}
    return {path: Remembered(*row) for path, row in marshal.loads(body).items()}


def save(file: Path, folders: dict[str, Remembered]) -> None:
    body = marshal.dumps({path: tuple(row) for path, row in folders.items()})
    file.parent.mkdir(mode=0o700, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=file.parent)
    try:
        with open(handle, "wb") as stream:
            stream.write(sha256(body).digest() + body)
        os.replace(temporary, file)
    finally:
        Path(temporary).unlink(missing_ok=True)
