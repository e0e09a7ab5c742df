"""Git's index is live and whole, while the files that it describes are older, and some are hidden.

Left alone, git would take each such difference for the command's own work, and commit it.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from libos import limits
from libos.memory import disk, gitdata, gitindex, paths, statcache
from libos.memory.nodes import EMPTY, INDEXES, Entry, table_of
from libos.memory.view import View

T = TypeVar("T")


def note(
    home: Path, folder: Path, top: str, hidden: Callable[[str, bool], bool]
) -> dict[str, Entry]:
    """For a snapshot: what the repository whose files are in `top` stages now."""
    index = gitdata.index_of(folder, top)
    if not index or any(hidden(step, step != index) for step in paths.lineage(index)):
        return {}
    staged = EMPTY
    with suppress(OSError):
        if entry := disk.look(folder, index):
            file = statcache.location(home, folder, f"staged {index}")
            staged = kept(file, entry, b"", lambda: gitindex.staged(disk.content(folder, index)))
    return {f"{index}\0{top}": Entry("file", digest=staged, live=True)}


def noted(view: View) -> Iterator[tuple[str, str, bytes]]:
    """Each index of the snapshot, the folder that it describes, and what it staged."""
    table = table_of(view.trees.get(view.root.seen, INDEXES))
    for key, entry in view.trees.entries(table).items():
        index, _, top = key.partition("\0")
        yield index, top, entry.digest


def marked(view: View, index: str, top: str, hid: list[str]) -> tuple[set[bytes], bytes] | None:
    """If it tracks any of `hid`: those names, and an index in which git leaves them alone."""
    prefix = "" if top == "." else f"{top}/"
    names = [os.fsencode(path.removeprefix(prefix)) for path in hid if path.startswith(prefix)]
    if not names or not {*paths.lineage(index)}.isdisjoint(hid):
        return None

    def mark() -> tuple[set[bytes], bytes] | None:
        absent = set(names)

        @lru_cache
        def within(above: bytes) -> bool:
            steps = above.split(b"/", limits.FOLDER_DEPTH)
            return not absent.isdisjoint(accumulate(steps, lambda *both: b"/".join(both)))

        def chosen(name: bytes) -> bool:
            return name in absent or within(name.rpartition(b"/")[0])

        found = gitindex.skipping(view.content(index, entry), chosen, True)
        return found if found[0] else None

    with suppress(OSError):
        if (entry := view.find(index)).kind == "file":
            file = statcache.location(view.store.home, view.folder, f"marked {index}")
            return kept(file, entry, sha256(b"\0".join(names)).digest(), mark)
    return None


def kept(file: Path, entry: Entry, question: bytes, answer: Callable[[], T]) -> T:
    """An index is parsed once for as long as it stays the same."""
    key, now = (*entry, question), time.time_ns()
    known: tuple[Any, T] | None = statcache.load(file)
    if known is None or known[0] != key:
        known = key, answer()
        if not entry.live or statcache.settled((0, 0, 0, 0, entry.time), now):
            statcache.save(file, known)
    return known[1]
