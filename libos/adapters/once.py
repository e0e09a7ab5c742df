"""For what is done once in an interpreter, such as wrapping a framework's methods."""

import threading
from collections.abc import Callable
from functools import cache, wraps

_lock = threading.RLock()


def once(install: Callable[[], None]) -> Callable[[], None]:
    """With `cache` alone two threads could both do it, and each call would pass the gate twice."""
    cached = cache(install)

    @wraps(install)
    def locked() -> None:
        with _lock:
            cached()

    return locked
