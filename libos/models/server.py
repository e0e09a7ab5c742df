"""One provider's server, reached through its SDK, and what to say when that fails."""

import importlib
import inspect
import os
import re
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import unquote

from libos import limits
from libos.errors import ModelError
from libos.models.draft import Draft, Json

TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)
OVERLOADED = (429, 503, 529)


class Listener:
    """Hears of every request for one reply, those that the SDK repeats by itself too."""

    async def sending(self, draft: Draft) -> None:
        """The request waits until this returns."""

    def refused(self, overloaded: bool, retry_after: float) -> None:
        """The server answered with an error, and so bills nothing."""

    def answering(self) -> None:
        """The first token has come."""


_exchange: ContextVar[tuple[Listener, Draft]] = ContextVar("libos.exchange")


async def _on_request(request: Any) -> None:
    listener, draft = _exchange.get()
    await listener.sending(draft)


async def _on_response(response: Any) -> None:
    if response.status_code >= 400:
        _exchange.get()[0].refused(response.status_code in OVERLOADED, delay(response.headers))


def delay(headers: Any) -> float:
    from email.utils import parsedate_to_datetime

    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return float(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0


class Provider(NamedTuple):
    sdk: str
    client: str
    draft: type[Draft]
    url_variable: str
    key_variables: tuple[str, ...]
    official_hosts: tuple[str, ...]
    settings: Json


class Server:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        keys = [key for name in provider.key_variables if (key := os.environ.get(name))]
        if not keys and not os.environ.get(provider.url_variable):
            raise ModelError(
                f"No key for {provider.sdk} models: set {provider.key_variables[0]}, "
                f"or set {provider.url_variable} to a server that needs none."
            )
        self._sdk = importlib.import_module(provider.sdk)
        # Without some key the SDKs refuse to start, or look for a login on disk to send instead.
        keyless = {} if keys else {"api_key": "no-key"}
        client = getattr(self._sdk, provider.client)
        known = inspect.signature(client).parameters  # an SDK without telemetry has no such setting
        settings = {name: value for name, value in provider.settings.items() if name in known}
        try:
            self._client = client(
                max_retries=limits.MODEL_RETRIES,
                timeout=self._sdk.Timeout(
                    limits.MODEL_SECONDS, connect=limits.MODEL_CONNECT_SECONDS
                ),
                http_client=self._sdk.DefaultAsyncHttpxClient(
                    event_hooks={"request": [_on_request], "response": [_on_response]}
                ),
                **settings,
                **keyless,
            )
        except Exception as error:  # its text may quote a password in the URL
            raise ModelError(
                f"The {provider.sdk} client can't start ({type(error).__name__}): "
                f"check {provider.url_variable} and any proxy variables."
            ) from None
        url = self._client.base_url
        if url.scheme not in ("http", "https") or not url.host:
            raise ModelError(f"{provider.url_variable} must start with http:// or https://.")
        self.official = f".{url.host}".endswith(provider.official_hosts)
        self._url = f"{url.scheme}://{url.netloc.decode()}{url.path}".rstrip("/")
        self._secrets = [*keys, url.password or url.username, unquote(url.query.decode())]

    async def stream(
        self, draft: Draft, body: Json, listener: Listener
    ) -> AsyncGenerator[str, None]:
        """Feed the reply to `draft`, and yield its text as it arrives."""
        _exchange.set((listener, draft))
        try:
            # The typed methods would walk every message on each turn, and build a model per event.
            events = await self._client.post(
                draft.path,
                body={**body, "stream": True},
                cast_to=object,
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
        except Exception as error:
            raise ModelError(self._refusal(error, body["model"])) from None
        try:
            async with events:
                if "json" in events.response.headers.get("content-type", ""):
                    raise ValueError("it answered with JSON instead of a stream of events")
                async for event in events:
                    silent, text = not draft.written, draft.add(event)
                    if silent and draft.written:
                        listener.answering()
                    if text:
                        yield text
                    if draft.written > limits.VALUE_BYTES:
                        raise ValueError("the reply is too long to record")
            problem = "it ended without a finish marker"
        except Exception as error:
            problem = self._detail(error)
        if not draft.stop:  # after the finish marker only counts can be lost
            raise ModelError(
                f"The reply from {self._url} broke off: {problem}",
                retryable=not TOO_LONG.search(problem),
                partial=draft.result()["message"]["content"] or "",
                tokens=sum(draft.tokens().values()),
            )

    def _refusal(self, error: Exception, name: str) -> str:
        variable, detail = self._provider.url_variable, self._detail(error)
        server = f"The model server at {self._url}"
        if isinstance(error, self._sdk.APIConnectionError):
            return f"{server} doesn't answer ({detail}). Start it, or correct {variable}."
        if not isinstance(error, self._sdk.APIStatusError):
            return f"The request to {self._url} can't be sent: {detail}"
        status = error.status_code
        if status == 401:  # servers quote part of the key here, which redaction would miss
            return f"{server} refused the key (401). Check {self._provider.key_variables[0]}."
        if status == 404:
            return f"{server} has no model {name!r} (404: {detail}). Check the name and {variable}."
        if status == 413 or (status != 429 and TOO_LONG.search(detail)):
            return f"The conversation is too long for the context of {name!r} ({status}: {detail})."
        later = " Try again later." if status == 429 or status >= 500 else ""
        return f"{server} answered {status} ({detail}).{later}"

    def _detail(self, error: Exception) -> str:
        """The server's or the network's own words, on one line and without credentials."""
        said: Any = getattr(error, "body", None) or error.__cause__ or error
        for key in ("error", "message"):
            said = said.get(key, said) if isinstance(said, dict) else said
        text = str(said) or type(said).__name__
        for secret in self._secrets:
            for word in secret.split():  # a key pasted with a line break is quoted with `\n`
                text = text.replace(word, "***") if len(word) > 3 else text
        printable = "".join(c if c.isprintable() else " " for c in text[: limits.MODEL_ERROR_CHARS])
        return " ".join(printable.split())

    async def aclose(self) -> None:
        await self._client.close()
