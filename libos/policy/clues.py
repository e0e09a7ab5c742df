"""Finds the few patterns that might match a text, however many there are."""

from collections import Counter
from collections.abc import Iterable
from typing import Generic, TypeVar
from unicodedata import combining, normalize

from libos.capabilities.globs import Pattern, fold

T = TypeVar("T")


class Clues(Generic[T]):
    """Files each item under the rarest clue of its pattern. The caller still has to match it."""

    def __init__(self, items: Iterable[tuple[Pattern, T]]) -> None:
        offers = [
            (item, [(place, _coarse(text)) for place, text in pattern.clues() if _coarse(text)])
            for pattern, item in items
        ]
        counts = Counter(clue for _, clues in offers for clue in clues)
        self._always: list[T] = []
        tables: dict[str, dict[str, list[T]]] = {"part": {}, "name": {}, "start": {}, "end": {}}
        for item, clues in offers:
            if clues:
                place, text = min(clues, key=counts.__getitem__)
                tables[place].setdefault(text, []).append(item)
            else:
                self._always.append(item)
        self._parts = tables.pop("part")
        self._cuts = [
            (place == "name", slice(-length, None) if place == "end" else slice(length), table)
            for place, table in tables.items()
            for length in {len(text) for text in table}
        ]

    def candidates(self, text: str) -> list[T]:
        text = _coarse(text)
        parts = text.split("/")
        found = self._always.copy()
        for part in set(parts):
            if part in self._parts:
                found += self._parts[part]
        for of_name, cut, table in self._cuts:
            if (piece := (parts[-1] if of_name else text)[cut]) in table:
                found += table[piece]
        return found


def _coarse(text: str) -> str:
    """Folded and without accents, which could otherwise merge or swap where a clue ends."""
    if text.isascii():
        return text.lower()
    return "".join(char for char in normalize("NFD", fold(text)) if not combining(char))
