"""The index: rules are grouped by target, and each group is a tree over its argument tests."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from libos import limits
from libos.capabilities.action import OPS
from libos.capabilities.commands import Command, parts
from libos.capabilities.globs import Pattern
from libos.capabilities.targets import EVERYTHING, canonical, outline, selects
from libos.policy.clauses import Clause, tests_of
from libos.policy.clues import Clues
from libos.policy.situation import Facts
from libos.policy.tree import Entry, Node

T = TypeVar("T")
EFFECTS = ("deny", "defer", "permit")
"""The strongest first."""

CACHED_CHARS = 512  # a longer target is looked up afresh, so that the cache stays small
CACHED_TARGETS = 4096
_EFFORT = 16  # patterns tried at load for each target that is spelt out, on average

Selection = tuple[tuple[str, tuple[Node, ...]], ...]


class _Group(NamedTuple):
    effect: str
    pattern: Pattern
    exceptions: tuple[Pattern, ...]
    node: Node


class Index:
    def __init__(
        self, rules: Sequence[tuple[str, Clause]], room: int = limits.DECIDING_RULES
    ) -> None:
        """Each rule is an effect and a clause. Of those that fire, it finds at least `room`."""
        alike: dict[tuple[str, str, Pattern, tuple[Pattern, ...]], list[Entry]] = defaultdict(list)
        for position, (effect, (selector, terms, guard)) in enumerate(rules):
            entry = Entry(position, selector.tests, guard, tests_of(terms) if terms else ())
            for op, (patterns, exceptions) in selector.patterns.items():
                for pattern in set(patterns):
                    alike[op, effect, pattern, exceptions].append(entry)
        self._groups: dict[str, list[_Group]] = {op: [] for op in OPS}
        for (op, effect, pattern, exceptions), entries in alike.items():
            node = Node(entries, effect != "permit", room)
            node.split()
            self._groups[op].append(_Group(effect, pattern, exceptions, node))
        self._clues = {
            op: Clues((group.pattern, group) for group in groups)
            for op, groups in self._groups.items()
        }
        self.cached = lru_cache(CACHED_TARGETS)(self.select)
        self.spelt = {op: self._select_ahead(op, rules) for op in OPS if op not in ("exec", "net")}
        """By op, the selection for canonical targets that rules spell out."""

    def _select_ahead(self, op: str, rules: Sequence[tuple[str, Clause]]) -> dict[str, Selection]:
        """Stops short if many patterns meet each target, so that loading stays linear."""
        if not self._groups[op]:
            return {}
        selectors = (clause.selector for _, clause in rules if op in clause.selector.ops)
        targets = dict.fromkeys(t for each in selectors for t in each.targets if "*" not in t)
        effort, selections = _EFFORT * len(targets), {}
        for target in targets:
            if (effort := effort - len(self._clues[op].candidates(target))) < 0:
                break
            if canonical(OPS[op], target) == target:
                selections[target] = self.select(op, target, False)
        return selections

    def select(self, op: str, target: str, folder: bool, incidental: bool = False) -> Selection:
        """The rules that are about a canonical target, by effect, the strongest first."""
        groups = self._clues[op].candidates(outline(OPS[op], target))
        if isinstance(target, Command) and target.unknown:
            groups = self._groups[op].copy()
        if incidental:  # only a deny or defer that names it
            groups = [g for g in groups if g.effect != "permit" and g.pattern is not EVERYTHING]
        if folder:  # a permit may match only further down, where the folder's name gives no clue
            groups += [group for group in self._groups[op] if group.effect == "permit"]
        found: dict[str, list[Node]] = {}
        for effect, pattern, exceptions, node in groups:
            if selects(pattern, exceptions, target, effect != "permit", folder):
                found.setdefault(effect, []).append(node)
        return tuple((effect, tuple(found[effect])) for effect in EFFECTS if effect in found)


class Matcher(Generic[T]):
    """Finds every item whose clause an action fits. It never raises: an error is a doubt."""

    def __init__(self, items: Sequence[tuple[Clause, T]]) -> None:
        self.items = items
        self.ops = frozenset(op for clause, _ in items for op in clause.selector.ops)
        effects = [("deny" if it.selector.wide else "permit", it) for it, _ in items]
        self._index = Index(effects, len(items))
        self._cached = lru_cache(CACHED_TARGETS)(self._nodes)

    def _nodes(self, op: str, written: str, incidental: bool = False) -> tuple[str, list[Node]]:
        target = canonical(OPS[op], written)
        selected = () if target is None else self._index.select(op, target, False, incidental)
        return target or written, [node for _, nodes in selected for node in nodes]

    def matching(self, facts: Facts, incidental: bool | None = None) -> Sequence[tuple[T, Facts]]:
        """Each with the facts that it was matched on, whose target is canonical.

        `incidental` is given for one of the commands that a line has been split into.
        """
        op, written, args, context, now, situation = facts
        if op not in self.ops:
            return ()
        try:
            if op != "exec":
                look_up = self._cached if len(written) <= CACHED_CHARS else self._nodes
                target, nodes = look_up(op, written)
                if target != written:
                    facts = op, target, args, context, now, situation
            elif incidental is None:
                return [
                    found
                    for command, incidental in parts(written, args)
                    for found in self.matching((op, command, *facts[2:]), incidental)
                ]
            else:
                nodes = self._nodes(op, written, incidental)[1]
            hits: list[int] = []
            for node in nodes:
                node.collect(args, facts, hits)
        except Exception:
            wide = (it for it in self.items if it[0].selector.wide and op in it[0].selector.ops)
            return [(item, facts) for _, item in wide]
        if len(hits) < 2:
            return ((self.items[hits[0]][1], facts),) if hits else ()
        return [(self.items[at][1], facts) for at in sorted(set(hits))]
