"""Where libos steps into the OpenAI and Anthropic SDKs: each request, and the client that sends it.

Neither SDK is imported here. One that is imported later is patched then.
"""

import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from libos.errors import LibosError

Send = Callable[..., Any]
Route = Callable[[str, Any, bool], Send | None]
"""From a provider, its SDK's client and whether that is async: what sends in its stead, if any."""

_send: ContextVar[tuple[Any, Send] | None] = ContextVar("libos.send", default=None)
_waiting = {"openai._base_client", "anthropic._base_client"}
_lock = threading.Lock()
routes: list[Route] = []  # the one in use, once there is one


class _Refusal(BaseException):
    """Carries an error of libos past the SDK, which would retry it as a failed connection."""


@contextmanager
def carrying() -> Iterator[None]:
    try:
        yield
    except LibosError as error:
        raise _Refusal(error) from None


def blame(error: BaseException) -> None:
    """Make the step that failed the cause of the SDK's error, so that a resume asks again."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for each in chain:
        request = vars(each).get("request")
        if (
            failure := getattr(request, "extensions", {}).get("libos.error")
        ) and failure not in chain:
            failure.__context__, each.__cause__ = None, each.__cause__ or failure
            return


class _Diverted:
    """An HTTP client but for its `send`."""

    def __init__(self, client: Any, send: Send) -> None:
        self._real, self.send = client, functools.partial(send, client)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Client:
    """Stands for the attribute in which an SDK keeps its HTTP client."""

    def __get__(self, sdk: Any, owner: type) -> Any:
        if sdk is None or "_client" not in vars(sdk):
            raise AttributeError("_client")
        client, diverted = vars(sdk)["_client"], _send.get()
        return _Diverted(client, diverted[1]) if diverted and diverted[0] is sdk else client

    def __set__(self, sdk: Any, client: Any) -> None:
        vars(sdk)["_client"] = client

    def __delete__(self, sdk: Any) -> None:
        del vars(sdk)["_client"]


@contextmanager
def _diverting(sdk: Any, send: Send) -> Iterator[None]:
    outside, refusal = _send.set((sdk, send)), None
    try:
        yield
    except _Refusal as carrier:
        refusal = carrier.args[0]
    except Exception as error:
        blame(error)
        raise
    finally:
        _send.reset(outside)
    if refusal:
        raise refusal


def _patch(module: ModuleType) -> None:
    provider = module.__name__.partition(".")[0]
    blocking, awaiting = module.SyncAPIClient.request, module.AsyncAPIClient.request

    @functools.wraps(blocking)
    def request(sdk: Any, *args: Any, **kwargs: Any) -> Any:
        if not (send := routes[0](provider, sdk, False)):
            return blocking(sdk, *args, **kwargs)
        with _diverting(sdk, send):
            return blocking(sdk, *args, **kwargs)

    @functools.wraps(awaiting)
    async def request_async(sdk: Any, *args: Any, **kwargs: Any) -> Any:
        if not (send := routes[0](provider, sdk, True)):
            return await awaiting(sdk, *args, **kwargs)
        with _diverting(sdk, send):
            return await awaiting(sdk, *args, **kwargs)

    module.SyncAPIClient._client = module.AsyncAPIClient._client = _Client()
    module.SyncAPIClient.request, module.AsyncAPIClient.request = request, request_async


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        _waiting.remove(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _waiting.add(name)
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:
                _patch(module)

        spec.loader.exec_module = load_and_patch
        return spec  # type: ignore[no-any-return]


def install(route: Route) -> None:
    with _lock:
        if not routes:
            routes.append(route)
            loaded = _waiting & sys.modules.keys()
            sys.meta_path.insert(0, _Finder())
            for name in loaded:
                _patch(importlib.import_module(name))
