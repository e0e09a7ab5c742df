"""Two runs side by side, from the first step at which they differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain, count, islice, takewhile, zip_longest
from typing import TYPE_CHECKING, Any

from libos.audit.values import canonical
from libos.kernel.journal import Journal
from libos.kernel.reports import StepReport
from libos.kernel.state import State

if TYPE_CHECKING:
    from libos.kernel.questions.asking import Questions

_PAGE = 200
_FIELDS = ("op", "target", "args", "verdict", "outcome", "result", "error")
_KEPT = ("op", "verdict", "outcome")  # by an erasure
_CHANCE = {"now": "result", "random": "result", "spawn": "result", "wait": "target"}


@dataclass(frozen=True)
class Pair:
    left: StepReport | None
    right: StepReport | None
    differs: list[str]
    """The fields that do, if both runs have this step. Just `erased` if that can't be told."""


@dataclass(frozen=True)
class Comparison:
    left: str
    right: str
    setup: dict[str, tuple[Any, Any]]
    """Whichever of their name, goal, context, model, grants and policy's digest differ."""
    shared: int
    """How many steps are alike, from the first."""
    pairs: list[Pair]
    """The steps after those, lined up by op and target. None if the runs never part."""


def compare(kernel: "Questions", left: str, right: str, limit: int) -> Comparison:
    (left, ours), (right, theirs) = kernel._read(left, _setup), kernel._read(right, _setup)
    setup = {name: (it, theirs[name]) for name, it in ours.items() if it != theirs[name]}
    both = zip_longest(_steps(kernel, left), _steps(kernel, right))
    shared, rest = 0, []
    for pair in both:
        if None in pair or _differs(*pair):
            rest = [pair, *islice(both, limit - 1)]
            break
        shared += 1
    lefts, rights = ([pair[side] for pair in rest if pair[side]] for side in (0, 1))
    keys = ([(it.op, it.op != "wait" and it.target) for it in side] for side in (lefts, rights))
    pairs = []
    for _, *ends in SequenceMatcher(None, next(keys), next(keys), autojunk=False).get_opcodes():
        for one, other in zip_longest(lefts[ends[0] : ends[1]], rights[ends[2] : ends[3]]):
            pairs.append(Pair(one, other, _differs(one, other) if one and other else []))
    return Comparison(left, right, setup, shared, pairs)


def _setup(_: Journal, state: State) -> tuple[str, dict[str, Any]]:
    spec = state.spec
    known = {name: spec[name] for name in ("name", "goal", "context", "grants")}
    model = spec["image"] and spec["image"]["model"]
    return state.pid, known | {"model": model, "policy": state.policy_digest}


def _steps(kernel: "Questions", pid: str) -> Iterator[Any]:
    pages = (kernel.timeline(pid, after, _PAGE).steps for after in count(0, _PAGE))
    return chain.from_iterable(takewhile(bool, pages))


def _differs(left: StepReport, right: StepReport) -> list[str]:
    """Not what differs between any two runs: the time, random numbers and children's pids."""
    gone = left.erased or right.erased
    fields = (name for name in (_KEPT if gone else _FIELDS) if name != _CHANCE.get(left.op))
    found = [it for it in fields if canonical(getattr(left, it)) != canonical(getattr(right, it))]
    return found or ["erased"] * gone
