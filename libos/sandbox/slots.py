"""Bound how many guests compute at once."""

import os
import threading
from collections.abc import Callable

from libos import limits

_changed = threading.Condition()
_holders: set[object] = set()  # not a count, so that an interrupted caller can always release


def acquire(holder: object, given_up: Callable[[], bool]) -> None:
    """Wait for a slot, or until `given_up()` is true at a `wake`."""
    with _changed:
        _changed.wait_for(lambda: len(_holders) < limits.CODE_SLOTS or given_up())
        if not given_up():
            _holders.add(holder)


def release(holder: object) -> None:
    with _changed:
        _holders.discard(holder)
        _changed.notify_all()


def wake() -> None:
    with _changed:
        _changed.notify_all()


def _forget_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _holders.clear()


os.register_at_fork(after_in_child=_forget_threads)
