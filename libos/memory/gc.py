"""Frees what the log doesn't refer to."""

import fcntl
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from libos import limits
from libos.audit.store import Store
from libos.errors import LibosError
from libos.memory import layers, private, statcache, swaps
from libos.memory.trees import Trees

_PINNED = (
    "Nothing was freed, because a snapshot or a command's changes are still being "
    "written to the store. Try again in a moment."
)


class Freed(NamedTuple):
    blobs: int
    bytes: int
    """Of those blobs, and of the files that were removed."""


def collect(
    store: Store, roots: Callable[[], tuple[set[str], set[str], set[str]]], erasing: bool = False
) -> Freed:
    """`roots` gives the trees, other blobs and undo ids to keep, inside the write transaction.

    `erasing` drops every stat cache, which has names that are in no tree, and fails if any other
    file has to stay.
    """
    home = store.home
    private.wait_for_cleaner()
    with ExitStack() as held:
        bin = private.claim(held, home)
        with ExitStack() as alone:
            wait_for_pins(alone, store)
            for scratch in [*home.glob("stages/*/scratch")]:  # of stages that only wait
                with ExitStack() as idle, suppress(FileNotFoundError):
                    if private.lock(idle, scratch, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        scratch.parent.rename(bin / scratch.parent.name)
            tables = [
                layer.table
                for family in home.glob("layers/*")
                for layer in layers.evict(family, 0, bin)
                if layer.table
            ]
            with store.transaction(write=True):
                keep_unpinned(store)
                trees, blobs, undos = roots()
                reached = Trees(store).reach(map(bytes.fromhex, trees))
                lost = store.missing_blobs(table.hex() for table in tables)  # to another machine
                in_use = Trees(store).reach(it for it in tables if it.hex() not in lost) - reached
                reached |= in_use
                kept = blobs | {digest.hex() for digest in reached}
                sizes = store.query("SELECT digest, length(data) FROM blobs")
                unused = {digest: size for digest, size in sizes if digest not in kept}
                store.drop_blobs(unused)
            caches = home.glob("stat-cache/*")
            stale = [file for file in caches if erasing or _table(file) not in reached]
            undos = undos | swaps.pending(home).keys()
            for path in stale + [undo for undo in home.glob("undo/*") if undo.name not in undos]:
                path.rename(bin / path.name)
        private.sweep(home)
        files = sum(path.lstat().st_size for path in bin.rglob("*"))
    if erasing and in_use:
        raise LibosError("A command that is running has files of an erased run beneath its own.")
    return Freed(len(unused), sum(unused.values()) + files)


def keep_unpinned(store: Store) -> None:
    """For this transaction. `wait_for_pins` holds off this machine's pins alone."""
    if store.is_pinned_elsewhere():
        raise LibosError(_PINNED)


def wait_for_pins(held: ExitStack, store: Store) -> None:
    deadline = time.monotonic() + limits.GC_WAIT_SECONDS
    while True:
        with ExitStack() as attempt:
            here = private.lock(attempt, store.home, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if here and not store.is_pinned_elsewhere():
                held.push(attempt.pop_all())
                return
        if time.monotonic() > deadline:
            raise LibosError(_PINNED)
        time.sleep(0.02)


def _table(file: Path) -> bytes | None:
    """The top table of the snapshot that a stat cache describes."""
    match statcache.load(file):
        case (_, {".": (*_, bytes(table))}):
            return table
    return None
