"""Tests on arguments. Each answers True, False, or None for a missing or wrongly typed value."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from libos import limits
from libos.capabilities.globs import NameGlob, PathGlob, clean, fold
from libos.capabilities.targets import compile_pattern
from libos.capabilities.urls import clean_url
from libos.errors import BadInput

MISSING = object()
BOUNDS = ("gt", "ge", "lt", "le")
_SORTS: dict[type, str] = {str: "text", bool: "bool", type(None): "null"}
_SORTS |= dict.fromkeys((int, float, Decimal), "number")


def number(value: Any) -> Any:
    """A finite number, ready to compare with a bound. None for anything else."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is not Decimal or not value.is_finite():
        return None
    # A bound written as 19.99 is read as a float, which is a little less than Decimal("19.99").
    near = float(value)
    return near if not near.is_integer() and Decimal(repr(near)) == value else value


def texts(value: Any) -> list[str]:
    """One pattern or a list of them, as a list."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items or None in items or "" in items:
        raise BadInput("is empty; give a value or remove the key")
    for item in items:
        if not isinstance(item, str):
            raise BadInput(f"must be text or a list of texts; put {item!r} in quotes")
        if len(item) > limits.PATTERN_CHARS:
            raise BadInput(f"is over {limits.PATTERN_CHARS} characters; shorten it")
    return items


def reach(data: Any, steps: list[str]) -> list[Any]:
    """The values at a field. Where there is none, MISSING."""
    values = [data]
    for step in steps:
        if step in _OPENERS:
            values = [inner for value in values for inner in _OPENERS[step](value)]
        elif len(values) == 1 and type(values[0]) is dict:
            values = [values[0].get(step, MISSING)]
        else:
            values = [v.get(step, MISSING) if isinstance(v, Mapping) else MISSING for v in values]
    return values


def plain_name(steps: list[str]) -> str | None:
    """If the field is one key of a mapping, which is far quicker to look up than to `reach`."""
    return steps[0] if len(steps) == 1 and steps[0] not in _OPENERS else None


def only(data: Any, steps: list[str]) -> Any:
    """For a field that has one value."""
    return values[0] if len(values := reach(data, steps)) == 1 else MISSING


def _json(value: Any) -> list[Any]:
    from orjson import JSONDecodeError, loads

    try:
        return [loads(value)]
    except JSONDecodeError:
        return [MISSING]


_OPENERS: dict[str, Callable[[Any], Iterable[Any]]] = {
    "*": lambda value: value if isinstance(value, list | tuple | set | frozenset) else [value],
    "$keys": lambda value: value if isinstance(value, Mapping) else [MISSING],
    "$values": lambda value: value.values() if isinstance(value, Mapping) else [MISSING],
    "$json": _json,
}


class ArgumentTest(ABC):
    """`field` is a name, `payee.iban` for a nested one, or `to.*` for the items of a list."""

    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        self.field, self.name, self.operand, self.wide = field, name, operand, wide
        self.steps = field.split(".")
        self.single = _OPENERS.keys().isdisjoint(self.steps)

    @abstractmethod
    def check(self, value: Any) -> bool | None:
        """The answer for one value."""

    def read(self, args: Any) -> Any:
        """The value of a `single` field."""
        for step in self.steps:
            if type(args) is not dict and not isinstance(args, Mapping):
                return MISSING
            args = args.get(step, MISSING)
        return args

    def answer(self, args: Any) -> bool | None:
        if self.single:
            return self.check(self.read(args))
        # One item is enough to trip a deny, and one is enough to spoil a permit.
        answers = {self.check(value) for value in reach(args, self.steps)}
        return self.wide if self.wide in answers else None if None in answers else not self.wide

    def __str__(self) -> str:
        tests = self.operand if isinstance(self, Range) else {self.name: self.operand}
        return "{" + ", ".join(f"{name}: {value!r:.200}" for name, value in tests.items()) + "}"

    def holds(self, args: Any) -> bool:
        answer = self.answer(args)
        return self.wide if answer is None else answer


class OneOf(ArgumentTest):
    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        super().__init__(field, name, operand, wide)
        if name == "in" and not (isinstance(operand, list | tuple) and operand):
            raise BadInput("takes a list of one or more values")
        values = operand if name == "in" else [operand]
        self.sorts = frozenset(_SORTS.get(type(value), "") for value in values)
        if self.sorts == {"null"}:  # any other value is then simply not null
            self.sorts = frozenset(_SORTS.values())
        self.keys = {self.key(value) for value in values}
        if "" in self.sorts or MISSING in self.keys:
            raise BadInput("compares with text, a finite number, true, false or null")

    def key(self, value: Any) -> Hashable:
        """Equal for values that this test can't tell apart; MISSING for the wrong type."""
        sort = _SORTS.get(type(value))
        if sort not in self.sorts:
            return MISSING
        if sort == "text":
            return fold(value) if self.wide else str(value)
        if sort == "number":
            return MISSING if (found := number(value)) is None else found
        return (value,)  # or True would equal 1

    def check(self, value: Any) -> bool | None:
        key = self.key(value)
        return None if key is MISSING else key in self.keys


class Range(ArgumentTest):
    """All the bounds on one field. An end is (number, nudge): `gt 5` starts just above 5."""

    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        super().__init__(field, name, operand, wide)
        self.low, self.high = (-math.inf, 0), (math.inf, 0)
        for bound, written in operand.items():
            if (limit := number(written)) is None:
                raise BadInput(f"{bound} takes a plain number such as 1000, not {written!r}")
            if bound in ("gt", "ge"):
                self.low = max(self.low, (limit, 1 if bound == "gt" else 0))
            else:
                self.high = min(self.high, (limit, -1 if bound == "lt" else 0))
        if self.low > self.high:
            raise BadInput("no number is within all of these bounds; for either-or, use two rules")

    def check(self, value: Any) -> bool | None:
        found = number(value)
        return None if found is None else self.low <= (found, 0) <= self.high


class Glob(ArgumentTest):
    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        super().__init__(field, name, operand, wide)
        self.patterns = [NameGlob(text, wide) for text in texts(operand)]

    def check(self, value: Any) -> bool | None:
        return any(each.matches(value) for each in self.patterns) if type(value) is str else None


class Regex(ArgumentTest):
    """Must match the whole value to allow, but trips a deny or defer anywhere in it."""

    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        import re2

        super().__init__(field, name, operand, wide)
        exact, loose = re2.Options(), re2.Options()
        exact.log_errors = loose.log_errors = loose.case_sensitive = False
        loose.dot_nl = True
        try:
            self._exact = [re2.compile(text, exact) for text in texts(operand)]
            self._loose = [re2.compile(text, loose) for text in texts(operand) if wide]
        except (re2.error, UnicodeError) as error:
            detail = error.args[0].decode() if isinstance(error, re2.error) else error
            raise BadInput(f"is not an RE2 regular expression: {detail}") from None

    def check(self, value: Any) -> bool | None:
        if type(value) is not str:
            return None
        try:
            if not self.wide:
                return any(each.fullmatch(value) for each in self._exact)
            return any(each.search(value) for each in self._exact) or any(
                each.search(text) for text in (value, fold(value)) for each in self._loose
            )
        except UnicodeError:  # a lone surrogate
            return None


class Path(ArgumentTest):
    """A host tool's path. Its working folder is unknown, so absolute and relative don't compare."""

    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        super().__init__(field, name, operand, wide)
        self._patterns = [(text, PathGlob(text, wide)) for text in texts(operand)]
        if any(text[0] == "~" for text, _ in self._patterns):
            raise BadInput("~ isn't expanded; write the path in full")

    def check(self, value: Any) -> bool | None:
        if type(value) is not str or "\0" in value or value.startswith("~"):
            return None
        path = clean(value)
        if path.partition("/")[0] == "..":
            return None
        answers: set[bool | None] = set()
        for text, pattern in self._patterns:
            matched = pattern.matches(path.removeprefix("/"))
            if (text[0] == "/") == (path[0] == "/"):
                answers.add(matched)
            else:  # only a pattern that starts anywhere can rule the path out
                answers.add(False if text.startswith("**") and not matched else None)
        return True if True in answers else None if None in answers else False


class Url(ArgumentTest):
    def __init__(self, field: str, name: str, operand: Any, wide: bool) -> None:
        super().__init__(field, name, operand, wide)
        self._patterns = [compile_pattern("url", text, wide) for text in texts(operand)]

    def check(self, value: Any) -> bool | None:
        # The tool parses the text itself, and parsers disagree on these characters.
        if type(value) is not str or any(char in value for char in "\\\t\r\n\0"):
            return None
        url = clean_url(value)
        return None if url is None else any(each.matches(url) for each in self._patterns)


TESTS: dict[str, type[ArgumentTest]] = {
    "eq": OneOf,
    "in": OneOf,
    **dict.fromkeys(BOUNDS, Range),
    "glob": Glob,
    "regex": Regex,
    "path": Path,
    "url": Url,
}
