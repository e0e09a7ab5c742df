"""Sites that are made ready while an agent thinks, on the guess that it will run another command.

A spare serves one command, and only if it is just what that command would be given. A wrong guess
or any failure costs only time: the command then makes its own site.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.memory.private import close_later, pinned

if TYPE_CHECKING:
    from libos.kernel.run import Run
    from libos.kernel.sites import Plan, Site
    from libos.memory.mask import Hidden
    from libos.sandbox.container.spec import Spec

PAUSE_SECONDS = 0.001  # lets the last command's caller have the interpreter first
QUIET_SECONDS = 0.02  # after a change of files, as more are likely to follow

log = logging.getLogger(__name__)


@dataclass
class _Guess:
    plan: "Plan"
    hidden: "Hidden"
    spec: "Spec"
    wanted: int = 1


class _Keeper:
    """One thread makes the spares and looks them over. It ends when there are none."""

    def __init__(self) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.guesses: dict[Run, _Guess] = {}
        self.due: dict[Run, float] = {}
        self.stock: list[Site] = []
        self.busy: tuple[Run, Plan] | None = None
        self.forked = 0.0
        self._running = False

    # With the lock held

    def order(self, run: "Run", guess: _Guess, delay: float) -> None:
        self.guesses[run] = guess
        self.due[run] = min(self.due.get(run, float("inf")), time.monotonic() + delay)
        self.prune()
        if not self._running:
            with suppress(RuntimeError):  # the interpreter is exiting, or out of threads
                threading.Thread(target=self._keep, name="libos-spares", daemon=True).start()
                self._running = True
        self.changed.notify_all()

    def prune(self) -> None:
        """A forked child has copies of a spare's pipes, whose ends would then never come."""
        oldest = max(time.monotonic() - limits.SPARE_SECONDS, self.forked)
        for site in [*self.stock]:
            guess = self.guesses.get(site.run)
            if site.born < oldest or not guess or guess.plan != site.plan:
                self.stock.remove(site)
                close_later(site.held)

    def _keep(self) -> None:
        from libos.sandbox.container.hostfs import RESCAN_SECONDS

        with self.changed:
            review = 0.0
            while self.due or self.stock:
                now = time.monotonic()
                run = min(self.due, key=self.due.__getitem__, default=None)
                if run and self.due[run] <= now:
                    self._add(run)
                elif review <= now:
                    review = (now // RESCAN_SECONDS + 1) * RESCAN_SECONDS
                    self._review()
                else:
                    self.changed.wait(min([review, *self.due.values()]) - now)
            self._running = False

    def _add(self, run: "Run") -> None:
        guess, have = self.guesses[run], sum(site.run is run for site in self.stock)
        if have + 1 >= guess.wanted or len(self.stock) >= limits.SPARES:
            del self.due[run]
        if have < guess.wanted and len(self.stock) < limits.SPARES:
            with self._working(run, guess.plan):
                site = _make(run, guess)
            if site:
                self.stock.append(site)
                self.prune()
            elif self.guesses.get(run) is guess:
                self.due.pop(run, None)

    def _review(self) -> None:
        """It follows each new scan of the host, so that no command has to wait for that."""
        self.prune()
        for site in [*self.stock]:
            if site in self.stock:
                self.stock.remove(site)
                spec = self.guesses[site.run].spec
                with self._working(site.run, site.plan):
                    fits = site.fits(spec)
                self.stock.append(site) if fits else close_later(site.held)
                self.prune()

    @contextmanager
    def _working(self, run: "Run", plan: "Plan") -> Iterator[None]:
        self.busy = run, plan
        self.changed.release()
        try:
            yield
        finally:
            self.changed.acquire()
            self.busy = None
            self.changed.notify_all()


_keeper = _Keeper()
_inherited: list[_Keeper] = []


def take(run: "Run", plan: "Plan", spec: "Spec") -> "Site | None":
    keeper = _keeper
    with keeper.changed:
        while True:
            keeper.prune()
            site = next((it for it in keeper.stock if it.run is run and it.plan == plan), None)
            if site or keeper.busy != (run, plan):
                break
            keeper.changed.wait()
        if site is None:
            if run in keeper.due and keeper.guesses[run].wanted == 1:
                del keeper.due[run]  # too late for this command, which may change the files
            return None
        keeper.stock.remove(site)
    with ExitStack() as unfit:
        unfit.callback(close_later, site.held)
        if site.resume() and site.fits(spec):
            unfit.pop_all()
            return site
    return None


def ran(run: "Run", plan: "Plan", hidden: "Hidden", spec: "Spec", tree: str | None) -> None:
    """A command has ended, and left the branch at `tree`."""
    # Without what holds on to the command: its input, its proxy and its filter.
    ports: dict[int, Any] = dict.fromkeys(spec.listeners)
    spec = replace(spec, argv=["true"], stdin=b"", listeners=ports, scrub=None)
    guess = _Guess(plan._replace(tree=tree, since=plan.tree, movable=()), hidden, spec)
    with _keeper.changed:
        if run.stopped:
            return
        last = _keeper.guesses.get(run)
        if last and last.plan.view != plan.view:  # it may be so each time, as under a rule on time
            guess.wanted = 0
        elif last and tree == plan.tree:  # one can be made while the other is used
            guess.wanted = 2
        _keeper.order(run, guess, PAUSE_SECONDS if guess.wanted == 2 else QUIET_SECONDS)


def follow(run: "Run", tree: str) -> None:
    """In a job that takes the branch to `tree`."""
    if run in _keeper.guesses:
        run.journal.then(partial(_moved, run, tree))


def dismiss(run: "Run") -> None:
    """The process is let go of. Its spares are gone once the cleaner has been waited for."""
    keeper = _keeper
    with keeper.changed:
        if not keeper.guesses.pop(run, None):
            return
        keeper.due.pop(run, None)
        keeper.prune()
        keeper.changed.notify_all()

    def outwait() -> None:
        with keeper.changed:
            keeper.changed.wait_for(lambda: not keeper.busy or keeper.busy[0] is not run, 5)

    later = ExitStack()
    later.callback(outwait)
    close_later(later)


def _moved(run: "Run", tree: str) -> None:
    with _keeper.changed:
        if (guess := _keeper.guesses.get(run)) and guess.plan.tree != tree:
            _keeper.due.pop(run, None)
            moved = replace(guess, plan=guess.plan._replace(tree=tree), wanted=min(guess.wanted, 1))
            _keeper.order(run, moved, QUIET_SECONDS)


def _make(run: "Run", guess: _Guess) -> "Site | None":
    from libos.kernel.sites import Site, unforked

    try:
        with unforked, ExitStack() as failing:
            with pinned(run.journal.store):  # so that `gc` never finds its layers in use
                site = Site(run, guess.plan, guess.hidden, guess.spec.sandbox, limits.SPARE_WEIGHT)
                failing.push(site.held)
                site.rest()
            site.make_ready(site.place(guess.spec))
            if run.stopped or not site.can_wait:
                return None
            failing.pop_all()
            return site
    except Exception:
        log.debug("no spare", extra={"pid": run.pid}, exc_info=True)
        return None


def _note_fork() -> None:
    _keeper.forked = time.monotonic()


def _start_afresh() -> None:
    """The parent's spares are not the child's to use or to close."""
    global _keeper
    _inherited.append(_keeper)
    _keeper = _Keeper()


os.register_at_fork(after_in_parent=_note_fork, after_in_child=_start_afresh)
