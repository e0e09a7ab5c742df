"""The index: rules are grouped by target, and each group is a tree over its argument tests."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from libos.capabilities.action import OPS
from libos.capabilities.commands import Command
from libos.capabilities.globs import Pattern
from libos.capabilities.targets import EVERYTHING, canonical, outline, selects
from libos.policy.clues import Clues
from libos.policy.rules import EFFECTS, Rule
from libos.policy.tree import Entry, Node

_CACHED_TARGETS = 4096
_EFFORT = 16  # patterns tried at load for each target that is spelt out, on average

Selection = tuple[tuple[str, tuple[Node, ...]], ...]


class _Group(NamedTuple):
    effect: str
    pattern: Pattern
    exceptions: tuple[Pattern, ...]
    node: Node


class Index:
    def __init__(self, rules: Sequence[Rule]) -> None:
        alike: dict[tuple[str, str, Pattern, tuple[Pattern, ...]], list[Entry]] = defaultdict(list)
        for position, rule in enumerate(rules):
            entry = Entry(position, rule.selector.tests, rule.when)
            for op, (patterns, exceptions) in rule.selector.patterns.items():
                for pattern in set(patterns):
                    alike[op, rule.effect, pattern, exceptions].append(entry)
        self._groups: dict[str, list[_Group]] = {op: [] for op in OPS}
        for (op, effect, pattern, exceptions), entries in alike.items():
            node = Node(entries, effect != "permit")
            node.split()
            self._groups[op].append(_Group(effect, pattern, exceptions, node))
        self._clues = {
            op: Clues((group.pattern, group) for group in groups)
            for op, groups in self._groups.items()
        }
        self.cached = lru_cache(_CACHED_TARGETS)(self.select)
        self.spelt = {op: self._select_ahead(op, rules) for op in OPS if op not in ("exec", "net")}
        """By op, the selection for canonical targets that rules spell out."""

    def _select_ahead(self, op: str, rules: Sequence[Rule]) -> dict[str, Selection]:
        """Stops short if many patterns meet each target, so that loading stays linear."""
        selectors = (rule.selector for rule in rules if op in rule.selector.ops)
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
