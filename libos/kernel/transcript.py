"""Stores each message of a conversation once, however many requests repeat it.

The messages and tool definitions of a process are numbered as they first appear in its records.
A request holds runs of those numbers, and the new ones beside them.
"""

from libos.audit.records import Records
from libos.audit.values import freeze

Runs = list[list[int]]


class Transcript:
    def __init__(self, records: Records, positions: list[int]) -> None:
        self._records = records
        self._positions = positions  # grows with the fold; read only when needed
        self._read = 0
        self._items: list[bytes] = []
        self._numbers: dict[bytes, int] = {}

    def _catch_up(self) -> None:
        for position in self._positions[self._read :]:
            leaf, (value, notes) = self._records.read(position)
            for item in notes["new"] if leaf["kind"] == "call" else [freeze(value["message"])]:
                self._numbers.setdefault(item, len(self._items))
                self._items.append(item)
            self._read += 1

    def pack(self, items: list[bytes], new: dict[bytes, int]) -> Runs:
        """`new` gains the items that the request's own record has to hold."""
        self._catch_up()
        runs: Runs = []
        for item in items:
            number = self._numbers.get(item)
            if number is None:
                number = new.setdefault(item, len(self._items) + len(new))
            if runs and runs[-1][1] == number:
                runs[-1][1] += 1
            else:
                runs.append([number, number + 1])
        return runs

    def unpack(self, runs: Runs) -> list[bytes]:
        self._catch_up()
        return [item for start, end in runs for item in self._items[start:end]]
