"""The JSON arguments of a registered tool, and their schema."""

import json
from typing import Any

import orjson

from libos import limits
from libos.documents import describe
from libos.errors import InvalidCall


def check_json(value: Any, what: str, most: int = limits.ARGUMENT_CHARS) -> None:
    try:
        text = json.dumps(value, allow_nan=False)
        orjson.dumps(value)  # which refuses keys that are not text, and integers past 64 bits
    except (TypeError, ValueError) as error:
        raise InvalidCall(f"{what} must be JSON: {error}.") from None
    if len(text) > most:
        raise InvalidCall(f"{what} can have at most {most:,} characters as JSON.")


def check_schema(schema: Any) -> None:
    from libos.memory import schemas

    check_json(schema, "schema", limits.SCHEMA_CHARS)
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise InvalidCall('schema describes the arguments together: {"type": "object", ...}.')
    for where, why in schemas.problems(_as_json(schema)):
        raise InvalidCall(describe(("schema", *where), why))


def check(name: str, schema: dict[str, Any], args: dict[str, Any]) -> None:
    """`schema` has passed `check_schema`, and `args` have passed `check_json`."""
    from libos.memory import schemas

    if fault := schemas.misfit(_as_json(schema), _as_json(args), "args"):
        raise InvalidCall(f"The arguments don't fit {name}: {fault}.")


def _as_json(value: Any) -> Any:
    """As the tool will get it: tuples are lists."""
    return orjson.loads(orjson.dumps(value))
