"""Where a process got a value or a label, back through other processes. It runs inside a job."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from libos import limits
from libos.audit.records import ERASED, Leaf
from libos.kernel.questions.catalog import Catalog
from libos.kernel.questions.terms import Record, folded, scalars
from libos.kernel.questions.writers import blame, place
from libos.kernel.state import inherited

K = TypeVar("K")
Finder = Callable[[str, int], Record | None]
"""The record by which a process had something before a position."""

_BY_OP = {"recv": "message", "memory.read": "object", "fs.read": "file", "model": "model"}
_BY_KIND = {"start": "goal", "goal": "goal", "fork": "fork", "apply": "apply", "label": "label"}


@dataclass(frozen=True)
class Link:
    kind: str
    """It came in by a goal, prompt, model, result, message, object, file, action, label, fork or
    replacement; or another process `wrote` it, or put it in the folder by an `apply`."""
    pid: str
    name: str
    step: int | None
    op: str | None
    target: str | None
    position: int
    time: int
    by: str | None = None


class Tracer:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.reader, journal = catalog, catalog.reader, catalog.journal
        self.records = lru_cache(8)(lambda pid: inherited(journal.log, journal.chain, pid))

    def firsts(self, pid: str, until: int, values: Mapping[K, str]) -> dict[K, Record]:
        """Where each value first came in, as whole words in any letter case."""
        left = {key: folded(value) for key, value in values.items()}
        found = {}
        for position, leaf in self.records(pid):
            if position >= until or not left:
                break
            text = folded("\0".join(scalars(self._given(position, leaf))))
            for key, value in [*left.items()]:
                if value in text and re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text):
                    found[key] = position, leaf
                    del left[key]
        return found

    def _given(self, position: int, leaf: Leaf) -> Any:
        kind = leaf["kind"]
        prompt = kind == "call" and leaf["op"] == "model"
        if not (prompt or kind in ("start", "goal", "outcome")):
            return None
        if (value := self.reader.value(position)) is None or kind in ("goal", "outcome"):
            return value
        if prompt:
            return self.reader.actions(leaf, value)[0].args["new"]
        return [value["goal"], *value["context"].values()]

    def value(self, text: str, first: Record | None) -> list[Link]:
        return self._chain(first, lambda pid, until: self.firsts(pid, until, {0: text}).get(0))

    def label(self, name: str, pid: str, until: int) -> list[Link]:
        def find(pid: str, until: int) -> Record | None:
            first = None
            for position, leaf in self.records(pid):
                if position < until and (leaf["kind"] == "fork" or name in leaf.get("lifted", ())):
                    first = None
                if position < until and not first and name in leaf.get("labels", ()):
                    first = position, leaf
            return first

        return self._chain(find(pid, until), find, labelled=True)

    def _chain(self, record: Record | None, find: Finder, labelled: bool = False) -> list[Link]:
        """Nearest first."""
        links: list[Link] = []
        while record and len(links) < 2 * limits.EXPLAIN_HOPS:
            link = self._link(*record)
            if labelled and link.kind in ("goal", "prompt"):
                link = replace(link, kind="start" if link.kind == "goal" else "action")
            links.append(link)
            heard = self._ways(link, record[1])
            ways = [(way, find(way.pid, until) if until else None) for way, until in heard]
            ways = [it for it in ways if it[1]] or (ways if len(ways) == 1 and not labelled else [])
            if not ways:
                break
            way, record = min(ways, key=lambda it: it[1][0] if it[1] else 0)
            links.append(way)
        return links

    def _ways(self, link: Link, leaf: Leaf) -> Iterator[tuple[Link, int]]:
        """The other processes that this record heard from, and how far their pasts count."""
        log = self.catalog.journal.log
        if leaf["kind"] in ("start", "fork") and (above := leaf.get("source", leaf.get("parent"))):
            yield self._wrote(above, leaf.get("spawned"), link.position, leaf), link.position
        for pid, position in leaf.get("heard", {}).items():
            if pid and not log.holds(position):
                nothing = None, None, None
                yield Link("wrote", pid, "(not in the bundle)", *nothing, position, leaf["time"]), 0
            elif pid:
                theirs = log.leaf(position)
                step = theirs.get("sent") if "took" in leaf else theirs.get("step")
                yield self._wrote(pid, step, position, theirs), position + 1
        if link.op == "fs.read" and link.target:
            started = self.records(link.pid)[0][0]
            path = place(self.reader, link.pid, link.target)
            for each in blame(self.catalog, path, started).applies:
                if not each.undone:
                    yield self._link(each.position, log.leaf(each.position)), each.position
                    return

    def _wrote(self, pid: str, step: int | None, position: int, leaf: Leaf) -> Link:
        what = self._action(pid, step)
        return Link("wrote", pid, self.reader.name(pid), step, *what, position, leaf["time"])

    def _action(self, pid: str, step: int | None) -> tuple[str | None, str | None]:
        for position, leaf in reversed(self.records(pid)) if step else ():
            if leaf["kind"] == "call" and leaf["step"] == step:
                actions = self.reader.actions(leaf, self.reader.value(position))
                return leaf["op"], actions[0].target if actions else ERASED
        return None, None

    def _link(self, position: int, leaf: Leaf) -> Link:
        pid, step, kind = leaf["pid"], leaf.get("step"), leaf["kind"]
        op, target = self._action(pid, step)
        how = _BY_KIND.get(kind) or _BY_OP.get(op or "", "result")
        if kind == "call" and op != "fs.read":
            how = "prompt"
        if "replaced" in leaf:
            how = "replacement"
        signed = leaf.get("took") or (position if kind in ("label", "apply") else None)
        by = ((signed and self.reader.value(signed)) or {}).get("by")
        return Link(how, pid, self.reader.name(pid), step, op, target, position, leaf["time"], by)
