"""The `fs.read` and `fs.write` actions for a real path that a tool on the host will touch."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.errors import BadInput
from libos.kernel import labels
from libos.kernel.judge import Authority
from libos.kernel.process import Process
from libos.kernel.protected import protected_for
from libos.kernel.run import Run

ELSEWHERE = "@"
"""`/tmp/a` is `@/tmp/a` to rules and grants, provided that it is in one of the `others`."""

_KERNELS = ("/proc/", "/dev/", "/sys/")  # what these name depends on which process asks


class Paths:
    """Judges by where a path leads, relative to `root`.

    A path outside `root` and the `others` keeps its absolute name, which the gate always denies.
    Making one closes the process's gate to the store, to brokered secrets, and to writing the
    policy, the host's modules and the `loaded` files, although it has no workspace.
    """

    def __init__(
        self,
        proc: Process,
        root: str | os.PathLike[str],
        loaded: Iterable[str | Path] = (),
        others: Iterable[str | Path] = (),
    ) -> None:
        run = self._run = proc.run
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise BadInput(f"The workspace {os.fspath(root)} is not a folder.")
        self._others = [Path(os.path.realpath(os.path.expanduser(each))) for each in others]
        # With no tree, this gives the process no files. It is what protection is relative to.
        run.workspace = self.root
        run._guard(map(os.path.abspath, loaded))

    def actions(self, op: str, path: str, do: str = "", cwd: str | Path = ".") -> list[Action]:
        """One for each file that `path` could mean, from the folder `cwd`. Nearly always one."""
        return [self.action(op, real, do) for real in self.readings(path, cwd)]

    def readings(self, path: str, cwd: str | Path = ".") -> list[str]:
        """Tools differ on `~`, and on whether `link/..` is taken before the link is followed."""
        found: list[str] = []
        for each in (os.path.expanduser(path), path) if "\0" not in path else ():
            written = os.path.join(self.root, cwd, each)
            tidy = "/" + os.path.normpath(written).lstrip("/")
            if tidy.startswith(_KERNELS) and not Path(tidy).is_relative_to(self.root):
                return [tidy]
            found += os.path.realpath(written), os.path.realpath(tidy)
        return [*dict.fromkeys(found)] or [f"/{path}"]

    def action(self, op: str, real: str, do: str = "") -> Action:
        """For an absolute path with no link in it. `do` is as for `proc.fs`: list, edit, delete."""
        args, path = {"do": do or op.removeprefix("fs.")}, Path(real)
        if real.startswith(_KERNELS) and self.root == Path("/"):
            return Action(op, real, args)
        if path.is_relative_to(self.root):
            return Action(op, str(path.relative_to(self.root)), args)
        if any(map(path.is_relative_to, self._others)) and not real.startswith(_KERNELS):
            run = self._run
            anywhere = protected_for(Path("/"), run.journal.store.root, run.sealed, run.guarded)
            if not anywhere.refusal(Action(op, real[1:])):
                return Action(op, ELSEWHERE + real, args)
        return Action(op, real, args)

    def labels(self, names: Collection[str] | None, sourced: Iterable[str] = ()) -> Leaf:
        """The marks for showing these files, or with None for a command that could read any.

        The gate sees neither the entries of a folder nor what other processes have applied.
        """
        run = self._run
        found = {*sourced, *labels.of_entries(run.policy, run.origin.actor, "fs.read", names or ())}
        top = next(iter(names)) if names and len(names) == 1 else "."

        def job(_: None) -> Leaf:
            held, stains = run.journal.state(run.pid).labels, labels.stains
            applied = {
                label
                for name, label in stains(run.journal.store, self.root, top)
                if name is None  # erased, so it could be any
                or "\\" in name  # which is not spelt as it is on disk
                or (os.path.lexists(self.root / name) if names is None else name in names)
            }
            return labels.marks(found - held, applied - held)

        return run.journal.read(job) if names is None or names else {}


def authority_of(run: Run) -> Authority:
    """For judging entries outside the log's lock."""
    journal = run.journal

    def job(_: None) -> Authority:
        state = journal.state(run.pid)
        return run.authority(state, journal.account(state), None, history=False).frozen()

    return journal.read(job)


def beneath(real: str) -> Iterator[str]:
    """All that a folder holds, relative to it. Links are named, and not followed."""
    for folder, folders, files in os.walk(real):
        for name in (*folders, *files):
            yield os.path.relpath(os.path.join(folder, name), real)
