"""Reads and rewrites git's index, as gitformat-index(5) describes it."""

import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from libos import limits

_EXTENDED = _SKIP_WORKTREE = 0x4000  # in the first and second word of flags
_OFFSETS = (b"EOIE", b"IEOT")
_CACHES = (b"TREE", b"UNTR", b"FSMN", *_OFFSETS)
_SUBMODULE = struct.pack(">I", 0o160000)  # as a mode
_HASHES = {20: "sha1", 32: "sha256"}


class _Index(NamedTuple):
    version: int
    width: int
    entries: list[tuple[int, int, int]]
    """Where each starts, where its name starts, and where that ends, after the NUL."""
    extensions: list[bytes]


def staged(data: bytes) -> bytes:
    """A digest of what an index stages, which a refresh leaves alone; of other data, of it all."""
    if not (index := _parse(data)):
        return hashlib.sha256(data).digest()
    parts = [data[at + 24 : at + 28] + data[at + 40 : end] for at, _, end in index.entries]
    parts += [part for part in index.extensions if not part.startswith(_CACHES)]
    return hashlib.sha256(b"staged" + b"".join(parts)).digest()


def files(data: bytes) -> set[bytes] | None:
    """The files and links that an index tracks. None if it doesn't tell, as a sparse one can't."""
    if not (index := _parse(data)):
        return None
    names, size = set(), 0
    for (at, _, _), name in zip(index.entries, _names(data, index), strict=True):
        # A split index leaves out the names that its shared part has.
        if name and data[at + 24 : at + 28] != _SUBMODULE:
            size += len(name)
            if size > limits.FILE_BYTES or not {b"", b".", b".."}.isdisjoint(name.split(b"/")):
                return None
            names.add(name)
    return names


def skipping(data: bytes, chosen: Callable[[bytes], bool], skip: bool) -> tuple[set[bytes], bytes]:
    """Sets or clears skip-worktree on the chosen names. Gives those it changed, and the index."""
    changed: set[bytes] = set()
    if not (index := _parse(data)):
        return changed, data
    version, parts = 4 if index.version == 4 else 2, []
    for (at, start, end), name in zip(index.entries, _names(data, index), strict=True):
        flags_at = at + 40 + index.width
        (flags,) = struct.unpack_from(">H", data, flags_at)
        more = int.from_bytes(data[flags_at + 2 : start], "big")
        if bool(more & _SKIP_WORKTREE) != skip and chosen(name):
            more ^= _SKIP_WORKTREE
            changed.add(name)
        words = (flags | _EXTENDED, more) if more else (flags & ~_EXTENDED,)
        entry = data[at:flags_at] + struct.pack(f">{len(words)}H", *words) + data[start:end]
        parts.append(entry if version == 4 else entry + bytes(-len(entry) % 8))
        version = max(version, 3) if more else version
    if not changed:
        return changed, data
    parts += [part for part in index.extensions if not part.startswith(_OFFSETS)]
    body = struct.pack(">4sII", b"DIRC", version, len(index.entries)) + b"".join(parts)
    return changed, body + hashlib.new(_HASHES[index.width], body).digest()


def _names(data: bytes, index: _Index) -> Iterator[bytes]:
    name = b""
    for _, rest, end in index.entries:
        dropped = len(name)
        if index.version == 4:
            dropped = data[rest] & 0x7F
            while data[rest] & 0x80:
                rest += 1
                dropped = min((dropped + 1) << 7 | data[rest] & 0x7F, len(name))
            rest += 1
        name = (name[: len(name) - dropped] + data[rest : end - 1])[: limits.PATH_BYTES]
        yield name


def _parse(data: bytes) -> _Index | None:
    for width in _HASHES:  # the file doesn't say which hash its repository uses
        with suppress(ValueError, IndexError, struct.error):
            return _parse_as(data, width)
    return None


def _parse_as(data: bytes, width: int) -> _Index:
    magic, version, count = struct.unpack_from(">4sII", data)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    entries, extensions, at = [], [], 12
    for _ in range(count):
        start = at + 42 + width
        name = start = start + 2 if data[start - 2] << 8 & _EXTENDED else start
        if version == 4:  # a number comes first: how much of the last name to drop
            while data[name] & 0x80:
                name += 1
            name += 1
        end = data.index(0, name) + 1
        entries.append((at, start, end))
        at = end if version == 4 else end + (at - end) % 8
    while at < len(data) - width:
        (size,) = struct.unpack_from(">I", data, at + 4)
        extensions.append(data[at : at + 8 + size])
        at += 8 + size
    if at != len(data) - width:
        raise ValueError
    return _Index(version, width, entries, extensions)
