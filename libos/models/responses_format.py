"""OpenAI's Responses API. libos reads the replies of others, and makes no such request itself."""

from typing import ClassVar

from libos.models.draft import Draft, Json

_ENDS = ("response.completed", "response.incomplete")


class ResponsesDraft(Draft):
    path = "/responses"
    conversation = ("instructions", "input")
    stops: ClassVar = {"max_output_tokens": "length", "content_filter": "refusal"}

    def events(self, reply: Json) -> list[Json]:
        events: list[Json] = []
        for item in reply["output"]:
            parts = item["content"] if item["type"] == "message" else ()
            events += [
                {"type": "response.output_text.delta", "delta": part.get("text", "")}
                for part in parts
            ]
            events.append({"type": "response.output_item.done", "item": item})
        return [*events, {"type": _ENDS[0], "response": reply}]

    def feed(self, event: Json) -> str:
        kind, item = event["type"], event.get("item", {})
        if kind == "response.output_text.delta":
            return str(event["delta"])
        if kind.endswith(".delta"):
            self.written += len(event["delta"])
        if kind == "response.function_call_arguments.done":
            self.actionable = True
        if kind == "response.output_item.done" and "call_id" in item:
            self.actionable = True
            call = self.open_call(item["call_id"], item.get("name") or item["type"])
            call["function"]["arguments"] = str(item.get("arguments") or item.get("input") or "")
        if kind in _ENDS:
            self.stop = (event["response"].get("incomplete_details") or {}).get("reason") or "end"
        if usage := event.get("response", {}).get("usage"):
            details = usage.get("input_tokens_details") or {}
            self.usage["input"] = int(usage["input_tokens"])
            self.usage["output"] = int(usage["output_tokens"])
            self.usage["cache_read"] = int(details.get("cached_tokens") or 0)
            self.usage["cache_write"] = int(details.get("cache_write_tokens") or 0)
        return ""
