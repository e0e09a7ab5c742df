"""What a quarantined child may tell its parent: choices and numbers, but no text of its own."""

import json
from contextlib import suppress
from typing import Any

from libos import limits
from libos.capabilities.arguments import number
from libos.errors import InvalidCall

_FORMS = (
    "{enum: [...]}, {type: boolean}, {type: integer or number, minimum: N, maximum: N}, "
    "or {type: object, properties: {...}} of those"
)


def check(schema: Any, top: bool = True) -> None:
    match {k: v for k, v in schema.items() if k != "description"} if type(schema) is dict else None:
        case {"enum": [*choices], **rest} if rest.keys() <= {"type"}:
            plain = all(isinstance(each, str | int | float | None) for each in choices)
            if plain and 0 < len(choices) <= limits.QUARANTINE_CHOICES:
                return
        case {"type": "boolean", **rest} if not rest:
            return
        case {"type": "integer" | "number", "minimum": low, "maximum": high, **rest} if not rest:
            if None not in (number(low), number(high)) and -(2**53) <= low <= high <= 2**53:
                return
        case {"type": "object", "properties": {**fields}, **rest} if top:
            named = all(type(name) is str for name in fields)
            known = rest.keys() <= {"required", "additionalProperties"}
            if named and known and 0 < len(fields) <= limits.QUARANTINE_FIELDS:
                for each in fields.values():
                    check(each, top=False)
                return
    raise InvalidCall(
        f"quarantine takes {_FORMS}, with at most {limits.QUARANTINE_CHOICES:,} choices and "
        f"{limits.QUARANTINE_FIELDS} fields. Free text could carry an instruction."
    )


def instruction(schema: Any) -> str:
    return f"\n\nAnswer with nothing but JSON that fits this schema: {json.dumps(schema)}"


def answer(schema: Any, result: Any) -> Any:
    """Made anew from the schema's own parts. A model's answer is text. Raises ValueError."""
    if type(result) is str:
        with suppress(ValueError):
            return _rebuilt(schema, result.strip())
        try:
            result = json.loads(result.strip().removeprefix("```json").strip("`"))
        except RecursionError:
            raise ValueError from None
    return _rebuilt(schema, result)


def _rebuilt(schema: Any, value: Any) -> Any:
    if "properties" in schema and "enum" not in schema:
        if type(value) is dict and value.keys() >= schema["properties"].keys():
            return {
                name: _rebuilt(each, value[name]) for name, each in schema["properties"].items()
            }
    elif "minimum" in schema:
        whole = schema["type"] == "integer"
        in_range = number(value) is not None and schema["minimum"] <= value <= schema["maximum"]
        if in_range and not (whole and value % 1):
            return int(value) if whole else float(value)
    else:
        for choice in schema.get("enum", (False, True)):
            if choice == value and isinstance(choice, bool) == isinstance(value, bool):
                return choice
    raise ValueError
