"""Folders in the store that one OS process uses. The kernel drops their locks when it dies."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from libos.audit.store import Store
from libos.memory.paths import FOLDER_FLAGS
from libos.memory.removal import remove

GRACE_SECONDS = 0.001  # for which the cleaner leaves the interpreter to its caller


def lock(held: ExitStack, folder: Path, how: int) -> bool:
    """Locks a folder until `held` closes. False if it has gone or, with LOCK_NB, is in use."""
    try:
        handle = os.open(folder, FOLDER_FLAGS)
        held.callback(os.close, handle)
        fcntl.flock(handle, how)
        return os.path.samestat(os.fstat(handle), os.stat(folder))
    except (FileNotFoundError, BlockingIOError):
        return False


@contextmanager
def pinned(store: Store) -> Iterator[None]:
    """Keeps `gc` away from blobs that are not on record yet. Take it outside any transaction."""
    with ExitStack() as held:
        lock(held, store.home, fcntl.LOCK_SH)
        held.enter_context(store.pinned())
        yield


def claim(held: ExitStack, home: Path) -> Path:
    """A new, empty folder, which is removed when `held` closes or by a later `sweep`."""
    while True:
        folder = home / "stages" / secrets.token_hex(8)
        folder.mkdir(mode=0o700, parents=True)
        if lock(held, folder, fcntl.LOCK_EX):  # unless a sweep came first
            held.callback(remove, folder)
            return folder


@cache
def _cleaner(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "libos-cleaner")


def close_later(held: ExitStack) -> None:
    """Removing even empty folders takes milliseconds, which the caller need not wait for."""
    held, due = held.pop_all(), time.monotonic() + GRACE_SECONDS
    held.callback(lambda: time.sleep(max(due - time.monotonic(), 0)))
    try:
        _cleaner(os.getpid()).submit(held.close)
    except RuntimeError:  # the interpreter is exiting
        held.close()


def wait_for_cleaner() -> None:
    if _cleaner.cache_info().currsize:
        with suppress(RuntimeError):  # likewise, and it has waited already
            _cleaner(os.getpid()).submit(int).result()


def sweep(home: Path) -> None:
    with suppress(FileNotFoundError):
        for name in os.listdir(home / "stages"):
            with ExitStack() as held:
                if lock(held, home / "stages" / name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    remove(home / "stages" / name)
