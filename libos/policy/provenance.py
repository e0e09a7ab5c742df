"""Whether a value came, whole, from the user's words."""

import re
from datetime import date
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

from libos import limits

GOAL, NUMBERS, ABSENT = BUILT_IN = "goal", "goal-numbers", "absent"
LONG_NUMBER = 6  # digits from which a number is taken for an id without being set off as one
EXACT = Context(MAX_PREC, traps=[])  # as the host's own may round

_OPENING, _CLOSING = "([{<\"'`“‘«*", ")]}>\"'`”’»*.!?:"  # noqa: RUF001
_GAP = r"\s+|[,;](?![0-9])|(?<![0-9])[,;]"
_NUMBER = re.compile(r"[0-9][0-9,]{0,40}(?:\.[0-9]{1,40})?")
_SET_OFF = r"(?i)(?:(?<![^\s(\[])(?:#|id:?\s)|[\"'`“‘«])([0-9]+)(?![\w-]|[.,:/]\w)"  # noqa: RUF001


def as_text(value: Any) -> str | None:
    """One spelling for a value that can name something: 13, 13.0 and "13" are alike."""
    if type(value) is str:
        return value
    if type(value) is float or type(value) is Decimal:
        exact = Decimal(str(value))
        fits = exact.is_finite() and abs(exact.adjusted()) < 28
        return f"{exact.normalize(EXACT):f}" if fits else None
    if type(value) is int:
        return str(value) if value.bit_length() < 1000 else None
    return str(value) if isinstance(value, UUID | date) else None


def _words(text: str) -> list[str]:
    stripped = (word.lstrip(_OPENING).rstrip(_CLOSING) for word in re.split(_GAP, text))
    return [word.removesuffix("'s").removesuffix("’s") for word in stripped if word]  # noqa: RUF001


class Goal:
    def __init__(self, text: str) -> None:
        """Only whole words of its start are kept, as they are split up under the store's lock."""
        most = limits.GOAL_CHARS
        self._text = text if len(text) <= most else text[: most + 1].rpartition(" ")[0]

    @cached_property
    def _sequence(self) -> str:
        return f" {' '.join(_words(self._text))} "

    @cached_property
    def _names(self) -> set[str]:
        """The 13 of "June 13" names nothing, but that of "file #13", "id 13" and "'13'" does."""
        words = self._sequence.split()
        names = {word for word in words if len(word) >= LONG_NUMBER or not _NUMBER.fullmatch(word)}
        return names | {*re.findall(_SET_OFF, self._text)}

    @cached_property
    def numbers(self) -> set[str | None]:
        bare = (word.strip("$€£¥#%") for word in self._sequence.split())
        return {as_text(Decimal(w.replace(",", ""))) for w in bare if _is_grouped_number(w)}

    def names(self, value: str) -> bool:
        if value in self._names:
            return True
        if " " not in value or value not in self._text:
            return False
        words = _words(value)
        return len(words) > 1 and f" {' '.join(words)} " in self._sequence


def _is_grouped_number(word: str) -> bool:
    """1,500 is one number, while 1,5 could be any of three."""
    return bool(_NUMBER.fullmatch(word)) and not re.search(r",(?![0-9]{3}(?![0-9]))", word)
