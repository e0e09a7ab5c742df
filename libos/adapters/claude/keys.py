"""The keys of the calls that a session has lent to Claude Code.

A key is `WHO/DIGEST/ID/N`: `ask` if Claude Code would put a deferral to a person, `hold` if not, or
the SDK's turn; the digest of the action; and the id of the tool's use. When a later use takes up
an earlier one's step, a checkpoint with the key `again/DIGEST/ID/KEY` says so.
"""

from weakref import WeakKeyDictionary

from libos.adapters.ledger import added
from libos.kernel.matching import keys_of
from libos.kernel.state import State

AGAIN = "again/"


class Keys:
    """They last as long as the process's state, so that an event reads only what is new."""

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}
        self.by_action: dict[str, str] = {}  # the latest
        self.by_use: dict[str, str] = {}  # that of its step, which may be an earlier use's
        self.retried: set[str] = set()
        self._read = 0

    @classmethod
    def of(cls, state: State) -> "Keys":
        """Part of a job."""
        keys = _known.get(state) or _known.setdefault(state, cls())
        for key, step in added(keys_of(state), keys._read):
            keys._read += 1
            keys.add(key, step)
        return keys

    def add(self, key: str, step: int) -> None:
        if key in self.steps:
            return
        self.steps[key] = step
        if len(parts := key.split("/", 3)) == 4 and ":" in parts[2]:  # not a sandboxed tool's
            self.by_use[parts[2]] = first(key)
            if key.startswith(AGAIN):
                self.retried.add(first(key))
            else:
                self.by_action[parts[1]] = key


_known: WeakKeyDictionary[State, Keys] = WeakKeyDictionary()


def first(key: str) -> str:
    return key.split("/", 3)[3] if key.startswith(AGAIN) else key
