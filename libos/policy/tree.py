"""A tree over the argument tests of rules that share an effect and a target."""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from math import isfinite
from sys import intern
from typing import Any, NamedTuple

from libos.capabilities.arguments import MISSING, ArgumentTest, Glob, OneOf, Range, number
from libos.capabilities.globs import fold
from libos.policy.clues import Clues
from libos.policy.situation import Facts, Test

_FEW = 2  # so few rules are quicker to try than to look up


class Entry(NamedTuple):
    position: int
    tests: tuple[ArgumentTest, ...]  # those that the path through the tree has not settled
    guard: Test | None
    terms: tuple[Test, ...]  # what the guard tries when nothing is assumed, to save calling it

    def without(self, test: ArgumentTest) -> "Entry":
        return self._replace(tests=tuple(each for each in self.tests if each is not test))


_Members = list[tuple[Entry, Any]]
_Branch = Callable[[Mapping[str, Any], Facts, list[int]], None]
_Check = tuple[str, set[Hashable] | None, Any, Any, ArgumentTest]  # field, texts, low, high, test
_Row = tuple[int, tuple[_Check, ...], Any, tuple[Test, ...]]  # position, checks, guard, terms
_Plan = tuple[tuple[int, ...], tuple[_Branch, ...], tuple[_Row, ...]]  # sure, looked up, tried


class Node:
    """Rules of one effect. Inner nodes split on first use: `in` lists make a whole tree huge."""

    __slots__ = ("_entries", "_plan", "_room", "_wide")

    def __init__(self, entries: list[Entry], wide: bool, room: int) -> None:
        self._entries, self._wide, self._room = entries, wide, room
        self._plan: _Plan | None = None

    def collect(self, args: Mapping[str, Any], facts: Facts, hits: list[int]) -> None:
        """Adds the positions of rules that fire: at least as many as it has room for."""
        certain, branches, rest = self._plan or self.split()
        if certain:
            hits += certain
        if branches:
            for branch in branches:
                branch(args, facts, hits)
        room = self._room
        for position, checks, guard, terms in rest:
            for field, texts, low, high, test in checks:
                # Text against a list and a number against bounds, without the test's five calls.
                value: Any = args.get(field) if type(args) is dict else None
                kind = type(value)
                if texts and kind is str:
                    if (fold(value) if self._wide else value) not in texts:
                        break
                elif low and (kind is int or (kind is float and isfinite(value))):
                    if not low <= (value, 0) <= high:
                        break
                elif not test.holds(args):
                    break
            else:
                for holds in terms if guard is None or facts[5].assume is None else (guard,):
                    if not holds(facts):
                        break
                else:
                    hits.append(position)
                    if not (room := room - 1):
                        return

    def split(self) -> _Plan:
        certain, rest = [], []
        offers = [(e, [(_axis(e, test), test) for test in e.tests]) for e in self._entries]
        counts = Counter(axis for _, axes in offers for axis, _ in axes if axis)
        members: dict[Hashable, _Members] = defaultdict(list)
        for entry, axes in offers:
            if shared := [(axis, test) for axis, test in axes if counts[axis] > _FEW]:
                axis, test = max(shared, key=lambda offer: counts[offer[0]])
                members[axis].append((entry, test))
            elif entry.tests or entry.guard:
                checks = tuple(map(_check, entry.tests))
                rest.append((entry.position, checks, entry.guard, entry.terms))
            else:
                certain.append(entry.position)
        branches = [
            _BRANCHES[type(each[0][1])](each, self._wide, self._room) for each in members.values()
        ]
        self._plan = tuple(certain[: self._room]), tuple(branches), tuple(rest)
        return self._plan


def _check(test: ArgumentTest) -> _Check:
    field, plain = intern(test.field), len(test.steps) == 1
    if plain and isinstance(test, OneOf) and "text" in test.sorts:
        return field, test.keys, None, None, test
    if plain and isinstance(test, Range):
        return field, None, test.low, test.high, test
    return field, None, None, None, test


def _axis(entry: Entry, test: ArgumentTest) -> Hashable:
    """Tests on the same axis can share a branch."""
    if not test.single:
        return None
    if isinstance(test, OneOf):
        return test.field, test.sorts
    if isinstance(test, Range):  # only as the last test, when being in range is enough to fire
        return (test.field, "range") if len(entry.tests) == 1 and not entry.guard else None
    return (test.field, "glob") if isinstance(test, Glob) else None


def _by_value(members: _Members, wide: bool, room: int) -> _Branch:
    probe = members[0][1]
    lists: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry, test in members:
        settled = entry.without(test)
        for key in (*test.keys, MISSING) if wide else test.keys:
            lists[key].append(settled)
    nodes = {key: Node(entries, wide, room) for key, entries in lists.items()}

    def branch(args: Mapping[str, Any], facts: Facts, hits: list[int]) -> None:
        if node := nodes.get(probe.key(probe.read(args))):
            node.collect(args, facts, hits)

    return branch


def _by_range(members: _Members, wide: bool, room: int) -> _Branch:
    """Sweeps the number line once, noting after each bound the first rules that then fire."""
    probe = members[0][1]
    events = [(test.low, entry.position, True) for entry, test in members]
    events += [((test.high[0], test.high[1] + 1), entry.position, False) for entry, test in members]
    events.sort(key=lambda event: (event[0], not event[2]))
    active: list[int] = []
    firing: list[list[int]] = [[]]
    for _, position, starts in events:
        if starts:
            insort(active, position)
        else:
            del active[bisect_right(active, position) - 1]
        firing.append(active[:room])
    bounds = [event[0] for event in events]
    in_doubt = [entry.position for entry, _ in members[:room] if wide]

    def branch(args: Mapping[str, Any], facts: Facts, hits: list[int]) -> None:
        value = number(probe.read(args))
        hits += in_doubt if value is None else firing[bisect_right(bounds, (value, 0))]

    return branch


def _by_glob(members: _Members, wide: bool, room: int) -> _Branch:
    probe = members[0][1]
    alike: dict[str, _Members] = defaultdict(list)
    for entry, test in members:
        alike[repr(test.operand)].append((entry.without(test), test))
    choices = [
        (each[0][1], Node([entry for entry, _ in each], wide, room)) for each in alike.values()
    ]
    clues = Clues((pattern, (pattern, node)) for test, node in choices for pattern in test.patterns)
    in_doubt = Node([entry.without(test) for entry, test in members if wide], wide, room)

    def branch(args: Mapping[str, Any], facts: Facts, hits: list[int]) -> None:
        value = probe.read(args)
        if type(value) is not str:
            in_doubt.collect(args, facts, hits)
            return
        for pattern, node in clues.candidates(value):
            if pattern.matches(value):
                node.collect(args, facts, hits)

    return branch


_BRANCHES: dict[type, Callable[[_Members, bool, int], _Branch]] = {
    OneOf: _by_value,
    Range: _by_range,
    Glob: _by_glob,
}
