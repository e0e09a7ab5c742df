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
from libos.memory.disk import FOLDER_FLAGS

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


def remove(folder: Path | str, outer: int | None = None) -> None:
    """Whatever its modes and depth: each subfolder moves to the top, and is emptied there."""
    with suppress(OSError), ExitStack() as held:  # what stays is left to the next sweep
        top = os.open(folder, FOLDER_FLAGS, dir_fd=outer)
        held.callback(os.close, top)
        waiting = _empty(top, top)
        while waiting:
            handle = os.open(name := waiting.pop(), FOLDER_FLAGS, dir_fd=top)
            try:
                waiting += _empty(handle, top)
            finally:
                os.close(handle)
            os.rmdir(name, dir_fd=top)
        os.rmdir(folder, dir_fd=outer)


def _empty(handle: int, top: int) -> list[str]:
    """Returns the names in `top` of the subfolders that have something in them."""
    full = []
    for child in list(os.scandir(handle)):
        name = child.name
        if not child.is_dir(follow_symlinks=False):
            os.unlink(name, dir_fd=handle)
            continue
        try:
            os.rmdir(name, dir_fd=handle)
        except OSError:
            os.chmod(name, 0o700, dir_fd=handle)
            if handle != top:
                os.rename(name, name := secrets.token_hex(8), src_dir_fd=handle, dst_dir_fd=top)
            full.append(name)
    return full
