"""The one thing that the gate judges."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Action(NamedTuple):
    """Something an agent wants to do: an op, what it acts on, and the rest of its arguments."""

    op: str
    target: str
    args: Mapping[str, Any] = MappingProxyType({})
