"""What every adapter shares: a conversation is a session, which is held for one turn at a time.

    sessions = Sessions(policy)
    with sessions.turn(conversation_id, goal=message, after=len(history)) as turn:  # or async with
        ...  # run the framework. In its tool hook, where `active()` also gives the turn:
        try:
            result = turn.call_sync(name, args, run_the_tool, id=call_id, at=step, declared=tool)
        except REFUSED as error:
            ...  # give the model `explain(error)` as a tool error
        except Deferred as deferred:
            ...  # the framework's own pause, or let it end the run

Any other error is the tool's own, as it raised it, or libos's, and then the tool has not run.
"""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, closing, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, Literal

from libos.adapters.recording import recording
from libos.adapters.sandbox import OPS, sandbox_tools
from libos.adapters.turns import Ledger, Turn, active, digest
from libos.errors import BadInput, Deferred, Denied, Stopped, ToolError
from libos.kernel import index, policies
from libos.kernel.attached import Attached
from libos.kernel.kernel import Kernel
from libos.kernel.process import Process
from libos.kernel.runner import late_outcomes
from libos.tools.results import explain

__all__ = [
    "REFUSED",
    "Sessions",
    "Turn",
    "active",
    "conversation",
    "explain",
    "sandbox_tools",
    "ungateable",
    "within",
]

Context = Mapping[str, Any]
REFUSED = (Denied, ToolError)
"""What a model is told, as a tool error. The run goes on."""

_named: ContextVar[tuple[str, Context | None] | None] = ContextVar("libos.named", default=None)
_given: ContextVar[Ledger | None] = ContextVar("libos.given", default=None)


@contextmanager
def conversation(id: str, context: Context | None = None) -> Iterator[None]:
    """Runs that start in this block belong to that conversation, whatever the framework says."""
    token = _named.set((id, context))
    try:
        yield
    finally:
        _named.reset(token)


@contextmanager
def within(proc: Process) -> Iterator[None]:
    """Runs that start in this block use that process, such as a replay's, and attach to none."""
    token = _given.set(Ledger(proc))
    try:
        yield
    finally:
        _given.reset(token)


def ungateable(what: str, why: str = "the model's provider runs it") -> BadInput:
    return BadInput(f"libos can't gate {what}: {why}. Remove it, or use a function tool instead.")


class Sessions:
    """`context` may be a function of the conversation's id. `options` are those of `attach`."""

    def __init__(
        self,
        policy: policies.Source | Kernel = None,
        *,
        name: str = "chat",
        context: Context | Callable[[str], Context] | None = None,
        on_defer: Literal["raise", "wait"] = "raise",
        **options: Any,
    ) -> None:
        self.kernel = policy if isinstance(policy, Kernel) else Kernel(policy)
        self._name, self._context = name, context
        ops = ("tool", "model", *(OPS if options.get("workspace") else ["code"]))
        self._options = {"grants": [{"op": op} for op in ops], "on_defer": on_defer, **options}

    def turn(
        self,
        conversation: object = None,
        *,
        goal: str = "",
        after: Any = None,
        resumed: bool | str = False,
        context: Context | None = None,
    ) -> "Hold":
        """One run of the agent. Inside another, it is a sub-agent's, and joins that one's session.

        `goal` is the user's new message, and nothing else. With `after`, which is plain data such
        as the length of the history before it, it names the turn. A turn that never finished is
        taken up again, and what it did is not done twice. `resumed` says that the framework goes
        on in mid-turn: that of this `goal` and `after`, with neither the latest, or that whose
        `prefix` it is.
        """
        conversation, context = _named.get() or (conversation, context)
        name = None if resumed and not goal and after is None else digest(goal, after)
        return Hold(lambda: self._attach(conversation, context), goal, name, resumed, conversation)

    def _attach(self, conversation: object, context: Context | None) -> Attached:
        id = os.urandom(8).hex() if conversation is None else str(conversation)
        name, journal = f"{self._name}:{id}", self.kernel._journal()
        last = journal.read(lambda _: index.listed(journal.store, "name = ?", name))[-1:]
        if last and last[0].state == "killed":  # a new session would have a new budget and no keys
            raise Stopped(f"Conversation {id} was killed, as process {last[0].pid}. Start another.")
        shared = self._context(id) if callable(self._context) else self._context
        context = {**(shared or {}), **(context or {})}
        return self.kernel.attach(name, session=True, context=context, **self._options)


class Hold:
    """A session for the length of a turn. Another worker's turn in it waits until then."""

    turn: Turn

    def __init__(
        self,
        attach: Callable[[], Attached],
        goal: str,
        name: str | None,
        resumed: bool | str,
        id: object,
    ) -> None:
        self._attach, self._goal, self._name, self._resumed = attach, goal, name, resumed
        self._single = id is None  # nobody could continue it
        self._outer, self._ledger = active(), _given.get()
        self._proc: Attached | None = None
        self._recording, self._context = ExitStack(), copy_context()

    def _claim(self) -> Attached | None:
        if not (self._outer or self._ledger):
            self._proc = self._attach()
        return self._proc

    def _begin(self) -> Turn:
        if self._outer:
            self.turn = self._outer.inner(bool(self._resumed))
            return self.turn
        try:
            ledger = Ledger(self._proc) if self._proc else self._ledger
            if ledger is None:
                raise BadInput("A turn needs a process.")
            self.turn = ledger.turn(self._name, self._resumed)
            if not self._resumed:
                self.turn.add_goal(self._goal)
            # A run may be a generator, so the block is entered aside, and lent to each step.
            before = dict(self._context)
            self._context.run(self._recording.enter_context, recording(ledger.proc))
            entered = self._context.items()
            self.turn.variables = {
                it: now for it, now in entered if before.get(it, self) is not now
            }
        except BaseException:
            if self._proc:
                self._proc.detach()
            raise
        return self.turn

    def open(self) -> Turn:
        """For a run that is no block. Its steps go inside `turn.running()`, and `close` ends it."""
        if proc := self._claim():
            proc.__enter__()
        return self._begin()

    async def aopen(self) -> Turn:
        if proc := self._claim():
            await proc.__aenter__()
        return self._begin()

    def close(self, failed: bool = False) -> None:
        finished = not (failed or self._outer or self.turn.paused)
        unfinished = None if finished else Deferred("The turn is not over.")
        try:
            self._context.run(
                self._recording.__exit__, type(unfinished) if unfinished else None, unfinished, None
            )
            if finished:
                self.turn.finish()
        finally:
            if self._proc:
                self._proc.close() if finished and self._single else self._proc.detach()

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
        turn, failed = self.open(), True
        try:
            with closing(steps):
                while True:
                    with turn.running():
                        step = next(steps, self)
                    if step is self:
                        break
                    yield step
            failed = False
        finally:
            self.close(failed)

    async def astream(self, steps: Any) -> AsyncIterator[Any]:
        turn, failed = await self.aopen(), True
        try:
            async with aclosing(steps):
                while True:
                    with turn.running():
                        step = await anext(steps, self)
                    if step is self:
                        break
                    yield step
            failed = False
        finally:
            await self.aclose(failed)
