"""JSON Schemas for objects and registered tools. An agent may have written one, or the value, and
a check can run under the log's lock, so its work is bounded.
"""

import json
import math
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from typing import Any

import re2
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from libos import limits
from libos.documents import Problem

# These reach another validator, a backtracking expression, or work that is not counted.
_REFUSED = ("$id", "$dynamicRef", "patternProperties", "unevaluatedItems", "unevaluatedProperties")
DETAIL_CHARS = 300

Where = tuple[str | int, ...]
_steps_left: ContextVar[int] = ContextVar("libos.schema_steps")


class _TooCostly(Exception):
    pass


@lru_cache(maxsize=256)
def _regex(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem, options.log_errors = limits.SCHEMA_PATTERN_BYTES, False
    return re2.compile(pattern, options)


def _pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _regex(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _unique(_: Any, wanted: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
    items = value if wanted and isinstance(value, list) else []
    if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
        yield ValidationError("has an item twice")


def _spend(value: Any, schema: Any) -> None:
    """Work is counted, as a clock would not rule alike twice."""
    _steps_left.set(left := _steps_left.get() - 1 - (len(repr(value)) + len(repr(schema))) // 100)
    if left < 0:
        raise _TooCostly


def _counted_descend(self: Any, instance: Any, schema: Any, *rest: Any, **named: Any) -> Any:
    _spend(instance, schema)
    return _descend(self, instance, schema, *rest, **named)


def _counted_errors(self: Any, value: Any) -> Any:
    _spend(value, self.schema)
    return _errors(self, value)


# The standard forms of these two keywords can take more than linear time by themselves.
_Validator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {"pattern": _pattern, "uniqueItems": _unique}
)
_descend, _errors = _Validator.descend, _Validator.iter_errors
_Validator.descend, _Validator.iter_errors = _counted_descend, _counted_errors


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
    except RecursionError:
        yield (), "is nested too deeply"
    for where, item in _walk(schema):
        match where[-1:], item:
            case ("$ref",), str() if not item.startswith("#"):
                yield where, "must start with #, as no other schema is fetched; use $defs"
            case ("$schema",), str() if len(where) > 1:
                yield where, "belongs only at the top"
            case (str(keyword),), _ if keyword in _REFUSED:
                yield where, "is not supported, as its work can't be bounded"
            case ("pattern",), str():
                try:
                    _regex(item)
                except (re2.error, UnicodeError):
                    yield where, "is too large, or not in RE2's syntax, which has no lookaround"


def misfit(schema: dict[str, Any], value: Any, name: str = "value") -> str | None:
    """The field at fault, and what is wrong with it. `schema` has no `problems`."""
    problem = next(_foreign(value), None)
    if problem is None:
        # With `$schema`, a reference to the top would switch to a validator that has no bounds.
        bare = {keyword: operand for keyword, operand in schema.items() if keyword != "$schema"}
        _steps_left.set(limits.SCHEMA_STEPS + len(repr(value)) // 10)
        try:
            error = best_match(islice(_Validator(bare, registry=Registry()).iter_errors(value), 10))
        except (_TooCostly, RecursionError):
            return "it takes too long to check. Split the value, or simplify the schema"
        except (Unresolvable, AttributeError, TypeError, ValueError, ArithmeticError) as broken:
            return f"the schema can't be applied ({str(broken)[:DETAIL_CHARS]})"
        if error is None:
            return None
        problem = tuple(error.absolute_path), error.message
    where, why = problem
    if len(why) > DETAIL_CHARS:  # it starts with the value and ends with the fault
        why = f"{why[: DETAIL_CHARS // 2]} ... {why[-DETAIL_CHARS // 2 :]}"
    field = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in where)
    return f"{name}{field[:DETAIL_CHARS]}: {why}"
