"""A tool's defaults are among the arguments that it runs with, so rules have to see them."""

from collections.abc import Container, Mapping
from typing import Any


def with_defaults(model: Any, args: Mapping[str, Any], given: Container[str]) -> dict[str, Any]:
    """One that pydantic makes anew each time is left out, or no call would be the same twice."""
    judged = dict(args)
    for name, field in getattr(model, "__pydantic_fields__", {}).items():
        if field.default_factory is None:
            if name not in judged and not field.is_required():
                judged[name] = field.default
        elif name not in given and not field.validation_alias:
            judged.pop(name, None)
    return judged


def validated(model: Any, given: Any) -> dict[str, Any]:
    made = model.model_validate(given)
    return with_defaults(model, vars(made) | (made.__pydantic_extra__ or {}), given)
