"""A command's changes: judged path by path as `fs.write`, then committed whole or set aside."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from libos.audit.records import Leaf
from libos.audit.store import Store
from libos.capabilities.action import Action
from libos.errors import Conflict
from libos.kernel.failures import printable
from libos.kernel.judge import Authority, Ruling, merge

NAMED_PATHS = 5  # in a reason


class ChangeSet(NamedTuple):
    before: str
    after: str

    def actions(self, store: Store, folder: Path) -> list[Action]:
        from libos.memory.changes import touched

        return [
            Action("fs.write", path, {"do": do, "inert": True} if inert else {"do": do})
            for path, do, inert in touched(store, folder, *self)
        ]

    def onto(self, store: Store, tree: str | None) -> str:
        """Another call may have changed the branch meanwhile. Raises Conflict."""
        if tree is None or tree == self.before:
            return self.after
        from libos.memory.rebase import rebase

        return rebase(store, self.before, self.after, tree)


def judge(actions: list[Action], authority: Authority) -> tuple[Ruling, list[str]]:
    """The ruling on the whole, and the paths that are not permitted."""
    rulings = [*map(authority.in_turn, actions)]
    whole = merge(rulings)
    pairs = list(zip(actions, rulings, strict=True))
    held = [action.target for action, ruling in pairs if ruling.verdict != "permit"]
    if held:
        paths = [action.target for action, ruling in pairs if ruling.verdict == whole.verdict]
        more = f" and {len(paths) - NAMED_PATHS} more" if len(paths) > NAMED_PATHS else ""
        named = printable(", ".join(paths[:NAMED_PATHS]))
        whole = whole._replace(reason=f"The command wrote {named}{more}. {whole.reason}")
    return whole, held


def permitted(store: Store, tree: str, leaf: Leaf, said: dict[str, Any]) -> tuple[str, list[str]]:
    """`tree` with the permitted part of a change set that is aside, and the paths left out."""
    from libos.memory.rebase import rebase

    left = {*map(os.fsdecode, said["held"])}
    while True:
        try:
            merged = rebase(store, leaf["before"], leaf["aside"], tree, lambda p: p not in left)
            return merged, sorted(left)
        except Conflict as conflict:  # the process has since written these itself
            if left.issuperset(conflict.paths):
                raise
            left.update(conflict.paths)
