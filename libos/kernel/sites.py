"""Where one command runs: its private folders, with the branch laid out, and its sandbox."""

import os
import shlex
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from libos import limits
from libos.errors import LibosError
from libos.memory import layers, private, statcache
from libos.memory.mask import Hidden
from libos.memory.stage import Stage
from libos.sandbox.container import bubblewrap, janitor, probe
from libos.sandbox.container.command import Ready
from libos.sandbox.container.spec import Sandbox, Spec

if TYPE_CHECKING:
    from libos.kernel.run import Run

UNFIT = (OSError, LibosError, layers.TooHeavy)
"""A spare that meets one of these is dropped. A command then makes its own site, and is told."""

unforked = threading.Lock()
"""Held while a spare is made. A child forked meanwhile would keep its locks and pipes open."""
# Registered after those of the modules above, so it is taken before their locks.
os.register_at_fork(
    before=unforked.acquire, after_in_parent=unforked.release, after_in_child=unforked.release
)


class Plan(NamedTuple):
    """With the real folder, this settles which files a command of a process sees."""

    tree: str | None
    since: str | None
    view: str
    movable: tuple[str, ...] = ()
    guarded: str | None = None
    """The branch's first tree, unless the policy lets git's objects show what is hidden."""


class Site:
    def __init__(
        self, run: "Run", plan: Plan, hidden: Hidden, sandbox: Sandbox, heaviest: int | None = None
    ) -> None:
        self.held = ExitStack()
        """Closing this removes it."""
        self.run, self.plan, self.born = run, plan, time.monotonic()
        self.stage: Stage | None = None
        self.ready: Ready | None = None
        store, folder = run.journal.store, run.workspace
        if folder is None or plan.tree is None:
            self._own = self._scratch = private.claim(self.held, store.home)
            self.can_wait = not sandbox.image
            return
        overlay = _is_own(folder) and not sandbox.image and _has_overlay(store.home)
        self.stage = stage = self.held.enter_context(
            Stage(
                store,
                folder,
                plan.tree,
                hidden,
                plan.view,
                overlay,
                plan.movable,
                plan.since,
                heaviest,
                plan.guarded,
            )
        )
        self._own, self._scratch = stage.own, stage.scratch
        self.can_wait = bool(stage.mounts[0].lowers)  # a copy of live files would grow stale

    def place(self, spec: Spec) -> Spec:
        return replace(spec, scratch=self._scratch, mounts=self.stage.mounts if self.stage else [])

    def make_ready(self, placed: Spec) -> Ready:
        self.ready = Ready(placed, self.held)
        return self.ready

    def rest(self) -> None:
        """From now on it is in nobody's way, and leaves nothing if this OS process dies."""
        janitor.cover(self.held, shlex.join(["rm", "-rf", str(self._own)]))
        if self.stage:
            self.stage.rest()

    def is_short_of_room(self) -> bool:
        return shutil.disk_usage(self._own).free < limits.GIB

    def fits(self, spec: Spec) -> bool:
        """Whether its sandbox is just what `spec` would be given now."""
        try:
            return bool(self.ready and self.ready.fits(self.place(spec)))
        except UNFIT:
            return False

    def resume(self) -> bool:
        """Whether the same holds for its files, which then stay."""
        try:
            folder = self.run.workspace
            return not (self.stage and folder) or (_is_own(folder) and self.stage.resume())
        except UNFIT:
            return False


def _has_overlay(home: Path) -> bool:
    """A trial takes as long as a command, so its success is kept until something changes."""
    program = bubblewrap.program()
    facts = layers.boot(), os.getuid(), os.stat(home).st_dev, os.stat(program).st_ctime_ns
    note = statcache.location(home, Path(program), f"overlay {facts}")
    if not (works := note.exists()) and (works := probe.overlay_works(Sandbox(), home)):
        statcache.save(note, True)
    return works


def _is_own(folder: Path) -> bool:
    """A sandbox knows one user and one group. On an overlay it can't change the files of others."""
    found = [path.stat() for path in (folder, folder / ".git") if path.exists()]
    return {(each.st_uid, each.st_gid) for each in found} == {(os.getuid(), os.getgid())}
