"""The host's side of a system call: check the guest's request, make the call, word the reply."""

import errno
from collections.abc import Callable
from typing import Any

import orjson

from libos import limits
from libos.errors import BadInput, BudgetExceeded, Denied, InvalidCall, NetError, ToolError
from libos.sandbox import wire

Syscall = Callable[[str, dict[str, Any]], Any]

_SIGNATURES: dict[str, dict[str, tuple[type, ...]]] = {
    "call": {"name": (str,), "args": (dict,)},
    "ask": {"question": (str,)},
    "return": {"value": (object,)},
    "fetch": {"url": (str,), "method": (str,), "headers": (dict,), "body": (str, bytes)},
    "read_skill": {"name": (str,), "path": (str,)},
    "memory.get": {"key": (str,)},
    "memory.put": {"key": (str,), "value": (object,)},
    "fs.read": {"path": (str,)},
    "fs.read_bytes": {"path": (str,)},
    "fs.list": {"path": (str,)},
    "fs.search": {"pattern": (str,), "path": (str,)},
    "fs.write": {"path": (str,), "data": (str, bytes)},
    "fs.edit": {"path": (str,), "old": (str,), "new": (str,)},
    "fs.delete": {"path": (str,)},
    "fs.move": {"source": (str,), "destination": (str,)},
}
_NAMED = (Denied, BudgetExceeded, InvalidCall, ToolError, NetError, BadInput)
_FIELDS = {
    Denied: ("reason", "rules"),
    ToolError: ("kind",),
    OSError: ("strerror", "filename", "filename2"),
}


def answer(request: str, syscall: Syscall) -> str:
    """The reply to a request. An exception that is not the guest's to catch is let through."""
    try:
        value = syscall(*_parse(request))
    except (Denied, ToolError, NetError, OSError, ValueError) as error:
        return _refusal(error)
    try:
        return wire.encode({"value": value})
    except (TypeError, RecursionError) as error:
        return _refusal(BadInput(f"The call was made, but its result is out of reach: {error}"))


def _parse(request: str) -> tuple[str, dict[str, Any]]:
    try:
        _check_size(request)
        # orjson, because it bounds nesting itself, whatever the recursion limit is.
        parsed = wire.unpack(orjson.loads(request), limits.VALUE_DEPTH, _text_key)
    except (ValueError, RecursionError) as error:
        raise InvalidCall(f"The request can't be read: {error}.") from None
    match parsed:
        case [str(name), dict(args)] if (
            name in _SIGNATURES and args.keys() == _SIGNATURES[name].keys()
        ):
            for parameter, kinds in _SIGNATURES[name].items():
                if not isinstance(args[parameter], kinds):
                    wanted = " or ".join(kind.__name__ for kind in kinds)
                    raise InvalidCall(f"{name}: {parameter} must be {wanted}.")
            return name, args
    raise InvalidCall("There is no such system call. Use the functions of the libos module.")


def _check_size(request: str) -> None:
    if len(request) > limits.VALUE_BYTES:
        raise ValueError(f"it is larger than {limits.VALUE_BYTES:,} bytes")
    if len(request) > limits.CODE_REQUEST_ITEMS:
        unescaped = request.replace("\\\\", "").replace('\\"', "")
        pieces = unescaped.split('"', 4 * limits.CODE_REQUEST_ITEMS)
        outside_strings = "".join(pieces[::2])
        if sum(map(outside_strings.count, ",[{")) > limits.CODE_REQUEST_ITEMS:
            raise ValueError(f"it has more than {limits.CODE_REQUEST_ITEMS:,} items")


def _text_key(key: object) -> str:
    # Numbers hash predictably, so chosen ones would make filling a dict take quadratic time.
    if not isinstance(key, str):
        raise ValueError("the keys of a dict must be strings")
    return key


def _refusal(error: Exception) -> str:
    kind = next(k for k in type(error).__mro__ if k in _NAMED or k.__module__ == "builtins")
    fields = {
        name: getattr(error, name)
        for owner, names in _FIELDS.items()
        if issubclass(kind, owner)
        for name in names
        if getattr(error, name) is not None
    }
    args: tuple[object, ...] = (str(error),)
    if isinstance(error, OSError):
        fields = {name: str(value) for name, value in fields.items()}  # a filename may be a Path
        if error.errno is not None:
            fields["errno"] = errno.errorcode.get(error.errno, "EIO")
    elif isinstance(error, (UnicodeDecodeError, UnicodeEncodeError)):
        args = (error.encoding, error.object[: error.end], error.start, error.end, error.reason)
    return wire.encode({"error": kind.__name__, "args": args, "fields": fields})
