"""The tree arithmetic of RFC 9162. It knows nothing of storage.

One hash is kept per leaf: that of the largest complete subtree which ends at the leaf. The root
of any earlier size, and so any proof, follows from a few of those.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

Subtree = Callable[[int, int], bytes]
"""The root of the leaves from `start` up to `end`."""


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\x00" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def peaks(size: int) -> list[int]:
    """The leaves at which the complete subtrees of a tree of this size end, left to right."""
    ends = []
    while size:
        ends.append(size - 1)
        size &= size - 1
    return ends[::-1]


class Frontier:
    """The right edge of a tree: enough to append to it and to give its root."""

    __slots__ = ("nodes", "size")

    def __init__(self, size: int = 0, nodes: Iterable[bytes] = ()) -> None:
        self.size = size
        self.nodes = list(nodes)

    def append(self, leaf: bytes) -> bytes:
        """Add a leaf, and return the hash to keep with it."""
        node = sha256(b"\x00" + leaf).digest()
        carry = self.size
        while carry & 1:
            node = sha256(b"\x01" + self.nodes.pop() + node).digest()
            carry >>= 1
        self.nodes.append(node)
        self.size += 1
        return node

    def root(self) -> bytes:
        if not self.nodes:
            return sha256().digest()
        root = self.nodes[-1]
        for node in self.nodes[-2::-1]:
            root = sha256(b"\x01" + node + root).digest()
        return root


def subtrees(fetch: Callable[[list[int]], tuple[list[bytes], bytes]]) -> Subtree:
    """Subtree roots from one `fetch` each: the hashes kept with some leaves, and the last leaf."""

    def root(start: int, end: int) -> bytes:
        ends, left = [], end - start
        while left != end & -end and left > 1:
            left -= 1 << (left - 1).bit_length() - 1
            ends.append(end - left - 1)
        nodes, leaf = fetch([*ends, end - 1])
        if left != end & -end:  # what is kept with the last covers more than this
            nodes[-1] = leaf_hash(leaf)
        return Frontier(nodes=nodes).root()

    return root


def _split(start: int, end: int) -> int:
    return start + (1 << (end - start - 1).bit_length() - 1)


def _descend(old: int, size: int, to_leaf: bool) -> tuple[int, list[tuple[int, int]]]:
    """Walk down to leaf `old - 1`, or to the largest subtree that ends there.

    Returns where that subtree starts, and the siblings passed on the way, lowest first.
    """
    start, end, siblings = 0, size, []
    while end - start > 1 and (to_leaf or end != old):
        middle = _split(start, end)
        if old <= middle:
            siblings.append((middle, end))
            end = middle
        else:
            siblings.append((start, middle))
            start = middle
    return start, siblings[::-1]


def prove_inclusion(index: int, size: int, root: Subtree) -> list[bytes]:
    return [root(*sibling) for sibling in _descend(index + 1, size, to_leaf=True)[1]]


def prove_consistency(old: int, size: int, root: Subtree) -> list[bytes]:
    start, siblings = _descend(old, size, to_leaf=False)
    return [root(*part) for part in ([(start, old)] if start else []) + siblings]


def included(leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> bool:
    """Does the proof put the leaf with this hash at `index` of the tree with this root?"""
    if not 0 <= index < size or len(leaf) != 32:
        return False
    siblings = _descend(index + 1, size, to_leaf=True)[1]
    if len(proof) != len(siblings):
        return False
    for (start, _), node in zip(siblings, proof, strict=True):
        leaf = node_hash(leaf, node) if start > index else node_hash(node, leaf)
    return leaf == root


def consistent(old: int, size: int, proof: Sequence[bytes], old_root: bytes, root: bytes) -> bool:
    """Does the proof show that the tree of `size` leaves begins with the tree of `old` leaves?"""
    if not 0 < old <= size:
        return False
    start, siblings = _descend(old, size, to_leaf=False)
    nodes = list(proof) if start else [old_root, *proof]
    if len(nodes) != len(siblings) + 1:
        return False
    before = after = nodes[0]
    for (start, _), node in zip(siblings, nodes[1:], strict=True):
        if start >= old:
            after = node_hash(after, node)
        else:
            before, after = node_hash(node, before), node_hash(node, after)
    return before == old_root and after == root


def before(index: int, size: int, proof: Sequence[bytes]) -> Frontier:
    """The tree of the leaves before `index`, which a checked proof of its inclusion holds."""
    siblings = zip(_descend(index + 1, size, to_leaf=True)[1], proof, strict=True)
    return Frontier(index, [node for (start, _), node in siblings if start < index][::-1])
