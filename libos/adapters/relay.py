"""Makes an exchange, and gives the SDK the response that is on record or a stream as it arrives.

A stream is read to its end whether or not the caller keeps up, so one that is left lying holds
neither a slot nor a share of the budget.
"""

import asyncio
import contextvars
import queue
import sys
import threading
import types
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from libos import limits
from libos.adapters.exchange import Exchange
from libos.adapters.wire import Answer
from libos.errors import ModelError
from libos.kernel.call import Call
from libos.kernel.callers import BLOCKING, Blocking, Caller, finish, on_loop
from libos.kernel.flow import make
from libos.kernel.threads import threads

_tasks: set["asyncio.Task[None]"] = set()


@types.coroutine
def _pause() -> Any:
    yield


class _Aside(Blocking):
    """Pauses once the call is admitted, so that another thread can do the rest."""

    paused = False

    async def perform(self, call: Call) -> None:
        if not self.paused:
            self.paused = True
            await _pause()
        await super().perform(call)


class Relay:
    """Also the body of its response. `then` is told of the call's end before the SDK is."""

    def __init__(self, call: Exchange, then: Callable[[Exchange], None]) -> None:
        self._call, self._then, self._request = call, then, call.asked.request
        self._http = sys.modules[type(self._request).__module__.partition(".")[0]]
        self._queue: Any = asyncio.Queue() if call.is_async else queue.SimpleQueue()
        self._done: Any = asyncio.Event() if call.is_async else threading.Event()
        self._error: BaseException | None = None
        self._live = False
        self._given = 0
        self._began = datetime.now(UTC)

    async def _make(self, caller: Caller) -> None:
        try:
            try:
                await make(self._call, caller)
            finally:
                self._then(self._call)
        except BaseException as error:
            self._error = error
            if isinstance(error, ModelError):
                self._request.extensions["libos.error"] = error
        self._done.set()
        self._queue.put_nowait(None)

    def send(self) -> Any:
        if not self._call.asked.streams:
            finish(self._make(BLOCKING))
            return self._response(None)
        self._call.passes = self._queue.put_nowait
        work, context = self._make(_Aside()), contextvars.copy_context()
        try:
            context.run(work.send, None)
        except StopIteration:
            return self._response(None)
        threads.submit(partial(context.run, finish, work))
        try:
            return self._response(self._queue.get())
        except BaseException:
            self.close()
            raise

    async def send_async(self) -> Any:
        work: Coroutine[Any, Any, None] = self._make(on_loop(self._call.run.journal))
        if not self._call.asked.streams:
            await work
            return self._response(None)
        self._call.passes = self._queue.put_nowait
        _tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(_tasks.discard)
        try:
            return self._response(await self._queue.get())
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise

    def _notes(self) -> dict[str, Any]:
        """Raises what kept the call from a response: a refusal, a divergence, a cancellation."""
        notes = self._call.outcome and self._call.outcome[2]
        if self._error and not (notes and isinstance(self._error, ModelError)):
            raise self._error
        if not notes:
            raise ModelError(f"Step {self._call.number} was not recorded from an SDK's request.")
        return dict(notes)

    def _raise(self, name: str | None) -> None:
        """As the HTTP client did, so that the SDK retries what it would have."""
        if self._error and name == "ModelError":
            raise self._error
        if not name:
            return
        kind: Any = getattr(self._http, name, RuntimeError)
        if issubclass(kind, self._http.RequestError):
            raise kind(str(self._error), request=self._request) from self._error
        raise self._call.original or RuntimeError(str(self._error)) from self._error

    def _response(self, answer: Answer | None) -> Any:
        self._live = answer is not None
        head = vars(answer) if answer else self._notes()
        if not head.get("streams"):
            self._raise(head["raised"])
        headers = dict(head["headers"])
        if not self._call.started and head["status"] >= 400:  # a recorded wait is over
            headers["retry-after-ms"] = "1"
        body = _body_type(self._http, self._call.is_async)(self)
        response = self._http.Response(head["status"], headers=headers, stream=body)
        response.request, response.elapsed = self._request, datetime.now(UTC) - self._began
        return response

    def _rest(self) -> Iterator[bytes]:
        notes = self._notes()
        yield zlib.decompress(notes["body"])[self._given :]
        self._raise(notes["raised"])

    def read(self) -> Iterator[bytes]:
        while self._live and (event := self._queue.get()):
            self._given += len(event)
            yield event
        yield from self._rest()

    async def read_async(self) -> AsyncIterator[bytes]:
        while self._live and (event := await self._queue.get()):
            self._given += len(event)
            yield event
        for rest in self._rest():
            yield rest

    def close(self) -> None:
        if not self._done.is_set():
            self._call.abort()
            self._done.wait(limits.STREAM_CLOSE_SECONDS)

    async def close_async(self) -> None:
        if not self._done.is_set():
            self._call.abort()
            await self._done.wait()


@cache
def _body_type(http: Any, is_async: bool) -> Any:
    class Body(http.AsyncByteStream if is_async else http.SyncByteStream):  # type: ignore[misc]
        def __init__(self, relay: Relay) -> None:
            self._relay, self.close, self.aclose = relay, relay.close, relay.close_async

        def __iter__(self) -> Iterator[bytes]:
            return self._relay.read()

        def __aiter__(self) -> AsyncIterator[bytes]:
            return self._relay.read_async()

    return Body
