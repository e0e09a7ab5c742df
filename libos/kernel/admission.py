"""The pool of one model on one server, which shrinks when that pushes back and then recovers."""

import threading
import time
from collections.abc import Callable

from libos import limits
from libos.kernel.scheduler import SPARE_FROM, Pool

RECOVERY_SECONDS = 60  # without trouble, after which a pool is back at its full size
SLOWDOWN = 3  # times the usual wait for a first token
SLOW_SECONDS = 1  # a shorter wait is never a slowdown


class ModelPool(Pool):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(limits.MODEL_SLOTS, clock)
        self._troubled = self._opens = 0.0
        self._lately = self._always = 0.0  # the wait for a first token, as two moving averages

    def refused(self, retry_after: float) -> None:
        """Told while the refused call still holds its slot."""
        with self._lock:
            self._shrink(max(self.held / 2, 1))
            seconds = min(retry_after, limits.RETRY_AFTER_SECONDS)
            if seconds > 0 and (opens := self.clock() + seconds) > self._opens:
                self.shut, self._opens = True, opens
                timer = threading.Timer(seconds, self._open, [opens])
                timer.daemon = True
                timer.start()

    def answered(self, seconds: float) -> None:
        """The first token of a reply took this long."""
        with self._lock:
            self._lately += (seconds - self._lately) / (4 if self._lately else 1)
            self._always += (seconds - self._always) / (50 if self._always else 1)
            if min(seconds, self._lately) > max(SLOWDOWN * self._always, SLOW_SECONDS):
                self._shrink(max(self.held * 0.8, SPARE_FROM))
            elif self.clock() - self._troubled > RECOVERY_SECONDS:
                self.limit = limits.MODEL_SLOTS
            else:
                self.limit = min(self.limit + 1 / self.limit, limits.MODEL_SLOTS)
        self.advance()

    def _shrink(self, to: float) -> None:
        self.limit, self._troubled = min(self.limit, to), self.clock()

    def _open(self, opens: float) -> None:
        with self._lock:
            if opens == self._opens:
                self.shut = False
        self.advance()
