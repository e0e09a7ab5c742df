"""`when`: a CEL expression, bounded in cost, that answers True, False, or None for an error."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cache
from typing import Any
from uuid import UUID

from libos import limits
from libos.capabilities.commands import Command
from libos.errors import BadInput
from libos.policy.situation import Facts

_TEXT = r"""(?s)[rR](\"\"\"|'''|"|').*?\1|(\"\"\"|'''|"|')(?:\\.|[^\\])*?\2|//[^\n]*"""
_LOOP = r"\.\s*(?:all|exists|exists_one|map|filter)\s*\([\s(]*(\w+)"
_EVALUATION, _BYTES = 10, 1000  # one evaluation costs so many values, and so many bytes cost one


class Condition:
    def __init__(self, text: object, extra: str = "") -> None:
        """`extra` names one more variable."""
        if not isinstance(text, str) or not 0 < len(text.strip()) <= limits.PATTERN_CHARS:
            raise BadInput(f"must be CEL in quotes, of 1 to {limits.PATTERN_CHARS} characters")
        self.text = text.strip()
        try:
            self._program = _environment(extra).compile(self.text)
        except RuntimeError as error:
            first = re.sub(r"^[A-Z_]+: (ERROR: <input>:)?", "", str(error).partition("\n")[0])
            first = first.replace(" (in container '')", "")
            known = f"{extra}, " * bool(extra) + "op, target, args, context and now"
            raise BadInput(f"{first} (CEL can use {known})") from None
        if self._program.return_type().name() not in ("BOOL", "DYN"):
            raise BadInput("must be true or false; add a comparison")
        code = re.sub(_TEXT, " ", self.text)
        words = re.findall(r"\w+", code)
        loops = re.findall(_LOOP, code)
        # A chain such as .map(x, x + x).map(x, x + x) doubles a value in very few turns.
        if math.prod(max(1, words.count(name) - 1) for name in loops) > limits.WHEN_GROWTH:
            raise BadInput("has too many loops; split it into several rules")
        self._loops = len(loops)
        self._reads = [name for name in ("args", "context", extra) if name in words]
        self.timed = "now" in words
        self._targeted = "target" in words

    def sift(self, facts: Facts, items: Iterable[Any]) -> Iterator[Any]:
        """Those for which it is true, until they have cost too much in all."""
        work = 0
        for item in items:
            holds = self.answer(facts, item, size := [0, 0])
            work += _EVALUATION + size[0] + self._turns(size) // _BYTES + size[1] // _BYTES
            if work > limits.WHERE_WORK:
                return
            if holds:
                yield item

    def _turns(self, size: list[int]) -> int:
        """Those of its loops, times the bytes that each might scan."""
        return self._loops and int(min(size[0] ** self._loops, limits.WHEN_TURNS)) * sum(size)

    def answer(self, facts: Facts, extra: Any = None, size: list[int] | None = None) -> bool | None:
        op, target, args, context, now, _ = facts
        if self._targeted and isinstance(target, Command) and target.unknown:
            return None
        data: dict[str, Any] = {"op": op, "target": str(target)}
        size = size or [0, 0]
        size[1] += len(target)
        try:
            for name in self._reads:
                given = args if name == "args" else context if name == "context" else extra
                data[name] = _plain(given, size)
            if self._loops and self._turns(size) > limits.WHEN_WORK:
                return None
            if self.timed:
                data["now"] = datetime.fromtimestamp(now / 1000, UTC)
            value = self._program.eval(data=data).value()
        except (RuntimeError, ValueError, TypeError, OverflowError):
            return None
        return value if type(value) is bool else None  # an error comes back as truthy text


def _plain(value: Any, size: list[int]) -> Any:
    """A value as CEL takes it. Adds its items to size[0] and its characters to size[1]."""
    size[0] += 1
    if isinstance(value, str | bytes):
        size[1] += len(value)
    elif isinstance(value, float | Decimal):
        if math.isnan(value):  # every comparison with it is false, which would dodge a deny
            raise ValueError("not a number")
        return float(value)
    elif isinstance(value, list | tuple):
        return [_plain(item, size) for item in value]
    elif type(value) is dict or (type(value) is not int and isinstance(value, Mapping)):
        return {_plain(key, size): _plain(item, size) for key, item in value.items()}
    return str(value) if type(value) in (date, time, UUID) else value


@cache
def _environment(extra: str) -> Any:
    from cel_expr_python import cel

    text, fields = cel.Type.STRING, cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    variables = {"op": text, "target": text, "args": fields, "context": fields}
    variables |= {extra: cel.Type.DYN} if extra else {}
    return cel.NewEnv(variables={**variables, "now": cel.Type.TIMESTAMP})
