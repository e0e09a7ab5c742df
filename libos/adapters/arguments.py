"""A tool's arguments as rules see them: plain data, with the defaults that it runs with."""

from collections.abc import Container, Mapping
from hashlib import sha256
from typing import Any

from libos.audit.values import canonical, freeze, thaw
from libos.kernel.tools import simplify

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def digest(*values: Any) -> str:
    return digest_plain(*map(plain, values))


def digest_plain(*values: Any) -> str:
    return sha256(canonical([*values])).hexdigest()[:16]


def plain(args: Any) -> Any:
    if SCALARS.issuperset(map(type, args.values() if type(args) is dict else [args])):
        return args
    return thaw(freeze(args, "args", _fields))


def _fields(value: Any) -> Any:
    """All that a model holds, but for a default that is made anew: no two calls would be equal."""
    from pydantic import BaseModel, RootModel

    if not isinstance(value, BaseModel) or isinstance(value, RootModel):
        return simplify(value)
    return with_defaults(type(value), dict(value), value.model_fields_set)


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
