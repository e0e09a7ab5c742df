"""Proofs as text: of inclusion as C2SP `tlog-proof`, of consistency as `tlog-witness` has it."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from libos.audit import merkle
from libos.audit.notes import Head, Verifier
from libos.audit.store import Store
from libos.errors import BadInput, Tampered

INCLUSION = "c2sp.org/tlog-proof@v1\n"
_SIZE, _HASH = "(0|[1-9][0-9]{0,17})", "[A-Za-z0-9+/]{43}="
_OPENING = f"(?:{re.escape(INCLUSION)}extra ([A-Za-z0-9+/]*+={{0,2}})\nindex|old)"


class Proof(NamedTuple):
    leaf: bytes | None
    """None if it is of consistency."""
    number: int
    """The record's position, or the size of the earlier head."""
    hashes: list[bytes]
    note: str

    def __str__(self) -> str:
        first = "old" if self.leaf is None else f"{INCLUSION}extra {encode(self.leaf)}\nindex"
        return "\n".join([f"{first} {self.number}", *map(encode, self.hashes), "", self.note])

    @classmethod
    def parse(cls, text: str) -> "Proof":
        parts = re.fullmatch(f"(?s){_OPENING} {_SIZE}\n((?:{_HASH}\n){{0,64}})\n(.+)", tidy(text))
        if not parts or len(parts[1] or "") % 4:
            raise BadInput("That is not a proof as `agentctl audit prove` prints one.")
        leaf = None if parts[1] is None else b64decode(parts[1])
        return cls(leaf, int(parts[2]), [*map(b64decode, parts[3].split())], parts[4])


def encode(data: bytes) -> str:
    return b64encode(data).decode()


def tidy(note: str) -> str:
    """As it was before an editor or a mail program had it."""
    return note.replace("\r\n", "\n").strip() + "\n"


def claimed(note: str) -> Head:
    """What a head says, whoever signed it. Only for one that the user vouches for."""
    if not (parts := re.match(f".+\n{_SIZE}\n({_HASH})\n", tidy(note))):
        raise BadInput("That is not a head as `agentctl audit head` prints one.")
    return Head(int(parts[1]), b64decode(parts[2]))


class Prover:
    """The kept hashes have no seal, so each proof is checked before it is given out."""

    def __init__(self, store: Store, head: Head) -> None:
        self._store, self.head = store, head
        self._root = lru_cache(4096)(merkle.subtrees(self._fetch))

    def _fetch(self, positions: list[int]) -> tuple[list[bytes], bytes]:
        sql = f"""SELECT CAST(node AS BLOB), CASE WHEN position = ? THEN CAST(leaf AS BLOB) END
            FROM records WHERE position IN (?{", ?" * (len(positions) - 1)}) ORDER BY position"""
        if len(rows := self._store.query(sql, (positions[-1], *positions))) < len(positions):
            raise self._store.tampered(f"one of the records {positions} is missing")
        return [node for node, _ in rows], rows[-1][1]

    def earlier(self, size: int) -> Head:
        return Head(size, self._root(0, size))

    def inclusion(self, position: int, leaf: bytes) -> list[bytes]:
        hashes = merkle.prove_inclusion(position, self.head.size, self._root)
        if not includes(self.head, position, leaf, hashes):
            raise self._store.tampered(f"record {position} is not in the tree of that head")
        return hashes

    def consistency(self, old: Head) -> list[bytes]:
        if not 0 < old.size <= self.head.size:
            raise Tampered(f"A log of {self.head.size} records can't extend one of {old.size}.")
        hashes = merkle.prove_consistency(old.size, self.head.size, self._root)
        if not extends(self.head, old, hashes):
            raise self._store.tampered(f"its first {old.size} records differ from the given head")
        return hashes


def includes(head: Head, position: int, leaf: bytes, hashes: list[bytes]) -> bool:
    return merkle.included(merkle.leaf_hash(leaf), position, head.size, hashes, head.root)


def extends(new: Head, old: Head, hashes: list[bytes]) -> bool:
    return merkle.consistent(old.size, new.size, hashes, old.root, new.root)


def split(data: bytes) -> list[bytes]:
    return [data[at : at + 32] for at in range(0, len(data), 32)]


def check(proof: Proof, verifier: Verifier, kept: str | None) -> Head:
    """The proof's own head. `kept` is the earlier one for a proof of consistency."""
    try:
        head = verifier.open_head(proof.note)
    except ValueError as error:
        raise Tampered(f"The proof's head does not verify, as {error}.") from None
    if proof.leaf is not None:
        if not includes(head, proof.number, proof.leaf, proof.hashes):
            raise Tampered(f"The proof does not put that record at position {proof.number}.")
        if kept is not None and claimed(kept) != head:
            raise Tampered("The proof is for another head than the given one: `prove --head`.")
    elif kept is None:
        raise BadInput("A proof of consistency starts from an earlier head. Give it with --head.")
    else:
        compare([claimed(kept), head], proof)
    return head


def compare(heads: Iterable[Head], proof: Proof) -> None:
    old, new = sorted(heads)
    if proof.number != old.size or not extends(new, old, proof.hashes):
        raise Tampered(
            f"The proof does not show that the head of {new.size} records extends the one of "
            f"{old.size}."
        )
