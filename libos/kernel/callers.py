"""The two ways to wait: on a thread, or on an event loop. All else about a call is shared."""

import asyncio
import concurrent.futures
import contextvars
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from libos import limits
from libos.errors import StoreError
from libos.kernel import gate, turns
from libos.kernel.call import Call, current
from libos.kernel.history import EXTERNAL
from libos.kernel.journal import Job, Journal
from libos.kernel.threads import threads

T = TypeVar("T")
Batch = list[tuple[Job, "asyncio.Future[None]"]]
QUICK_THREADS = 8  # while no more are busy, a call takes one without asking the scheduler


def _begin(call: Call) -> bool:
    """A call that was cancelled or stopped while it queued never starts, nor one whose
    process may have moved meanwhile."""
    stopped = call.cancelled or call.run.stopped or not call.run.journal.owners.holds()
    call.started = not (stopped or (call.queued and _overtaken(call)))
    return call.started


def _overtaken(call: Call) -> bool:
    """By a pause or by its deadline. It then goes back to the gate."""
    return call.expired or call.run.paused


def _attempt(call: Call) -> None:
    if _begin(call):
        outer = current.set(call)
        try:
            value = call.perform()
            call.succeed(_await_here(value, call) if hasattr(type(value), "__await__") else value)
        except BaseException as error:
            call.fail(error)
        finally:
            current.reset(outer)
    if call.ticket or call.expired:
        turns.finish(call)


def _await_here(work: Awaitable[T], call: Call) -> T:
    """Block until async work is done, on the loop that the outer call came from if there is one."""

    async def wait() -> T:
        call.task = asyncio.current_task()
        return await work

    loop = call.loop or threads.loop()
    if loop is not asyncio._get_running_loop():
        return asyncio.run_coroutine_threadsafe(wait(), loop).result()
    with concurrent.futures.ThreadPoolExecutor(1) as aside:  # that loop is blocked by this call
        return aside.submit(contextvars.copy_context().run, asyncio.run, wait()).result()


class Blocking:
    """None of these suspends, so `finish` can run a coroutine that uses them without a loop."""

    loop = None

    async def admit(self, call: Call) -> None:
        call.run.journal.write(gate.admit, call)

    async def perform(self, call: Call) -> None:
        _attempt(call)
        call.run.journal.write(gate.settle, call)

    async def wait(self, future: "Future[None]", timeout: float | None = None) -> bool:
        return bool(concurrent.futures.wait([future], timeout).done)

    async def idle(self, ticks: int) -> None:
        """Threads have no order of completion to keep."""

    async def take_turn(self, scope: object) -> None:
        """Likewise."""


def finish(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    work.close()
    raise RuntimeError("proc.sync() takes one call of the process, such as proc.fs.read(path)")


class OnLoop:
    """Gathers the jobs of one turn of the loop into one transaction."""

    def __init__(self, journal: Journal, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._journal = journal
        self._waiting: Batch = []
        self._lock = threading.Lock()
        self._scheduled = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._turnstiles: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()

    def admit(self, call: Call) -> "asyncio.Future[None]":
        done = self.loop.create_future()
        self._submit(Job(gate.admit, call), done, self.loop.call_soon)
        return done

    async def perform(self, call: Call) -> None:
        done, task = self.loop.create_future(), None
        if call.is_async:
            task = call.task = self.loop.create_task(self._attempt(call, done))
            self._tasks.add(task)
        else:
            threads.submit(partial(contextvars.copy_context().run, self._on_thread, call, done))
        try:
            await done
        except asyncio.CancelledError:
            call.cancelled = True
            if call.ticket:
                call.ticket.pool.withdraw(call.ticket)
            if call.effect != EXTERNAL:  # which goes on, and records its outcome late
                call.abort()
                if task and call.started:
                    task.cancel()
            raise

    async def _attempt(self, call: Call, done: "asyncio.Future[None]") -> None:
        if _begin(call):
            current.set(call)
            try:
                call.succeed(await call.perform())
            except BaseException as error:
                call.fail(error)
        if call.ticket or call.expired:
            turns.finish(call)
        self._tasks.discard(asyncio.current_task())
        self._submit(Job(gate.settle, call), done, self.loop.call_soon)

    def _on_thread(self, call: Call, done: "asyncio.Future[None]") -> None:
        if threads.busy > QUICK_THREADS and not call.ticket:
            again = partial(contextvars.copy_context().run, self._on_thread, call, done)
            if not turns.takes_thread(call, partial(threads.submit, again)):
                return
        _attempt(call)
        self._submit(Job(gate.settle, call), done, self.loop.call_soon_threadsafe)

    def _submit(self, job: Job, done: "asyncio.Future[None]", soon: Callable[..., Any]) -> None:
        # If the loop never turns again, the journal's own thread runs the job.
        with self._lock:
            self._journal.queue.append(job)
            self._waiting.append((job, done))
            first, self._scheduled = not self._scheduled, True
        if first:
            with suppress(RuntimeError):
                soon(self._flush)

    def _flush(self) -> None:
        """On a fast disk a hop to a thread costs more than the sync. On a slow one it is a must."""
        journal = self._journal
        with self._lock:
            batch, self._waiting = self._waiting, []
        quick = journal.sync_seconds < limits.SLOW_SYNC_SECONDS and not journal.store.down
        quick = quick and not any(_is_heavy(job.argument) for job, _ in batch)
        if quick := quick and journal.store.lock.acquire(False):
            try:
                quick = self._finish(batch, patient=False)
            finally:
                journal.store.lock.release()
                if quick:
                    self._deliver(batch)
        if not quick:
            with suppress(RuntimeError):  # the loop is shutting down, and the journal runs the jobs
                finishing = self.loop.run_in_executor(None, self._finish, batch, True)
                finishing.add_done_callback(lambda _: self._deliver(batch))

    def _finish(self, batch: Batch, patient: bool) -> bool:
        journal = self._journal
        if not journal.drain(patient):
            return False
        for job, _ in batch:
            if job.unsynced:
                if not (patient or journal.sync_seconds):  # the disk may turn out to be slow
                    return False
                journal.sync(job)
        return True

    def _deliver(self, batch: Batch) -> None:
        for job, done in batch:
            if job.unsynced or not job.done:  # an interrupt got in the way
                with suppress(ValueError):
                    self._journal.queue.remove(job)
                job.error = StoreError("Stopped before its record was durable.")
            if job.error and job.function is gate.settle:  # which may not have had its turn
                job.argument.run.performing.discard(job.argument)
            if not done.done():
                done.set_exception(job.error) if job.error else done.set_result(None)
        with self._lock:
            self._scheduled = bool(self._waiting)
        if self._scheduled:
            self.loop.call_soon(self._flush)

    async def wait(self, future: "Future[None]", timeout: float | None = None) -> bool:
        """As `asyncio.wait`, but with no system call when the loop's own thread ends the wait."""
        loop, woken = self.loop, self.loop.create_future()

        def wake(_: object = None) -> None:
            if asyncio._get_running_loop() is not loop:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(wake)
            elif not woken.done():
                woken.set_result(future.done())

        timer = None if timeout is None else loop.call_later(timeout, wake)
        future.add_done_callback(wake)
        try:
            return bool(await woken)
        finally:
            if timer:
                timer.cancel()

    async def idle(self, ticks: int) -> None:
        for _ in range(ticks):
            await asyncio.sleep(0)

    async def take_turn(self, scope: object) -> None:
        """Hand over overlapping results one at a time, each when the program has seen the last.

        A replay does the same, which is why a race between calls comes out the same way there.
        """
        async with self._turnstiles.setdefault(scope, asyncio.Lock()):
            await self.idle(limits.SETTLE_TICKS)


def _is_heavy(call: Call) -> bool:
    return call.heavy or len(call.ending or call.frozen) > limits.MIB


Caller = Blocking | OnLoop
BLOCKING = Blocking()
_on_loops: dict[tuple[Journal, asyncio.AbstractEventLoop], OnLoop] = {}


def on_loop(journal: Journal) -> OnLoop:
    key = journal, asyncio.get_running_loop()
    if (caller := _on_loops.get(key)) is None:
        for other in [other for other in [*_on_loops] if other[1].is_closed()]:
            _on_loops.pop(other, None)
        caller = _on_loops[key] = OnLoop(*key)
    return caller


def forget_loops(journal: Journal) -> None:
    for key in [key for key in [*_on_loops] if key[0] is journal]:
        _on_loops.pop(key, None)
