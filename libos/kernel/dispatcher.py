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
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.audit.records import Leaf
from libos.errors import LibosError, Stopped, StoreError
from libos.kernel import events, lifecycle, loading, policies, trees
from libos.kernel.enclosure import check_present
from libos.kernel.history import NEVER
from libos.kernel.journal import Job, Journal
from libos.kernel.listing import among, json_list, only_follows
from libos.kernel.process import Process
from libos.kernel.run import Run, Watch
from libos.kernel.runner import Program, run_to_end
from libos.kernel.state import State
from libos.kernel.threads import threads
from libos.kernel.tools import HostTool
from libos.policy.policy import Policy

if TYPE_CHECKING:
    from libos.kernel.images import Loaded

log = logging.getLogger("libos")
WAKE_BATCH = 64  # taken up in one turn of the loop
_IN_TOPS = among("top")
_NOT_PASSED = f"NOT {among('pid')}"


class Dispatcher:
    """`tops` are the trees that it looks after, with the tools that each lends. None is for all."""

    keeps_children = True  # else they are left due, for whichever server can run them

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
        self.policies: dict[Path, Policy] = {}  # the files of all that it has run
        self._tasks: set[asyncio.Task[None]] = set()
        self._stirred = asyncio.Event()
        self._seen: dict[Run, tuple[int, float]] = {}  # the moves of each idle run, and since when
        self._passed: set[str] = set()  # those that can't run here
        self._leaving: list[tuple[Run, Job]] = []
        self._swept = 0.0
        self._news, self._next = object(), 0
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
        run = process.run
        if self._closed:
            return self._ended(run, [], None)
        events.began(run)
        if run.policy.path:
            self.policies.setdefault(run.policy.path, run.policy)
        end: list[Leaf] = []
        task = self.loop.create_task(run_to_end(process, program, end))
        task.add_done_callback(partial(self._ended, run, end))
        self._tasks.add(task)

    def _ended(self, run: Run, end: list[Leaf], task: "asyncio.Task[None] | None") -> None:
        """All that end in one turn of the loop are let go of in one transaction."""
        self._tasks.discard(task)
        self._seen.pop(run, None)
        if task and not task.cancelled() and (error := task.exception()):
            self._lose(run, error)
        if not self._leaving:
            self.loop.call_soon(self._let_go)
        self._leave(run, *end)

    def _leave(self, run: Run, fields: Leaf | None = None, said: Leaf | None = None) -> None:
        if not run.released:
            job = Job(lifecycle.releasing(run, fields, said), None)
            self._leaving.append((run, job))
            self.journal.queue.append(job)

    def _let_go(self) -> None:
        with self.journal.store.lock:
            leaving, self._leaving = self._leaving, []
            try:
                self.journal.drain()
            finally:
                for run, _ in leaving:
                    self.journal.unwatch(run.pid, run.changed)
                    if self.live.get(run.pid) is run:
                        del self.live[run.pid]
        for run, job in leaving:
            self._lose(run, job.error) if job.error else events.left(self.journal, job.result)
        if self.failure or (self.kept and not self.live):
            self._stirred.set()

    def _lose(self, run: Run, error: BaseException) -> None:
        log.error("Process %s was lost: %s", run.pid, error, exc_info=error)
        self.failure = self.failure or error

    async def turn(self) -> None:
        """Wait a moment, then wake and evict."""
        timer = self.loop.call_later(limits.WAKE_SECONDS, self._stirred.set)
        await self._stirred.wait()
        timer.cancel()
        self._stirred.clear()
        if self._closed:
            return
        if time.monotonic() - self._swept > limits.EVICT_SECONDS / 2:
            self._sweep()
        news = self.journal.owners.news(), len(self.tops or ())
        if news == self._news and self.journal.clock() * 1000 < self._next:
            return
        if self.journal.store.lock.acquire(blocking=False):  # else a slow sync would stall the loop
            try:
                self._news, self._next = news, NEVER
                states = self.journal.poll(self._due) or []
            finally:
                self.journal.store.lock.release()
            if states:
                self._wake(states)
            if len(states) == WAKE_BATCH:
                self._stirred.set()

    def _due(self, _: None) -> list[State]:
        due = f"wake <= ? AND {_NOT_PASSED}"
        pids = self._pids(due, self.journal.now, json_list(self._passed), most=WAKE_BATCH)
        if self.journal.store.remote:  # where it looks again only on news, or at this time
            sql = "SELECT min(wake) FROM processes WHERE wake > ?"
            [(first,)] = self.journal.store.query(sql, (self.journal.now,))
            self._next = 0 if pids else first or NEVER
        return [*map(self.journal.state, pids)]

    def _pids(self, where: str, *values: Any, most: int = 1) -> list[str]:
        if self.tops is not None:
            where, values = f"{where} AND {_IN_TOPS}", (*values, json_list(self.tops))
        sql = f"SELECT pid FROM processes WHERE {where} LIMIT {most}"
        return [pid for (pid,) in self.journal.store.query(sql, values)]

    def _wake(self, states: list[State]) -> None:
        journal, images = self.journal, dict[str, "Loaded"]()
        ready = [found for state in states if (found := self._load(state, images))]

        def claim(_: None) -> None:
            for process, program in ready:
                if (
                    state := journal.state(process.run.pid)
                ).wake is None:  # another owner came first
                    continue
                lifecycle.claim(journal, state, process.run, top=True)
                if self.kept and self.kept.pid == state.pid:
                    process.run.watch, process.run.patient = self.kept.watch, self.kept.patient
                    self.kept = process.run
                journal.then(partial(self.launch, process, program))

        journal.write(claim)

    def _load(self, state: State, images: dict[str, "Loaded"]) -> tuple[Process, Program] | None:
        journal, image = self.journal, repr(state.spec["image"])
        try:
            policy = policies.for_waking(journal.store, state.policy_path, state.policy_digest)
            lent = loading.borrowed(state, (self.tops or {}).get(state.top, {}))
            loaded = images[image] = images.get(image) or loading.recorded_image(state)
            secrets = check_present(state.spec["enclosure"])
            process = loading.process_for(journal, state, policy, secrets, loaded, lent)
            return process, loaded.program
        except loading.Elsewhere:
            self._passed.add(state.pid)
        except StoreError:
            raise
        except Exception as error:  # one process that is broken must not stop the others
            self._refuse(state, error)
        return None

    def _refuse(self, state: State, error: Exception) -> None:
        journal, why = self.journal, f"It can't be taken up. {error}"
        log.warning("%s (%s) is paused. %s", state.pid, state.spec["name"], why)
        with suppress(LibosError):
            journal.write(
                lambda _: trees.pause(journal, journal.state(state.pid), "libos", "fault", why)
            )

    def _sweep(self) -> None:
        """The more a process would have to replay, the longer it may sit idle."""
        self._swept = now = time.monotonic()
        clock = self.journal.clock()
        for run in [*self.live.values()]:
            moves, since = self._seen.get(run, (-1, now))
            if moves != run.scope.moves:
                self._seen[run] = run.scope.moves, now
                continue
            steps = (moves - run.restarted) / 2
            patience = max(limits.EVICT_SECONDS, steps * limits.EVICT_SECONDS_PER_STEP)
            stale = now - since > patience and run is not self.kept
            if stale and run.idle() and run.next_timer() / 1000 - clock > 2 * patience:
                run.suspend()

    def is_quiet(self) -> bool:
        """Whether nothing in its trees can move without a person or a message from outside."""
        if not all(map(self._is_still, [*self.live.values()])):
            return False
        due = f"wake IS NOT NULL AND {_NOT_PASSED}"
        journal = self.journal

        def job(_: None) -> bool:
            where = f"owner IS NOT NULL AND owner != ? AND state = 'running' AND {_IN_TOPS}"
            sql = f"SELECT pid, owner FROM processes WHERE {where}"
            tops = json_list(self.tops or ())
            timed = map(journal.state, self._pids(due, json_list(self._passed), most=NEVER))
            return all(_has_only_deadlines(state, journal.now) for state in timed) and not any(
                journal.owners.alive(owner) and not only_follows(journal.state(pid))
                for pid, owner in journal.store.query(sql, (journal.owners.mine or "", tops))
            )

        return journal.read(job)

    def _is_still(self, run: Run) -> bool:
        if run.released or run.next_timer() != NEVER:
            return False
        if run.idle():
            return True
        busy = {*run.scope.calls} - run.parked
        return bool(busy) and all(call.op == "supervise" and call.is_async for call in busy)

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
        with self.journal.store.lock:
            for run in [*self.live.values()]:
                self._leave(run)
            jobs = [job for _, job in self._leaving]
            self._let_go()
        for job in jobs:
            if job.error:
                raise job.error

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


def _has_only_deadlines(state: State, now: int) -> bool:
    """Whether all that would wake it is the end of its `time` budget."""
    timers = (step for step in state.open.values() if step.until != NEVER)
    ends = (state.records.read(step.call)[0].get("clamped") for step in timers)
    return (state.wake or 0) > now and all(end == NEVER for end in ends)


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
