"""The threads on which blocking work runs for async callers, and a loop for the other way round."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable


class Threads:
    """Wakes one worker at a time, and each the next.

    A burst of quick calls is then served by one thread. With the standard pool each call wakes a
    thread of its own, which costs more than the rest of the gate; and a hung tool blocks exit.
    It starts as many as it is given work for: the scheduler is what bounds that.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._work: deque[Callable[[], None]] = deque()
        self._idle: list[threading.Lock] = []
        self.busy = 0
        self._waking = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, work: Callable[[], None]) -> None:
        self._work.append(work)
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            if self._waking or not self._work:
                return
            if self._idle:
                self._idle.pop().release()
            else:
                threading.Thread(target=self._serve, name="libos-worker", daemon=True).start()
            self.busy += 1
            self._waking = True

    def _serve(self) -> None:
        sleep = threading.Lock()
        sleep.acquire()
        woken = True
        while True:
            with self._lock:
                self._waking &= not woken
                work = self._work.popleft() if self._work else None
                if work is None:
                    self._idle.append(sleep)
                    self.busy -= 1
            woken = work is None
            if work is None:
                sleep.acquire()
            else:
                if self._work and not self._waking:
                    self._wake()
                work()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="libos", daemon=True).start()
            return self._loop


threads = Threads()
os.register_at_fork(after_in_child=threads.reset)
