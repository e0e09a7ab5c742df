"""The keys that a session's turns have given to their tool calls.

A key is `TURN.N/ACTION/AT/ID/NTH`. A provider's id alone won't do: some give `call_0` in every
reply, and some give none. N counts the finished turns of that name, NTH the repeats in this run.
"""

import threading
from itertools import count, islice
from weakref import WeakKeyDictionary

from libos.kernel.matching import keys_of
from libos.kernel.process import Process


def added(keys: dict[str, int], known: int) -> list[tuple[str, int]]:
    """Those after the first `known`, without going through these."""
    return [*islice(reversed(keys.items()), len(keys) - known)][::-1]


class _Index:
    """It lasts as long as the process's state, so that a turn reads only what is new."""

    def __init__(self) -> None:
        self.turns: dict[str, dict[str, int]] = {}  # by key, each one's steps: 0 until it is read
        self.steps: set[int] = set()
        self.latest, self._latest_read, self._seen = "0.0", "0.0", 0
        self._unread: list[str] = []

    def add(self, key: str) -> None:
        self.latest = key.partition("/")[0]
        self.turns.setdefault(self.latest, {}).setdefault(key, 0)
        self._unread.append(key)

    def update(self, keys: dict[str, int]) -> None:
        """A key that never got on record goes, or it could stand in for that of a call that ran."""
        while self._unread:
            key = self._unread.pop()
            if (steps := self.turns.get(key.partition("/")[0], {})).get(key) == 0:
                del steps[key]
        for key, step in added(keys, self._seen):
            self._seen += 1
            if "/" in key:
                self._latest_read = key.partition("/")[0]
                self.turns.setdefault(self._latest_read, {})[key] = step
                self.steps.add(step)
        self.latest = self._latest_read


_indexes: WeakKeyDictionary[object, _Index] = WeakKeyDictionary()


class Ledger:
    """For one hold of the session. A program that is fed its past starts with no keys."""

    def __init__(self, proc: Process) -> None:
        self.proc, self._lock = proc, threading.Lock()
        self.open: set[int] = set()
        """The steps, of any turn, that had no outcome when this was made."""
        self._taken: set[str] = set()  # by a call of this run
        if proc.run.scope.tape is None:
            proc.run.journal.read(self._load)
        else:
            self._index = _indexes.setdefault(proc.run.scope, _Index())

    def _load(self, _: None) -> None:
        state = self.proc.run.journal.state(self.proc.run.pid)
        self._index = _indexes.setdefault(state, _Index())
        self._index.update(keys_of(state))
        self.open = self._index.steps.intersection(state.open)

    def begin(self, name: str | None, resumed: bool | str) -> tuple[str, dict[str, bool]]:
        """A turn's prefix, and whether each key of its earlier runs still has no outcome."""
        turns = self._index.turns
        if isinstance(resumed, str):
            prefix = resumed
        elif name is None:
            prefix = self._index.latest
        else:
            ended = next(n for n in count() if not self._has_ended(f"{name}.{n}"))
            prefix = f"{name}.{ended}"
            if resumed and ended and not turns.get(prefix):
                prefix = f"{name}.{ended - 1}"  # another worker has resumed it to its end
        self._taken = set()
        earlier = turns.get(prefix, {}).copy()
        return prefix, {key: step in self.open for key, step in earlier.items()}

    def _has_ended(self, prefix: str) -> bool:
        return f"{prefix}/end" in self._index.turns.get(prefix, ())

    def end(self, proc: Process, prefix: str) -> None:
        proc.sync(proc.keyed(key := f"{prefix}/end").checkpoint(f"turn {prefix}"))
        self._index.add(key)

    def take(self, same: str, call: str, earlier: dict[str, bool], resumed: bool) -> str:
        """The key for `call`, which is `AT/ID/`. Those of the same action begin with `same`.

        A model that is asked again after a crash gives other ids. Its call is still the one that
        an earlier run of this turn made, unless the framework has already seen that one's result.
        """
        with self._lock:
            repeats = 0
            while (key := f"{same}{call}{repeats}") in self._taken:
                repeats += 1
            if earlier and key not in earlier:
                for other, is_open in earlier.items():
                    free = other not in self._taken and (is_open or not resumed)
                    if free and other.startswith(same) and ">" not in other[len(same) :]:
                        key = other
                        break
            self._taken.add(key)
            self._index.add(key)
        return key

    def give_back(self, key: str) -> None:
        """That call, and those made inside it, can be made again in this run."""
        with self._lock:
            self._taken -= {each for each in self._taken if each.startswith(key)}
            self._index.add(key)  # for a replay that stopped at it without taking it
