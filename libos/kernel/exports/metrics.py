"""Prometheus metrics, folded from leaves. Totals are kept, so a scrape reads only what is new."""

import os
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from hmac import compare_digest
from itertools import accumulate
from typing import Any

import orjson

from libos import limits
from libos.audit.keys import NO_RECORD
from libos.audit.records import Leaf
from libos.kernel.journal import Journal
from libos.kernel.questions.terms import is_ending

FILE = "metrics"
_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)
_CHARGES = (("tokens", "tokens"), ("usd", "cost_usd"))
_COUNTERS = {
    "records": "Records in the log.",
    "calls": "Verdicts on calls. A deferred call has another once it is answered.",
    "rule_hits": "Verdicts that a rule decided.",
    "shadow_verdicts": "Verdicts that rules in shadow mode would have given.",
    "errors": "Calls that ended in an error.",
    "answers": "People's answers to requests.",
    "tokens": "Tokens of model calls.",
    "cost_usd": "What model calls cost, where a budget has a price for them.",
    "processes_started": "Processes and forks.",
    "processes_ended": "Endings of processes.",
}


class Totals:
    def __init__(self, saved: Leaf) -> None:
        self.size: int = saved.get("size", 0)
        self.series: dict[str, dict[str, int]] = saved.get("series", {})
        self.open: dict[str, Any] = saved.get("open", {})  # by step: its op and when it began
        self.times: dict[str, list[int]] = saved.get("times", {})  # each bucket's own, and the sum

    def add(self, metric: str, amount: int = 1, **labels: str) -> None:
        series = self.series.setdefault(metric, {})
        key = _labels(*labels.items())
        if key not in series and len(series) >= limits.METRIC_SERIES:
            key = _labels(*((name, "other") for name in labels))
        series[key] = series.get(key, 0) + amount

    def fold(self, leaf: Leaf) -> None:
        kind, step = leaf["kind"], f"{leaf.get('pid')} {leaf.get('step')}"
        op = leaf.get("op") or self.open.get(step, ["other"])[0]
        self.add("records")
        if kind == "call":
            self.add("calls", op=op, verdict=leaf["verdict"])
            for rule in leaf["rules"]:
                self.add("rule_hits", rule=rule, verdict=leaf["verdict"])
            self.open[step] = op, leaf["time"]
            if len(self.open) > limits.METRIC_OPEN_CALLS:
                del self.open[next(iter(self.open))]
        elif kind == "outcome":
            if "error" in leaf:
                self.add("errors", op=op, error=leaf["error"])
            if began := self.open.pop(step, None):
                taken, times = max(leaf["time"] - began[1], 0), self.times.setdefault(op, [0] * 10)
                times[bisect_left(_SECONDS, taken / 1000)] += 1
                times[-1] += taken
        elif kind == "answer":
            self.add("answers", answer=leaf["answer"])
        elif kind in ("start", "fork"):
            self.add("processes_started")
        elif is_ending(leaf):
            self.add("processes_ended", state=leaf.get("as", "killed"))
        for rule in (leaf["shadow"]["rules"] or ["(default)"]) if "shadow" in leaf else ():
            self.add("shadow_verdicts", rule=rule, verdict=leaf["shadow"]["verdict"])
        for unit, metric in _CHARGES if "charges" in leaf else ():
            if amount := leaf["charges"].get(unit):
                self.add(metric, amount)

    def lines(self) -> Iterator[str]:
        for metric, help in _COUNTERS.items():
            yield from _heading(f"{metric}_total", "counter", help)
            plain = metric in ("tokens", "cost_usd", "processes_started")
            for key, amount in self.series.get(metric, {"": 0} if plain else {}).items():
                shown = amount / 1e6 if metric == "cost_usd" else amount
                yield f"libos_{metric}_total{key} {shown}"
        name = "call_duration_seconds"
        yield from _heading(name, "histogram", "From a call's latest verdict to its outcome.")
        for op, (*buckets, total) in self.times.items():
            counts = [*accumulate(buckets)]
            for most, count in zip((*map(float, _SECONDS), "+Inf"), counts, strict=True):
                yield f"libos_{name}_bucket{_labels(('op', op), ('le', str(most)))} {count}"
            yield f"libos_{name}_sum{_labels(('op', op))} {total / 1000}"
            yield f"libos_{name}_count{_labels(('op', op))} {counts[-1]}"


@lru_cache(1024)
def _labels(*labels: tuple[str, str]) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    pairs = ",".join(f'{name}="{value.translate(escapes)}"' for name, value in labels)
    return pairs and f"{{{pairs}}}"


def _heading(name: str, kind: str, help: str) -> list[str]:
    return [f"# HELP libos_{name} {help}", f"# TYPE libos_{name} {kind}"]


def exposition(journal: Journal) -> str:
    store, log = journal.store, journal.log

    def seal(size: int, data: bytes) -> bytes:
        """Totals that were altered, or are of another log, fail it and are counted again."""
        return log.key.seal(NO_RECORD, b"metrics 2", log.seal_at(size - 1) + data).hex().encode()

    def take(stop: int) -> None:
        for _, leaf, _ in log.stream(totals.size, stop):
            totals.fold(leaf)
        totals.size = stop

    totals = Totals({})
    with suppress(FileNotFoundError, LookupError, TypeError, ValueError, OverflowError):
        mac, _, data = (store.home / FILE).read_bytes().partition(b"\n")
        saved = orjson.loads(data)
        if compare_digest(mac, journal.read(lambda size: seal(size, data), int(saved["size"]))):
            totals = Totals(saved)
    size, known = journal.read(lambda _: log.tree.size), totals.size
    while totals.size < size:
        journal.read(take, min(size, totals.size + limits.EXPORT_BATCH))
    if size > known and not store.evidence:
        data = orjson.dumps(vars(totals))
        with tempfile.NamedTemporaryFile(dir=store.home, prefix=FILE, delete=False) as draft:
            draft.write(journal.read(lambda _: seal(size, data)) + b"\n" + data)
        os.replace(draft.name, store.home / FILE)
    lines = [*totals.lines()]
    for name, rows, help in (
        ("requests_waiting", "requests", "Requests that wait for a person."),
        ("processes_owned", "processes WHERE owner IS NOT NULL", "Processes that have an owner."),
    ):
        [(count,)] = journal.read(store.query, f"SELECT count(*) FROM {rows}")
        lines += [*_heading(name, "gauge", help), f"libos_{name} {count}"]
    return "\n".join([*lines, ""])
