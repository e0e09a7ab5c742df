"""The two ways in which images are run: one tree in the foreground, or all that is due."""

import asyncio
import logging
import time
from functools import partial

from libos import limits
from libos.errors import StoreError
from libos.kernel import lifecycle, loading, trees
from libos.kernel.dispatcher import Dispatcher
from libos.kernel.enclosure import check_present
from libos.kernel.journal import Journal
from libos.kernel.primitives.model import close_clients
from libos.kernel.run import Watch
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
        dispatcher, calm = self._dispatcher, None
        try:
            while True:
                await dispatcher.turn()
                if dispatcher.failure:
                    raise dispatcher.failure
                if not dispatcher.is_quiet() or (self._wait and self._is_awaited()):
                    calm = None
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
            sql = "SELECT 1 FROM requests JOIN processes USING (pid) WHERE top = ? AND state = ?"
            if state.ended or (state.paused and not state.owner):
                return bool(journal.store.query(f"{sql} LIMIT 1", (self._top, "waiting")))
            return True

        return journal.read(job)


async def serve(journal: Journal, stop: asyncio.Event) -> None:
    dispatcher, checked = Dispatcher(journal, asyncio.get_running_loop(), None), 0.0
    try:
        while not stop.is_set():
            try:
                if time.monotonic() - checked > limits.EVICT_SECONDS:
                    checked = time.monotonic()
                    await asyncio.to_thread(_bury_the_dead, journal)
                await dispatcher.turn()
            except StoreError as error:  # such as a full disk, which may pass
                log.error("%s", error)
                await asyncio.sleep(1)
    finally:
        try:
            await dispatcher.close()
        finally:
            await close_clients(journal)


def _bury_the_dead(journal: Journal) -> None:
    """What a crash left becomes due. So does what this server could not let go of."""
    owners = journal.store.query("SELECT DISTINCT owner FROM processes WHERE owner IS NOT NULL")
    for (owner,) in owners:
        if owner == journal.owners.mine or not journal.owners.alive(owner):
            sql = "SELECT pid FROM processes WHERE owner = ?"
            for (pid,) in journal.store.query(sql, (owner,)):
                if pid not in journal.watchers:
                    journal.write(lambda it: lifecycle.bury(journal, journal.state(it)), pid)
            if owner != journal.owners.mine:
                journal.owners.bury(owner)
