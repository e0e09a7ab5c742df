"""Where two trees differ, with each live path as the tree that changed it first saw it."""

from libos import limits
from libos.memory import nodes, paths
from libos.memory.nodes import INDEXES, LIVE, SPARED, Entry, Root, held, is_folder, table_of
from libos.memory.trees import Trees

Pair = tuple[Entry | None, Entry | None]


def compare(trees: Trees, before: Root, after: Root) -> dict[str, Pair]:
    """By path, in no order. Some pairs differ only in their times or in what a folder holds."""
    pairs: dict[str, Pair] = {}
    stack = [(".", before.files, after.files)]
    while stack:
        path, left, right = stack.pop()
        for name, old, new in trees.differences(left, right):
            child = paths.join(path, name)
            pairs[child] = held(old), held(new)
            stack.append((child, table_of(old), table_of(new)))
        if len(pairs) > 4 * limits.WORKSPACE_FILES or path.count("/") > 2 * limits.FOLDER_DEPTH:
            raise nodes.malformed()
    spared = set()
    for path, earlier, later in trees.differences(before.seen, after.seen):
        if path == INDEXES and is_folder(earlier or later):
            continue
        if not paths.split(path):
            raise nodes.malformed()
        old, new = pairs.get(path, (None, None))
        if SPARED in (earlier, later):
            spared.add(path)
        elif earlier is None and own(trees, before.files, path) == LIVE:
            pairs[path] = later, new
        elif later is None and own(trees, after.files, path) == LIVE:
            pairs[path] = old, earlier
    return {
        path: pair
        for path, pair in pairs.items()
        if not spared or all(pair) or spared.isdisjoint(paths.lineage(path))
    }


def own(trees: Trees, table: bytes, path: str) -> Entry | None:
    """The tree's entry at `path`, or LIVE if it leaves that to the real folder."""
    entry: Entry | None = Entry("folder", 0, table)
    for name in paths.split(path):
        if entry is None or entry.kind != "folder":
            return entry if entry == LIVE else None
        entry = trees.get(entry.digest, name) or (LIVE if entry.live else None)
    return entry if entry == LIVE else held(entry)
