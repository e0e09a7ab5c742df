"""OpenAI's chat completions, as OpenAI, Ollama, vLLM and llama.cpp speak them."""

import json
from typing import ClassVar

from libos.models.draft import Draft, Json, legal_name, past_arguments

REASONING_FIELDS = ("reasoning_content", "reasoning")


class OpenAIDraft(Draft):
    path = "/chat/completions"
    stops: ClassVar = {"stop": "end", "eos": "end", "eos_token": "end", "content_filter": "refusal"}

    def __init__(self, messages: list[Json], tools: list[Json]) -> None:
        super().__init__(messages, tools)
        self._open: dict[int | None, Json] = {}
        self._refused = False

    def request(self, name: str, options: Json, official: bool) -> Json:
        body = {
            "stream_options": {"include_usage": True},
            **options,
            "model": name,
            "messages": [_outgoing(message) for message in self.messages],
        }
        # OpenAI's reasoning models refuse the old name, which is the one that other servers share.
        if official and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if self.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        return body

    def events(self, reply: Json) -> list[Json]:
        choices = [{**each, "delta": each.get("message")} for each in reply.get("choices") or ()]
        return [{**reply, "choices": choices}]

    def feed(self, event: Json) -> str:
        if usage := event.get("usage"):
            self.usage["input"] = int(usage.get("prompt_tokens") or 0)
            self.usage["output"] = int(usage.get("completion_tokens") or 0)
            details = usage.get("prompt_tokens_details") or {}
            self.usage["cache_read"] = int(details.get("cached_tokens") or 0)
            self.usage["cache_write"] = int(details.get("cache_write_tokens") or 0)
        if not event.get("choices"):
            return ""
        choice = event["choices"][0]
        delta = choice.get("delta") or {}
        for field in REASONING_FIELDS:
            if thought := delta.get(field):
                self.kept[field] = self.kept.get(field, "") + thought
                self.written += len(thought)
        for piece in delta.get("tool_calls") or ():
            self._feed_call(piece)
        self._refused |= bool(delta.get("refusal"))
        if reason := choice.get("finish_reason"):
            self.stop = "refusal" if self._refused else str(reason)
        return (delta.get("content") or "") + (delta.get("refusal") or "")

    def _feed_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        id, name = str(piece.get("id") or ""), str(function.get("name") or "")
        call = self._open.get(piece.get("index"))
        if call is None or _begins_another(call, id, name):
            call = self._open[piece.get("index")] = self.open_call(id, name)
        call["id"] = call["id"] or id
        call["function"]["name"] = call["function"]["name"] or name
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        call["function"]["arguments"] += arguments
        self.written += len(arguments)
        if "extra_content" in piece:  # Gemini's signature of the reasoning behind the call
            call["extra_content"] = piece["extra_content"]


def _begins_another(call: Json, id: str, name: str) -> bool:
    """Some servers give every call the same index, or none; others repeat the name each time."""
    if not name:
        return False
    if id and call["id"] not in ("", id):
        return True
    if call["function"]["name"] not in ("", name):
        return True
    try:
        json.loads(call["function"]["arguments"])
    except ValueError:
        return False
    return not id


def _outgoing(message: Json) -> Json:
    if message["role"] != "assistant":
        return message
    message = {key: value for key, value in message.items() if key != "anthropic_blocks"}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            {
                **call,
                "function": {
                    "name": legal_name(call["function"]["name"]),
                    "arguments": call["function"]["arguments"] if past_arguments(call) else "{}",
                },
            }
            for call in calls
        ]
    return message
