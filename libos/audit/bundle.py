"""The file of a bundle, as docs/formats.md specifies it: lines of JSON, with no names of files.

Its `export` record is in the log like any other, and states all that the bundle has to hold.
"""

import os
from base64 import b64decode
from hashlib import sha256
from typing import Any, BinaryIO

import orjson

from libos import limits
from libos.audit import merkle, proofs, succession
from libos.audit.evidence import UNTRUSTED_KEY, WITHHELD, EvidenceStore, named_key
from libos.audit.notes import Head, Verifier
from libos.audit.records import STUB, Leaf, Records
from libos.audit.verify import Progress, Verified, rows
from libos.errors import BadInput, StoreError, Tampered

FIRST, LAST = b"libos bundle 1\n", b"end\n"
TERMS = ("start", "fork", "own", "grant", "restrict")  # records that say what a process may do


def carries(share: Leaf | None, position: int, leaf: Leaf) -> bool:
    """Whether a bundle has a record's payload. `share` is what it states of that process."""
    if not share or "payload" not in leaf:
        return False
    return bool(position <= share["text"] or (share["terms"] and leaf["kind"] in TERMS))


def digest_of(blobs: list[str]) -> str:
    return sha256("".join(blobs).encode()).hexdigest()


def line(**fields: Any) -> bytes:
    return orjson.dumps(fields, default=proofs.encode, option=orjson.OPT_APPEND_NEWLINE)


class Bundle:
    """Checks a file into a private store, where a record's `node` is its proof of inclusion."""

    def __init__(self, file: BinaryIO, store: EvidenceStore, progress: Progress) -> None:
        self._file, self._store, self._progress = file, store, progress
        self._size = os.fstat(file.fileno()).st_size
        self._number, self._count = 1, 0
        self._keys: list[tuple[int, Leaf]] = []
        self._last: dict[str, int] = {}
        self.statement: Leaf = {}

    def load(self, trusted: Verifier | None) -> None:
        self._check_frame()
        try:
            self._note = self._next("head")["head"]
            self._head = proofs.claimed(self._note)  # its signer follows from the records
            self._store.write("INSERT INTO head VALUES (1, ?)", [(self._note.encode(),)])
            self._load_records()
            self._check_signature(trusted)
            self._check_statement()
            self._load_blobs()
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise self._fault("makes no sense") from None

    def _check_frame(self) -> None:
        file, place = self._file, self._store.place
        if (first := file.readline(len(FIRST) + 8)) != FIRST:
            why = "needs a newer libos, or had its line ends changed"
            why = why if first.startswith(FIRST[:-2]) else "is not from `agentctl audit export`"
            raise BadInput(f"{place} can't be read as a bundle: it {why}.")
        if self._size > limits.BUNDLE_BYTES:
            raise BadInput(f"{place} is over the {limits.BUNDLE_BYTES:,} bytes of a bundle.")
        if os.pread(file.fileno(), len(LAST) + 1, self._size - len(LAST) - 1) != b"\n" + LAST:
            raise self._store.tampered(f"it is cut short, at byte {self._size:,}")
        self._store.check_room(2 * self._size)

    def _fault(self, what: str) -> StoreError:
        return self._store.tampered(f"line {self._number} {what}")

    def _next(self, *names: str, optional: tuple[str, ...] = ()) -> Leaf:
        self._number += 1
        text = self._file.readline(limits.BUNDLE_LINE_BYTES)
        if not text.endswith(b"\n") or text.count(b",") > limits.BUNDLE_LINE_ITEMS:
            raise self._fault("is too long")
        self._progress(self._file.tell(), self._size)
        fields: Leaf = {} if text == LAST else orjson.loads(text)
        if fields.keys() - optional != {*names}:
            raise self._fault(f"should hold the next {names[0]}")
        return fields

    def _load_records(self) -> None:
        position = -1
        while position < self._head.size - 1:
            fields = self._next("record", "leaf", "proof", optional=("payload", "erased"))
            if type(fields["record"]) is not int or fields["record"] <= position:
                raise self._fault("is out of order")
            position, text, proof = fields["record"], fields["leaf"].encode(), _raw(fields["proof"])
            if not proofs.includes(self._head, position, text, proofs.split(proof)):
                raise self._fault(f"has a record {position} that its head does not cover")
            leaf, payload = orjson.loads(text), None
            if "erased" in fields:
                payload = int.to_bytes(fields["erased"], STUB)
            elif "payload" in fields:
                payload = _raw(fields["payload"])
                if leaf.get("payload") != sha256(payload).hexdigest():
                    raise self._fault(f"has another payload than record {position} had")
            elif "payload" in leaf:
                payload = WITHHELD
            row = (position, self._last.get(leaf.get("pid", "")), text, proof, b"", payload)
            self._store.write("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", [row])
            if "pid" in leaf:
                self._last[leaf["pid"]] = position
            elif leaf["kind"] in ("store", "key"):
                self._keys.append((position, leaf))
            elif position != self._head.size - 1:
                raise self._fault(f"has a record {position} that is not of its run")
            self._count += 1
        self.statement = leaf

    def _check_signature(self, trusted: Verifier | None) -> None:
        if self.statement["kind"] != "export":
            raise self._fault("should be the record of an export")
        if missing := {0, *self.statement["keys"]} - {at for at, _ in self._keys}:
            raise self._store.tampered(f"record {min(missing)} is missing")
        self._trusted = trusted or named_key(self._store)
        try:
            self._latest = succession.follow(self._trusted, self._keys[1:])[-1]
            self._latest.open_head(self._note)
        except ValueError as error:
            raise self._store.tampered(
                f"its head does not verify with {self._trusted}, as {error}"
            ) from None

    def _check_statement(self) -> None:
        """Every process is there from its first record to the stated one, and no other is."""
        fault, records = self._store.tampered, Records(self._store, None)
        shares, seqs = self.statement["processes"], dict[str, int]()
        for position, _, text, _, _, payload in rows(self._store, lambda *_: None):
            if pid := (leaf := orjson.loads(text)).get("pid"):
                if pid not in shares or position > shares[pid]["last"]:
                    raise fault(f"record {position} is not of its run")
                if leaf["seq"] != (seq := seqs.get(pid, 0)):
                    raise fault(f"process {pid} lacks a record before record {position}")
                seqs[pid] = seq + 1
            if carries(shares.get(pid), position, leaf):
                records.open(position, leaf, payload)
            elif payload != (WITHHELD if "payload" in leaf else None):
                raise fault(f"record {position} has a payload that the export left out")
        for pid, share in shares.items():
            if self._last.get(pid) != share["last"]:
                raise fault(f"record {share['last']}, the last of process {pid}, is missing")

    def _load_blobs(self) -> None:
        if digest_of(digests := self._next("blobs")["blobs"]) != self.statement["blobs"]:
            raise self._fault("is not the list of blobs that was exported")
        for digest in digests:
            data = _raw(self._next("blob")["blob"])
            if sha256(data).hexdigest() != digest:
                raise self._fault(f"is not blob {digest[:12]}")
            self._store.put_blobs({digest: data})
        if self._file.read(len(LAST) + 1) != LAST:
            raise self._fault("should be the last")

    def compare(self, kept: str, proof: str | None) -> Head:
        """The kept head, once it is shown to be of the same history."""
        try:
            head = succession.open_kept(kept, self._latest, self._keys[1:])
        except ValueError as error:
            raise Tampered(f"The given head does not verify, as {error}.") from None
        if proof is not None:
            proofs.compare([head, self._head], proofs.Proof.parse(proof))
            return head
        sql = "SELECT position, leaf, node FROM records WHERE position IN (?1 - 1, ?1)"
        for position, text, hashes in self._store.query(sql, (min(head.size, 2**62),)):
            tree = merkle.before(position, self._head.size, proofs.split(hashes))
            if position < head.size:
                tree.append(text)
            if tree.root() != head.root:
                raise self._store.tampered(f"its first {head.size} records differ from that head")
            return head
        raise BadInput(
            f"The bundle's head has {self._head.size} records and the given one {head.size}. To "
            "compare them, give with --proof what the store's operator gets from "
            "`agentctl audit prove --since OLDER --head NEWER`."
        )

    def describe(self, trusted: bool, kept: Head | None) -> Verified:
        shares, size = self.statement["processes"], self.statement["size"]
        whole = [pid for pid, share in shares.items() if share["whole"]]
        below = f" and of the {len(whole) - 1} below it" if whole[1:] else ""
        holds = (
            f"It holds every record of process {self.statement['of']}{below}, "
            f"as of the log's first {size}."
        )
        caveats = [
            "That no record is missing is the word of the key's holder, given in record "
            f"{self._head.size - 1}. Verifying the whole store checks it.",
            "A key that has leaked, even one that was since replaced, could sign a false bundle.",
            "It shows nothing of what came later, of other runs, or of what an agent did without "
            "going through libos. Its times and names are as that machine gave them.",
        ]
        if not trusted:
            caveats.append(UNTRUSTED_KEY)
        elif self._latest is not self._trusted:
            caveats.append(f"The given key has handed over to {self._latest}, which signed it.")
        if kept is None:
            caveats.append(
                "Without a head kept elsewhere, a second history written by the key's holder "
                "can't be ruled out. Give one with --head."
            )
        elif kept.size <= max(share["last"] for share in shares.values()):
            caveats.append(f"The given head does not cover the records from {kept.size} on.")
        left_out = [
            f"Process {pid} is here only as it was at record {share['last']}, when the run came "
            "from it. Its state and what it has spent may have changed since."
            for pid, share in shares.items()
            if not share["whole"]
        ]
        if not any(share["text"] for share in shares.values()):
            left_out.append("It was exported without payloads, which show as erased.")
        key = str(self._trusted)
        return Verified(self._count, self._count, key, caveats, left_out, holds)


def _raw(text: str) -> bytes:
    return b64decode(text, validate=True)
