"""Checked-out trees, kept as read-only overlay layers that all commands in a folder share.

A tree's layer holds only what differs from the layers below it. Each is at most a quarter the
weight of the next, so a stack stays low and a file is written out again only a few times.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from libos import limits
from libos.audit.store import Store
from libos.memory import nodes, paths, private
from libos.memory.checkout import Step, check_out
from libos.memory.nodes import EMPTY, LIVE, Entry, held, is_folder, table_of
from libos.memory.trees import Trees

RATIO = 4
FILE_WEIGHT = 32 * limits.KIB  # this many bytes cost as much to write as one more file


class Layer(NamedTuple):
    name: str
    table: bytes | None
    """What its stack shows. None for a layer of whiteouts, which stands alone."""
    below: tuple[str, ...]
    weight: int


class TooHeavy(Exception):
    """The layer would take more work than it was allowed."""


class _Covered(Exception):
    """A layer can cover a live path, but can't uncover one that a lower layer covers."""


class Layers:
    """A layer that is handed out stays locked, and so stays, until `held` closes."""

    def __init__(self, store: Store, folder: Path, held: ExitStack, own: Path) -> None:
        self._store, self._folder, self._held, self._own = store, folder, held, own
        self._trees = Trees(store)
        self.home = store.home / "layers" / sha256(boot() + bytes(folder)).hexdigest()[:16]

    def stack(self, layer: Layer) -> list[Path]:
        return [self.home / name / "files" for name in (layer.name, *layer.below)]

    def of_table(self, table: bytes, heaviest: int | None = None) -> tuple[Layer, Layer | None]:
        """The layer for a table and, if it had to be made, the nearest one before that."""
        name = table.hex()[:32] or "empty"
        if layer := self._take(name):
            return layer, None
        with self._building():
            if layer := self._take(name):
                return layer, None
            known = self._whole(_listed(self.home))
            nearest = self._nearest([layer for layer in known.values() if layer.table], table)
            if nearest:
                self._take(nearest.name)
            names = (nearest.name, *nearest.below) if nearest else ()
            for lower in (*(known[name] for name in names), None):
                try:
                    steps = list(islice(self._steps(lower, table), heaviest))
                except _Covered:
                    continue
                weight = sum(1 + (new.size // FILE_WEIGHT if new else 0) for _, new in steps)
                if heaviest and weight >= heaviest:
                    raise TooHeavy
                if lower is None or weight * RATIO <= lower.weight:
                    break
            below = (lower.name, *lower.below) if lower else ()
            return self._build(Layer(name, table, below, weight), steps), nearest

    def of_whiteouts(self, steps: list[Step]) -> list[Path]:
        if not steps:
            return []
        name = sha256(ascii(steps).encode()).hexdigest()[:32]
        if not (layer := self._take(name)):
            with self._building():
                layer = self._take(name) or self._build(Layer(name, None, (), 0), steps)
        return self.stack(layer)

    def _whole(self, known: dict[str, Layer]) -> dict[str, Layer]:
        """Without those that rest on a table which another machine's `gc` has freed."""
        tables = {name: layer.table.hex() for name, layer in known.items() if layer.table}
        lost = self._store.missing_blobs(tables.values())
        return {
            name: layer
            for name, layer in known.items()
            if lost.isdisjoint(map(tables.get, (name, *layer.below)))
        }

    def _take(self, name: str) -> Layer | None:
        folder = self.home / name
        if not private.lock(self._held, folder, fcntl.LOCK_SH):
            return None
        os.utime(folder)
        return _about(folder)

    def _building(self) -> ExitStack:
        """One builder at a time, so that forks which start together check out once."""
        with ExitStack() as held:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            private.lock(held, self.home, fcntl.LOCK_EX)
            return held.pop_all()

    def _build(self, layer: Layer, steps: list[Step]) -> Layer:
        draft = self._own / layer.name
        (draft / "files").mkdir(parents=True)
        check_out(self._store, self._folder, steps, draft / "files")
        table = "-" if layer.table is None else f"={layer.table.hex()}"
        (draft / "about").write_text(" ".join([table, str(layer.weight), *layer.below]))
        private.lock(self._held, draft, fcntl.LOCK_SH)
        draft.rename(self.home / layer.name)
        if len(os.listdir(self.home)) > limits.KEPT_LAYERS * 3 // 2:
            evict(self.home, limits.KEPT_LAYERS, self._own)
        return layer

    def _nearest(self, recent: list[Layer], table: bytes) -> Layer | None:
        """Looks a little way into each comparison first, since most are far longer than needed."""
        for most in (16, 256, 4096, None):
            for layer in list(recent):
                try:
                    if len(list(islice(self._steps(layer, table), most))) != most:
                        return layer
                except _Covered:
                    recent.remove(layer)
        return None

    def _steps(self, lower: Layer | None, table: bytes) -> Iterator[Step]:
        stack = self.stack(lower) if lower else []
        waiting = [(".", (lower and lower.table) or EMPTY, Entry("folder", 0, table))]
        while waiting:
            path, before, above = waiting.pop()
            if path.count("/") > 2 * limits.FOLDER_DEPTH:
                raise nodes.malformed()
            for name, old, new in self._trees.differences(before, above.digest):
                child = paths.join(path, name)
                live = (new == LIVE or new.live) if new else above.live
                stays = old and new and old.live and new.live
                if live and not stays and any(_covers(files, child) for files in stack):
                    raise _Covered
                if held(old) or held(new):
                    yield child, held(new)
                if new and is_folder(new):
                    waiting.append((child, table_of(old), new))


def evict(home: Path, keep: int, bin: Path) -> list[Layer]:
    """Moves all but the `keep` latest layers into `bin`, and returns those that stay."""
    layers = _listed(home)
    kept = set(islice(layers, keep))
    for layer in sorted(layers.values(), key=lambda layer: -len(layer.below)):
        with ExitStack() as held:
            folder = home / layer.name
            if layer.name in kept or not private.lock(held, folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                kept.update((layer.name, *layer.below))
            else:
                folder.rename(bin / f"{home.name}-{layer.name}")
    return [layers[name] for name in kept]


def _listed(home: Path) -> dict[str, Layer]:
    """The last one used comes first."""
    folders = sorted(os.scandir(home), key=lambda folder: -folder.stat().st_mtime_ns)
    return {folder.name: _about(folder) for folder in folders}


def _about(folder: "Path | os.DirEntry[str]") -> Layer:
    with open(f"{os.fspath(folder)}/about", "rb", buffering=0) as file:
        table, weight, *below = file.read().decode().split()
    digest = None if table == "-" else bytes.fromhex(table[1:])
    return Layer(folder.name, digest, tuple(below), int(weight))


def _covers(files: Path, path: str) -> bool:
    try:
        os.lstat(f"{files}/{path}")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


@cache
def boot() -> bytes:
    """Layers are never synced, so none is trusted after a restart of the machine."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()
