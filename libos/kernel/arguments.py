"""Arguments checked against a JSON Schema that an agent wrote, in bounded time and memory."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import orjson

from libos import limits
from libos.errors import InvalidCall

SCHEMA_CHARS = 16 * limits.KIB
ARGUMENT_CHARS = 1 * limits.MIB
SCHEMA_WORK = (
    200_000  # a unit for each part checked, and for each 100 characters of it or its schema
)
SCHEMA_PATTERN_BYTES = 256 * limits.KIB  # of a compiled pattern

# These reach another document or validator, a backtracking expression, or work that is not counted.
_REFUSED = (
    "$id",
    "$schema",
    "$dynamicRef",
    "patternProperties",
    "unevaluatedItems",
    "unevaluatedProperties",
)


def check_json(value: Any, what: str, most: int = ARGUMENT_CHARS) -> None:
    try:
        text = json.dumps(value, allow_nan=False)
        orjson.dumps(value)  # which refuses keys that are not text, and integers past 64 bits
    except (TypeError, ValueError) as error:
        raise InvalidCall(f"{what} must be JSON: {error}.") from None
    if len(text) > most:
        raise InvalidCall(f"{what} can have at most {most:,} characters as JSON.")


def check_schema(schema: Any) -> None:
    from jsonschema import Draft202012Validator as Standard

    check_json(schema, "schema", SCHEMA_CHARS)
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise InvalidCall('schema describes the arguments together: {"type": "object", ...}.')
    for key, value in _entries(_body(schema)):
        if key in _REFUSED or (key == "$ref" and not str(value).startswith("#")):
            raise InvalidCall(f"schema can't have {key}: {value!r:.100}. Write it out in place.")
        if key == "pattern" and isinstance(value, str):
            _pattern(value)
    try:
        fault = next(Standard(Standard.META_SCHEMA).iter_errors(_body(schema)), None)
    except RecursionError:
        raise InvalidCall("schema is nested too deeply.") from None
    if fault:
        raise InvalidCall(f"schema{fault.json_path[1:]}: {fault.message:.300}.")


def check(name: str, schema: dict[str, Any], args: dict[str, Any]) -> None:
    """`schema` has passed `check_schema`, and `args` have passed `check_json`."""
    from referencing import Registry

    args = orjson.loads(orjson.dumps(args))  # as the tool will get them: tuples are lists
    try:
        fault = next(_validator()(_body(schema), registry=Registry()).iter_errors(args), None)
    except Exception as error:  # a $ref can lead nowhere, in a circle, or to what is no schema
        why = f"{type(error).__name__}: {error!s:.200}"
        raise InvalidCall(f"The schema of {name} fails on these arguments. {why}") from None
    if fault:
        where = f"{fault.json_path[2:]}: ".removeprefix(": ")
        raise InvalidCall(f"The arguments don't fit {name}: {where:.200}{fault.message:.300}.")


def _body(schema: dict[str, Any]) -> dict[str, Any]:
    plain = orjson.loads(orjson.dumps(schema))
    return {key: value for key, value in plain.items() if key != "$schema"}


def _entries(node: Any) -> Iterator[tuple[str, Any]]:
    """Everywhere, since a $ref can make a schema of any part."""
    if isinstance(node, dict):
        yield from node.items()
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        yield from _entries(child)


def _pattern(text: str) -> Any:
    import re2

    options = re2.Options()
    options.max_mem, options.log_errors = SCHEMA_PATTERN_BYTES, False
    try:
        return re2.compile(text, options)
    except re2.error:
        raise InvalidCall(f"schema: {text!r:.100} is too large or is not RE2 syntax.") from None


@cache
def _keywords() -> dict[str, Any]:
    """In place of the two that can take more than linear time by themselves."""
    from jsonschema import ValidationError

    def pattern(validator: Any, text: str, instance: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(instance, str) and not _pattern(text).search(instance):
            yield ValidationError(f"{instance!r:.100} does not match {text!r}")

    def unique(validator: Any, wanted: bool, instance: Any, schema: Any) -> Iterator[Exception]:
        items = instance if wanted and isinstance(instance, list) else []
        if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
            yield ValidationError("has an item twice")

    return {"pattern": pattern, "uniqueItems": unique}


def _validator() -> Any:
    """A class for one check, which counts the work. A clock would not rule alike twice."""
    from jsonschema import Draft202012Validator, validators

    kind: Any = validators.extend(Draft202012Validator, _keywords())  # type: ignore[no-untyped-call]
    descend, iter_errors, left = kind.descend, kind.iter_errors, SCHEMA_WORK

    def spend(instance: Any, schema: Any) -> None:
        nonlocal left
        left -= 1 + (len(repr(instance)) + len(repr(schema))) // 100
        if left < 0:
            raise TimeoutError("checking takes too many steps. Simplify it, or pass less.")

    def counted_descend(self: Any, instance: Any, schema: Any, *rest: Any, **named: Any) -> Any:
        spend(instance, schema)
        return descend(self, instance, schema, *rest, **named)

    def counted_errors(self: Any, instance: Any) -> Any:
        spend(instance, self.schema)
        return iter_errors(self, instance)

    kind.descend, kind.iter_errors = counted_descend, counted_errors
    return kind
