"""Persistent tables of entries. A table is a hash trie, so a change stores only a few nodes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from hashlib import sha256
from weakref import WeakKeyDictionary

from libos import limits
from libos.audit.store import Store
from libos.memory import nodes
from libos.memory.nodes import EMPTY, FAN_SLOTS, LEAF_ENTRIES, Entry, Fan, Leaf, Node, Root

# Saves decoding. It says nothing about what is stored: a transaction may have rolled back.
_decoded: WeakKeyDictionary[Store, dict[bytes, Node]] = WeakKeyDictionary()


class Trees:
    """Reads tables and makes new ones, which are all stored once `commit` returns.

    Blobs are stored in the order they were made, so a stored node implies all beneath it. With a
    `writer`, which can't be used inside a transaction, one batch is stored while the next is made.
    """

    def __init__(self, store: Store, writer: Executor | None = None) -> None:
        self._store, self._writer = store, writer
        self._writing: Future[None] | None = None
        self._cache = _decoded.setdefault(store, {})
        self._pending: dict[str, bytes] = {}
        self._pending_bytes = 0

    def root(self, tree: str) -> Root:
        node = self._load(bytes.fromhex(tree))
        if not isinstance(node, Root):
            raise nodes.malformed()
        return node

    def get(self, table: bytes, name: str) -> Entry | None:
        key = os.fsencode(name)
        node, depth = self._part(table), 0
        while isinstance(node, Fan):
            node, depth = self._part(node.slots[_slot(key, depth)]), depth + 1
        return node.get(key)

    def entries(self, table: bytes) -> dict[str, Entry]:
        return {os.fsdecode(key): entry for key, entry in self._flatten(table, ()).items()}

    def differences(
        self, old: bytes, new: bytes, route: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, Entry | None, Entry | None]]:
        """Each name whose entry differs, with both entries. Equal parts are never loaded."""
        if old == new:
            return
        left, right = self._part(old), self._part(new)
        if isinstance(left, Fan) and isinstance(right, Fan):
            for slot in range(FAN_SLOTS):
                yield from self.differences(left.slots[slot], right.slots[slot], (*route, slot))
            return
        before, after = self._flatten(old, route), self._flatten(new, route)
        for key in before.keys() | after.keys():
            if before.get(key) != after.get(key):
                yield os.fsdecode(key), before.get(key), after.get(key)

    def update(self, table: bytes, edits: Mapping[str, Entry | None]) -> bytes:
        """The table with these names set, or removed if None. Equal tables get equal digests."""
        if not edits:
            return table
        return self._update(table, {os.fsencode(name): edits[name] for name in edits}, ())[0]

    def reach(self, digests: Iterable[bytes], files: bool = True) -> set[bytes]:
        """These nodes, and every blob beneath them, or without `files` every node."""
        waiting, visited = list(digests), {EMPTY}
        contents: set[bytes] = set()
        while waiting:
            if (digest := waiting.pop()) in visited:
                continue
            visited.add(digest)
            node = self._load(digest)
            if isinstance(node, dict):
                waiting += [entry.digest for entry in node.values() if entry.kind == "folder"]
                contents.update(entry.digest for entry in node.values() if not entry.live)
            else:
                waiting += node.slots if isinstance(node, Fan) else node
        return visited | contents if files else visited

    def add(self, data: bytes) -> bytes:
        digest = sha256(data).digest()
        self._pending[digest.hex()] = data
        self._pending_bytes += len(data)
        if self._pending_bytes > limits.BLOB_BATCH_BYTES:
            self._flush(self._writer)
        return digest

    def commit(self, root: Root) -> str:
        tree = self._save(root).hex()
        self._flush(None)
        return tree

    def _update(
        self, table: bytes, edits: Mapping[bytes, Entry | None], route: tuple[int, ...]
    ) -> tuple[bytes, int]:
        """The new digest, and by how many entries the table grew."""
        node = self._part(table)
        before = node.total if isinstance(node, Fan) else len(node)
        if not isinstance(node, Fan):
            leaf = {key: entry for key, entry in {**node, **edits}.items() if entry}
            if len(leaf) <= LEAF_ENTRIES:
                return self._save(leaf) if leaf else EMPTY, len(leaf) - before
            node, edits = Fan(0, (EMPTY,) * FAN_SLOTS), leaf
        groups: dict[int, dict[bytes, Entry | None]] = {}
        for key, edit in edits.items():
            groups.setdefault(_slot(key, len(route)), {})[key] = edit
        total, slots = node.total, list(node.slots)
        for slot, group in groups.items():
            slots[slot], growth = self._update(slots[slot], group, (*route, slot))
            total += growth
        if total > LEAF_ENTRIES:
            return self._save(Fan(total, tuple(slots))), total - before
        leaf = self._gather(tuple(slots), route)
        return self._save(leaf) if leaf else EMPTY, total - before

    def _flatten(self, table: bytes, route: tuple[int, ...]) -> Leaf:
        node = self._part(table)
        if isinstance(node, Fan):
            return self._gather(node.slots, route)
        # A leaf fits in one place only. Otherwise a few forged nodes could unfold without end.
        key = next(iter(node), None)
        if key is not None and route != tuple(_slot(key, depth) for depth in range(len(route))):
            raise nodes.malformed()
        return node

    def _gather(self, slots: tuple[bytes, ...], route: tuple[int, ...]) -> Leaf:
        if len(route) >= 64:
            raise nodes.malformed()
        leaf: Leaf = {}
        for slot, table in enumerate(slots):
            leaf.update(self._flatten(table, (*route, slot)))
        return leaf

    def _part(self, table: bytes) -> Fan | Leaf:
        node = self._load(table) if table else {}
        if isinstance(node, Root):
            raise nodes.malformed()
        return node

    def _load(self, digest: bytes) -> Node:
        node = self._cache.get(digest)
        if node is None:
            node = nodes.decode(self._pending.get(digest.hex()) or self._store.blob(digest.hex()))
            self._remember(digest, node)
        return node

    def _save(self, node: Node) -> bytes:
        digest = self.add(nodes.encode(node))
        self._remember(digest, node)
        return digest

    def _remember(self, digest: bytes, node: Node) -> None:
        if len(self._cache) >= limits.CACHED_NODES:
            self._cache.clear()
        self._cache[digest] = node

    def _flush(self, writer: Executor | None) -> None:
        if self._writing:
            self._writing.result()
        if writer:
            self._writing = writer.submit(self._store.put_blobs, self._pending)
        else:
            self._store.put_blobs(self._pending)
        self._pending, self._pending_bytes = {}, 0


def _slot(key: bytes, depth: int) -> int:
    if depth >= 64:
        raise nodes.malformed()
    return int(sha256(key).hexdigest()[depth], 16)
