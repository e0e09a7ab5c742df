"""A reply as it streams in, and what the wire formats have in common. No I/O."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import orjson

Json = dict[str, Any]

BYTES_PER_TOKEN = 4  # for a server that counts nothing
IMAGE_TOKENS = 1600
FRAME_BYTES = 12  # that a chat template puts around a message


class Draft(ABC):
    """One request and the reply so far. A subclass knows a wire format."""

    path: ClassVar[str]
    conversation: ClassVar[tuple[str, ...]] = ("messages",)  # the fields of a request that hold it
    stops: ClassVar[dict[str, str]]

    def __init__(self, messages: list[Json], tools: list[Json]) -> None:
        self.messages = messages
        self.tools = [tool.get("function", tool) for tool in tools]
        self.text: list[str] = []
        self.calls: list[Json] = []
        self.kept: Json = {}  # what the provider wants back on the next turn
        self.stop = ""  # stays empty until the finish marker
        self.usage: dict[str, int] = {}
        self.written = 0  # characters of text, reasoning and arguments
        self.actionable = False  # a tool call is complete, though the reply may not be

    def request(self, name: str, options: Json, official: bool) -> Json:
        """The body to post. `official` tells the maker's own API from a compatible server."""
        raise NotImplementedError

    @abstractmethod
    def events(self, reply: Json) -> list[Json]:
        """A reply that came whole, as a stream."""

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take one event of the stream, and return the text that it adds."""

    def add(self, event: Json) -> str:
        """`feed`, keeping the text."""
        if text := self.feed(event):
            self.text.append(text)
            self.written += len(text)
        return text

    def tokens(self) -> dict[str, int]:
        """The server's counts where it gave them, else estimates."""
        read = self.usage.get("input") or estimate([self.messages, self.tools])
        # A count that came before the finish marker leaves out whatever followed it.
        wrote = self.usage.get("output") if self.stop else None
        return {"input": max(read, 0), "output": max(wrote or self.written // BYTES_PER_TOKEN, 1)}

    def cached(self) -> dict[str, int]:
        """How many of the input tokens were read from the server's cache, or written to it."""
        counts, left = {}, self.tokens()["input"]
        for kind in ("cache_read", "cache_write"):
            if (count := min(self.usage.get(kind, 0), left)) > 0:
                counts[kind], left = count, left - count
        return counts

    def result(self) -> Json:
        message: Json = {"role": "assistant", "content": whole("".join(self.text)), **self.kept}
        stop = self.stops.get(self.stop, self.stop)
        if self.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = self._named_calls()
        if stop in ("end", "tool_calls"):  # servers mix these two up
            stop = "tool_calls" if self.calls else "end"
        return {"message": message, "stop": stop, "tokens": self.tokens()}

    def _named_calls(self) -> list[Json]:
        """Results find their calls by id, and some servers give none, or one id to all."""
        seen = {""}
        for position, call in enumerate(self.calls):
            if call["id"] in seen:
                call["id"] = f"call_{len(self.messages)}_{position}"
            seen.add(call["id"])
            call["function"]["arguments"] = whole(call["function"]["arguments"]) or "{}"
        return self.calls

    def open_call(self, id: str, name: str) -> Json:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        self.calls.append(call)
        return call


def estimate(value: Any) -> int:
    """The tokens that messages and tools make, roughly. An image is not billed by its bytes."""
    return _size(value) // BYTES_PER_TOKEN


def _size(value: Any) -> int:
    if isinstance(value, dict):
        if value.get("type") in ("image_url", "image", "input_image"):
            return IMAGE_TOKENS * BYTES_PER_TOKEN
        return FRAME_BYTES + sum(len(str(key)) + _size(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    text = str(value)
    return BYTES_PER_TOKEN + len(text if text.isascii() else text.encode(errors="replace"))


def whole(text: str) -> str:
    """Join surrogate pairs that came in two events. A lone half could not be recorded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def legal_name(name: str) -> str:
    """Both APIs refuse a whole conversation over one odd name, even one that the model made up."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


def past_arguments(call: Json) -> Json:
    """The arguments of an earlier call. Servers parse them, so broken ones go back as none."""
    try:
        arguments = orjson.loads(call["function"]["arguments"])
    except orjson.JSONDecodeError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
