"""Proofs about patterns and argument tests. False always means only that none was found."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from libos.capabilities.arguments import ArgumentTest, OneOf, Range, texts
from libos.capabilities.command_patterns import CommandPattern
from libos.capabilities.globs import NameGlob, PathGlob, Pattern, ToolGlob, fold, is_literal
from libos.capabilities.targets import EVERYTHING, compile_pattern
from libos.capabilities.urls import UrlPattern


class Shape(NamedTuple):
    """A pattern, with what it was made from."""

    text: str
    pattern: Pattern
    wide: bool


def contains(outer: Shape, inner: Shape) -> bool:
    """`Pattern.contains`, heeding that a wide pattern also matches other spellings."""
    big, small = outer.pattern, inner.pattern
    if big is EVERYTHING:
        return True
    if inner.wide and not outer.wide:
        return False
    if outer.text == inner.text:
        return True
    if isinstance(big, CommandPattern):  # a wide one matches all that its leading words do
        return compile_pattern("command", outer.text, False).contains(small)
    both = outer.text + inner.text
    if inner.wide and not (inner.text.isascii() and ("[" not in outer.text or both == fold(both))):
        return False
    return big.contains(small)


def disjoint(one: Shape, other: Shape) -> bool:
    ours, theirs = one.pattern, other.pattern
    if isinstance(ours, PathGlob) and isinstance(theirs, PathGlob):
        for shape, parts, rest in ((one, ours.parts, theirs), (other, theirs.parts, ours)):
            if not shape.wide and all(map(is_literal, parts)):
                return not rest.matches("/".join(parts) or ".")
        ends = [
            [*takewhile("**".__ne__, it.parts[::way])] for way in (1, -1) for it in (ours, theirs)
        ]
        pairs = (*zip(*ends[:2], strict=False), *zip(*ends[2:], strict=False))
        return any(_differ(*pair) for pair in pairs)
    if isinstance(ours, NameGlob) and isinstance(theirs, NameGlob):
        bare, full = sorted((ours.text, theirs.text), key=lambda text: "/" in text)
        mixed = isinstance(ours, ToolGlob) and "/" in full and "/" not in bare
        for shape, glob in ((one, theirs), (other, ours)):
            # A bare name is that tool on every server, so it stands for more than itself.
            if not shape.wide and is_literal(shape.text) and not (mixed and shape.text == bare):
                return not glob.matches(shape.text)
        if mixed:
            return is_literal(name := full.rpartition("/")[2]) and _differ(bare, name)
        return _differ(bare, full)
    if isinstance(ours, UrlPattern) and isinstance(theirs, UrlPattern):
        return _differ(ours.host, theirs.host)
    if isinstance(ours, CommandPattern) and isinstance(theirs, CommandPattern):
        # What can't be known fires every wide pattern, but no other.
        return not (one.wide and other.wide) and len({*ours.clues(), *theirs.clues()} - _NONE) == 2
    return False


_NONE = {("part", "")}


def _differ(one: str, other: str) -> bool:
    """Whether two globs start or end differently, in whatever case."""
    if not (one + other).isascii():
        return is_literal(one + other) and fold(one) != fold(other)
    one, other = fold(one), fold(other)
    if is_literal(one + other):
        return one != other
    ends = ((takewhile(is_literal, it[::way]) for it in (one, other)) for way in (1, -1))
    return any(a != b for pair in ends for a, b in zip(*pair, strict=False))


def values_of(test: OneOf) -> Sequence[object]:
    return test.operand if test.name == "in" else [test.operand]


def implies(inner: ArgumentTest, outer: ArgumentTest) -> bool:
    """Whether `outer` holds for all arguments that `inner` holds for."""
    if inner.field != outer.field or (inner.wide and not outer.wide):
        return False
    if inner.wide != outer.wide and not inner.single:  # they disagree on an empty list
        return False
    if isinstance(inner, OneOf):
        if inner.wide:
            same = isinstance(outer, OneOf) and outer.sorts <= inner.sorts
            return same and isinstance(outer, OneOf) and inner.keys <= outer.keys
        return all(_passes(outer, value) for value in values_of(inner))
    if isinstance(inner, Range) and isinstance(outer, Range):
        return outer.low <= inner.low and inner.high <= outer.high
    return inner.name == outer.name and all(
        any(_holds(outer, theirs, inner, ours) for theirs in texts(outer.operand))
        for ours in texts(inner.operand)
    )


def excludes(one: ArgumentTest, other: ArgumentTest) -> bool:
    """Whether no arguments satisfy both. A missing one satisfies any two that are wide."""
    one, other = sorted((one, other), key=lambda test: (test.wide, not isinstance(test, OneOf)))
    if one.field != other.field or one.wide or not (one.single or other.wide):
        return False
    if isinstance(one, OneOf):
        return not any(_passes(other, value) for value in values_of(one))
    if isinstance(one, Range) and isinstance(other, Range):
        return max(one.low, other.low) > min(one.high, other.high)
    return False


def _passes(test: ArgumentTest, value: object) -> bool:
    return test.wide if (answer := test.check(value)) is None else answer


def _holds(outer: ArgumentTest, theirs: str, inner: ArgumentTest, ours: str) -> bool:
    if ours == theirs or outer.name == "regex":
        return ours == theirs
    if outer.name == "path" and (
        (theirs[0] == "/") != (ours[0] == "/")
        or (inner.wide and theirs.startswith("**") and not ours.startswith("**"))
    ):
        return False  # they doubt different paths
    return contains(
        shape_of(outer.name, theirs, outer.wide), shape_of(inner.name, ours, inner.wide)
    )


def shape_of(test: str, text: str, wide: bool) -> Shape:
    if test == "url":
        return Shape(text, compile_pattern(test, text, wide), wide)
    return Shape(text, (PathGlob if test == "path" else NameGlob)(text, wide), wide)
