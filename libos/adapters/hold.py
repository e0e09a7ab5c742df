"""A session that is held for one turn, and the blocks that say which session that is."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager
from contextvars import ContextVar, Token
from typing import Any, cast

from libos.adapters.arguments import digest
from libos.adapters.ledger import Ledger
from libos.adapters.recording import recorder_for, recorders
from libos.adapters.sessions import Context, Sessions
from libos.adapters.threads import followed, started_with
from libos.adapters.turns import Turn, _active, active
from libos.errors import Deferred
from libos.kernel.attached import Attached
from libos.kernel.call import current
from libos.kernel.process import Process
from libos.kernel.runner import late_outcomes

# A thread may go on to run other conversations, whose own names this would override.
_named: ContextVar[tuple[str, Context | None] | None] = followed("libos.named", to_threads=False)
_given: ContextVar[Ledger | None] = followed("libos.given")
_streams: dict[object, Ledger | None] = {}


@contextmanager
def conversation(id: str, context: Context | None = None) -> Iterator[None]:
    """Runs that start in this block belong to that conversation, whatever the framework says."""
    tokens: list[Token[Any]] = [_named.set((id, context))]
    if (turn := active()) and _is_apart(str(id), turn):
        tokens += _active.set(None), recorders.set(None), current.set(None)
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


def _is_apart(id: str, turn: Turn) -> bool:
    """Whether this is a job that has outlived the turn, or a thread that now serves another."""
    inherited = started_with.get({}).get(_active) is turn
    return bool(turn.proc.run.stopped) or (inherited and id != turn.conversation)


@contextmanager
def within(proc: Process) -> Iterator[None]:
    """Runs that start in this block use that process, such as a replay's, and attach to none."""
    token = _given.set(Ledger(proc))
    try:
        yield
    finally:
        _given.reset(token)


def given() -> Process | tuple[str, Context | None] | None:
    """What the blocks around here say, for an adapter whose runs are no `Hold`."""
    return ledger.proc if (ledger := _given.get()) else _named.get()


class Hold:
    """A session for the length of a turn. Another worker's turn in it waits until then."""

    turn: Turn

    def __init__(
        self,
        sessions: Sessions,
        id: object,
        context: Context | None,
        goal: str,
        after: Any,
        resumed: bool | str,
    ) -> None:
        self._sessions, (self._id, self._facts) = sessions, _named.get() or (id, context)
        self._goal, self._resumed = goal, resumed
        self._name = None if resumed and not goal and after is None else digest(goal, after)
        self._outer, self._ledger = active(), _given.get()
        self._proc: Attached | None = None
        self._recording = ExitStack()

    def _reader(self) -> object:
        task = asyncio._get_running_loop() and asyncio.current_task()
        return self._sessions, self._id, task or threading.get_ident(), os.getpid()

    def _waits(self) -> Iterator[float]:
        """The pauses between attempts to get the session."""
        self._ledger = self._ledger or _streams.get(self._reader())
        if self._outer or self._ledger:
            return
        proc = self._sessions.attach(self._id, self._facts)
        yield from self._sessions.waits(proc, self._id)
        self._proc = proc

    def _begin(self) -> Turn:
        if self._outer:
            if outer := self._outer.sessions:
                self._sessions.check_inside(outer)
            self.turn = self._outer.inner(bool(self._resumed))
            return self.turn
        try:
            self._ledger = ledger = self._ledger or Ledger(cast(Attached, self._proc))
            self.turn = Turn.begin(ledger, self._name, self._resumed)
            if not self._resumed:
                self.turn.add_goal(self._goal)
            self.turn.recorder = self._recording.enter_context(recorder_for(ledger.proc))
            self.turn.sessions = self._sessions
        except BaseException:
            if self._proc:
                self._proc.detach()
            raise
        return self.turn

    def open(self) -> Turn:
        """For a run that is no block. Its steps go inside `turn.running()`, and `close` ends it."""
        for seconds in self._waits():
            time.sleep(seconds)
        return self._begin()

    async def aopen(self) -> Turn:
        for seconds in self._waits():
            await asyncio.sleep(seconds)
        return self._begin()

    @contextmanager
    def _read(self) -> Iterator[None]:
        """A stream's reader that starts a turn, to resume a pause, must not wait for itself."""
        reader = self._reader()
        if mine := self._id is not None and self._proc:
            _streams[reader] = self._ledger
        try:
            yield
        finally:
            if mine:
                del _streams[reader]

    def close(self, failed: bool = False) -> None:
        finished = not (failed or self._outer or self.turn.paused)
        unfinished = None if finished else Deferred("The turn is not over.")
        try:
            self._recording.__exit__(type(unfinished) if unfinished else None, unfinished, None)
            if finished:
                self.turn.finish()
        finally:
            if self._proc:
                self._proc.close() if finished and self._id is None else self._proc.detach()

    async def aclose(self, failed: bool = False) -> None:
        try:
            if self._proc:
                await late_outcomes(self._proc.run)
        finally:
            self.close(failed)

    def __enter__(self) -> Turn:
        self._running = self.open().running()
        return self._running.__enter__()

    async def __aenter__(self) -> Turn:
        self._running = (await self.aopen()).running()
        return self._running.__enter__()

    def __exit__(self, kind: object, *_: object) -> None:
        self._running.__exit__(None, None, None)
        self.close(failed=kind is not None)

    async def __aexit__(self, kind: object, *_: object) -> None:
        self._running.__exit__(None, None, None)
        await self.aclose(failed=kind is not None)

    def stream(self, steps: Any) -> Iterator[Any]:
        """A run that is a generator. The code that reads it is no part of the turn."""
        running, failed = self.open().running(), True
        try:
            with self._read(), closing(steps):
                while True:
                    with running:
                        step = next(steps, self)
                    if step is self:
                        break
                    yield step
            failed = False
        finally:
            self.close(failed)

    async def astream(self, steps: Any) -> AsyncIterator[Any]:
        running, failed = (await self.aopen()).running(), True
        try:
            async with aclosing(steps):
                with self._read():
                    while True:
                        with running:
                            step = await anext(steps, self)
                        if step is self:
                            break
                        yield step
            failed = False
        finally:
            await self.aclose(failed)
