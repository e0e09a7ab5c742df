"""The two ways in which images are run: one tree in the foreground, or all that is due."""

import asyncio
import logging
import time
from functools import partial
from pathlib import Path

from libos import limits
from libos.errors import BadInput, StoreError
from libos.kernel import events, lifecycle, loading, policies, trees
from libos.kernel.dispatcher import WAKE_BATCH, Dispatcher
from libos.kernel.enclosure import check_present
from libos.kernel.journal import Journal
from libos.kernel.primitives.model import close_clients
from libos.kernel.run import Run, Watch
from libos.kernel.state import State
from libos.policy.policy import Policy

log = logging.getLogger("libos")


class Foreground:
    """If it is interrupted, what was running stays as it is until someone resumes it."""

    def __init__(self, journal: Journal, state: State, watch: Watch, wait: bool) -> None:
        self._journal, self._pid, self._top = journal, state.pid, state.top
        self._watch, self._wait = watch, wait
        self._dispatcher = Dispatcher(journal, asyncio.get_running_loop(), {state.top: {}}, watch)
        self._dispatcher.leaves = None

    def take_up(self, state: State, policy: Policy, by: str) -> None:
        journal, dispatcher = self._journal, self._dispatcher
        loaded, secrets = loading.recorded_image(state), check_present(state.spec["enclosure"])
        lent = loading.borrowed(state, {})
        process = loading.process_for(journal, state, policy, secrets, loaded, lent)
        process.run.watch, process.run.patient = self._watch, self._wait
        dispatcher.kept = process.run

        def claim(_: None) -> None:
            state = journal.state(self._pid)
            lifecycle.claim(journal, state, process.run, top=True)
            trees.unpause(journal, state, by)
            journal.then(partial(dispatcher.launch, process, loaded.program))

        journal.write(claim)

    async def run(self) -> None:
        dispatcher, calm, next_look = self._dispatcher, None, 0.0
        try:
            while True:
                await dispatcher.turn()
                if dispatcher.failure:
                    raise dispatcher.failure
                if (began := time.monotonic()) < next_look and dispatcher.live:
                    continue
                if (self._wait and self._is_awaited()) or not dispatcher.is_quiet():
                    # In a large tree looking takes long, so it gets a twentieth of the time.
                    calm, next_look = None, began + 20 * (time.monotonic() - began)
                    continue
                # A program gets a moment to make the calls that it was about to.
                moves = {pid: run.scope.moves for pid, run in dispatcher.live.items()}
                if calm is None or calm[0] != moves:
                    calm = moves, time.monotonic() + limits.TICK_SECONDS
                if not moves or time.monotonic() > calm[1]:
                    break
            for run in [*dispatcher.live.values()]:
                run.suspend()
        finally:
            await dispatcher.close()

    def _is_awaited(self) -> bool:
        """The process itself can still go on, or one of its tree has a request open."""
        journal = self._journal

        def job(_: None) -> bool:
            state = journal.state(self._pid)
            sql = "SELECT 1 FROM requests CROSS JOIN processes USING (pid) WHERE top = ?"
            if state.ended or (state.paused and not state.owner):
                return bool(
                    journal.store.query(f"{sql} AND state = 'waiting' LIMIT 1", (self._top,))
                )
            return True

        return journal.read(job)


def hand_over(journal: Journal, state: State, policy: Policy, by: str) -> None:
    """Resume a process without running it: it is taken, and left ready for a server."""
    if not lifecycle.is_schedulable(state):
        raise BadInput(
            f"Process {state.pid} is a command that had a terminal, so it can't be detached."
        )
    run = Run(journal, state, policy)
    run.rest = "ready"

    def claim(_: None) -> None:
        state = journal.state(run.pid)
        lifecycle.claim(journal, state, run, top=True)
        trees.unpause(journal, state, by)

    journal.write(claim)
    lifecycle.release(run)


async def serve(journal: Journal, stop: asyncio.Event, placed: Dispatcher | None = None) -> None:
    watch, checked = Watch(request=events.asked), 0.0
    dispatcher = placed or Dispatcher(journal, asyncio.get_running_loop(), None, watch)
    try:
        while not stop.is_set():
            try:
                if time.monotonic() - checked > limits.EVICT_SECONDS:
                    checked = time.monotonic()
                    await asyncio.to_thread(_bury_the_dead, journal)
                    _reload_policies(dispatcher.policies)
                await dispatcher.turn()
            except StoreError as error:  # such as a full disk, which may pass
                log.error("%s", error)
                await asyncio.sleep(1)
    finally:
        try:
            await dispatcher.close()
        finally:
            await close_clients(journal)


def _reload_policies(known: dict[Path, Policy]) -> None:
    """Whoever edits a policy hears at once what came of it, even if every process is asleep."""
    for path, old in [*known.items()]:
        known[path] = policies.in_force(old, at_once=False)
        if known[path].digest != old.digest:
            events.log.info("Reloaded the policy %s.", path)


def _bury_the_dead(journal: Journal) -> None:
    """What a crash left becomes due. So does what this server could not let go of."""

    def bury(pids: list[str]) -> None:
        for pid in pids:
            lifecycle.bury(journal, journal.state(pid))

    owners = journal.store.query("SELECT DISTINCT owner FROM processes WHERE owner IS NOT NULL")
    for (owner,) in owners:
        if owner == journal.owners.mine or not journal.owners.alive(owner):
            rows = journal.store.query("SELECT pid FROM processes WHERE owner = ?", (owner,))
            lost = [pid for (pid,) in rows if pid not in journal.watchers]
            for at in range(0, len(lost), WAKE_BATCH):
                journal.write(bury, lost[at : at + WAKE_BATCH])
            if owner != journal.owners.mine:
                journal.owners.bury(owner)
