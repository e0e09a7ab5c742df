"""What a framework's tool returned or raised, as plain data and back.

An object is its class's name and its fields. Nothing is imported or called to make it again.
"""

import dataclasses
import enum
import sys
from collections.abc import Iterator
from functools import reduce
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from libos import errors
from libos.adapters.arguments import SCALARS
from libos.errors import ToolError, Unrecordable

TAG = "libos"  # starts a tuple, which no JSON from a model or a server can become
_classes: dict[str, type] = {}  # met in this interpreter, so a function's own are found too


def pack(value: Any, also: tuple[type, ...] = ()) -> Any:
    """Pydantic models, dataclasses, enums, paths and objects of the classes `also`."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, dict):
        return {key: pack(item, also) for key, item in value.items()}
    if isinstance(value, list):
        return [pack(item, also) for item in value]
    if kind is tuple and not (value and isinstance(value[0], str) and value[0] == TAG):
        return tuple(pack(item, also) for item in value)
    parts: Any
    if isinstance(value, enum.Enum | PurePath | tuple):
        parts = value.value if isinstance(value, enum.Enum) else value
        parts = str(parts) if isinstance(parts, PurePath) else parts
        parts = [*parts] if isinstance(value, tuple) else parts
    elif isinstance(value, BaseModel):
        parts = [dict(value), sorted(value.model_fields_set)]
    elif dataclasses.is_dataclass(kind):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, also):
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        names += ["args"] if isinstance(value, BaseException) else []
        parts = {name: getattr(value, name) for name in names}
    else:
        return value
    _classes[name := name_of(kind)] = kind
    return TAG, name, pack(parts, also)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def unpack(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: unpack(item) for key, item in value.items()}
    if kind is not list and kind is not tuple:
        return value
    if kind is list or value[:1] != (TAG,):
        return kind(map(unpack, value))
    kind, parts = _find(value[1]), unpack(value[2])
    if issubclass(kind, enum.Enum | PurePath):
        return kind(parts)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    if issubclass(kind, BaseModel):
        return kind.model_construct(set(parts[1]), **parts[0])
    made = kind.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(made, name, part)
    return made


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return _classes.get(name) or reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise Unrecordable(
            f"A tool's recorded result is a {name}, which is not loaded. Restore that class."
        ) from None


def revive(error: ToolError, name: str | None) -> BaseException:
    """What the tool raised. From a record, an error of that class's name with the same text."""
    if not name or hasattr(errors, error.kind):
        return error  # libos's own word, or a person's
    if error.__cause__:
        return error.__cause__
    text = str(error).removeprefix(error.kind).removeprefix(": ")
    base = next((kind for kind in _subclasses(Exception) if name_of(kind) == name), Exception)
    try:
        body = {"__str__": lambda _: text, "__init__": lambda *_: None, "message": text}
        kind = type(error.kind, (base,), body | {"__module__": __name__})
        return kind(text)  # type: ignore[no-any-return]
    except TypeError:  # a class that is final, or can't be made from text
        return error


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for each in direct:
        yield each
        yield from _subclasses(each)
