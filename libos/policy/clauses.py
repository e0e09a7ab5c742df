"""Which actions a rule, a source of labels or an `after` is about."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from libos.capabilities.selectors import Selector
from libos.policy.situation import Facts, Test


class Term(NamedTuple):
    key: str
    written: Any
    holds: Test
    static: bool = False  # no history bears on it
    met: str = ""  # what a refusal says of it, if it holds
    unmet: str = ""  # and if it is under `unless` and does not
    inner: tuple["Term", ...] = ()


class Clause(NamedTuple):
    selector: Selector
    terms: tuple[Term, ...]
    guard: Test | None  # whether they all hold

    @classmethod
    def of(cls, selector: Selector, terms: Sequence[Term]) -> "Clause":
        return cls(selector, tuple(terms), guard_of(terms, selector.wide) if terms else None)

    def static(self) -> "Clause":
        return Clause.of(self.selector, [term for term in self.terms if term.static])

    def meaning(self) -> list[Any]:
        """The same however its lists and keys are ordered."""
        selector = self.selector
        tests = [(test.field, test.name, test.operand) for test in selector.tests]
        terms = [(term.key, term.written) for term in self.terms]
        lists = (selector.ops, selector.targets, selector.exceptions, tests, terms)
        return [_normal(list(each)) for each in lists]


def tests_of(terms: Sequence[Term]) -> tuple[Test, ...]:
    """Those on history first, as they cost less than a condition."""
    return tuple(it.holds for it in sorted(terms, key=lambda it: bool(it.static or it.inner)))


def guard_of(terms: Sequence[Term], wide: bool, met: bool = True) -> Test:
    """Gives `met` if they all hold. An `unless` has its own guard, which knows what to assume."""
    fixed = [term.holds for term in terms if term.static or term.inner]
    every, changing, unmet = tests_of(terms), len(fixed) < len(terms), not met
    if len(fixed) == 1 and not changing and met:
        return fixed[0]

    def guard(facts: Facts) -> bool:
        assume = facts[5].assume
        if assume is not None and changing and assume is not wide:
            return unmet
        for holds in every if assume is None else fixed:
            if not holds(facts):
                return unmet
        return met

    return guard


def _normal(value: Any) -> str:
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else value
        return f"[{', '.join(sorted(map(_normal, items)))}]"
    return f"({', '.join(map(_normal, value))})" if isinstance(value, tuple) else ascii(value)
