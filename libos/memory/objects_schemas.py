"""JSON Schemas for objects. A check runs under the log's lock, so its work is bounded."""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import re2
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from libos.documents import Problem

SCHEMA_STEPS = 200_000  # keywords applied in checking one value
DETAIL_CHARS = 300

Where = tuple[str | int, ...]
_steps_left: ContextVar[int] = ContextVar("libos.schema_steps")


class _TooCostly(Exception):
    pass


@lru_cache(maxsize=256)
def _regex(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    return re2.compile(pattern, options)


def _pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _regex(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _metered(keyword: str, check: Callable[..., Any]) -> Callable[..., Any]:
    def metered(validator: Any, operand: Any, value: Any, schema: Any) -> Any:
        size = len(value) if isinstance(value, list | dict | str) else 0
        cost = 1 + size // (1000 if isinstance(value, str) else 10)
        if keyword == "uniqueItems" and size and {*map(type, value)} not in ({str}, {int}):
            cost += size * size // 10  # what can't be sorted is compared in pairs
        _steps_left.set(left := _steps_left.get() - cost)
        if left < 0:
            raise _TooCostly
        return check(validator, operand, value, schema)

    return metered


_KEYWORDS = {**Draft202012Validator.VALIDATORS, "pattern": _pattern}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _metered(name, check) for name, check in _KEYWORDS.items()}
)


def _walk(value: Any, where: Where = ()) -> Iterator[tuple[Where, Any]]:
    yield where, value
    if isinstance(value, dict | list):
        for at, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*where, at))


def _foreign(value: Any) -> Iterator[Problem]:
    """What JSON lacks would slip past a schema: NaN is within any bounds."""
    for where, item in _walk(value):
        if isinstance(item, dict) and not all(isinstance(key, str) for key in item):
            yield where, "has a key that is not text"
        elif isinstance(item, float) and not math.isfinite(item):
            yield where, f"{item} is not JSON"
        elif not isinstance(item, dict | list | str | int | float | None):
            yield where, f"{type(item).__name__} is not a type of JSON"


def problems(schema: Any) -> Iterator[Problem]:
    if not isinstance(schema, dict):
        yield (), "must be a JSON Schema, such as {type: object, required: [title]}"
        return
    if foreign := [*_foreign(schema)]:
        yield from foreign
        return
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except SchemaError as error:
        yield tuple(error.absolute_path), error.message[:DETAIL_CHARS]
    if type(schema.get("version", 1)) is not int:
        yield ("version",), "must be a whole number"
    for where, item in _walk(schema):
        match where[-1:], item:
            case ("$ref" | "$dynamicRef",), str() if not item.startswith("#"):
                yield where, "must start with #, as no other schema is fetched; use $defs"
            case ("$schema",), str() if len(where) > 1:
                yield where, "belongs only at the top"
            case ("patternProperties",), dict():
                yield where, "is not supported; use propertyNames and additionalProperties"
            case ("pattern",), str():
                try:
                    _regex(item)
                except (re2.error, UnicodeError):
                    yield where, "is not in RE2's syntax, which has no lookaround or backreference"


def misfit(schema: dict[str, Any], value: Any) -> str | None:
    """The field at fault, and what is wrong with it."""
    problem = next(_foreign(value), None)
    if problem is None:
        # With `$schema`, a reference to the top would switch to a validator that has no bounds.
        bare = {keyword: operand for keyword, operand in schema.items() if keyword != "$schema"}
        _steps_left.set(SCHEMA_STEPS)
        try:
            error = best_match(_Validator(bare, registry=Registry()).iter_errors(value))
        except (_TooCostly, RecursionError):
            return "it takes too long to check. Split the value, or simplify the schema"
        except (Unresolvable, AttributeError, TypeError, ArithmeticError) as broken:
            return f"the schema can't be applied ({str(broken)[:DETAIL_CHARS]})"
        if error is None:
            return None
        problem = tuple(error.absolute_path), error.message
    where, why = problem
    if len(why) > DETAIL_CHARS:  # it starts with the value and ends with the fault
        why = f"{why[: DETAIL_CHARS // 2]} ... {why[-DETAIL_CHARS // 2 :]}"
    field = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in where)
    return f"value{field[:DETAIL_CHARS]}: {why}"
