"""The one thing that the gate judges."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Action(NamedTuple):
    """Something an agent wants to do: an op, what it acts on, and the rest of its arguments."""

    op: str
    target: str
    args: Mapping[str, Any] = MappingProxyType({})


OPS = {
    "fs.read": "path",
    "fs.write": "path",
    "code": "name",
    "exec": "command",
    "net": "url",
    "tool": "tool",
    "model": "name",
    "memory.read": "name",
    "memory.write": "name",
    "spawn": "name",
    "send": "name",
    "supervise": "name",
    "register": "name",
    "ask": "name",
}
"""Each op, and the kind of its target."""
