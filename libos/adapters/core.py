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

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, closing, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal, cast

from libos import limits
from libos.adapters import threads
from libos.adapters.attempts import failure
from libos.adapters.ledger import Ledger
from libos.adapters.recording import recorder_for
from libos.adapters.sandbox import OPS, sandbox_tools
from libos.adapters.turns import Turn, active, digest
from libos.documents import unknown
from libos.errors import BadInput, Deferred, Denied, Stopped, ToolError
from libos.kernel import index, lifecycle, policies, settings
from libos.kernel.attached import TURN_SECONDS, Attached
from libos.kernel.kernel import Kernel
from libos.kernel.process import Process
from libos.kernel.runner import late_outcomes
from libos.policy.policy import Policy
from libos.tools.results import explain

__all__ = [
    "REFUSED",
    "Sessions",
    "Turn",
    "active",
    "conversation",
    "explain",
    "failure",
    "sandbox_tools",
    "ungateable",
    "within",
]


Context = Mapping[str, Any]
REFUSED = (Denied, ToolError)
"""What a model is told, as a tool error. The run goes on."""

_named: ContextVar[tuple[str, Context | None] | None] = ContextVar("libos.named", default=None)
_given: ContextVar[Ledger | None] = ContextVar("libos.given", default=None)
_OPTIONS = {"name", "context", "on_defer", "grants", "budget", "workspace", "tools", "watch"}
_OPTIONS |= {*settings.KEYS, *settings.Settings.__annotations__}
_streams: dict[object, Ledger | None] = {}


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


def given() -> Process | tuple[str, Context | None] | None:
    """What the blocks around here say, for an adapter whose runs are no `Hold`."""
    return ledger.proc if (ledger := _given.get()) else _named.get()


def ungateable(what: str, why: str = "the model's provider runs it") -> BadInput:
    return BadInput(f"libos can't gate {what}: {why}. Remove it, or use a function tool instead.")


def _kernel_for(policy: policies.Source) -> Kernel:
    """A server may govern a new agent for each request, and must not open the store for each."""
    if not isinstance(policy, Policy | str | os.PathLike | None):
        raise BadInput(
            f"The policy is a path, a libos.Policy or a libos.Kernel, not {policy!r:.80}."
        )
    kernel = Kernel(policy)
    source: Any = (policy.digest, policy.path) if isinstance(policy, Policy) else kernel._policy
    return _slot(kernel.place, source).setdefault("kernel", kernel)


@lru_cache(maxsize=32)
def _slot(*_: object) -> dict[str, Kernel]:
    """For each of the stores and policies that were used last."""
    return {}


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
        self.kernel = policy if isinstance(policy, Kernel) else _kernel_for(policy)
        if ":" in name:
            raise BadInput(f"A session is named NAME:ID, so the name {name!r} can't have a colon.")
        if not callable(context):
            lifecycle.check_context(context)
        for option in options.keys() - _OPTIONS:
            raise BadInput(unknown("option", option, sorted(_OPTIONS)))
        threads.install()
        self._name, self._context, self._given = name, context, options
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
        return Hold(self, conversation, context, goal, after, resumed)

    def _check_inside(self, outer: "Sessions") -> None:
        """A sub-agent is judged as its caller is, so terms of its own would be passed over."""
        theirs = outer._terms()
        for name, value in self._terms().items():
            if value and value != theirs[name]:
                raise BadInput(
                    f"This agent runs inside another, whose {name} it must share. Give both the "
                    "same, or leave it out here."
                )

    def _terms(self) -> dict[str, Any]:
        policy = self.kernel._policy
        terms = {name: self._given.get(name) for name in ("grants", "budget", "workspace")}
        return terms | {"policy": getattr(policy, "digest", policy)}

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
        sessions: Sessions,
        id: object,
        context: Context | None,
        goal: str,
        after: Any,
        resumed: bool | str,
    ) -> None:
        self._sessions, self._id, self._facts = sessions, id, context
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
        proc = self._sessions._attach(self._id, self._facts)
        deadline = time.monotonic() + limits.TURN_WAIT_SECONDS
        while not proc._try_claim():
            if time.monotonic() > deadline:
                raise BadInput(
                    f"Conversation {self._id} is still in another turn. Try again later."
                )
            yield TURN_SECONDS
        self._proc = proc

    def _begin(self) -> Turn:
        if self._outer:
            if outer := self._outer.sessions:
                self._sessions._check_inside(outer)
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
