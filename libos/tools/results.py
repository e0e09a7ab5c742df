"""A call's outcome as the text that a model reads.

The text is part of the next model call, so it must be the same in every run that has the same
outcome: no addresses, no paths of this machine, and no order that depends on a hash seed.
"""

import dataclasses
import json
from collections.abc import Mapping, Set

from pydantic import BaseModel, ValidationError

from libos.errors import Denied, InvalidCall, ToolError
from libos.models.draft import whole


@dataclasses.dataclass(frozen=True)
class Titled:
    """A line about a value, which stays out of the value's handle and so out of a saved file."""

    title: str
    value: object


def show(value: object) -> str:
    plain = _plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return whole(text) if text.strip() else "(empty)"


def explain(error: Exception) -> str:
    match error:
        case ValidationError():
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            text = f"Invalid call: {'; '.join(faults)}"
        case InvalidCall():
            text = f"Invalid call: {error.reason}"
        case Denied():
            text = f"Denied: {error.reason}"
        case ToolError():
            text = f"Error: {error}"
        case _:
            text = f"Error: {type(error).__name__}: {error}"
    return show(text)


def _plain(value: object) -> object:
    match value:
        case None | str() | int() | float():
            return value
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return f"({len(value)} bytes of binary data)"
        case BaseModel():
            return _plain(value.model_dump())
        case Mapping():
            return {_key(key): _plain(item) for key, item in value.items()}
        case Set():
            return sorted(map(_plain, value), key=repr)
        case list() | tuple():
            return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    return str(value)


def _key(key: object) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
