"""Runs a program until it ends, is stopped, or can only wait for a person."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from libos import limits
from libos.errors import Diverged, Stopped, StoreError
from libos.kernel import lifecycle
from libos.kernel.call import current
from libos.kernel.history import EXTERNAL
from libos.kernel.process import Process
from libos.kernel.run import Run

log = logging.getLogger("libos")
Program = Callable[[Process, str], Awaitable[Any]]


async def drive(process: Process, program: Program, wait: bool) -> tuple[bool, Any, Any]:
    """Whether the program ended by itself, and then its result or its error."""
    run, loop = process.run, asyncio.get_running_loop()
    stirred = asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(stirred.set)

    async def main() -> tuple[Any, BaseException | None]:
        current.set(None)
        try:
            return await program(process, run.spec["goal"]), None
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            log.debug("program failed", exc_info=error, extra={"pid": run.pid})
            return None, error

    run.notify, run.impatient = notify, None if wait else threading.get_ident()
    task = loop.create_task(main())
    task.add_done_callback(lambda _: stirred.set())
    try:
        while not (task.done() or run.stopped):
            await stirred.wait()
            stirred.clear()
            if not wait and await _stays_idle(run):
                break
        if task.cancelled():
            return True, None, RuntimeError("The program let a CancelledError escape.")
        if task.done():
            return True, *task.result()
        return False, None, None
    finally:
        if not task.done():
            # The gate closes first, so that nothing the program does while it unwinds is recorded.
            run.stop(Stopped(f"Process {run.pid} was suspended."))
            task.cancel()
            await asyncio.wait([task], timeout=limits.LATE_OUTCOME_SECONDS)


async def _stays_idle(run: Run) -> bool:
    """A program gets a moment to make the calls that it was about to."""
    moves = run.scope.moves
    if not run.idle():
        return False
    await asyncio.sleep(limits.TICK_SECONDS)
    return run.idle() and moves == run.scope.moves


async def run_to_end(process: Process, program: Program, wait: bool) -> None:
    run = process.run
    fields = said = None
    try:
        ended, result, error = await drive(process, program, wait)
        if isinstance(error, StoreError | KeyboardInterrupt):
            raise error
        if isinstance(run.stopped, Diverged) or (ended and not run.stopped):
            fields, said = lifecycle.ending(run, result, error)
    finally:
        try:
            run.stop(Stopped(f"Process {run.pid} has ended."))
            await late_outcomes(run)
        finally:
            lifecycle.release(run, fields, said)


def is_late(run: Run) -> bool:
    return any(call.effect == EXTERNAL or call.outlives for call in [*run.performing])


async def late_outcomes(run: Run) -> None:
    """An external call that is left behind becomes unknown, so it is worth a wait."""
    deadline = time.monotonic() + limits.LATE_OUTCOME_SECONDS
    for call in [*run.performing]:
        if call.effect != EXTERNAL:
            call.abort()
    while is_late(run) and time.monotonic() < deadline:
        await asyncio.sleep(limits.TICK_SECONDS / 4)
