"""Runs processes on one event loop: takes up those that are due, and evicts those that only wait.

An evicted process holds no memory. Its row says when it is due, and it comes back by replay.
"""

import asyncio
import contextvars
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from libos import limits
from libos.errors import LibosError, Stopped, StoreError
from libos.kernel import index, lifecycle, loading, policies, trees
from libos.kernel.enclosure import check_present
from libos.kernel.history import NEVER
from libos.kernel.journal import Journal
from libos.kernel.process import Process
from libos.kernel.run import Run, Watch
from libos.kernel.runner import Program, run_to_end
from libos.kernel.threads import threads
from libos.kernel.tools import HostTool

log = logging.getLogger("libos")
WAKE_BATCH = 64  # taken up in one turn of the loop
_IN_TOPS = "top IN (SELECT value FROM json_each(?))"


class Dispatcher:
    """`tops` are the trees that it looks after, with the tools that each lends. None is for all."""

    def __init__(
        self,
        journal: Journal,
        loop: asyncio.AbstractEventLoop,
        tops: dict[str, Mapping[str, HostTool]] | None,
        watch: Watch | None = None,
    ) -> None:
        self.journal, self.loop, self.tops = journal, loop, tops
        self.watch = Watch(request=watch.request) if watch else Watch()
        self.live: dict[str, Run] = {}
        self.kept: Run | None = None  # in the foreground, so not evicted
        self.leaves: str | None = "ready"  # how a process that it has to let go of rests
        self.failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stirred = asyncio.Event()
        self._seen: dict[Run, tuple[int, float]] = {}  # the moves of each idle run, and since when
        self._passed: set[str] = set()  # those that can't run here
        self._swept = 0.0
        self._closed = False

    def launch(self, process: Process, program: Program) -> None:
        """From any thread, once the process has been claimed."""
        run = process.run
        run.dispatcher, run.rest, self.live[run.pid] = self, self.leaves, run
        if run is not self.kept:
            run.watch = self.watch
        here = asyncio._get_running_loop() is self.loop
        with suppress(RuntimeError):  # the loop has closed, and `release_all` is left to let go
            soon = self.loop.call_soon if here else self.loop.call_soon_threadsafe
            soon(self._start, process, program, context=contextvars.Context())

    def _start(self, process: Process, program: Program) -> None:
        if self._closed:
            return self._ended(process.run, None)
        task = self.loop.create_task(run_to_end(process, program))
        task.add_done_callback(partial(self._ended, process.run))
        self._tasks.add(task)

    def _ended(self, run: Run, task: "asyncio.Task[None] | None") -> None:
        self._tasks.discard(task)
        self._seen.pop(run, None)
        if self.live.get(run.pid) is run:
            del self.live[run.pid]
        if task and not task.cancelled() and (error := task.exception()):
            log.error("process lost", exc_info=error, extra={"pid": run.pid})
            self.failure = self.failure or error
        elif not run.released:
            with suppress(StoreError):
                lifecycle.release(run)
        if not self.live or run is self.kept or self.failure:
            self._stirred.set()

    async def turn(self) -> None:
        """Wait a moment, then wake and evict."""
        timer = self.loop.call_later(limits.WAKE_SECONDS, self._stirred.set)
        await self._stirred.wait()
        timer.cancel()
        self._stirred.clear()
        if time.monotonic() - self._swept > limits.EVICT_SECONDS / 2:
            self._sweep()
        if self.journal.store.lock.acquire(blocking=False):  # else a slow sync would stall the loop
            try:
                now, passed = int(self.journal.clock() * 1000), _json(self._passed)
                due = "wake <= ? AND pid NOT IN (SELECT value FROM json_each(?))"
                pids = self._pids(due, now, passed, most=WAKE_BATCH)
            finally:
                self.journal.store.lock.release()
            for pid in pids:
                self._wake(pid)
            if len(pids) == WAKE_BATCH:
                self._stirred.set()

    def _pids(self, where: str, *values: Any, most: int = 1) -> list[str]:
        if self.tops is not None:
            where, values = f"{where} AND {_IN_TOPS}", (*values, _json(self.tops))
        sql = f"SELECT pid FROM processes WHERE {where} LIMIT {most}"
        return [pid for (pid,) in self.journal.store.query(sql, values)]

    def _wake(self, pid: str) -> None:
        journal = self.journal
        state = journal.read(lambda _: journal.state(pid))
        try:
            if state.wake is None:
                return
            policy = policies.for_waking(journal.store, state.policy_path, state.policy_digest)
            loaded, secrets = loading.recorded_image(state), check_present(state.spec["enclosure"])
            lent = loading.borrowed(state, (self.tops or {}).get(state.top, {}))
            process = loading.process_for(journal, state, policy, secrets, loaded, lent)
        except loading.Elsewhere:
            return self._passed.add(pid)
        except StoreError:
            raise
        except LibosError as error:
            why = f"It can't be taken up. {error}"
            log.warning("paused", extra={"pid": pid, "why": why})
            with suppress(LibosError):
                journal.write(
                    lambda _: trees.pause(journal, journal.state(pid), "libos", "fault", why)
                )
            return None

        def claim(_: None) -> None:
            if (state := journal.state(pid)).wake is not None:  # no other owner came first
                lifecycle.claim(journal, state, process.run, top=True)
                journal.then(partial(self.launch, process, loaded.program))

        if self.kept and self.kept.pid == pid:
            process.run.watch, process.run.patient = self.kept.watch, self.kept.patient
            self.kept = process.run
        return journal.write(claim)

    def _sweep(self) -> None:
        """The more a process would have to replay, the longer it may sit idle."""
        self._swept = now = time.monotonic()
        clock = self.journal.clock()
        for run in [*self.live.values()]:
            moves, since = self._seen.get(run, (-1, now))
            if moves != run.scope.moves:
                self._seen[run] = run.scope.moves, now
                continue
            patience = max(limits.EVICT_SECONDS, moves / 2 * limits.EVICT_SECONDS_PER_STEP)
            stale = now - since > patience and run is not self.kept
            if stale and run.idle() and run.next_timer() / 1000 - clock > 2 * patience:
                run.suspend()

    def is_quiet(self) -> bool:
        """Whether nothing in its trees can move without a person or a message from outside."""
        runs = [*self.live.values()]
        if not all(run.idle() and run.next_timer() == NEVER for run in runs):
            return False
        due = "wake IS NOT NULL AND pid NOT IN (SELECT value FROM json_each(?))"
        if self._pids(due, _json(self._passed)):
            return False
        where = f"owner != ? AND state = 'running' AND {_IN_TOPS}"
        mine = self.journal.owners.mine or ""
        others = index.listed(self.journal.store, where, mine, _json(self.tops or ()))
        return not any(self.journal.owners.alive(row.owner) for row in others)

    async def close(self) -> None:
        """Let go of every process, once the external calls that have started are on record."""
        self._closed = True
        for run in [*self.live.values()]:
            if run.idle() and run.rest:
                run.suspend()
            run.stop(Stopped(f"Process {run.pid} was suspended."))
        try:
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            self.release_all()

    def shut(self) -> None:
        """`close` from blocking code."""
        if self.loop.is_running() and self.loop is not asyncio._get_running_loop():
            asyncio.run_coroutine_threadsafe(self.close(), self.loop).result()
        self.release_all()

    def release_all(self) -> None:
        self._closed = True
        for run in [*self.live.values()]:
            if not run.released:
                lifecycle.release(run)

    async def tend(self) -> None:
        """In the background of an application, for the children of its attached processes."""
        checked = time.monotonic()
        try:
            while not self._closed and self.tops:
                with suppress(StoreError):  # the application meets it too, at its next call
                    await self.turn()
                    if time.monotonic() - checked > limits.EVICT_SECONDS:
                        checked = time.monotonic()
                        self._forget_finished(self.tops)
        except asyncio.CancelledError:
            await self.close()
            raise
        finally:
            if self.journal.dispatchers.get(self.loop) is self:
                del self.journal.dispatchers[self.loop]

    def _forget_finished(self, tops: dict[str, Any]) -> None:
        unfinished = "SELECT 1 FROM processes WHERE parent IS NOT NULL AND root = ("
        unfinished += "SELECT root FROM processes WHERE pid = ?1) AND top = ?1 "
        unfinished += "AND state NOT IN ('done', 'killed', 'failed') LIMIT 1"
        with self.journal.store.lock:
            for top in [*tops]:
                if not (self.journal.owns(top) or self.journal.store.query(unfinished, (top,))):
                    del tops[top]
            self._closed = not tops


def _json(names: Any) -> str:
    return orjson.dumps([*names]).decode()


def dispatcher_of(run: Run, loop: asyncio.AbstractEventLoop | None) -> Dispatcher:
    """In a job. An attached process's children run on its event loop, or else on libos's own."""
    if run.dispatcher and run.spec["image"]:
        return run.dispatcher
    journal, loop = run.journal, loop or threads.loop()
    dispatcher: Dispatcher | None = journal.dispatchers.get(loop)
    if dispatcher is None or dispatcher._closed:
        dispatcher = journal.dispatchers[loop] = Dispatcher(journal, loop, {})
        dispatcher.tops = {run.pid: run.tools}
        asyncio.run_coroutine_threadsafe(dispatcher.tend(), loop)
    if dispatcher.tops is not None:
        dispatcher.tops[run.pid] = run.tools
    dispatcher._passed.clear()
    run.dispatcher = dispatcher
    return dispatcher
