"""Argument tests that recorded calls of a tool pass, and unlike calls don't."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from libos import limits
from libos.capabilities.arguments import number
from libos.capabilities.selectors import Selector
from libos.capabilities.urls import clean_url
from libos.policy.tools.generalizing import (
    EVIDENCE,
    SECRET_NAME,
    cover,
    cover_urls,
    is_word,
    parts_of,
)
from libos.policy.tools.spelling import flow, one_or_list

Spec = dict[str, Any]
_MAILBOX = r"[\w.+-]+"
_PROSE_NAME = re.compile(
    r"(?i)(?<![a-z])(?:body|text|message|msg|contents?|subject|title|query|q|prompt|notes?|memo"
    r"|comment|description|summary|reason|question|answer|data|sql|code|source|headers|env)$"
)


def _fields(args: Mapping[Any, Any], above: str = "") -> dict[str, list[Any]]:
    """The values that a test could name, by field. Free text is None, and null is (None,)."""
    found: dict[str, list[Any]] = {}
    for name, value in args.items():
        if not (is_word(name) and name.replace("-", "_").isidentifier()) or SECRET_NAME.search(
            name
        ):
            continue
        if isinstance(value, dict) and above.count(".") < 2 and not _PROSE_NAME.search(name):
            found |= _fields(value, f"{above}{name}.")
        elif not _PROSE_NAME.search(name):
            many = isinstance(value, list | tuple)
            found[above + name + ".*" * many] = [*map(_kept, value if many else [value])]
    return found


def _kept(value: Any) -> Any:
    if value is None or type(value) is bool:
        return (value,)
    if type(value) is str and value.startswith(("http://", "https://")):
        return (url := clean_url(value)) and url.partition("?")[0]
    if type(value) is str:
        return value if is_word(value) else None
    found = number(value)
    return (
        found if type(found) in (int, float) and (not found or 1e-9 < abs(found) < 1e11) else None
    )


def _test(values: Collection[Any], tight: bool) -> Any:
    """One that all these values of `_fields` pass, or None."""
    if not values or None in values:
        return None
    if all(type(value) in (int, float) for value in values):
        return {"ge": min(values) if tight else min(0, *values), "le": max(values)}
    words = all(type(value) is str for value in values)
    if words and all(value.startswith(("http://", "https://")) for value in values):
        patterns = cover_urls(values)
        return (
            {"url": one_or_list(patterns)} if 0 < len(patterns) <= limits.LEARNED_PATTERNS else None
        )
    plain = sorted((it[0] if type(it) is tuple else it for it in values), key=ascii)
    if any(type(it) is str and not is_word(it) for it in plain):
        return None
    if len(values) <= limits.LEARNED_VALUES:
        return {"eq": None} if plain == [None] else one_or_list(plain)
    if not words:
        return None
    if all("/" in value and ".." not in value for value in values):
        roots = {value[: value[0] == "/"] for value in values}
        patterns = cover({*map(parts_of, values)})
        if len(roots) == 1 and patterns != ["**"]:
            return {"path": one_or_list(["".join(roots) + each for each in patterns])}
    shapes = sorted({*map(_shape, values)})
    return {"regex": one_or_list(shapes)} if len(shapes) <= EVIDENCE else None


def _shape(word: str) -> str:
    """An address keeps its domain, and anything else all but its digits."""
    if address := re.fullmatch(f"{_MAILBOX}(@.*)", word, re.ASCII):
        return _MAILBOX + re.sub(r"([.+])", r"\\\1", address[1])
    return re.sub("[0-9]+", "[0-9]+", re.sub(r"([.+])", r"\\\1", word))


def forms_of(calls: list[Mapping[str, Any]], tight: bool) -> list[Spec]:
    """Tests for each set of arguments that was given, since a missing one passes no test."""
    alike = defaultdict(list)
    for args in calls:
        alike[frozenset(str(key) for key, value in args.items() if value is not None)].append(args)
    groups = [*alike.values()] if len(alike) <= limits.LEARNED_FORMS else [calls]
    found = {flow(tests): tests for tests in (tests_for(each, tight) for each in groups)}
    return [found[key] for key in sorted(found)]


def tests_for(calls: list[Mapping[str, Any]], tight: bool, wide: bool = False) -> Spec:
    values: dict[str, set[Any]] = defaultdict(set)
    for args in calls:
        for field, found in _fields(args).items():
            values[field].update(found)
    tests = {field: _test(values[field], tight) for field in sorted(values)}
    keys = {key for args in calls for key in args}
    if keys and not wide and len(keys) <= limits.LEARNED_PATTERNS and all(map(is_word, keys)):
        tests["$keys"] = sorted(keys)
    return {
        field: test
        for field, test in tests.items()
        if test is not None and len(passing([{field: test}], calls, wide)) == len(calls)
    }


def passing(forms: list[Spec], calls: list[Any], wide: bool = False) -> list[Any]:
    selectors = [Selector({"op": "tool", "args": tests}, wide) for tests in forms]
    sound = [selector for selector in selectors if not selector.problems]
    return [args for args in calls if any(it.failing(args) is None for it in sound)]


def telling(refused: list[Any], ran: list[Any]) -> Any:
    """Names in refused calls that no other call had."""
    names: dict[str, set[str]] = defaultdict(set)
    for args in refused:
        for field, values in _fields(args).items():
            names[field].update(filter(is_word, values))
    for args in ran:
        for field, values in _fields(args).items():
            names[field].difference_update(values)
    found = [
        {field: sorted(its)}
        for field, its in sorted(names.items())
        if 0 < len(its) <= limits.LEARNED_VALUES
    ]
    return one_or_list([{"args": it} for it in found if not passing([it], ran, wide=True)])
