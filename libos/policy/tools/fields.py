"""What a JSON Schema says of a field such as `items.*.price`."""

from difflib import get_close_matches
from typing import Any

from libos.capabilities.globs import fold

Schema = Any
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


def advice(word: str, choices: list[str]) -> str:
    close = get_close_matches(word, choices, 1) or [it for it in choices if fold(it) == fold(word)]
    return f"did you mean {close[0]!r}?" if close else f"it has {', '.join(choices[:20]) or 'none'}"


def mapping_of(given: Any) -> dict[str, Any]:
    return given if isinstance(given, dict) else {}


def types_of(schema: dict[str, Any]) -> set[str]:
    """Holds "" if it could be anything."""
    said = schema.get("type", "object" if "properties" in schema else "")
    if not said and isinstance(schema.get("enum"), list):
        return {TYPES.get(type(each), "") for each in schema["enum"]}
    return {
        "number" if it == "integer" else str(it)
        for it in (said if isinstance(said, list) else [said])
    }


def _forms(root: Schema, schemas: list[Schema]) -> list[dict[str, Any]]:
    """The alternatives, with references followed. What it can't read could be anything."""
    found: list[dict[str, Any]] = []
    seen, waiting = set(), [*schemas]
    for schema in waiting:
        if not isinstance(schema, dict) or "allOf" in schema or "patternProperties" in schema:
            found.append({})
        elif id(schema) not in seen:
            seen.add(id(schema))
            choices = schema.get("anyOf", schema.get("oneOf"))
            if isinstance(reference := schema.get("$ref"), str):
                target = root if reference.startswith("#") else None
                for step in reference.split("/")[1:]:
                    target = mapping_of(target).get(step)
                waiting.append(target)
            elif isinstance(choices, list):
                waiting += [
                    *choices,
                    *[{"properties": schema.get("properties")}] * ("properties" in schema),
                ]
            else:
                found.append({**schema, "enum": [schema["const"]]} if "const" in schema else schema)
    return found or [{}]


def field_of(root: Schema, steps: list[str]) -> list[dict[str, Any]] | str:
    """What a field can be, or else why there is no such field."""
    forms = _forms(root, [root])
    for at, step in enumerate(steps):
        inner: list[Schema] = []
        for form in forms:
            types, named = types_of(form), mapping_of(form.get("properties"))
            if "" in types or step.startswith("$"):
                inner.append(True)
            elif step == "*":
                inner += [form.get("items", True)] * ("array" in types) + [form] * (
                    types != {"array"}
                )
            elif "object" in types:
                others = form.get("additionalProperties", "properties" not in form)
                inner += [named[step]] if step in named else [others] * (others is not False)
        if not inner:
            before, names = (
                ".".join(steps[:at]),
                [k for it in forms for k in mapping_of(it.get("properties"))],
            )
            if any("array" in types_of(form) for form in forms):
                better = ".".join([*steps[:at], "*", *steps[at:]])
                return f"{before or 'the whole'} is a list; write {better}"
            return f"there is no {'.'.join(steps[: at + 1])}; {advice(step, names)}"
        forms = _forms(root, inner)
    return forms
