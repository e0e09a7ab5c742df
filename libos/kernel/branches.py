"""What an operator does with a process's files: see them, accept them, drop them, free them."""

import os
from bisect import bisect_right
from pathlib import Path
from typing import TYPE_CHECKING

from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.errors import BadInput
from libos.kernel import changesets, index, labels
from libos.kernel.failures import printable
from libos.kernel.journal import Journal
from libos.kernel.objects_reader import ObjectsReader
from libos.kernel.operator import Operator
from libos.kernel.people import who
from libos.kernel.state import State
from libos.kernel.trees import cut_of

if TYPE_CHECKING:
    from libos.memory.apply import Applied
    from libos.memory.changes import Change
    from libos.memory.gc import Freed


class Branches(Operator, ObjectsReader):
    def diff(self, pid: str, other: str | None = None) -> list["Change"]:
        """What `apply` would change. With `other`, the changes that lead from `pid` to that.

        Either may be `PID@STEP` or `PID@CHECKPOINT`, for the files as they were then.
        """
        from libos.memory.changes import diff

        folder, base, tree = self._tree(pid)
        if other is not None:
            base, tree = tree, self._tree(other)[2]
        return diff(self._journal().store, folder, base, tree)

    def _tree(self, text: str) -> tuple[Path, str, str]:
        store = self._existing().store
        whole = "@" not in text or index.listed(store, "name = ?", text)  # a name may have an @
        pid, at = (text, "") if whole else text.rsplit("@", 1)

        def job(_: Journal, state: State) -> tuple[Path, str, str]:
            folder, base, tree = _branch(state)
            if not at:
                return folder, base, tree
            found = bisect_right(state.trees, cut_of(state, at), key=lambda each: each[0])
            return folder, state.trees[0][1], state.trees[found - 1][1]

        return self._read(pid, job)

    def diff_aside(self, pid: str) -> dict[int, list["Change"]]:
        """By step, the changes of each command that were set aside and not committed."""
        from libos.memory.changes import diff

        def job(journal: Journal, state: State) -> dict[int, list["Change"]]:
            leaves = {step: state.records.read(at)[0] for step, at in state.asides.items()}
            return {
                step: diff(journal.store, _branch(state)[0], leaf["before"], leaf["aside"])
                for step, leaf in leaves.items()
            }

        return self._read(pid, job)

    def patch(self, change: "Change") -> str:
        from libos.memory.changes import patch

        return patch(self._existing().store, change)

    def apply(self, pid: str, ignored: bool = False, permitted: bool = False) -> list[str]:
        """Write the branch's changes to the folder, or raise Conflict and write nothing.

        `permitted` adds what was set aside, but for the paths that no permit covered.
        """
        from libos.memory.apply import apply
        from libos.memory.changes import diff, without
        from libos.memory.private import pinned

        self.recover()
        store = self._existing().store
        with pinned(store):
            # A write, so that nothing is applied if the log can't be written.
            pid, (folder, base, tree) = self._write(pid, _salvage if permitted else _as_it_is)
            changes = diff(store, folder, base, tree)
            left = [change for change in changes if change.ignored and not ignored]
            if len(left) == len(changes):
                return []
            label = f"{pid} {without(store, tree, left)}"
            wanted = [change for change in changes if ignored or not change.ignored]
            return apply(store, folder, wanted, label=label, record=self._record).paths

    def undo(self, pid: str) -> list[str]:
        """Take back the process's latest `apply`. Its branch keeps the changes."""
        from libos.memory.apply import undo

        def job(_: Journal, state: State) -> tuple[Path, str]:
            if not state.applied:
                raise BadInput(f"Process {state.pid} has applied nothing that could be undone.")
            return _branch(state)[0], state.applied[-1][0]

        self.recover()
        folder, id = self._write(pid, job)
        return undo(self._journal().store, folder, id, record=self._record)

    def recover(self) -> None:
        """Finish an `apply` that was killed. Whatever changes files or starts does this first."""
        from libos.memory.apply import recover

        if self._exists():
            recover(self._journal().store, record=self._record)

    def _record(self, applied: "Applied") -> None:
        """After a kill this can come twice for one apply."""
        pid, base = applied.label.split()
        leaf = {"kind": "undo"} if applied.undone else {"kind": "apply", "tree": base}

        def job(journal: Journal, state: State) -> None:
            if applied.undone == any(id == applied.undo for id, _ in state.applied):
                said: Leaf = {"by": who(None)}
                marked = (
                    leaf
                    | {"undo": applied.undo}
                    | ({} if applied.undone else labels.carries(state))
                )
                if "carries" in marked:
                    said["paths"] = [printable(str(_branch(state)[0] / at)) for at in applied.paths]
                journal.append(state, marked, freeze(said))
                if "carries" in marked:
                    rows = labels.stain_rows(marked, said)
                    journal.store.write(
                        "INSERT INTO stains VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows
                    )

        self._write(pid, job)

    def discard(self, pid: str) -> None:
        """Drop the branch's changes and those set aside. A fork from an earlier step has them."""

        def job(journal: Journal, state: State) -> None:
            _branch(state)
            journal.append(state, {"kind": "discard"}, freeze({"by": who(None)}))

        self.recover()
        self._write(pid, job)

    def gc(self, erasing: bool = False) -> "Freed":
        """Free the blobs and cached layers that no record refers to, or only erased ones."""
        from libos.memory import swaps
        from libos.memory.gc import collect

        self.recover()
        journal = self._existing()

        def roots() -> tuple[set[str], set[str], set[str]]:
            # An apply that is not finished yet has a tree that it will put on record.
            trees = {
                swaps.read(journal.store.home, id).label.split()[1]
                for id in swaps.pending(journal.store.home)
            }
            policies: set[str] = set()
            undos: set[str] = set()
            kept = {"tree": trees, "before": trees, "after": trees, "aside": trees}
            kept |= {"undo": undos}
            owned: dict[str, set[tuple[str, str]]] = {}  # by process
            for _, leaf in journal.log.scan():
                if "policy" in leaf:
                    policies.add(leaf["policy"])
                if leaf["kind"] == "erase":
                    owned.pop(leaf["pid"], None)
                for name in leaf.keys() & kept.keys():
                    owned.setdefault(leaf["pid"], set()).add((name, leaf[name]))
            for name, digest in set().union(*owned.values()):
                kept[name].add(digest)
            return trees, policies, undos

        return collect(journal.store, roots, erasing)


def _branch(state: State) -> tuple[Path, str, str]:
    if not (state.check_whole().spec["workspace"] and state.base and state.tree):
        raise BadInput(f"Process {state.pid} has no workspace, so it has no files.")
    return Path(state.spec["workspace"]), state.base, state.tree


def _as_it_is(_: Journal, state: State) -> tuple[str, tuple[Path, str, str]]:
    return state.pid, _branch(state)


def _salvage(journal: Journal, state: State) -> tuple[str, tuple[Path, str, str]]:
    tree = _branch(state)[2]
    left: list[bytes] = []
    for position in state.asides.values():
        tree, paths = changesets.permitted(journal.store, tree, *state.records.read(position))
        left += map(os.fsencode, paths)
    if state.asides:
        journal.append(
            state, {"kind": "salvage", "tree": tree}, freeze({"by": who(None), "left": left})
        )
    return _as_it_is(journal, state)
