"""Between a call's intent and its effect: the wait for a slot, and the watch on its deadline."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from libos import limits
from libos.errors import BudgetExceeded, LibosError
from libos.kernel.call import Call
from libos.kernel.history import EXTERNAL, NEVER
from libos.kernel.scheduler import Pool, Ticket, pools
from libos.kernel.threads import threads

if TYPE_CHECKING:
    from libos.kernel.callers import Caller

DEADLINE_CHECK_SECONDS = 1.0  # how often a running call looks whether its deadline has moved

SCARCE = frozenset({"model", *limits.SANDBOX_SLOTS})


def _around(call: Call) -> Iterator[Call]:
    while call.around:
        call = call.around
        yield call


def _ticket(call: Call, pool: Pool) -> Ticket:
    run = call.run
    left = call.deadline / 1000 - run.journal.clock() if call.deadline else inf
    call.ticket = Ticket(pool, run.share, run.spec["settings"].get("priority", 0), left)
    return call.ticket


def _pool(call: Call, name: str, limit: int) -> Pool:
    """Each level of nesting has its own, so no call waits for a slot that its caller holds."""
    key = name, len([*_around(call)])
    return pools.get(key) or pools.setdefault(key, Pool(limit))


def takes_thread(call: Call, then: Callable[[], object]) -> bool:
    """Whether it may go on at once. If not, `then` is called when it may."""
    pool = _pool(call, "threads", limits.HOST_THREADS + 1)  # with the spare
    ticket = _ticket(call, pool)
    if pool.enter(ticket, then):
        return True
    call.queued = True
    if call.cancelled or call.run.stopped:
        pool.withdraw(ticket)
    return False


def enter(ticket: Ticket, may_wait: bool = True) -> "Future[None] | None":
    """What to wait for, unless it has a slot at once."""
    turn: Future[None] = Future()
    turn.set_running_or_notify_cancel()
    then = partial(turn.set_result, None) if may_wait else None
    return None if ticket.pool.enter(ticket, then) else turn


async def perform(call: Call, caller: "Caller") -> None:
    watch = _Watch(call) if call.deadline else None
    try:
        if pool := _scarce(call):
            await _take_slot(call, caller, _ticket(call, pool))
        await caller.perform(call)
    finally:
        if watch:
            watch.end()


def _scarce(call: Call) -> Pool | None:
    image = call.run.spec["image"]
    if call.op in limits.SANDBOX_SLOTS and not (image and image["command"]):  # which is the process
        return _pool(call, call.op, limits.SANDBOX_SLOTS[call.op])
    return call.pool()


async def _take_slot(call: Call, caller: "Caller", ticket: Ticket) -> None:
    # The calls that hold the slots may need the very loop that a blocking caller is holding up.
    call.hurried = not (caller.loop or asyncio._get_running_loop() is None)
    if turn := enter(ticket, not call.hurried):
        call.queued = True
        try:
            if not call.run.stopped:
                await caller.wait(turn)
        except BaseException:
            ticket.pool.leave(ticket)
            call.run.performing.discard(call)
            raise


@contextmanager
def lending(call: Call) -> Iterator[None]:
    """While a call is parked, those that it was made in give up their slots."""
    with ExitStack() as stack:
        for ticket in filter(None, (outer.ticket for outer in _around(call))):
            ticket.pool.lend(ticket)
            stack.callback(ticket.pool.recall, ticket)
        yield


def finish(call: Call) -> None:
    """A call that its deadline cut short has no outcome. It is judged again, and so refused."""
    if call.ticket:
        call.ticket.pool.leave(call.ticket)
    if call.expired:
        call.ending, call.escapes, call.cause = None, False, BudgetExceeded("The time is up.")


class _Watch:
    """Runs on libos's own loop, as the caller's may be blocked, or there may be none."""

    def __init__(self, call: Call) -> None:
        self._call, self._loop, self._over = call, threads.loop(), False
        self._timer: asyncio.TimerHandle | None = None
        self._loop.call_soon_threadsafe(self._arm)

    def end(self) -> None:
        self._over = True
        if self._timer:  # one that is being set just now finds that it is over
            self._loop.call_soon_threadsafe(self._timer.cancel)

    def _arm(self) -> None:
        left = self._call.deadline / 1000 - self._call.run.journal.clock()
        delay = min(left, DEADLINE_CHECK_SECONDS) if left > 0 else limits.TICK_SECONDS
        self._timer = None if self._over else self._loop.call_later(delay, self._check)

    def _check(self) -> None:
        with suppress(LibosError):
            if not (self._over or self._call.run.stopped):
                self._call.run.journal.read(self._expire)
                self._arm()

    def _expire(self, _: None) -> None:
        call, journal = self._call, self._call.run.journal
        call.deadline = journal.account(journal.state(call.run.pid)).deadline() or NEVER
        if journal.now < call.deadline or call not in call.run.performing:
            return
        if call.ticket and call.ticket.then:
            call.expired = True
            call.ticket.pool.withdraw(call.ticket)
        # An external call that has started goes on, and a blocking function can't be stopped.
        stoppable = call.task or type(call).abort is not Call.abort
        if call.started and call.ending is None and call.effect != EXTERNAL and stoppable:
            call.expired = True
            call.abort()
            if task := call.task:
                call.task = None
                with suppress(RuntimeError):  # its loop has closed
                    task.get_loop().call_soon_threadsafe(task.cancel)
