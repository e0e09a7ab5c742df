"""A session that stays attached for as long as its run keeps using it.

No event says that a run was cancelled or has run out of turns, so an idle session is let go.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from libos import limits
from libos.adapters.claude.files import Files
from libos.adapters.core import Context, Sessions
from libos.errors import LibosError
from libos.kernel.attached import Attached
from libos.kernel.lending import Loan
from libos.kernel.process import Process

Named = tuple[str, Context | None] | Process
"""A conversation, or the process of a replay."""
log = logging.getLogger("libos")


class Held:
    proc: Attached
    over = False
    """It is let go as soon as nobody uses it."""

    def __init__(self) -> None:
        self.lock, self.users, self.used = threading.Lock(), 0, 0.0
        self.lent: dict[object, Loan] = {}  # by the use of a tool, until it reports
        self.files: dict[str, Files] = {}  # by Claude's session


class Holds:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._lock = sessions, threading.Lock()
        self._held: dict[object, Held] = {}

    @contextmanager
    def using(self, named: Named) -> Iterator[Held]:
        if isinstance(named, Process):
            held = Held()
            held.proc = cast(Attached, named)
            yield held
            return
        name = self._sessions.kernel._journal(), repr(named)  # a test may change the store
        with self._lock:
            held = self._held.get(name) or self._held.setdefault(name, Held())
            held.users += 1
        try:
            with held.lock:
                if "proc" not in vars(held):
                    held.proc = self._sessions._attach(*named).__enter__()
                    threading.Thread(target=self._watch, args=(name, held), daemon=False).start()
            yield held
        except BaseException:
            held.over = True
            raise
        finally:
            with self._lock:
                held.users, held.used = held.users - 1, time.monotonic()
            if held.over:
                self._release(name, held, 0)

    def _watch(self, name: object, held: Held) -> None:
        try:
            # A replay must not attach more often than its record did.
            while self._held.get(name) is held and not held.proc.run.replaying:
                time.sleep(limits.CLAUDE_IDLE_SECONDS)
                self._release(name, held, limits.CLAUDE_IDLE_SECONDS)
        except LibosError as error:  # such as a kernel that has been closed
            log.debug("%s", error)

    def _release(self, name: object, held: Held, idle: float) -> None:
        with self._lock:
            if self._held.get(name) is not held or held.users:
                return
            if time.monotonic() < held.used + idle:
                return
            del self._held[name]
        if "proc" in vars(held):
            held.proc.detach()
