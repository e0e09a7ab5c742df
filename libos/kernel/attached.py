"""A process whose program is the host's own code, between `attach` and the end of its block."""

import asyncio
import time
from collections.abc import Callable
from functools import cached_property
from types import TracebackType
from typing import Self

from libos import limits
from libos.errors import Deferred, Diverged, Stopped, StoreError
from libos.kernel import failures, lifecycle
from libos.kernel.history import EXTERNAL
from libos.kernel.process import Process
from libos.kernel.run import Run
from libos.kernel.runner import is_late, late_outcomes
from libos.memory.private import wait_for_cleaner

TURN_SECONDS = limits.TICK_SECONDS / 4


class Attached(Process):
    def __init__(self, claim: Callable[[], Run | None], session: bool) -> None:
        """`claim` gives None while a session has another owner."""
        self._claim, self._session = claim, session
        self._released = False
        self._try_claim()

    def _try_claim(self) -> bool:
        if "run" not in vars(self) and (run := self._claim()):
            self.run = run
        return "run" in vars(self)

    @cached_property
    def run(self) -> Run:  # type: ignore[override]
        while not self._try_claim():
            time.sleep(TURN_SECONDS)
        return self.run

    def __enter__(self) -> Self:
        self.run.check()
        return self

    async def __aenter__(self) -> Self:
        while not self._try_claim():
            await asyncio.sleep(TURN_SECONDS)
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        self._leave(error, finish=not self._session)

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            await late_outcomes(self.run)
        finally:
            self._leave(error, finish=not self._session, patient=False)

    def add_goal(self, text: str) -> None:
        """Put the user's next message on record, for the rules that trust their words."""
        run, goal = self.run, lifecycle.check_goal(text)
        run.journal.write(lambda _: lifecycle.add_goal(run.journal, run.state(), goal))

    def close(self) -> None:
        """End the process, a session too. What it still waits for is withdrawn."""
        if self._released and self._session:
            del self.run
            self._released = False
        self._leave(None, finish=True, closing=True)

    def detach(self) -> None:
        """Let go, and leave the process to be taken up again."""
        if "run" in vars(self):
            self._leave(None, finish=False)

    def _leave(
        self, error: BaseException | None, finish: bool, patient: bool = True, closing: bool = False
    ) -> None:
        if self._released:
            return
        run, self._released = self.run, True
        fields = said = None
        try:
            deadline = time.monotonic() + limits.LATE_OUTCOME_SECONDS
            for call in [*run.performing]:
                if call.effect != EXTERNAL:
                    call.abort()
            while patient and not asyncio._get_running_loop() and is_late(run):
                if time.monotonic() > deadline:
                    break
                time.sleep(TURN_SECONDS)
            interrupted = error is not None and (
                failures.among(error, Deferred | Stopped | StoreError)
                or not isinstance(error, Exception)
            )
            if isinstance(run.stopped, Diverged) or (finish and not interrupted):
                fields, said = lifecycle.ending(run, None, error)
                if fields["as"] == "done" and not closing and run.journal.read(_unfinished, run):
                    fields = said = None
        finally:
            lifecycle.release(run, fields, said)
            wait_for_cleaner()
        if error is None and fields and said and fields["as"] == "paused":
            raise Diverged(said["error"])


def _unfinished(run: Run) -> bool:
    """A call that was deferred and never made again keeps the process open for its answer."""
    state = run.journal.state(run.pid)
    return any(
        step.order is None and step.number not in run.claimed for step in state.open.values()
    )
