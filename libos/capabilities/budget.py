"""What a process and its forks have between them: one budget, one count of uses."""

from collections.abc import Mapping
from typing import Any

from libos.capabilities.allowances import USUAL, parse_limit
from libos.errors import BadInput

SCALE = {"calls": 1, "tokens": 1, "processes": 1, "usd": 1_000_000}
SCALE |= {f"exec.{name}": 1000 if name == "time" else 1 for name in USUAL}  # of each command
"""Records hold integers, so money is counted in millionths."""


def parse_budget(spec: Mapping[str, Any]) -> dict[str, int]:
    if not isinstance(spec, Mapping):
        raise BadInput(f"budget: expected a mapping such as {{calls: 200}}, not {spec!r}.")
    return {name: _parse_amount(name, amount) for name, amount in spec.items()}


def _parse_amount(name: str, amount: Any) -> int:
    if name not in SCALE:
        raise BadInput(f"budget.{name}: unknown. Use one of {', '.join(SCALE)}.")
    if name.startswith("exec."):
        try:
            return parse_limit(name.removeprefix("exec."), amount)
        except BadInput as error:
            raise BadInput(f"budget.{name}: {error}.") from None
    if type(amount) not in ((int, float) if name == "usd" else (int,)) or not 0 <= amount <= 10**12:
        kind = "number" if name == "usd" else "whole number"
        raise BadInput(f"budget.{name}: expected a {kind} from 0 to 10^12, not {amount!r}.")
    scaled: int = round(amount * SCALE[name])
    return scaled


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
        for grant in leaf.get("uses", ()):
            self.used[grant] = self.used.get(grant, 0) + 1
        if (kind := leaf["kind"]) not in ("call", "outcome"):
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
