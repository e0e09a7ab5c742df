"""The stored form of a tree, as docs/workspaces.md specifies it. Old trees must stay readable."""

from typing import NamedTuple

import cbor2

from libos.errors import StoreError

VERSION = 1
LEAF_ENTRIES = 64
FAN_SLOTS = 16
KINDS = ("file", "link", "folder", "live", "gone")
EMPTY = b""
"""In place of a digest: the table with no entries."""


class Entry(NamedTuple):
    """What a name stands for.

    With `live`, a folder also shows the real folder's other names, and a file or link is the
    real one: its `digest` is then a fingerprint of its metadata, never of its content.
    """

    kind: str
    mode: int = 0
    digest: bytes = EMPTY
    size: int = 0
    live: bool = False
    time: int = 0
    """Of the last write, in nanoseconds; of a live file or link, of the last change of any kind."""


LIVE = Entry("live")
"""Whatever the real folder has under this name."""
GONE = Entry("gone")
"""Nothing, whatever the real folder has under this name."""
SPARED = GONE
"""In `seen`: a hidden entry that went with its folder, which the real folder is to keep."""
INDEXES = "."
"""In `seen`: a table of what each git index staged at the snapshot."""


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def table_of(entry: Entry | None) -> bytes:
    return entry.digest if entry and entry.kind == "folder" else EMPTY


def held(entry: Entry | None) -> Entry | None:
    """The entry, if the tree holds something of its own there."""
    if entry and (entry.kind == "folder" or (entry.kind in ("file", "link") and not entry.live)):
        return entry
    return None


def alike(one: Entry | None, other: Entry | None) -> bool:
    """Equal but for their times and for what a folder holds."""
    if one is None or other is None:
        return one is other
    return one[:2] == other[:2] and (one.kind == "folder" or one.digest == other.digest)


class Root(NamedTuple):
    files: bytes
    """The table of the workspace's top folder."""
    seen: bytes
    """By path, each live entry as it was when the branch first replaced or deleted it."""


class Fan(NamedTuple):
    total: int
    slots: tuple[bytes, ...]


Leaf = dict[bytes, Entry]
Node = Root | Fan | Leaf


def encode(node: Node) -> bytes:
    if isinstance(node, Root):
        return cbor2.dumps(["tree", VERSION, *node])
    if isinstance(node, Fan):
        return cbor2.dumps(["fan", *node])
    return cbor2.dumps(["leaf", {key: tuple(node[key]) for key in sorted(node)}])


def decode(data: bytes) -> Node:
    try:
        value = cbor2.loads(data)
    except cbor2.CBORDecodeError:
        raise malformed() from None
    match value:
        case ["tree", version, bytes(files), bytes(seen)] if version == VERSION:
            return Root(files, seen)
        case ["fan", int(total), list(slots)] if (
            len(slots) == FAN_SLOTS and any(slots) and all(type(slot) is bytes for slot in slots)
        ):
            return Fan(total, tuple(slots))
        case ["leaf", dict(rows)] if rows and all(type(key) is bytes for key in rows):
            return {key: _entry(row) for key, row in rows.items()}
    raise malformed()


def _entry(row: object) -> Entry:
    if isinstance(row, list) and list(map(type, row)) == [str, int, bytes, int, bool, int]:
        entry = Entry(*row)
        if entry.kind in KINDS and 0 <= entry.mode <= 0o777:
            return entry
    raise malformed()


def malformed() -> StoreError:
    return StoreError("A workspace tree is malformed, or was written by a newer libos.")
