"""What a process, its forks and all their descendants have between them, as a fold.

There is one count of uses for them all. A charge counts against a process's own budget and that of
every ancestor. A revocation reaches all that came from the process, before or after.
"""

from collections.abc import Iterator, Mapping
from typing import Any


class Account:
    """One process's part of a ledger. A fork has the very `budget` and `spent` of its source."""

    __slots__ = ("above", "budget", "depth", "ledger", "origin", "spent")

    def __init__(self, ledger: "Ledger", origin: "Account | None", forked: bool) -> None:
        self.ledger, self.origin = ledger, origin
        source = origin if forked else None
        self.above: Account | None = source.above if source else origin
        self.depth: int = self.above.depth + 1 if self.above else 0
        self.budget: dict[str, int] = source.budget if source else {}
        self.spent: dict[str, int] = source.spent if source else {}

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


class Ledger:
    __slots__ = ("accounts", "grants", "revoked", "used")

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # by process
        self.grants = 0  # how many were ever made, which numbers the next
        self.used: dict[str, int] = {}  # by grant
        self.revoked: dict[str, set[Account]] = {}  # by grant: for whom

    def fold(self, leaf: Mapping[str, Any]) -> None:
        if (kind := leaf["kind"]) != "call" and kind != "outcome":
            self._fold_authority(kind, leaf["pid"], leaf)
        if "charges" in leaf:
            account: Account | None = self.accounts[leaf["pid"]]
            while account:
                for name, amount in leaf["charges"].items():
                    account.spent[name] = account.spent.get(name, 0) + amount
                account = account.above
        if "uses" in leaf:
            for grant in leaf["uses"]:
                self.used[grant] = self.used.get(grant, 0) + 1

    def _fold_authority(self, kind: str, pid: str, leaf: Mapping[str, Any]) -> None:
        if kind == "start" or kind == "fork":
            origin = leaf.get("source") or leaf.get("parent")
            self.accounts[pid] = Account(self, origin and self.accounts[origin], kind == "fork")
        account = self.accounts[pid]
        account.budget.update(leaf.get("budget", ()))
        self.grants += len(leaf.get("grants", ()))
        for grant in leaf.get("revoked", ()):
            self.revoked.setdefault(grant, set()).add(account)
