"""Writing a bundle. What belongs in it is found in the sealed records, and never in an index."""

import os
import tempfile
from array import array
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from libos import limits
from libos.audit import bundle
from libos.audit.bundle import carries, line
from libos.audit.log import PAGE
from libos.audit.proofs import Prover, claimed
from libos.audit.records import STUB, Leaf
from libos.audit.succession import key_records
from libos.audit.verify import Progress
from libos.errors import BadInput
from libos.kernel.inspector import signed_head
from libos.kernel.journal import Journal
from libos.kernel.refolding import TREES
from libos.memory.compare import compare
from libos.memory.nodes import held
from libos.memory.trees import Trees


class Exported(NamedTuple):
    pid: str
    processes: int
    records: int
    bytes: int


class Selection:
    """A pass over the log, for a process, all below it, and the part of those it came from."""

    def __init__(self, journal: Journal, pid: str, payloads: bool) -> None:
        self._journal, self._pid, self._payloads = journal, pid, payloads
        root = journal.read(lambda _: journal.state(journal.state(pid).root))
        self._root, self.size = root.pid, root.first  # no record before that is of the family
        self._openings: dict[str, tuple[int, Leaf]] = {}  # of its whole family
        self._positions: dict[str, array[int]] = {}
        self._erased: set[str] = set()

    def read(self) -> bool:
        """Whether there is more."""
        log = self._journal.log
        stop = min(log.tree.size, self.size + PAGE)
        for position, leaf, _ in log.stream(self.size, stop):
            pid = leaf.get("pid", "")
            if leaf.get("root", pid) == self._root:
                self._openings.setdefault(pid, (position, leaf))
                self._positions.setdefault(pid, array("q")).append(position)
                if leaf["kind"] == "erase":
                    self._erased.add(pid)
        self.size = stop
        return stop < log.tree.size

    def shares(self) -> dict[str, Leaf]:
        """By process, how much of it the bundle has."""
        whole, needs = {self._pid}, dict[str, tuple[int, int]]()
        for pid, (_, leaf) in self._openings.items():
            whole |= {pid} if leaf.get("parent") in whole else set()
        needs |= dict.fromkeys(whole, (self.size, self.size))

        def need(pid: str, last: int, text: int) -> None:
            was = needs.get(pid, (0, 0))
            needs[pid] = max(last, was[0]), max(text, was[1])

        shares = {}
        for pid, (first, leaf) in reversed(self._openings.items()):  # so each before its origin
            if pid not in needs:
                continue
            if "parent" in leaf:
                need(leaf["parent"], first, 0)
            if "source" in leaf:  # its past is the fork's own, and later restrictions bind it too
                # A cut can fall between two records. Only the next shows that none is left out.
                end = next(at for at in self._positions[leaf["source"]] if at >= leaf["cut"])
                reach = max([end, *leaf["restrictions"]])
                need(leaf["source"], reach, min(leaf["cut"], needs[pid][1]))
            last = max([first, *(at for at in self._positions[pid] if at <= needs[pid][0])])
            shown = self._payloads and (pid in whole or pid not in self._erased)
            text = min(last, needs[pid][1]) if shown else 0
            shares[pid] = {
                "last": last,
                "whole": int(pid in whole),
                "text": text,
                "terms": int(shown),
            }
        return shares

    def positions(self, shares: dict[str, Leaf]) -> list[int]:
        kept = ((at, it["last"]) for pid, it in shares.items() for at in self._positions[pid])
        return sorted(at for at, last in kept if at <= last)


def export(journal: Journal, pid: str, file: Path, payloads: bool, progress: Progress) -> Exported:
    journal.store.check_own()
    if file.is_dir() or not file.parent.is_dir():
        raise BadInput(f"{file} can't be written. Name a file in a folder that exists.")
    if file.resolve().is_relative_to(journal.store.root.resolve()):
        raise BadInput(f"{file} is inside the store. Name a file elsewhere.")
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".bundle-") as draft:
        selection = Selection(journal, pid, payloads)
        while journal.read(lambda _: selection.read()):
            progress(selection.size, 2 * journal.log.tree.size)
        shares, size = selection.shares(), selection.size
        positions = selection.positions(shares)
        blobs = _blobs(journal, shares, positions)
        statement: Leaf = {"kind": "export", "of": pid, "size": size, "processes": shares}
        statement["blobs"] = bundle.digest_of(blobs)

        def record(_: None) -> str:
            # An index finds them, but a bundle that lacked one would not verify.
            found = key_records(journal.store)
            keys = [0, *(at for at, leaf in found if journal.log.leaf(at) == leaf)]
            statement.update(time=journal.now, keys=keys)
            journal.log.append({**statement}, None, None)
            return signed_head(journal)

        note = journal.write(record)
        positions = sorted([*positions, *statement["keys"], claimed(note).size - 1])
        for count, text in enumerate(_lines(journal, note, statement, positions, blobs)):
            draft.write(text)
            if draft.tell() > limits.BUNDLE_BYTES:
                raise BadInput(
                    f"The bundle would be over {limits.BUNDLE_BYTES:,} bytes. Export a process "
                    "further down the tree, or use --no-payloads."
                )
            progress(size + size * count // (len(positions) + len(blobs) + 3), 2 * size)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, done := f"{draft.name}.done")
        os.replace(done, file)
        return Exported(pid, len(shares), len(positions), draft.tell())


def _blobs(journal: Journal, shares: dict[str, Leaf], positions: list[int]) -> list[str]:
    """The policies, the trees, and the content of just those files in which two trees differ."""
    policies, named = set[str](), dict[str, None]()

    def note(page: list[int]) -> None:
        for position in page:
            leaf = journal.log.leaf(position)
            policies.update([leaf["policy"]] if "policy" in leaf else ())
            mine = [leaf[name] for name in TREES if name in leaf]
            shown = mine and position <= shares[leaf["pid"]]["text"]
            if shown and not journal.log.is_erased(position):
                named.update(dict.fromkeys(mine))

    for at in range(0, len(positions), PAGE):
        journal.read(note, positions[at : at + PAGE])
    trees = Trees(journal.store)
    needed = trees.reach(map(bytes.fromhex, named), files=False)
    for old, new in pairwise(map(trees.root, named)):
        for pair in compare(trees, old, new).values():
            if len(digests := {it.digest if it else b"" for it in map(held, pair)}) > 1:
                needed |= digests
    return sorted(policies | {digest.hex() for digest in needed if digest})


def _lines(
    journal: Journal, note: str, statement: Leaf, positions: list[int], blobs: list[str]
) -> Iterator[bytes]:
    store, prover = journal.store, Prover(journal.store, claimed(note))
    sql = "SELECT CAST(leaf AS BLOB), CAST(payload AS BLOB) FROM records WHERE position = ?"

    def record(position: int) -> bytes:
        leaf, more = journal.log.leaf(position), {}
        [(text, payload)] = store.query(sql, (position,))
        if carries(statement["processes"].get(leaf.get("pid")), position, leaf):
            if journal.log.open(position, leaf, payload) is not None:
                more["payload"] = payload
            elif (order := int.from_bytes(payload[:STUB])) < statement["size"]:
                more["erased"] = order
            else:
                raise BadInput(f"Process {leaf['pid']} was erased meanwhile. Export it again.")
        proof = b"".join(prover.inclusion(position, text))
        return line(record=position, leaf=text.decode(), proof=proof, **more)

    yield bundle.FIRST + line(head=note)
    for position in positions:
        yield journal.read(record, position)
    yield line(blobs=blobs)
    for digest in blobs:
        yield line(blob=store.blob(digest))
    yield bundle.LAST
