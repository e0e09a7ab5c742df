"""Which steps wrote a file, and when that reached the user's folder. It runs inside a job."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from libos.audit.records import Leaf
from libos.kernel import index, tracking
from libos.kernel.history import NEVER
from libos.kernel.journal import Journal
from libos.kernel.questions.catalog import Catalog
from libos.kernel.questions.search import Filter, Hit, hit, matches
from libos.kernel.questions.terms import Reader, Record
from libos.kernel.state import inherited


@dataclass(frozen=True)
class Write:
    hit: Hit
    path: str
    """Absolute."""
    landed: bool
    """Whether it reached the process's branch, and was not refused or set aside."""


@dataclass(frozen=True)
class Applying:
    pid: str
    paths: list[str]
    by: str
    time: int
    position: int
    undone: bool = False


@dataclass(frozen=True)
class Blame:
    writes: list[Write]
    applies: list[Applying]
    """Both latest first."""


def family(journal: Journal, root: str) -> Iterator[list[Record]]:
    for row in journal.rows(index.FAMILY, root):
        yield journal.chain(row.pid, row.last)


def applies(reader: Reader, pid: str) -> list[Applying]:
    journal, origin = reader.journal, reader.origin(pid)
    found: dict[str, Applying] = {}
    bases: list[str] = []
    for position, leaf in inherited(journal.log, journal.chain, pid):
        if leaf["kind"] in ("start", "apply") and "tree" in leaf:
            bases.append(leaf["tree"])
        if leaf["kind"] == "apply" and leaf["pid"] == pid and (said := reader.value(position)):
            changes: Leaf = {"before": bases[-2], "after": bases[-1]}
            paths = [
                place(reader, pid, it.target) for it in tracking.writes(journal, origin, changes)
            ]
            found[leaf["undo"]] = Applying(pid, paths, said["by"], leaf["time"], position)
        elif leaf["kind"] == "undo":
            bases.pop()
            if leaf["pid"] == pid and leaf["undo"] in found:
                found[leaf["undo"]] = replace(found[leaf["undo"]], undone=True)
    return [*found.values()]


def place(reader: Reader, pid: str, path: str) -> str:
    return str((reader.origin(pid).workspace or Path()) / path)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def on_file(
    catalog: Catalog, op: str, given: str, before: int = NEVER
) -> Iterator[tuple[list[Record], str]]:
    """Steps, each with the absolute path. A relative one is from here, or from any workspace."""
    reader, given = catalog.reader, os.path.normpath(os.path.expanduser(given))
    here = {os.path.abspath(given)}
    here |= set() if catalog.journal.store.evidence else {os.path.realpath(given)}
    for name in {*map(os.path.basename, here)}:
        wanted = Filter(op=op)
        wanted.terms |= Filter(target=name).terms
        for records in matches(catalog, wanted, before):
            pid = records[-1][1]["pid"]
            actions = (it for at, leaf in records for it in reader.actions(leaf, reader.value(at)))
            paths = {place(reader, pid, it.target) for it in actions if it.op == op}
            yield from ((records, it) for it in sorted(paths & {*here, place(reader, pid, given)}))


def blame(catalog: Catalog, given: str, before: int = NEVER) -> Blame:
    reader, writes, roots = catalog.reader, [], set()
    for records, path in on_file(catalog, "fs.write", given, before):
        last = records[-1][1]
        writes.append(Write(hit(catalog, records), path, "tree" in last))
        roots.add(last.get("root") or last["pid"])
    paths = {write.path for write in writes}
    chains = (chain for root in roots for chain in family(catalog.journal, root))
    pids = {leaf["pid"] for chain in chains for _, leaf in chain if leaf["kind"] == "apply"}
    every = (each for pid in pids for each in applies(reader, pid) if each.position < before)
    ours = [replace(it, paths=sorted(both)) for it in every if (both := paths & {*it.paths})]
    writes.sort(key=lambda write: -write.hit.position)
    return Blame(writes, sorted(ours, key=lambda each: -each.position))
