"""What a process's earlier steps mean to a policy: what is done, its stage, what it trusts."""

import shlex
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from libos import limits
from libos.capabilities.arguments import reach
from libos.capabilities.globs import fold
from libos.policy.clauses import Clause
from libos.policy.conditions import Condition
from libos.policy.index import Matcher
from libos.policy.provenance import Goal, as_text
from libos.policy.situation import NOTHING, Facts

FAILED = object()
"""Stands for the result of a call that ended in an error, or has not ended."""


class Watcher:
    """Looks out for some actions.

    A *wide* one, on which a refusal rests, sees them once they are admitted. Any other needs them
    to have succeeded.
    """

    def __init__(self, clause: Clause, result: Callable[[Facts, Any], bool] | None) -> None:
        self.clause, self.wide, self.result = clause, clause.selector.wide, result

    def saw(self, past: "Past", step: int, facts: Facts, result: Any) -> None:
        raise NotImplementedError

    def missed(self, past: "Past", facts: Facts) -> None:
        """The action ended, but not as it had to."""


class Trust(Watcher):
    name: Hashable
    fields: list[list[str]]
    where: Condition | None

    def saw(self, past: "Past", step: int, facts: Facts, result: Any) -> None:
        for steps in self.fields:
            items, cut = [result], 0
            if self.where:  # an item is what the last `*` before the field gives
                cut = max((at + 1 for at, it in enumerate(steps[:-1]) if it == "*"), default=0)
                items = [*self.where.sift(facts, reach(result, steps[:cut]))]
            texts = filter(None, map(as_text, reach(items, ["*", *steps[cut:]])))
            past.table(self.name).update(dict.fromkeys(texts, facts[4]))


class Stage(Watcher):
    workflow: Hashable
    name: str

    def saw(self, past: "Past", step: int, facts: Facts, result: Any) -> None:
        past.stages[self.workflow] = self.name


class After(Watcher):
    """Its table has, for each set of the values that must be the `same`, the latest time."""

    same: Sequence[tuple[list[str], bool, list[str]]] = ()
    """An argument of the later action; whether its match is in the result; and where."""
    within = 0

    def _keys(self, columns: list[list[Any]]) -> list[Hashable]:
        """None stands for a value that can't be compared."""
        texts = [[as_text(value) for value in column] for column in columns]
        if self.wide:
            texts = [[text and fold(text) for text in column] for column in texts]
        rows = zip(*texts, strict=True) if texts else [()]
        return [None if None in row else row for row in rows]

    def saw(self, past: "Past", step: int, facts: Facts, result: Any) -> None:
        if result is FAILED and any(in_result for _, in_result, _ in self.same):
            return
        columns = [reach(result if late else facts[2], steps) for _, late, steps in self.same]
        keys = [key for key in self._keys(columns) if self.wide or key is not None]
        past.table(self).update(dict.fromkeys(keys, facts[4]))

    def missed(self, past: "Past", facts: Facts) -> None:
        """Tests that passed and then failed have not passed."""
        if not (self.wide or any(in_result for _, in_result, _ in self.same)):
            for key in self._keys([reach(facts[2], steps) for _, _, steps in self.same]):
                past.table(self).pop(key, None)

    def holds(self, facts: Facts) -> bool:
        past = facts[5].past
        if not (table := past and past.tables.get(self)):
            return False
        earliest = facts[4] - self.within if self.within else -1
        if not self.same:
            return table[()] > earliest
        keys = self._keys([reach(facts[2], steps) for steps, _, _ in self.same])
        if not self.wide:
            return bool(keys) and all(table.get(key, -1) > earliest for key in keys)
        times = table.values() if None in keys else [table.get(key, -1) for key in (None, *keys)]
        return max(times) > earliest


class Since(Watcher):
    after: After

    def saw(self, past: "Past", step: int, facts: Facts, result: Any) -> None:
        past.tables.pop(self.after, None)
        if self.wide:  # a test that is still running began before this change
            for other, watched in past.open.items():
                watched[:] = [
                    each for each in watched if other == step or each[0] is not self.after
                ]


class Watchers:
    def __init__(self, watchers: Iterable[Watcher]) -> None:
        # `since` comes first, for a step that is both what resets and what is awaited.
        ordered = sorted(watchers, key=lambda watcher: not isinstance(watcher, Since))
        self.matcher = Matcher([(watcher.clause, watcher) for watcher in ordered])
        self.ops = self.matcher.ops


class Past:
    def __init__(self, watchers: Watchers) -> None:
        self._matcher = watchers.matcher
        self.goals: tuple[Goal, ...] = ()
        self.stages: dict[Hashable, str] = {}
        self.tables: dict[Hashable, dict[Hashable, int]] = {}
        self.open: dict[int, list[tuple[Watcher, Facts]]] = {}  # by step
        self._own: set[int] = set()  # the tables that no copy shares

    def copy(self) -> "Past":
        """For a child."""
        twin = copy(self)
        twin.stages, twin.tables, twin.open = {**self.stages}, {**self.tables}, {}
        twin._own, self._own = set(), set()
        return twin

    def table(self, name: Hashable) -> dict[Hashable, int]:
        """For changing it."""
        if id(table := self.tables.get(name, NOTHING)) not in self._own:
            table = self.tables[name] = {**table}
            self._own.add(id(table))
        return self.tables[name]

    def hear(self, goal: str) -> None:
        self.goals += (Goal(goal),) * bool(goal)

    def begin(self, step: int, actions: Iterable[Facts], line: str | None = None) -> None:
        """A call is admitted. `line` is the whole of a command line."""
        watched = [
            (watcher, judged)
            for facts in actions
            for watcher, judged in self._matcher.matching(facts)
            if watcher.wide or judged[0] != "exec" or _is_all_of(judged[1], line)
        ]
        for watcher, facts in watched:
            if watcher.wide and not watcher.result:
                watcher.saw(self, step, facts, FAILED)
        if watched:
            self.open.setdefault(step, []).extend(watched)

    def end(self, step: int, result: Any) -> None:
        watched = self.open.pop(step, [])
        for watcher, facts in sorted(watched, key=lambda each: not isinstance(each[0], Since)):
            if result is FAILED or not (watcher.wide or _succeeded(facts[0], result)):
                fits = watcher.wide
            else:
                fits = watcher.result is None or watcher.result(facts, result)
            watcher.saw(self, step, facts, result) if fits else watcher.missed(self, facts)


def _is_all_of(command: str, line: str | None) -> bool:
    """The status of `pytest || true` or `! pytest` says nothing of pytest's."""
    if line is None or len(line) > limits.AFTER_LINE_CHARS:
        return line in (None, command)
    with suppress(ValueError):
        return shlex.split(line) == shlex.split(command)
    return False


def _succeeded(op: str, result: Any) -> bool:
    match op, result:
        case "exec", {"exit_code": status}:
            return status == 0 and not result.get("limit")
        case "exec", _:
            return False
        case "tool", {"resultType": "input_required" | "task"}:  # an MCP tool that has yet to act
            return False
        case "net", {"status": int(status)}:
            return status < 400
        case "code", [ok, *_]:
            return ok is True
    return not (isinstance(result, dict) and result.get("isError"))
