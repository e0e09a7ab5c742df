"""Values as JSON, for both sides: the build copies this file into the guest.

What JSON can't hold exactly travels as `{"$": [kind, data]}`. The carrier is text because
wasmtime's Python binding copies a string at once but a `list<u8>` byte by byte.
"""

import binascii
import json
import math
from collections.abc import Callable, Hashable, Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

_EXACT = 2**53  # past this, JSON readers round


def encode(value: object) -> str:
    """Raises TypeError for a value that has no form on the other side."""
    return json.dumps(_pack(value), separators=(",", ":"))


def _pack(value: object) -> object:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if abs(value) < _EXACT else {"$": ["int", hex(value)]}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": ["float", value.hex()]}
    if isinstance(value, (list, tuple)):
        return [_pack(item) for item in value]
    if isinstance(value, Mapping):
        if "$" not in value and all(isinstance(key, str) for key in value):
            return {key: _pack(item) for key, item in value.items()}
        return {"$": ["dict", [[_pack(key), _pack(item)] for key, item in value.items()]]}
    if isinstance(value, (bytes, bytearray)):
        return {"$": ["bytes", binascii.b2a_base64(value, newline=False).decode()]}
    if isinstance(value, (set, frozenset)):
        # A set's own order changes with the interpreter's hash seed, and a rerun must match.
        return sorted(map(_pack, value), key=lambda v: (0, v) if type(v) is int else (1, str(v)))
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, (Decimal, UUID)):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} can't cross the sandbox's boundary")


def unpack(node: Any, depth: int, as_key: Callable[[Any], Hashable]) -> Any:
    """The value that parsed JSON stands for. Raises ValueError if it stands for none."""
    if not isinstance(node, (list, dict)):
        return node
    if isinstance(node, dict) and "$" in node:
        return _untag(node["$"], depth, as_key)
    _check(depth)
    if isinstance(node, list):
        return [unpack(item, depth - 1, as_key) for item in node]
    return {key: unpack(item, depth - 1, as_key) for key, item in node.items()}


def _untag(tag: Any, depth: int, as_key: Callable[[Any], Hashable]) -> Any:
    match tag:
        case ["bytes", str(data)]:
            return binascii.a2b_base64(data, strict_mode=True)
        case ["int", str(data)]:
            return int(data, 16)
        case ["float", "inf" | "-inf" | "nan" as data]:
            return float(data)
        case ["dict", list(pairs)] if all(isinstance(pair, list) for pair in pairs):
            _check(depth)
            return {
                as_key(unpack(key, depth - 1, as_key)): unpack(item, depth - 1, as_key)
                for key, item in pairs
            }
    raise ValueError("it holds a malformed tag")


def _check(depth: int) -> None:
    if depth <= 0:
        raise ValueError("it is nested too deeply")
