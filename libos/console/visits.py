"""The table of the console's pages. `@page` is as `@route`, but its function gives HTML."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from libos.console import oversight
from libos.console.checker import Checker
from libos.console.logins import Login
from libos.console.routing import Table
from libos.console.tokens import Holder
from libos.kernel import index
from libos.kernel.journal import Journal
from libos.kernel.kernel import Kernel
from libos.kernel.protocol import missing

T = TypeVar("T")
PAGES = Table()
page = PAGES.add


@dataclass(frozen=True)
class Visit:
    kernel: Kernel
    checker: Checker
    closing: threading.Event
    login: Login
    holder: Holder
    refreshing: bool
    """Only the live parts of the page are wanted."""

    def may(self, roles: tuple[str, ...]) -> bool:
        return not {*roles}.isdisjoint(self.holder.roles)

    def read(self, job: Callable[[Journal], T]) -> T:
        journal = self.kernel._existing()
        return journal.read(job, journal)

    def sees(self, root: str) -> bool:
        """Any process of a family will do, but the first spares a look at the store."""
        if self.holder.all_tenants:
            return True
        if root not in self.login.families:
            self.login.families[root] = oversight.is_seen(self.kernel, self.holder, root)
        return self.login.families[root]

    def row(self, pid: str) -> index.Row:
        """Only by a whole pid. Another tenant's is as one that doesn't exist."""
        for row in self.read(lambda journal: journal.rows("pid = ?", pid.replace("\0", "?"))):
            if self.sees(row.root):
                return row
        raise missing()
