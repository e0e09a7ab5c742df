"""What a source went on to touch: the ways by which a label passes, followed after the fact."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from libos import limits
from libos.audit.records import Leaf
from libos.errors import BadInput
from libos.kernel.questions.catalog import Catalog
from libos.kernel.questions.search import Filter, Hit, hit, matches
from libos.kernel.questions.terms import Record
from libos.kernel.questions.writers import Applying, applies, is_within, on_file, place

_INERT = ("fs.read", "memory.read")


@dataclass(frozen=True)
class Exposure:
    pid: str
    name: str
    how: str
    """source, start, fork, heard (a message, object, result or merge) or file."""
    via: str | None
    """The process that it came from."""
    step: int | None
    position: int


@dataclass
class Spread:
    exposed: list[Exposure] = field(default_factory=list)
    steps: list[Hit] = field(default_factory=list)
    """What they then did or tried, oldest first, but for reading files and objects."""
    applies: list[Applying] = field(default_factory=list)
    more: int = 0
    """How many steps were left out, past the limit."""


def spread(catalog: Catalog, wanted: Filter, step: int | None, limit: int) -> Spread:
    def sources(_: None) -> set[int]:
        if step is None:
            ops = (op for op in ("fs.read", "fs.write") if wanted.op in (None, op))
            filed = (it for op in ops for it, _ in on_file(catalog, op, wanted.target or ""))
            own = (it for it in filed if wanted.pid in (None, it[-1][1]["pid"]))
            steps: Iterable[list[Record]] = chain(matches(catalog, wanted), own)
        elif records := step > 0 and catalog.records(wanted.pid or "", step):
            steps = [records]
        else:
            raise BadInput(f"Process {wanted.pid} has no step {step}.")
        calls = (it for records in steps for it in records if it[1]["kind"] == "call")
        return {at for at, leaf in calls if leaf["verdict"] == "permit" or "approval" in leaf}

    journal = catalog.journal
    walk = _Walk(catalog, journal.read(sources), limit)
    size = journal.log.tree.size
    for start in journal.log.pages(min(walk.sources, default=size), size, limits.EXPORT_BATCH):
        journal.read(walk.take, (start, min(size, start + limits.EXPORT_BATCH)))
    return walk.found


class _Walk:
    def __init__(self, catalog: Catalog, sources: set[int], limit: int) -> None:
        self.catalog, self.sources, self.limit = catalog, sources, limit
        self.found = Spread()
        self.since: dict[str, int] = {}

    def take(self, span: tuple[int, int]) -> None:
        reader, found = self.catalog.reader, self.found
        for position, leaf, _ in self.catalog.journal.log.stream(*span):
            if not (pid := leaf.get("pid")):
                continue
            if pid not in self.since:
                if way := self._way(position, leaf):
                    self.since[pid] = position
                    name, step = reader.name(pid), leaf.get("step")
                    found.exposed.append(Exposure(pid, name, *way, step, position))
            elif leaf["kind"] == "apply":
                found.applies += [it for it in applies(reader, pid) if it.position == position]
            elif leaf["kind"] == "call" and "policy" in leaf and leaf["op"] not in _INERT:
                self._count(position, leaf)

    def _count(self, position: int, leaf: Leaf) -> None:
        records = self.catalog.records(leaf["pid"], leaf["step"])
        since = self.since[leaf["pid"]]
        calls = [at for at, it in records if it["kind"] == "call" and at > since]
        if calls[:1] != [position]:  # it is being judged again
            return
        if len(self.found.steps) < self.limit:
            self.found.steps.append(hit(self.catalog, records))
        else:
            self.found.more += 1

    def _way(self, position: int, leaf: Leaf) -> tuple[str, str | None] | None:
        kind = leaf["kind"]
        if position in self.sources:
            return "source", None
        others = leaf.get("heard", {})
        if kind in ("start", "fork"):
            others = {leaf.get("source", leaf.get("parent")): leaf.get("cut", position)}
        for pid, until in others.items():
            if self.since.get(pid, until + 1) <= until:
                return "heard" if "heard" in leaf else kind, pid
        admitted = leaf.get("verdict") == "permit" or "approval" in leaf
        if kind == "call" and admitted and self.found.applies:
            reader, pid = self.catalog.reader, leaf["pid"]
            actions = reader.actions(leaf, reader.value(position))
            seen = [it.target for it in actions if it.op == "fs.read"]
            seen += ["."] if leaf["op"] == "exec" else []  # a command sees its whole workspace
            folders = [place(reader, pid, path) for path in seen]
            for each in self.found.applies:
                if any(is_within(path, folder) for path in each.paths for folder in folders):
                    return "file", each.pid
        return None
