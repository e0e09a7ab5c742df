"""What the last look at a folder saw. Losing it costs only time."""

import marshal
import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, cast

Stamp = tuple[int, int, int, int, int]
"""Mode, size, inode, and the times of the last write and the last change."""

SECOND = 10**9


class Remembered(NamedTuple):
    """One folder."""

    stamps: bytes
    """Packed. A stamp is None if it can't vouch for the content."""
    ignored: set[str]
    others: dict[str, bytes | None]
    """The table of each subfolder, and None for each live name."""
    table: bytes


def pack(stamps: Mapping[str, Stamp | None]) -> bytes:
    """Packing to compare is quicker than unpacking. In this version equal values pack alike."""
    return marshal.dumps(cast(Any, stamps), 2)


def unpack(packed: bytes) -> dict[str, Stamp | None]:
    return cast(dict[str, Stamp | None], marshal.loads(packed))


def settled(stamp: Stamp, started: int) -> bool:
    """Whether any edit after `started` must change the stamp: file times advance in ticks."""
    latest = max(stamp[3:])
    tick = SECOND // 20 if latest % SECOND else 3 * SECOND
    return latest + tick < started


def location(home: Path, folder: Path, topic: str = "") -> Path:
    # marshal is the fastest to load, but its format belongs to one version of Python.
    key = os.fsencode(f"3 {sys.version} {topic} {folder}")
    return home / "stat-cache" / sha256(key).hexdigest()


def load(file: Path) -> Any:
    """What was saved, or None."""
    try:
        data = file.read_bytes()
    except OSError:
        return None
    checksum, body = data[:32], memoryview(data)[32:]
    return marshal.loads(body) if sha256(body).digest() == checksum else None


def save(file: Path, value: Any) -> None:
    body = marshal.dumps(value)
    with suppress(OSError):  # the work is whole without its cache
        file.parent.mkdir(mode=0o700, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=file.parent)
        try:
            with open(handle, "wb") as stream:
                stream.write(sha256(body).digest() + body)
            os.replace(temporary, file)
        finally:
            Path(temporary).unlink(missing_ok=True)
