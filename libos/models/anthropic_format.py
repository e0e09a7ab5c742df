"""Anthropic's messages, translated from and to OpenAI's chat format."""

import json
from typing import ClassVar

from libos.limits import REPLY_TOKENS
from libos.models.draft import Draft, Json, legal_name, past_arguments

INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicDraft(Draft):
    path = "/v1/messages"
    conversation = ("system", "messages")
    stops: ClassVar = {
        "end_turn": "end",
        "stop_sequence": "end",
        "tool_use": "tool_calls",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
    }

    def __init__(self, messages: list[Json], tools: list[Json]) -> None:
        super().__init__(messages, tools)
        self._blocks: dict[int, Json] = {}
        self._open: dict[int, Json] = {}
        self._counts: dict[str, int] = {}
        self._reason = ""

    def request(self, name: str, options: Json, official: bool) -> Json:
        system: list[Json] = []
        turns: list[Json] = []
        for message in self.messages:
            blocks = _blocks(message)
            role = "assistant" if message["role"] == "assistant" else "user"
            if message["role"] in ("system", "developer"):
                system += blocks
            elif turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        turns = [{**turn, "content": _short(turn["content"])} for turn in turns]
        body = {"max_tokens": REPLY_TOKENS, **options, "model": name, "messages": turns}
        if system:
            body["system"] = _short(system)
        if self.tools:
            body["tools"] = [_tool(tool) for tool in self.tools]
            if official:  # each turn of an agent resends all the turns before it
                body.setdefault("cache_control", {"type": "ephemeral"})
        return body

    def events(self, reply: Json) -> list[Json]:
        return [
            {"type": "message_start", "message": reply},
            *(
                {"type": "content_block_start", "index": index, "content_block": block}
                for index, block in enumerate(reply["content"])
            ),
            {"type": "message_delta", "delta": reply},
            {"type": "message_stop"},
        ]

    def feed(self, event: Json) -> str:
        match event["type"]:
            case "message_start":
                self._count(event["message"].get("usage") or {})
            case "content_block_start":
                return self._start(event["index"], event["content_block"])
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
            case "content_block_stop":
                self.actionable |= event["index"] in self._open
            case "message_delta":
                self._count(event.get("usage") or {})
                self._reason = event["delta"].get("stop_reason") or self._reason
            case "message_stop":
                self._finish()
        return ""

    def _count(self, usage: Json) -> None:
        self._counts |= {key: count for key, count in usage.items() if isinstance(count, int)}
        self.usage["input"] = sum(self._counts.get(key, 0) for key in INPUT_COUNTS)
        self.usage["output"] = self._counts.get("output_tokens", 0)
        self.usage["cache_read"] = self._counts.get("cache_read_input_tokens", 0)
        self.usage["cache_write"] = self._counts.get("cache_creation_input_tokens", 0)

    def _start(self, index: int, block: Json) -> str:
        self._blocks[index] = block
        if block["type"] == "tool_use":
            self._open[index] = self.open_call(str(block.get("id") or ""), str(block["name"]))
        return block.get("text") or ""

    def _extend(self, index: int, delta: Json) -> str:
        block = self._blocks[index]
        if delta["type"] == "input_json_delta":
            self.written += len(delta["partial_json"])
            if index in self._open:  # else the tool is one that the server runs
                self._open[index]["function"]["arguments"] += delta["partial_json"]
        for field in ("text", "thinking", "signature"):
            if field in delta:
                block[field] = (block.get(field) or "") + delta[field]
        self.written += len(delta.get("thinking", ""))
        return delta.get("text") or ""

    def _finish(self) -> None:
        self.stop = str(self._reason)
        for index, call in self._open.items():
            given = json.dumps(self._blocks[index].get("input") or {})
            call["function"]["arguments"] = call["function"]["arguments"] or given
        # Thinking must go back unchanged and in its place. The text and the calls are in the
        # message already, so a length stands for a run of text, and None for the next call.
        layout = [
            {"text": len(block.get("text") or ""), "tool_use": None}.get(block["type"], block)
            for block in self._blocks.values()
        ]
        if any(isinstance(entry, dict) for entry in layout):
            self.kept["anthropic_blocks"] = layout


def _tool(tool: Json) -> Json:
    schema = tool.get("parameters") or {"type": "object", "properties": {}}
    described = {"description": tool["description"]} if tool.get("description") else {}
    return {"name": tool["name"], **described, "input_schema": schema}


def _blocks(message: Json) -> list[Json]:
    content = message.get("content") or ""
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": legal_name(message["tool_call_id"])}
        return [{**result, "content": _short(parts)} if (parts := _parts(content)) else result]
    calls = (
        {
            "type": "tool_use",
            "id": legal_name(call["id"]),
            "name": legal_name(call["function"]["name"]),
            "input": past_arguments(call),
        }
        for call in message.get("tool_calls") or ()
    )
    blocks: list[Json] = []
    for entry in message.get("anthropic_blocks", ()):
        if isinstance(entry, int):
            blocks += _parts(content[:entry])
            content = content[entry:]
        elif block := entry or next(calls, None):
            blocks.append(block)
    return [*blocks, *_parts(content), *calls]


def _parts(content: str | list[Json]) -> list[Json]:
    """The API refuses a text block that is empty or all white space."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    return [
        _image(part["image_url"]["url"]) if part["type"] == "image_url" else part
        for part in content
        if part["type"] != "text" or part["text"].strip()
    ]


def _short(blocks: list[Json]) -> str | list[Json]:
    """Lone text goes as a string: under some chat templates llama.cpp silently drops blocks."""
    return blocks[0]["text"] if len(blocks) == 1 and set(blocks[0]) == {"type", "text"} else blocks


def _image(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
