"""What workspaces need to know of git's files. Git itself is never run: it runs what they name."""

import os
import struct
from hashlib import sha256
from pathlib import Path

from libos import limits

_EXTENDED = 0x4000


def holds(path: str) -> bool:
    """Whether the path is a `.git` or lies in one."""
    return "/.git/" in f"/{path.lower()}/"


def is_index(path: str) -> bool:
    above, _, name = path.rpartition("/")
    nested = "/.git/modules/" in f"/{above}" or "/.git/worktrees/" in f"/{above}"
    return name == "index" and (nested or f"/{above}".endswith("/.git"))


def shared_folder(folder: Path) -> Path | None:
    """The repository of a linked worktree, which its branches have as `.git`.

    Anyone can write a `.git` file that points anywhere, so the repository has to point back.
    """
    if (own := _pointer(f"{folder}/.git", b"gitdir: ")) is None:
        return None
    top, shared = Path(os.path.realpath(folder)), own.parent.parent
    if own.parent.name != "worktrees" or _pointer(f"{own}/gitdir", b"") != top / ".git":
        return None
    return None if top.is_relative_to(shared) or shared.is_relative_to(top) else shared


def _pointer(file: str, prefix: bytes) -> Path | None:
    if not os.path.isfile(file):
        return None
    try:
        with open(file, "rb") as stream:
            line = stream.read(limits.PATH_BYTES).rstrip(b"\r\n")
        target = os.path.join(os.path.dirname(file), os.fsdecode(line.removeprefix(prefix)))
        return Path(os.path.realpath(target)) if line.startswith(prefix) else None
    except (OSError, ValueError):
        return None


def staged(index: bytes) -> bytes:
    """A digest of what an index stages, which a refresh leaves alone; of other data, of it all."""
    for width in (20, 32):  # the file doesn't say which hash its repository uses
        try:
            return _staged(index, width)
        except (ValueError, IndexError, struct.error):
            continue
    return sha256(index).digest()


def _staged(index: bytes, width: int) -> bytes:
    """Follows gitformat-index(5), leaving out file statuses and the extensions that are caches."""
    magic, version, count = struct.unpack_from(">4sII", index)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    digest, at = sha256(b"staged"), 12
    for _ in range(count):
        (flags,) = struct.unpack_from(">H", index, at + 40 + width)
        name = at + 42 + width + (2 if flags & _EXTENDED else 0)
        if version == 4:  # a number comes first: how much of the last name to drop
            while index[name] & 0x80:
                name += 1
            name += 1
        end = index.index(b"\0", name) + 1
        digest.update(index[at + 24 : at + 28] + index[at + 40 : end])
        at = end if version == 4 else end + (at - end) % 8
    while at < len(index) - width:
        kind, size = struct.unpack_from(">4sI", index, at)
        if kind not in (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT"):
            digest.update(index[at : at + 8 + size])
        at += 8 + size
    if at != len(index) - width:
        raise ValueError
    return digest.digest()
