"""Which server a model's name stands for, and the one call that asks it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from libos.errors import BadInput, ModelError
from libos.models.anthropic_format import AnthropicDraft
from libos.models.draft import Json, whole
from libos.models.openai_format import OpenAIDraft
from libos.models.server import Listener, Provider, Server

PROVIDERS = {
    "openai": Provider(
        sdk="openai",
        client="AsyncOpenAI",
        draft=OpenAIDraft,
        url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        official_hosts=(".openai.com", ".openai.azure.com"),
        settings={},
    ),
    "anthropic": Provider(
        sdk="anthropic",
        client="AsyncAnthropic",
        draft=AnthropicDraft,
        url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        official_hosts=(".anthropic.com",),
        settings={"open_telemetry": False},
    ),
}

# What is sent must be the action that the gate judged, and the answer one streamed reply.
RESERVED_OPTIONS = frozenset({"model", "messages", "system", "tools", "stream", "n"})


def check_name(model: str) -> None:
    provider, _, name = model.partition(":")
    if provider not in PROVIDERS or not name or name != name.strip():
        raise BadInput(
            f"{model!r} names no model: write openai:NAME or anthropic:NAME. "
            "Ollama, vLLM and llama.cpp are openai:NAME with OPENAI_BASE_URL set."
        )


class Providers:
    """The SDK clients of one event loop, each made when it is first needed."""

    def __init__(self) -> None:
        self._servers: dict[str, Server] = {}
        self._starting = asyncio.Lock()

    async def complete(
        self,
        model: str,
        messages: list[Json],
        tools: list[Json],
        options: Json,
        on_text: Callable[[str], None],
        listener: Listener | None = None,
    ) -> Json:
        """Ask for one reply, as `{"message", "stop", "tokens"}`. A failure is a ModelError."""
        check_name(model)
        provider, _, name = model.partition(":")
        if reserved := sorted(RESERVED_OPTIONS.intersection(options)):
            raise ModelError(f"A model call can't set {', '.join(reserved)} as an option.")
        server = await self._server(provider)
        try:
            draft = PROVIDERS[provider].draft(messages, tools)
            body = draft.request(name, options, server.official)
        except (AttributeError, LookupError, TypeError) as error:
            raise ModelError(
                f"The messages or tools are not in OpenAI's chat format: {error!r}"
            ) from None
        async with aclosing(server.stream(draft, body, listener or Listener())) as pieces:
            async for text in pieces:
                on_text(whole(text))
        return draft.result()

    async def _server(self, provider: str) -> Server:
        async with self._starting:
            if provider not in self._servers:
                # Importing an SDK takes long enough to stall every other process on this loop.
                self._servers[provider] = await asyncio.to_thread(Server, PROVIDERS[provider])
            return self._servers[provider]

    async def aclose(self) -> None:
        while self._servers:
            await self._servers.popitem()[1].aclose()
