"""Values as CBOR. Whatever `freeze` accepts, `thaw` gives back equal."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import cbor2

from libos import limits
from libos.errors import Unrecordable

Simplify = Callable[[Any], Any]
"""Turns an object of a declared type into plainer data, or raises."""

_SCALARS = frozenset({str, int, float, bool, bytes, type(None), date, UUID})
_SET, _TYPED = 258, 27  # registered tags: a set; a type's name and its parts
_REBUILD: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "datetime": lambda parts: datetime.fromisoformat(*parts),
    "time": lambda parts: time.fromisoformat(*parts),
    "Decimal": lambda parts: Decimal(*parts),
    "timedelta": lambda parts: timedelta(*parts),
}
_DECODERS: Any = {_TYPED: lambda parts, _: _REBUILD[parts[0]](parts[1:])}


class _Unfit(Exception):
    """Collects the path to the fault on its way out, so that good values pay nothing for it."""

    def __init__(self, why: str) -> None:
        self.why, self.path = why, ""


def freeze(value: Any, name: str = "value", simplify: Simplify | None = None) -> bytes:
    try:
        data = cbor2.dumps(value if type(value) in _SCALARS else _wire(value, 0, simplify))
    except _Unfit as unfit:
        raise Unrecordable(f"{name}{unfit.path[:200]} can't be recorded: {unfit.why}.") from None
    except (UnicodeError, cbor2.CBORError):
        raise Unrecordable(
            f"{name}{_find_surrogate(value) or ''} can't be recorded: it has text that is not "
            "valid Unicode. Pass it as bytes."
        ) from None
    if len(data) > limits.VALUE_BYTES:
        raise Unrecordable(
            f"{name} can't be recorded: it is over {limits.VALUE_BYTES // limits.MIB} MiB. "
            "Keep it in a file and pass the path."
        )
    return data


def pair(first: bytes, second: bytes) -> bytes:
    """Two frozen values as one frozen list."""
    return b"\x82" + first + second


def thaw(data: bytes) -> Any:
    return cbor2.loads(data, semantic_decoders=_DECODERS)


def canonical(value: Any) -> bytes:
    """The same bytes for equal values, whatever the order of their keys."""
    return cbor2.dumps(_wire(value, -limits.VALUE_DEPTH, None), canonical=True)


def map_text(value: Any, change: Callable[[bytes], bytes]) -> Any:
    """A thawed value, with `change` made to all text and bytes in it."""
    if isinstance(value, str | bytes):
        return change(value) if isinstance(value, bytes) else change(value.encode()).decode()
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map_text(item, change) for item in value)
    return value


def _wire(value: Any, depth: int, simplify: Simplify | None) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth >= limits.VALUE_DEPTH:
        raise _Unfit(f"it contains itself or is nested more than {limits.VALUE_DEPTH} deep")
    depth += 1
    at: Any = 0
    try:
        if isinstance(value, dict):
            copy = {}
            for at, item in value.items():
                copy[at if type(at) is str else _wire(at, depth, simplify)] = (
                    item if type(item) in _SCALARS else _wire(item, depth, simplify)
                )
            return copy
        if isinstance(value, list | tuple | set | frozenset):
            items = []
            for at, item in enumerate(value):  # noqa: B007 (the handler reads it)
                items.append(item if type(item) in _SCALARS else _wire(item, depth, simplify))
            if isinstance(value, list):
                return items
            if isinstance(value, tuple):
                return cbor2.CBORTag(_TYPED, ("tuple", *items))
            items.sort(key=cbor2.dumps)  # a set's order differs between interpreters
            if isinstance(value, set):
                return cbor2.CBORTag(_SET, items)
            return cbor2.CBORTag(_TYPED, ("frozenset", *items))
    except _Unfit as unfit:
        unfit.path = f"[{at!r}]{unfit.path}"
        raise
    return _wire_other(value, depth, simplify)


def _wire_other(value: Any, depth: int, simplify: Simplify | None) -> Any:
    kind = type(value)
    if kind is datetime or kind is time:
        return cbor2.CBORTag(_TYPED, (kind.__name__, value.isoformat()))
    if kind is Decimal:  # CBOR's own form has no infinity and no negative zero
        return cbor2.CBORTag(_TYPED, ("Decimal", str(value)))
    if kind is timedelta:
        return cbor2.CBORTag(_TYPED, ("timedelta", value.days, value.seconds, value.microseconds))
    if isinstance(value, str):  # such as a StrEnum, which equals its plain value
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    advice = "Use plain data, or declare a pydantic type for it"
    unfit = _Unfit(f"it is a {kind.__module__}.{kind.__qualname__}. {advice}")
    if simplify is None:
        raise unfit
    try:
        simpler = simplify(value)
    except Exception:
        raise unfit from None
    return _wire(simpler, depth, simplify)


def _find_surrogate(value: Any) -> str | None:
    """The path to the first text that UTF-8 can't hold."""
    if isinstance(value, str):
        return "" if re.search("[\ud800-\udfff]", value) else None
    if isinstance(value, dict | list | tuple):
        for at, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (path := _find_surrogate(item)) is not None:
                return f"[{at!r}]{path}"
    return None
