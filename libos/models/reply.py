"""What `await proc.model(...)` returns: a view of the recorded result."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is the text that the model wrote, which need not be valid JSON."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Reply:
    data: dict[str, Any]

    @property
    def message(self) -> dict[str, Any]:
        """Append this to the conversation unchanged: it holds what the provider wants back."""
        return dict(self.data["message"])

    @property
    def text(self) -> str:
        return self.data["message"].get("content") or ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in self.data["message"].get("tool_calls", ())
        ]

    @property
    def stop(self) -> str:
        """`end`, `tool_calls`, `length`, `refusal`, or the server's own word for another reason."""
        return str(self.data["stop"])

    @property
    def tokens(self) -> dict[str, int]:
        """The counts of `input` and `output` tokens."""
        return dict(self.data["tokens"])
