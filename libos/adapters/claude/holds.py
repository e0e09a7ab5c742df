"""A session that stays attached for as long as its run keeps using it.

No event says that a run was cancelled or has run out of turns, so an idle session is let go.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from libos import limits
from libos.adapters.claude.keys import Keys
from libos.adapters.sessions import Context, Sessions
from libos.errors import LibosError
from libos.kernel.attached import Attached
from libos.kernel.process import Process

T = TypeVar("T")
Named = tuple[str, Context | None] | Process
"""A conversation, or the process of a replay."""
log = logging.getLogger("libos")


class Held:
    proc: Attached
    over = False
    """It is let go as soon as nobody uses it."""
    keys: Keys | None = None
    """Unless they have to be read again. While it is held, nobody else lends from it."""

    def __init__(self) -> None:
        self.lock, self.users, self.used = threading.Lock(), 0, 0.0


class Holds:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._lock = sessions, threading.Lock()
        self._held: dict[object, Held] = {}

    def _name(self, named: Named) -> object:
        return self._sessions.kernel._journal(), repr(named)  # a test may change the store

    def if_ready(self, named: Named, work: Callable[[Held], T]) -> T | None:
        """For an event loop: None if it could have to wait for the session or the store."""
        with self._lock:
            held = self._held.get(self._name(named))
            if not (held and "proc" in vars(held) and _is_quick(held) and held.lock.acquire(False)):
                return None
            held.users += 1
        try:
            return work(held)
        finally:
            held.lock.release()
            with self._lock:
                held.users, held.used = held.users - 1, time.monotonic()

    @contextmanager
    def using(self, named: Named) -> Iterator[Held]:
        if isinstance(named, Process):
            held = Held()
            held.proc = cast(Attached, named)
            yield held
            return
        name = self._name(named)
        with self._lock:
            held = self._held.get(name) or self._held.setdefault(name, Held())
            held.users += 1
        try:
            with held.lock:
                if "proc" not in vars(held):
                    proc = self._sessions.attach(*named)
                    for seconds in self._sessions.waits(proc, named[0]):
                        time.sleep(seconds)
                    held.proc = proc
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


def _is_quick(held: Held) -> bool:
    run = held.proc.run
    store, slow = run.journal.store, run.journal.sync_seconds >= limits.SLOW_SYNC_SECONDS
    if slow or store.remote or run.replaying or held.over or not store.lock.acquire(False):
        return False
    store.lock.release()
    return True
