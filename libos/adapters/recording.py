"""The requests of the OpenAI and Anthropic SDKs as `model` calls of a process."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from libos.adapters import sdks
from libos.adapters.exchange import Exchange
from libos.adapters.relay import Relay
from libos.adapters.repeats import Repeats
from libos.adapters.threads import followed
from libos.adapters.wire import Asked
from libos.errors import BadInput
from libos.kernel import lifecycle
from libos.kernel.call import current
from libos.kernel.process import Process
from libos.kernel.run import Run
from libos.models.providers import PROVIDERS

if TYPE_CHECKING:
    import httpx2

__all__ = ["async_http_client", "http_client", "recording"]

_PLAIN_NAME = re.compile(r"[\w.:/@+-]+")  # any other could be a pattern, and so grant more
recorders: ContextVar["Recorder | None"] = followed("libos.recording")


@contextmanager
def recording(proc: Process) -> Iterator[None]:
    """Within this, whatever the SDKs send passes the process's gate.

    In a session the outermost block is one turn. Unless it ends without an error and with no call
    waiting for a person, its requests get the same replies when the turn is repeated.
    """
    outer = recorders.get()
    with recorder_for(proc) as recorder:
        recorders.set(recorder)
        try:
            yield
        finally:
            recorders.set(outer)  # a generator may end in another context, where a reset would fail


@contextmanager
def recorder_for(proc: Process) -> Iterator["Recorder"]:
    """As `recording`, for a caller that puts it in `recorders` itself."""
    sdks.install(route)
    outer = recorders.get()
    if outer and outer.bounded and outer.proc.run is proc.run:
        yield outer
        return
    recorder, finished = Recorder(proc, bounded=True), False
    try:
        with keyless(proc.run.replaying):
            yield recorder
        finished = True
    except Exception as error:
        sdks.blame(error)
        raise
    finally:
        recorder.end(finished)


def http_client(proc: Process, **options: Any) -> "httpx2.Client":
    """For an SDK's `http_client=`: its requests pass the gate, from whichever thread."""
    return _client("Client", proc, options)  # type: ignore[no-any-return]


def async_http_client(proc: Process, **options: Any) -> "httpx2.AsyncClient":
    return _client("AsyncClient", proc, options)  # type: ignore[no-any-return]


def _client(kind: str, proc: Process, options: dict[str, Any]) -> Any:
    import httpx2

    sdks.install(route)
    client = getattr(httpx2, kind)(**{"follow_redirects": True, **options})
    client.libos = Recorder(proc, bounded=False)
    return client


@contextmanager
def keyless(wanted: bool = True) -> Iterator[None]:
    """The SDKs refuse to start without a key, though a replay sends none."""
    names = (provider.key_variables[0] for provider in PROVIDERS.values())
    missing = [name for name in names if wanted and name not in os.environ]
    os.environ.update(dict.fromkeys(missing, "no-key"))
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


def route(provider: str, sdk: Any, is_async: bool) -> sdks.Send | None:
    recorder, own = recorders.get(), getattr(vars(sdk).get("_client"), "libos", None)
    if isinstance(own, Recorder) and not (recorder and recorder.proc.run is own.proc.run):
        recorder = own
    inside = current.get()
    if recorder is None or (inside and inside.op == "model"):  # `proc.model` is recorded already
        return None
    if "X509" in type(vars(sdk).get("_workload_identity_auth")).__name__:
        raise BadInput(
            "A client with an X.509 workload identity sends past its HTTP client, so libos can't "
            "gate it. Give it a key or a token."
        )
    return partial(recorder.send_async if is_async else recorder.send, provider, sdk.base_url)


class Recorder:
    """Unless it is `bounded` by a block, a turn ends with a reply that asks for no tool."""

    def __init__(self, proc: Process, bounded: bool) -> None:
        self.proc, self.bounded = proc, bounded
        self._turn: Repeats | None = None
        self._granted: set[str] = set()

    def send(
        self, provider: str, base: Any, client: Any, request: Any, stream: bool = False, **how: Any
    ) -> Any:
        request.read()
        with sdks.carrying():
            send = partial(client.send, stream=True, **how)
            response = self._relay(provider, base, request, send, is_async=False).send()
            if not stream:
                response.read()
        return response

    async def send_async(
        self, provider: str, base: Any, client: Any, request: Any, stream: bool = False, **how: Any
    ) -> Any:
        await request.aread()
        with sdks.carrying():
            send = partial(client.send, stream=True, **how)
            response = await self._relay(provider, base, request, send, is_async=True).send_async()
            if not stream:
                await response.aread()
        return response

    def _relay(self, provider: str, base: Any, request: Any, send: Any, is_async: bool) -> Relay:
        run = self.proc.run
        run.check()
        call = Exchange(run, Asked(provider, base, request, run.secrets.scrub), send, is_async)
        call.around = self.proc._within
        if call.target not in self._granted:
            _grant(run, call.target)
            self._granted.add(call.target)
        # What a tool asks is found again by way of that tool's step.
        if run.spec["session"] and not (current.get() or call.around):
            if self._turn is None or self._turn.run is not run:
                self._turn = Repeats(run)
            self._turn.name(call)
        return Relay(call, self._ended)

    def _ended(self, call: Exchange) -> None:
        kind, value, _ = call.outcome or ("", {}, None)
        if self._turn and call.key:
            if kind is not None:
                self._turn.failed(call)
            if not self.bounded and (kind is not None or "tool_calls" not in value["message"]):
                self.end(finished=kind is None)

    def end(self, finished: bool) -> None:
        self.bounded = False  # a task that was started in the block may outlive it
        if self._turn:
            self._turn.end(finished)


def _grant(run: Run, model: str) -> None:
    """Where grants were left out, a model is granted as a guarded function is, once."""
    spec = {"op": "model", "target": model}

    def job(_: None) -> None:
        state = run.state()
        if not (state.restrictions or any(each.spec == spec for each in state.grants.values())):
            lifecycle.grant(run.journal, state, [spec], {}, "recording")

    open_ended = run.spec["grants_left_out"] and run.ceiling is None and not run.replaying
    if open_ended and _PLAIN_NAME.fullmatch(model):
        run.journal.write(job)
