"""What the console and the terminal say in the same words."""

from collections.abc import Iterable, Mapping
from typing import Any

TITLES = {"approval": "Approval", "question": "Question", "unknown": "Unknown outcome"}
SPENT = ("calls", "tokens", "usd", "processes")  # the parts of a budget that get used up
_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))


def some(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"


def length(seconds: int) -> str:
    return next(f"{seconds // size}{unit}" for size, unit in _UNITS if not seconds % size)


def quorums(needs: Iterable[Mapping[str, Any]]) -> str:
    return " and ".join(f"{each['quorum']} of {each['role']}" for each in needs)
