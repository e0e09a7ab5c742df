"""What a journal does with no caller: in a thread of its own, at exit and after fork()."""

import atexit
import os
import threading
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from libos import limits
from libos.errors import StoreError

if TYPE_CHECKING:
    from libos.kernel.journal import Journal

journals: "weakref.WeakSet[Journal]" = weakref.WeakSet()


def start(journal: "Journal") -> None:
    threading.Thread(target=_tick, args=[journal], name="libos-journal", daemon=True).start()


def _tick(journal: "Journal") -> None:
    seen = -1
    while True:
        time.sleep(limits.TICK_SECONDS)
        since = journal.unsigned_since
        overdue = since and time.monotonic() - since > limits.TICK_SECONDS / 2
        if not journal.tick(busy=seen != journal.transactions and not overdue):
            return
        seen = journal.transactions


@atexit.register
def _close_all() -> None:
    for journal in list(journals):
        with suppress(StoreError):
            journal.close()


def _after_fork() -> None:
    for journal in journals:
        journal.after_fork()


os.register_at_fork(after_in_child=_after_fork)
