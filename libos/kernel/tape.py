"""Feeds a program the results that it had before. Resume, replay and fork all run on this.

A call meets its step by what it asks, never by when it arrives. Results are handed over in the
order in which they were first seen, and nothing goes live until all of them have been.
"""

import threading
from asyncio import CancelledError
from bisect import bisect, insort
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from libos import limits
from libos.audit.pages import Ahead
from libos.audit.values import thaw
from libos.errors import Deferred, Diverged
from libos.kernel import matching
from libos.kernel.call import Call
from libos.kernel.history import NEVER, Step
from libos.kernel.recorded import Recorded, describe, identity_of
from libos.kernel.state import State, inherited

if TYPE_CHECKING:
    from libos.kernel.callers import Caller

POLL_SECONDS = 0.05
ADMIT_TICKS = 2  # turns of the event loop that a live call takes at least
BREATH = 64  # results after which the event loop gets a turn, even with nothing ready to run


class Tape:
    """Made inside a job, from the steps of one scope. `ordered` is off for a host tool's calls."""

    pause: Callable[[Step], None] | None = None
    """Is shown each step before the program is. It may block: no patience runs out meanwhile."""
    _paused = 0

    def __init__(self, state: State, steps: list[Step], ordered: bool = True) -> None:
        self._state, self._ordered = state, ordered
        self._lock = threading.Lock()
        self._in_line = deque(steps)  # for as long as the calls come in the order of their steps
        self._unmet: dict[bytes, deque[Step]] = {}  # from then on
        self._requests = Ahead(state.records, (step.call for step in steps))
        self._outcomes = Ahead(state.records, (step.outcome for step in steps if step.outcome))
        due = [step for step in steps if ordered and step.order and not step.loose]
        self._due = deque(sorted(due, key=_order))
        self._pending = {step.number for step in due}
        self._alone = _alone(steps)
        self._turns: dict[int, Future[None]] = {}  # of the calls that have met a due step
        self._moves = 0  # due steps met and passed
        self._seen = steps[0].first if steps else 0  # the latest record that it has handed over
        self._holds: list[int] | None = None  # where each resume and pause ended
        self._held: dict[Call, Step | None] = {}  # the calls that wait for its end
        self._began = steps[0].time - steps[0].patience if steps else 0
        self._end = _turn(now=not due)

    @property
    def played(self) -> bool:
        return not self._pending

    @property
    def position(self) -> int:
        """Of the next result that is due, in the log."""
        with self._lock:
            return (self._due[0].order or NEVER) if self._due else NEVER

    async def play(self, call: Call, caller: "Caller") -> bool:
        """True if the call now has its recorded outcome, False if it may go live."""
        if not (self._in_line or self._unmet or self._pending or self._held or call.run.replaying):
            return False
        step = self._meet(call)
        try:
            return await self._play(call, step, caller)
        except CancelledError:
            if step and self._is_a_later_calls(call, step):
                self._put_back(call, step)
            elif step:
                self._pass(step)
            raise

    async def _play(self, call: Call, step: Step | None, caller: "Caller") -> bool:
        journal = call.run.journal
        due, entered = step is not None and step.number in self._pending, self._moves
        if step is None and call.key is not None:
            step = journal.read(lambda _: matching.keyed_step(call, self._state))
        if step and step.loose and step.raises and not step.outcome:
            if call.run.replaying:
                raise Deferred(f"Step {step.number} waits for a person.")
            return False  # it raised Deferred, so the results that are due came after it
        if step and step.streams and not (due or step.outcome or call.run.replaying):
            return False  # the results that are due may have come of what it had streamed
        if step is None or not (due or step.outcome):
            return await self._wait_for_end(call, step, caller)
        if due and (turn := self._turns[step.number]) is not _NOW:
            await self._wait(call, turn, caller)
        if self.pause:
            self._show(call, step)
        if due and step.cancelled:  # the program will do that again
            await self._wait(call, _turn(now=False), caller)
        if getattr(caller.loop, "_ready", True) or not step.number % BREATH:
            await caller.idle(ADMIT_TICKS)
        while due and (later := self._overtaken(step)):
            await self._wait(call, later, caller)
        # Calls that commit at once never overlap on record, though the program made them so.
        if step.number not in self._alone or self._moves != entered or len(self._turns) > 1:
            await caller.idle(limits.SETTLE_TICKS)
        outcomes, at = self._outcomes, step.outcome or -1
        leaf, data = outcomes.page.get(at) or journal.read(outcomes.read, at)
        value, notes = thaw(data)
        call.number, call.outcome = step.number, (leaf.get("error"), value, notes)
        self._seen = max(self._seen, at)
        self._pass(step)
        return True

    def _is_a_later_calls(self, call: Call, step: Step) -> bool:
        """A call that was cancelled while a resume or a pause held it back has no record.

        So it meets the step of the next call that asks the same, which came after that hold.
        """
        if step.cancelled or call.run.stopped or step.first <= self._seen:
            return False
        if self._holds is None:
            journal = call.run.journal
            records = journal.read(partial(inherited, journal.log, journal.chain), call.run.pid)
            self._holds = [at for at, leaf in records if leaf["kind"] in ("own", "unpause")]
        return bisect(self._holds, self._seen) < bisect(self._holds, step.first)

    def _put_back(self, call: Call, step: Step) -> None:
        run, identity = call.run, call.identity()
        with self._state.records.store.lock:
            run.journal.read(self._index)
            steps = [step, *self._unmet.get(identity, ())]
            self._unmet[identity] = deque(sorted(steps, key=lambda it: it.number))
            if run.claimed.get(step.number) is call:
                del run.claimed[step.number]
            call.number = 0
        with self._lock:
            self._turns.pop(step.number, None)

    def _show(self, call: Call, step: Step) -> None:
        with self._lock:
            self._paused += 1
        try:
            if self.pause:
                self.pause(step)
        finally:
            with self._lock:
                self._paused -= 1
        call.run.check()

    def _find(self, call: Call) -> Step | None:
        """The earliest step that asked the same, and that no other call has met."""
        if self._in_line:
            if self._asks_the_same(call, self._in_line[0]):
                return self._in_line.popleft()
            call.run.journal.read(self._index)
        steps = self._unmet.get(identity := call.identity())
        if steps and len(steps) == 1:
            del self._unmet[identity]
        return steps.popleft() if steps else None

    def _asks_the_same(self, call: Call, step: Step) -> bool:
        """The very bytes spare the making of two digests."""
        requests, read = self._requests, call.run.journal.read
        _, data = requests.page.get(step.call) or read(requests.read, step.call)
        if step.op == call.op and data.startswith(call.frozen, 1):
            notes = thaw(data[1 + len(call.frozen) :])
            return bool(notes["target"] == call.target and notes.get("key") == call.key)
        return read(self._identity, step) == call.identity()

    def _identity(self, step: Step) -> bytes:
        leaf, data = self._requests.read(step.call)
        return identity_of(self._state, step, (leaf, thaw(data)))

    def _index(self, _: None) -> None:
        while self._in_line:
            identity = self._in_line[0].identity or self._identity(self._in_line[0])
            self._unmet.setdefault(identity, deque()).append(self._in_line.popleft())

    def _meet(self, call: Call) -> Step | None:
        with self._state.records.store.lock:
            step = self._find(call)
        if step is None:
            return None
        with self._lock:
            if self._ordered and step.loose and step.outcome and not (step.raises or step.lent):
                self._make_due(step)
            if step.number in self._pending:
                self._moves += 1
                self._turns[step.number] = _NOW if step is self._due[0] else _turn(now=False)
            elif step.outcome is None:
                call.number = step.number
                call.run.claimed.setdefault(step.number, call)
            return step

    def _make_due(self, step: Step) -> None:
        """The program need not ask for a loose result. Once it has, that takes its turn."""
        if step.number not in self._pending:
            insort(self._due, step, key=_order)
            self._pending.add(step.number)
            self._end = _turn(now=False) if self._end.done() else self._end

    def _overtaken(self, step: Step) -> "Future[None] | None":
        """A new turn, if an earlier result has become due since it got its own."""
        with self._lock:
            if step is self._due[0]:
                return None
            turn = self._turns[step.number] = _turn(now=False)
            return turn

    def _pass(self, step: Step) -> None:
        with self._lock:
            if self._turns.pop(step.number, None) is None:
                return
            self._pending.remove(step.number)
            self._moves += 1
            while self._due and self._due[0].number not in self._pending:
                self._due.popleft()
            following = self._turns.get(self._due[0].number) if self._due else self._end
            if following and not following.done():
                following.set_result(None)

    async def _wait_for_end(self, call: Call, step: Step | None, caller: "Caller") -> bool:
        late = self.played and not call.run.replaying
        if late and not (self._held and caller.loop):
            return False
        self._held[call] = step
        try:
            if not late:
                await self._wait(call, self._end, caller)
                await caller.idle(limits.SETTLE_TICKS)
            if call.run.replaying:
                if step and self.pause:
                    self._show(call, step)
                await self._wait(call, _turn(now=False), caller)
            # Equal calls meet their steps in the order in which they came, so they get them so.
            while late and [*self._held][0] is not call:  # noqa: RUF015 (other threads change it)
                await caller.idle(1)
        finally:
            del self._held[call]
        return False

    @property
    def _strangers(self) -> list[Call]:
        return [call for call, step in [*self._held.items()] if step is None]

    async def _wait(self, call: Call, turn: "Future[None]", caller: "Caller") -> None:
        """The program has diverged if it takes far longer over its next call than it once did."""
        stuck_at, waited = None, 0.0
        while not (turn.done() or await caller.wait(turn, POLL_SECONDS)):
            call.run.check()
            with self._lock:
                head = self._due[0] if self._due else None
                moving = self._paused or (
                    head and head.number in self._turns and not head.cancelled
                )
            waited = waited + POLL_SECONDS if head is stuck_at and not moving else 0.0
            stuck_at = head
            if waited > self._patience(head):
                call.run.stop(self._divergence(call, head))
                call.run.check()

    def _patience(self, head: Step | None) -> float:
        """One branch of a program can have been at work on its next call since the very start.

        That much is allowed for unless a call that is not on record shows that it went astray.
        """
        if head is None:
            return limits.STUCK_SECONDS
        before = max(head.patience, 0) / 1000
        if head.cancelled:
            return limits.STUCK_SECONDS + before
        if not self._strangers:
            before = max(head.time - self._began, 0) / 1000
        return limits.STUCK_SECONDS + min(2 * before, limits.DIVERGENCE_SECONDS)

    def _divergence(self, waiting: Call, head: Step | None) -> Diverged:
        call = next(iter(self._strangers), waiting)
        now = describe(call.op, call.target, call.args)
        if head is None:
            return Diverged(f"The record has no more calls, but the program asked for:\n  {now}")
        if head.number in self._turns:
            now = "the same call, without cancelling it as it did then"
        return call.run.journal.read(lambda _: self._at(head, now))

    def leftover(self) -> Diverged | None:
        """For a program that has ended: the first recorded call that it never made."""
        for step in self._due:
            if step.number in self._pending and step.number not in self._turns:
                return self._at(step, "nothing: the program ended")
        return None

    def _at(self, step: Step, now: str) -> Diverged:
        was = Recorded(self._state, step)
        error = Diverged(
            f"The program diverged from its record at step {step.number}.\n"
            f"  recorded: {describe(was.op, was.target, was.args)}\n"
            f"  now:      {now}\n"
            "Restore the program, or fork before that step. A program has to take time, "
            "randomness and files from its process."
        )
        error.step = step.number
        return error


def _order(step: Step) -> int:
    return step.order or 0


def _turn(now: bool) -> "Future[None]":
    turn: Future[None] = Future()
    turn.set_running_or_notify_cancel()
    if now:
        turn.set_result(None)
    return turn


_NOW = _turn(now=True)


def _alone(steps: list[Step]) -> set[int]:
    """The steps that overlapped no other, whose results need no spacing."""
    alone, busy_until = set(), 0.0
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        end = step.order or float("inf")
        if busy_until < step.first and (following is None or end < following.first):
            alone.add(step.number)
        busy_until = max(busy_until, end)
    return alone
