"""Proofs that some parts of a policy select all that another part does, or none of it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from libos import limits
from libos.capabilities import containment
from libos.capabilities.action import OPS
from libos.capabilities.arguments import ArgumentTest, OneOf, Range, texts
from libos.capabilities.containment import Shape, contains, disjoint
from libos.capabilities.globs import Clue, Pattern, fold
from libos.capabilities.targets import EVERYTHING
from libos.policy.baseline import GIT, PRIVATE_NET
from libos.policy.clues import Clues
from libos.policy.terms import TERMS
from libos.policy.tools import specimens
from libos.policy.tools.implying import Carries, all_implied, terms_follow
from libos.policy.tools.parts import Part, normal
from libos.policy.windows import SCOPES


class Piece(NamedTuple):
    """One op and one target of a part."""

    part: Part
    op: str
    shape: Shape
    exceptions: tuple[Shape, ...]
    tests: tuple[ArgumentTest, ...]


def pieces(part: Part) -> Iterator[Piece]:
    selector, wide = part.selector, part.wide
    for op, (patterns, exceptions) in selector.patterns.items():
        spared = tuple(
            Shape(*pair, not wide) for pair in zip(selector.exceptions, exceptions, strict=True)
        )
        for text, pattern in zip(selector.targets or ["**"], patterns, strict=True):
            yield Piece(part, op, Shape(text, pattern, wide), spared, selector.tests)


def is_void(piece: Piece) -> bool:
    return any(contains(each, piece.shape) for each in piece.exceptions) or _clash(piece, piece)


def apart(one: Piece, other: Piece) -> bool:
    return (
        disjoint(one.shape, other.shape)
        or any(contains(each, other.shape) for each in one.exceptions)
        or any(contains(each, one.shape) for each in other.exceptions)
        or _clash(one, other)
    )


def _clash(one: Piece, other: Piece) -> bool:
    return any(containment.excludes(a, b) for a in one.tests for b in other.tests)


class _Words(Pattern):
    """For filing a command by its rarest word. One that it contains has all of them."""

    def __init__(self, piece: Piece) -> None:
        self._words = [] if piece.shape.pattern is EVERYTHING else piece.shape.text.split()

    def clues(self) -> list[Clue]:
        return [("part", word) for word in self._words if "/" not in word]


class Shelf:
    """Parts, filed so that the few which could cover a piece are found at once."""

    def __init__(self, parts: Iterable[Part], carries: Carries = lambda *_: True) -> None:
        self.carries, self._effort = carries, limits.DIFF_COMPARISONS
        self.by_op: dict[str, list[Piece]] = defaultdict(list)
        self._twins: dict[tuple[str, str, str], list[Piece]] = defaultdict(list)
        groups: dict[str, dict[Pattern, list[Piece]]] = {op: defaultdict(list) for op in OPS}
        for piece in chain.from_iterable(map(pieces, parts)):
            self.by_op[piece.op].append(piece)
            groups[piece.op][piece.shape.pattern].append(piece)
            for key in (piece.part.meaning, piece.part.name):
                self._twins[key, piece.op, piece.shape.text].append(piece)
        self._clues = {
            op: Clues(
                (_Words(it[0]) if op == "exec" else key, _filed(it)) for key, it in each.items()
            )
            for op, each in groups.items()
        }

    def near(self, piece: Piece) -> Iterator[Piece]:
        for key in (piece.part.meaning, piece.part.name):
            yield from self._twins.get((key, piece.op, piece.shape.text), ())[: limits.DIFF_RIVALS]
        if self.by_op[piece.op]:
            marks = [None, *chain.from_iterable(_marks(piece))]
            groups = self._clues[piece.op].candidates(specimens.clue(piece.op, piece.shape))
            found = (
                each
                for it in groups
                for mark in marks
                for each in it.get(mark, ())[: limits.DIFF_RIVALS]
            )
            yield from islice(found, limits.DIFF_RIVALS * limits.DIFF_RIVALS)

    def cover(self, piece: Piece, fits: Callable[[Part], bool] = lambda _: True) -> Part | None:
        """A part that selects all of the piece, or the first of several that do between them."""
        rivals = []
        for rival in self.near(piece):
            if fits(rival.part) and self._covers_but_for_tests(rival, piece):
                if all_implied(piece.tests, rival.tests):
                    return rival.part
                rivals.append(rival)
        cases, first = [piece.tests], None
        for tests in islice(cases, limits.DIFF_SPLITS if len(rivals) > 1 else 0):
            if found := next((it for it in rivals if all_implied(tests, it.tests)), None):
                first = first or found.part
            elif halves := _split(tests, rivals):
                cases += halves
            else:
                return None
        return first if len(cases) <= limits.DIFF_SPLITS else None

    def misses(self, piece: Piece) -> bool:
        """Whether none of its parts selects any of the piece."""
        for other in self.by_op[piece.op]:
            self._effort -= 1
            if self._effort < 0 or not apart(piece, other):
                return False
        return True

    def _covers_but_for_tests(self, outer: Piece, inner: Piece) -> bool:
        big, small = outer.part, inner.part
        if not big.place and big.name in (GIT, PRIVATE_NET):  # they fire on less than they say
            return not small.place and small.name == big.name
        # `*` skips incidental commands. That costs a verdict nothing if it stops the rest.
        if inner.op == "exec" and outer.shape.pattern is EVERYTHING and may_be_incidental(inner):
            plain = big.rule and not (outer.exceptions or big.rule.clause.terms)
            if not plain or big.effect == "score" or not small.rule or small.effect == "score":
                return False
        return (
            contains(outer.shape, inner.shape)
            and all(
                disjoint(each, inner.shape) or any(contains(it, each) for it in inner.exceptions)
                for each in outer.exceptions
            )
            and terms_follow(small.spec, small.wide, big.spec, big.wide, self.carries)
            and ("over" not in big.spec or self._trips(small, big))
        )

    def _trips(self, inner: Part, outer: Part) -> bool:
        """Whether the outer limit is passed whenever the inner one is."""
        ours, theirs = inner.rule and inner.rule.over, outer.rule and outer.rule.over
        if not (ours and theirs and theirs.most <= ours.most and theirs.per >= ours.per):
            return False
        low, high = inner.spec["over"], outer.spec["over"]
        alike = all(normal(low.get(key)) == normal(high.get(key)) for key in ("sum", "bytes", "by"))
        if not alike or SCOPES.index(theirs.scope) > SCOPES.index(ours.scope):
            return False
        counted = Shelf([_counted(outer)])
        return all(map(counted.cover, pieces(_counted(inner))))


def may_be_incidental(piece: Piece) -> bool:
    """A command that a deny or defer names is stopped even where it needs no permit."""
    return piece.op == "exec" and piece.shape.wide and piece.shape.pattern is not EVERYTHING


def _counted(part: Part) -> Part:
    """What its `over` counts."""
    static = [term for term in part.rule.clause.terms if term.static] if part.rule else []
    spec = {key: part.spec[key] for key in ("op", "target", "except", "args") if key in part.spec}
    spec |= {term.key: term.written for term in static}
    if excuses := [term.written for term in static if term.key == "unless"]:
        spec["unless"] = excuses
    return Part(part.name, spec, True, part.place)


def _marks(piece: Piece) -> Iterator[Sequence[Hashable]]:
    """Lists of marks. A piece that this one covers has, as a rule, a mark from each."""
    spec = piece.part.spec
    yield from ([(key, normal(spec[key]))] for key in ("when", "image", "context") if key in spec)
    for test in piece.tests:
        if not isinstance(test, Range):
            values = containment.values_of(test) if isinstance(test, OneOf) else texts(test.operand)
            yield [(test.field, fold(it) if isinstance(it, str) else it) for it in values]


def _filed(group: list[Piece]) -> dict[Hashable, list[Piece]]:
    """By their rarest marks, those that ask the least first."""
    if len(group) <= limits.DIFF_RIVALS:
        return {None: group}
    offers = [(piece, [*_marks(piece)]) for piece in sorted(group, key=_demands)]
    counts = Counter(mark for _, lists in offers for marks in lists for mark in marks)
    filed: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece, lists in offers:
        for mark in min(lists, key=lambda it: sum(map(counts.__getitem__, it)), default=[None]):
            filed[mark].append(piece)
    return filed


def _demands(piece: Piece) -> int:
    return len(piece.tests) + sum(key in piece.part.spec for key in (*TERMS, "over"))


def _split(
    tests: tuple[ArgumentTest, ...], rivals: list[Piece]
) -> list[tuple[ArgumentTest, ...]] | None:
    """Into cases that make up the whole: a list in halves, or a range where a rival's ends."""
    for at, test in enumerate(tests):
        cases: list[ArgumentTest] = []
        theirs = [it for rival in rivals for it in rival.tests if it.field == test.field]
        if test.single and theirs and isinstance(test, OneOf) and len(test.keys) > 1:
            values = [*containment.values_of(test)]
            cases = [OneOf(test.field, "in", values[side::2], test.wide) for side in (0, 1)]
        elif test.single and isinstance(test, Range):
            ranges = [it for it in theirs if isinstance(it, Range)]
            cuts = [*(it.low for it in ranges), *((it.high[0], it.high[1] + 1) for it in ranges)]
            for number, nudge in cuts:
                if test.low < (number, nudge) <= test.high and abs(number) < float("inf"):
                    cases = [Range(test.field, "range", {}, test.wide) for _ in range(2)]
                    vars(cases[0]).update(low=test.low, high=(number, nudge - 1))
                    vars(cases[1]).update(low=(number, nudge), high=test.high)
                    break
        if cases:
            return [(*tests[:at], case, *tests[at + 1 :]) for case in cases]
    return None
