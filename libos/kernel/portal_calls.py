"""The calls that a `command:` agent can make through its socket, and their arguments."""

from functools import cache
from operator import attrgetter
from typing import Any

from pydantic import create_model

from libos.kernel.process import Process
from libos.kernel.protocol import Body
from libos.models.reply import Reply

_Object = dict[str, Any]
_TEXT, _VALUE, _TIMEOUT = (str, ...), (Any, ...), (float | None, None)
_VERSION, _AFTER = (int | None, None), (str | None, None)

# Each is the method of a process that has this name, but for `tool`.
CALLS: dict[str, dict[str, Any]] = {
    "tool": {"name": _TEXT, "args": (_Object, {})},
    "catalog": {},
    "model": {
        "messages": (str | list[_Object], ...),
        "tools": (list[_Object], []),
        "model": (str | None, None),
        "options": (_Object, {}),
    },
    "ask": {"question": _TEXT, "role": (str, "user")},
    "code": {"source": _TEXT, "language": (str, "python"), "timeout": _TIMEOUT},
    "memory.get": {"key": _TEXT},
    "memory.put": {"key": _TEXT, "value": _VALUE, "version": _VERSION},
    "memory.delete": {"key": _TEXT, "version": _VERSION},
    "memory.list": {"prefix": (str, ""), "after": _AFTER},
    "memory.search": {"query": _TEXT, "prefix": (str, ""), "after": _AFTER},
    "spawn": {
        "image": (str | _Object, ...),
        "goal": (str, ""),
        "grants": (list[_Object] | None, None),
        "budget": (_Object | None, None),
    },
    "wait": {"pid": _TEXT, "timeout": _TIMEOUT},
    "merge": {"pid": _TEXT},
    "send": {"pid": _TEXT, "value": _VALUE},
    "recv": {"timeout": _TIMEOUT},
    "now": {},
    "random": {},
}


@cache
def arguments(name: str) -> type[Body]:
    return create_model(f"Call.{name}", __base__=Body, **CALLS[name])


async def make(process: Process, name: str, args: _Object) -> Any:
    if name == "tool":
        return await process.call(args["name"], **args["args"])
    options = args.pop("options", {})
    value = await attrgetter(name)(process)(**options | args)
    if isinstance(value, Reply):
        return value.data
    return value._asdict() if hasattr(value, "_asdict") else value
