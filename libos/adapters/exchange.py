"""One HTTP request of a model's SDK as a `model` call. Its outcome's notes hold the response."""

import asyncio
import contextvars
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from math import inf
from typing import Any

from libos import limits
from libos.adapters.wire import Answer, Asked
from libos.audit.records import Leaf
from libos.audit.values import freeze, map_text
from libos.capabilities.ledger import Account
from libos.errors import ModelError
from libos.kernel import failures
from libos.kernel.call import UNWINDING
from libos.kernel.callers import finish
from libos.kernel.history import EXTERNAL, NEVER, READ
from libos.kernel.judge import Ruling
from libos.kernel.primitives.model import ModelCall
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.kernel.threads import threads
from libos.models.server import OVERLOADED, delay

_UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")


class Exchange(ModelCall):
    """`send` is the HTTP client's own. `passes` is given a stream's Answer, and then its events."""

    passes: Callable[[Answer | bytes], None] | None = None
    original: Exception | None = None  # that the HTTP client raised, unless this is a replay
    _before = NEVER  # how many steps there were when the program got its stream

    def __init__(self, run: Run, asked: Asked, send: Callable[..., Any], is_async: bool) -> None:
        super().__init__(run, asked.target, asked.messages, asked.tools, asked.options)
        self.asked, self._send, self.is_async = asked, send, is_async
        self.effect, self.outlives = READ if asked.reads else EXTERNAL, asked.streams
        self._meter.shortest = asked.shortest_cap
        self._meter.replies = max(int(asked.options.get("n") or 1), 1)
        self._reply = asked.draft()
        self._answer: Answer | None = None
        self._raised: str | None = None  # the name of the HTTP client's error
        self._over: Future[BaseException | None] = Future()
        self._over.set_running_or_notify_cancel()
        self._lock = threading.Lock()

    def server(self) -> str:
        return self.asked.server

    def afford(self, account: Account) -> Ruling | None:
        if self.asked.counted:
            return super().afford(account)
        if self.asked.free or all(account.left(name, False) == inf for name in ("tokens", "usd")):
            return None
        reason = (
            f"libos can't count what `{self.asked.options['endpoint']}` costs, so it can't run "
            "under a `tokens` or `usd` budget. Use a `calls` budget, or a process of its own."
        )
        return Ruling("deny", [], reason, "budget")

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        packed = super().pack(state, leaf, notes)
        if not self.asked.counted:
            leaf |= {"holds": {}, "floor": {}}
        if self.asked.streams:
            leaf["streams"], self._steps = 1, state.steps
        return packed

    def conclude(self, state: State, recorded: bool) -> None:
        """A call made in mid-stream may have come of the stream, which a replay must give first."""
        again = self.step.first != self.step.call
        if self.asked.streams and len(state.steps) > (self.number if again else self._before):
            self.extras["early"] = 1

    def perform(self) -> Any:
        if self._answer:  # some of it has been passed on
            raise ModelError("The reply was cut short by the `time` budget.")
        if self.is_async:
            return self._awaiting()
        self._meter.look_up()
        if self.passes:  # nothing interrupts a read, so that needs a thread which can be left
            threads.submit(partial(contextvars.copy_context().run, finish, self._pump()))
        else:
            finish(self._pump())
        if error := self._over.result():
            raise error
        return None

    async def _awaiting(self) -> None:
        await self._meter.load_price()
        pump = asyncio.create_task(self._pump())
        try:
            if error := await asyncio.wrap_future(self._over):
                raise error
        finally:
            pump.cancel()

    def abort(self) -> None:
        self._close(ModelError("The reply was abandoned before its end.", retryable=True))

    def _close(self, error: BaseException | None) -> None:
        with self._lock:
            if not self._over.done():
                self._over.set_result(error)

    async def _pump(self) -> None:
        try:
            while (answer := await self._fetch()).status == 400:
                if not self._meter.shortens(answer.body.decode(errors="replace")):
                    break
            self._close(None)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._close(error)

    async def _fetch(self) -> Answer:
        asked, draft = self.asked, self.asked.draft()
        request = asked.outgoing(self._meter.cap(asked.cap_name))
        self._reply, self._answer, self._sent = draft, None, time.monotonic()
        self._draft = draft if asked.counted else None
        response = await self._send(request) if self.is_async else self._send(request)
        try:
            answer = self._answer = Answer(asked, response, draft)
            if answer.status >= 300:
                self.refused(answer.status in OVERLOADED, delay(answer.headers))
            if answer.streams and self.passes:
                self._before = len(self._steps)
                self.passes(answer)
            if self.is_async:
                async for piece in response.aiter_bytes():
                    self._take(answer, piece)
            else:
                for piece in response.iter_bytes():
                    self._take(answer, piece)
            self._take(answer, None)
        finally:
            await response.aclose() if self.is_async else response.close()
        return answer

    def _take(self, answer: Answer, piece: bytes | None) -> None:
        with self._lock:
            if self._over.done():
                raise ModelError("Nobody waits for the reply.")
            silent = not self._reply.written
            if piece is None:
                return answer.end()
            events = answer.take(piece)
        if silent and answer.streams and self._reply.written:
            self.answering()
        for event, text in events:
            if text:
                self._on_text(text)
            if self.passes:
                self.passes(event)

    def succeed(self, value: Any) -> None:
        answer, draft = self._answer, self._reply
        if answer and answer.status >= 300:
            said = answer.body[: limits.MODEL_ERROR_CHARS].decode(errors="replace")
            return self._failed(f"The model server answered {answer.status}: {said}")
        unfinished = self.asked.counted and not (draft.stop or draft.calls)
        if answer and answer.streams and (answer.error or unfinished):
            problem = str(answer.error or "it ended without a finish marker")
            return self._failed(f"The reply broke off: {problem[: limits.MODEL_ERROR_CHARS]}")
        self.end(None, freeze(map_text(draft.result(), self.asked.scrub)), self._notes())
        self.extras.update(self.abandoned())

    def fail(self, error: BaseException) -> None:
        if isinstance(error, UNWINDING) or not isinstance(error, Exception):
            return super().fail(error)
        if isinstance(error, ModelError):
            self._raised = "ReadError" if error.retryable else "ModelError"
            return self._failed(str(error))
        if self._answer and self._answer.streams and self._reply.stop:
            return self.succeed(None)  # after the finish marker only counts can be lost
        self.original = error
        self._raised = "ReadError" if isinstance(error, OSError) else type(error).__name__
        self._draft = None if self._raised in _UNSENT else self._draft
        return self._failed(f"The request to the model broke off. {failures.summary(error)}")

    def _failed(self, message: str) -> None:
        message = self.asked.scrub(failures.printable(message).encode()).decode()
        self.extras.update(self.abandoned())
        kind, fields = failures.encode(
            ModelError(message, tokens=self.extras["charges"].get("tokens", 0))
        )
        self.end(kind, freeze(fields), self._notes())

    def _notes(self) -> Leaf:
        notes: Leaf = {"raised": self._raised}
        if answer := self._answer:
            notes |= {"status": answer.status, "headers": answer.headers}
            notes |= {"streams": answer.streams, "body": zlib.compress(answer.body)}
        return notes

    def present(self, value: Any, notes: Any) -> Any:
        return value
