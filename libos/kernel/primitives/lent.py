"""An action that is admitted here and performed by someone else, who reports on it later."""

from collections.abc import Sequence
from typing import Any

from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.errors import Denied
from libos.kernel.primitives.hosted import HostedCall
from libos.kernel.run import Run
from libos.kernel.state import State


class LentCall(HostedCall):
    """It goes to `gate.admit` alone, and is never performed or settled."""

    refusal: Denied | None = None

    def __init__(
        self,
        run: Run,
        key: str,
        action: Action,
        effect: str,
        implied: Sequence[Action],
        seconds: float,
        permit: bool,
    ) -> None:
        super().__init__(run, action, dict, effect, implied)
        self.key, self._seconds, self._permit = key, seconds, permit

    def actions(self, state: State) -> list[Action]:
        if self.refusal:
            raise self.refusal
        return super().actions(state)

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        if self.folder:
            notes["folder"] = True
        leaf["lent"] = self.run.journal.now + int(self._seconds * 1000)
        if self._permit:
            leaf["permit"] = 1
        self.leaf = leaf
        return self.frozen
