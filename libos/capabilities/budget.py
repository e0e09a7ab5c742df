"""What a process and its forks have between them: one budget, one count of uses."""

from collections.abc import Mapping
from typing import Any

from libos.errors import BadInput

SCALE = {"calls": 1, "tokens": 1, "processes": 1, "usd": 1_000_000}
"""Records hold integers, so money is counted in millionths."""


def parse_budget(spec: Mapping[str, Any]) -> dict[str, int]:
    if not isinstance(spec, Mapping):
        raise BadInput(f"budget: expected a mapping such as {{calls: 200}}, not {spec!r}.")
    for name, amount in spec.items():
        if name not in SCALE:
            raise BadInput(f"budget.{name}: unknown. Use one of {', '.join(SCALE)}.")
        kinds = (int, float) if name == "usd" else (int,)
        if type(amount) not in kinds or not 0 <= amount <= 10**12:
            kind = "number" if name == "usd" else "whole number"
            raise BadInput(f"budget.{name}: expected a {kind} from 0 to 10^12, not {amount!r}.")
    return {name: round(amount * SCALE[name]) for name, amount in spec.items()}


class Account:
    """A fold over the records of a process and of all its forks, in the order of the log."""

    __slots__ = ("budget", "forks", "grants", "revoked", "spent", "used")

    def __init__(self) -> None:
        self.budget: dict[str, int] = {}
        self.spent: dict[str, int] = {}
        self.used: dict[str, int] = {}  # by grant
        self.grants = 0  # how many were ever made, which numbers the next
        self.revoked: dict[str, set[str]] = {}  # by process
        self.forks: dict[str, list[str]] = {}

    def fold(self, leaf: Mapping[str, Any]) -> None:
        if "charges" in leaf:
            for name, amount in leaf["charges"].items():
                self.spent[name] = self.spent.get(name, 0) + amount
        kind = leaf["kind"]
        if kind == "call":
            for grant in leaf.get("uses", ()):
                self.used[grant] = self.used.get(grant, 0) + 1
        elif kind != "outcome":
            self._fold_authority(kind, leaf["pid"], leaf)

    def _fold_authority(self, kind: str, pid: str, leaf: Mapping[str, Any]) -> None:
        self.budget.update(leaf.get("budget", ()))
        self.grants += len(leaf.get("grants", ()))
        if kind == "start":
            self.revoked[pid], self.forks[pid] = set(), []
        elif kind == "fork":
            self.revoked[pid], self.forks[pid] = self.revoked[leaf["source"]].copy(), []
            self.forks[leaf["source"]].append(pid)
        elif kind == "revoke":
            reached = [pid]
            for process in reached:
                self.revoked[process].update(leaf["revoked"])
                reached += self.forks[process]

    def exhausted(self, name: str) -> bool:
        return name in self.budget and self.spent.get(name, 0) >= self.budget[name]
