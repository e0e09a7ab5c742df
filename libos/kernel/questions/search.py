"""Steps across runs, and a page of one run's, found through the index and read from the log."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from libos import limits
from libos.capabilities.action import OPS
from libos.capabilities.durations import parse_duration
from libos.documents import unknown
from libos.errors import BadInput
from libos.kernel.history import NEVER, Step
from libos.kernel.inspector import is_orphaned
from libos.kernel.journal import Journal
from libos.kernel.questions.catalog import Catalog
from libos.kernel.questions.terms import WORD, Record, folded
from libos.kernel.reports import StepReport, report_step
from libos.kernel.state import State

VERDICTS = ("permit", "defer", "deny")
FREE_OPS = (
    "now",
    "random",
    "sleep",
    "checkpoint",
    "catalog",
    "restart",
    "restrict",
    "recv",
    "wait",
)
When = int | str | None


@dataclass(frozen=True)
class Hit:
    pid: str
    name: str
    position: int
    """Of the step's first record."""
    step: StepReport
    invented: bool = False
    """It comes after a result that an operator made up, in a fork or below one."""


@dataclass(frozen=True)
class Found:
    hits: list[Hit]
    """Latest first."""
    before: int | None
    """Give this as `before` for the next page. None on the last."""


@dataclass(frozen=True)
class Timeline:
    pid: str
    steps: list[StepReport]
    total: int
    """How many steps the process has."""


@dataclass
class Filter:
    """All that is given has to hold."""

    op: str | None = None
    target: str | None = None
    verdict: str | None = None
    rule: str | None = None
    label: str | None = None
    text: str | None = None
    pid: str | None = None
    context: Mapping[str, Any] = field(default_factory=dict)
    since: int = 0
    until: int = NEVER

    def __post_init__(self) -> None:
        for name, known in (("op", {*OPS, *FREE_OPS, "supervise"}), ("verdict", VERDICTS)):
            if (given := getattr(self, name)) is not None and folded(given) not in known:
                raise BadInput(unknown(name, given, sorted(known)))
        named = ((name, getattr(self, name)) for name in ("op", "verdict", "rule", "label", "pid"))
        terms = {f"{name} {folded(it)}" for name, it in named if it is not None}
        terms |= {f"context {folded(f'{name}={it}')}" for name, it in self.context.items()}
        terms |= {f"word {word}" for word in WORD.findall(folded(self.text or ""))}
        whole = re.sub(r"\w+", _unless_starred, folded(self.target or ""))
        self.terms = terms | {f"target {word}" for word in WORD.findall(whole)}

    def selects(self, target: str) -> bool:
        pattern = folded("*" if self.target is None else self.target)
        return fnmatchcase(folded(target), re.sub(r"[?[]", r"[\g<0>]", pattern))


def _unless_starred(word: re.Match[str]) -> str:
    return "" if "*" in word.string[max(word.start() - 1, 0) : word.end() + 1] else word[0]


def moment(name: str, given: When, now: float, otherwise: int) -> int:
    """Milliseconds since the epoch, a date and time (local unless it says), or a time ago."""
    if not isinstance(given, str):
        return otherwise if given is None else given
    try:
        return int(datetime.fromisoformat(given.strip().upper()).timestamp() * 1000)
    except (ValueError, OverflowError):
        try:
            return int(now * 1000) - parse_duration(given)
        except BadInput:
            advice = "Write it like 2030-01-31, 2030-01-31T09:00Z, or 2h for that long ago"
            raise BadInput(f"{name}: {given!r} is not a time. {advice}.") from None


def check_limit(limit: int) -> None:
    if not 0 < limit <= limits.SEARCH_PAGE:
        raise BadInput(f"limit: a page has 1 to {limits.SEARCH_PAGE:,} steps, not {limit}.")


def candidates(catalog: Catalog, wanted: Filter, before: int = NEVER) -> Iterator[int]:
    start, stop = 0, NEVER
    if (wanted.since, wanted.until) != (start, stop):
        start, stop = catalog.between(wanted.since, wanted.until)
    return catalog.find(sorted(wanted.terms), start, min(stop, max(before, 0)))


def search(catalog: Catalog, wanted: Filter, limit: int, before: int | None) -> Found:
    """Each candidate has a job of its own, so that other threads get their turn."""

    def job(position: int) -> Hit | None:
        return hit(catalog, records) if (records := passes(catalog, wanted, position)) else None

    positions = candidates(catalog, wanted, NEVER if before is None else before)
    found = filter(None, (catalog.journal.read(job, position) for position in positions))
    hits = [*islice(found, limit + 1)]
    return Found(hits[:limit], hits[limit - 1].position if len(hits) > limit else None)


# Inside a job


def passes(catalog: Catalog, wanted: Filter, position: int) -> list[Record]:
    """The records of the step that begins there, if it does. A fork's past is its source's."""
    leaf, text = catalog.journal.log.leaf(position), folded(wanted.text or "")
    if not (leaf.get("step") and wanted.since <= leaf["time"] < wanted.until):
        return []
    records = catalog.records(leaf["pid"], leaf["step"])
    own = [it for it in records if it[1]["pid"] == leaf["pid"]]
    facts = [catalog.reader.facts(*record) for record in own]
    targets = (action.target for _, actions, _ in facts for action in actions)
    fits = (
        own[:1] == [(position, leaf)]
        and wanted.terms <= set().union(*(each for each, _, _ in facts))
        and any(text in each for _, _, each in facts)
        and (wanted.target is None or any(map(wanted.selects, targets)))
    )
    return records if fits else []


def matches(catalog: Catalog, wanted: Filter, before: int = NEVER) -> Iterator[list[Record]]:
    found = (passes(catalog, wanted, at) for at in candidates(catalog, wanted, before))
    return filter(None, found)


def hit(catalog: Catalog, records: list[Record]) -> Hit:
    pid, number = records[-1][1]["pid"], records[-1][1]["step"]
    first = next(position for position, leaf in records if leaf["pid"] == pid)
    step, reader = report(catalog.journal, pid, number, records), catalog.reader
    return Hit(pid, reader.name(pid), first, step, reader.is_invented(pid) and not step.replaced)


def report(journal: Journal, pid: str, number: int, records: list[Record]) -> StepReport:
    """A step that has an outcome speaks for itself. What another waits for, its process knows."""
    calls = [record for record in records if record[1]["kind"] == "call"]
    if calls and records[-1][1]["kind"] == "outcome":
        step = Step(*calls[0], 0)
        step.call, step.effect, step.outcome = calls[-1][0], calls[-1][1]["effect"], records[-1][0]
        return report_step(State(journal.log), step)
    state = journal.state(pid)
    return report_step(state, state.steps[number - 1], is_orphaned(journal, state))
