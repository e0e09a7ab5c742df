"""Runs a program until it ends or is stopped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from libos import limits
from libos.audit.records import Leaf
from libos.errors import Diverged, Stopped, StoreError
from libos.kernel import failures, lifecycle
from libos.kernel.call import current
from libos.kernel.history import EXTERNAL
from libos.kernel.process import Process, Restart
from libos.kernel.run import Run

log = logging.getLogger("libos")
Program = Callable[[Process, str], Awaitable[Any]]


async def drive(process: Process, program: Program) -> tuple[bool, Any, Any]:
    """Whether the program ended by itself, and then its result or its error."""
    run, loop = process.run, asyncio.get_running_loop()
    stirred = asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(stirred.set)

    async def main() -> tuple[Any, BaseException | None]:
        current.set(None)
        while True:
            try:
                return await program(process, run.goal), None
            except (asyncio.CancelledError, GeneratorExit):
                raise
            except BaseException as error:
                if failures.among(error, Restart):
                    continue
                log.debug("program failed", exc_info=error, extra={"pid": run.pid})
                return None, error

    run.notify = notify
    task = loop.create_task(main())
    task.add_done_callback(lambda _: stirred.set())
    try:
        if not run.stopped:
            await stirred.wait()
        if task.cancelled():
            return True, None, RuntimeError("The program let a CancelledError escape.")
        if task.done():
            return True, *task.result()
        return False, None, None
    finally:
        run.notify = lambda: None
        if not task.done():
            # The gate closes first, so that nothing the program does while it unwinds is recorded.
            run.stop(Stopped(f"Process {run.pid} was suspended."))
            task.cancel()
            await asyncio.wait([task], timeout=limits.LATE_OUTCOME_SECONDS)


async def run_to_end(process: Process, program: Program, end: list[Leaf]) -> None:
    """If the program ends, `end` gets the leaf's fields and the payload for its release."""
    run = process.run
    try:
        ended, result, error = await drive(process, program)
        if interruption := failures.among(error, StoreError | KeyboardInterrupt):
            raise interruption
        if isinstance(run.stopped, StoreError):
            raise run.stopped
        if isinstance(run.stopped, Diverged) or (ended and not run.stopped):
            end += lifecycle.ending(run, result, error)
    finally:
        run.stop(Stopped(f"Process {run.pid} has ended."))
        await late_outcomes(run)


def is_late(run: Run) -> bool:
    return any(call.effect == EXTERNAL or call.outlives for call in [*run.performing])


async def late_outcomes(run: Run) -> None:
    """An external call that is left behind becomes unknown, so it is worth a wait."""
    deadline = time.monotonic() + limits.LATE_OUTCOME_SECONDS
    for call in [*run.performing]:
        if call.effect != EXTERNAL:
            call.abort()
    while is_late(run):
        # A command that was stopped has only its changes left to store, however many they are.
        if time.monotonic() > deadline and not any(call.outlives for call in [*run.performing]):
            break
        await asyncio.sleep(limits.TICK_SECONDS / 4)
