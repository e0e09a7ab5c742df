"""What a process, its forks and all their descendants have between them, as a fold.

There is one count of uses for them all. A charge counts against a process's own budget and that of
every ancestor. A revocation reaches all that came from the process, before or after.

An intent `holds` the most that its call can cost, until a later record of that step has the real
`charges`. If that never comes, as after a crash, the intent's `floor` is charged.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from libos.capabilities.allowances import UNLIMITED

_SETTLING = ("outcome", "cancel", "interrupt")


class Account:
    """One process's part of a ledger. A fork has the very `budget` and `spent` of its source."""

    __slots__ = ("above", "began", "budget", "depth", "held", "ledger", "origin", "spent")

    def __init__(self, ledger: "Ledger", origin: "Account | None", forked: bool, now: int) -> None:
        self.ledger, self.origin = ledger, origin
        source = origin if forked else None
        self.above: Account | None = source.above if source else origin
        self.depth: int = self.above.depth + 1 if self.above else 0
        self.budget: dict[str, int] = source.budget if source else {}
        self.spent: dict[str, int] = source.spent if source else {}
        self.held: dict[str, int] = source.held if source else {}
        self.began: int = source.began if source else now

    def __contains__(self, grant: object) -> bool:
        """An account stands for the set of the grants that are revoked for its process."""
        revokers = self.ledger.revoked.get(grant)  # type: ignore[call-overload]
        account: Account | None = self
        while revokers and account:
            if account in revokers:
                return True
            account = account.origin
        return False

    def lineage(self) -> Iterator["Account"]:
        account: Account | None = self
        while account:
            yield account
            account = account.above

    def short_of(self, name: str, amount: int = 1) -> "Account | None":
        """The nearest budget that has less than `amount` of this left."""
        account: Account | None = self
        while account:
            if (
                name in account.budget
                and account.spent.get(name, 0) + amount > account.budget[name]
            ):
                break
            account = account.above
        return account

    def left(self, name: str, held: bool) -> float:
        """The least that any budget above it has left, with or without what is `held`."""
        lefts = (
            it.budget[name] - it.spent.get(name, 0) - held * it.held.get(name, 0)
            for it in self.lineage()
            if name in it.budget
        )
        return min(lefts, default=float("inf"))

    def deadline(self) -> int:
        """When the first `time` budget above it runs out, or 0."""
        timed = (it for it in self.lineage() if it.budget.get("time", UNLIMITED) < UNLIMITED)
        return min((it.began + it.budget["time"] for it in timed), default=0)

    def hold(self, amounts: Mapping[str, int], sign: int) -> None:
        for account in self.lineage():
            for name, amount in amounts.items():
                account.held[name] = account.held.get(name, 0) + sign * amount


class Ledger:
    __slots__ = ("accounts", "grants", "holds", "revoked", "risk", "timed", "used")

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # by process
        self.grants = 0  # how many were ever made, which numbers the next
        self.used: dict[str, int] = {}  # by grant
        self.revoked: dict[str, set[Account]] = {}  # by grant: for whom
        self.holds: dict[str, dict[int, Mapping[str, Any]]] = {}  # intents, by process and step
        self.timed = False  # whether any of them has a `time` budget
        self.risk: dict[str, list[int]] = {}  # by policy: when the score last rose, and to what

    def fold(self, leaf: Mapping[str, Any]) -> None:
        if (kind := leaf["kind"]) != "call" and kind != "outcome":
            self._fold_authority(kind, leaf["pid"], leaf)
        if self.holds or "holds" in leaf:
            leaf = {"charges": self._fold_holds(kind, leaf["pid"], leaf), **leaf}
        if charges := leaf.get("charges"):
            account: Account | None = self.accounts[leaf["pid"]]
            while account is not None:
                spent = account.spent
                for name in charges:
                    spent[name] = spent.get(name, 0) + charges[name]
                account = account.above
        if "risk" in leaf:
            for name, score in leaf["risk"].items():
                self.risk[name] = max(score, self.risk.get(name, score))
        if "uses" in leaf:
            for grant in leaf["uses"]:
                self.used[grant] = self.used.get(grant, 0) + 1

    def _fold_holds(self, kind: str, pid: str, leaf: Mapping[str, Any]) -> Counter[str]:
        """The floors of the intents that this record settles."""
        account, intents, floors = self.accounts[pid], self.holds.get(pid, {}), Counter[str]()
        if "holds" in leaf:
            self.holds.setdefault(pid, intents)[leaf["step"]] = leaf
            account.hold(leaf["holds"], 1)
        lost = kind in ("own", "release")
        for step in [*intents] if lost else [leaf["step"]] if kind in _SETTLING else ():
            if intent := intents.pop(step, None):
                account.hold(intent["holds"], -1)
                floors.update(intent["floor"])
        if not intents:
            self.holds.pop(pid, None)
        return floors

    def _fold_authority(self, kind: str, pid: str, leaf: Mapping[str, Any]) -> None:
        if kind == "start" or kind == "fork":
            origin = leaf.get("source") or leaf.get("parent")
            before = origin and self.accounts[origin]
            self.accounts[pid] = Account(self, before, kind == "fork", leaf["time"])
        account = self.accounts[pid]
        account.budget.update(leaf.get("budget", ()))
        self.timed |= "time" in account.budget
        self.grants += len(leaf.get("grants", ()))
        for grant in leaf.get("revoked", ()):
            self.revoked.setdefault(grant, set()).add(account)
