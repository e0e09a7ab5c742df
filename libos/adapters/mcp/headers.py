"""The HTTP headers that repeat parts of a stateless request, for those who route by them."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from libos.adapters.mcp.wire import MISMATCH, VERSION, Fault, Json, part

SESSION, PROTOCOL = "mcp-session-id", "mcp-protocol-version"
_NAMED = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=")


def of_request(message: Json) -> dict[str, str | None]:
    method, params = message["method"], part(message, "params")
    headers = {PROTOCOL: str(part(params, "_meta").get(VERSION)), "mcp-method": method}
    name = params.get(_NAMED.get(method, "taskId" if method.startswith("tasks/") else ""))
    return headers | ({"mcp-name": name} if isinstance(name, str) else {})


def of_arguments(schema: Json, arguments: Any) -> dict[str, str | None]:
    """None for one that must be absent."""
    headers: dict[str, str | None] = {}
    for name, inner in part(schema, "properties").items():
        value = part(arguments).get(name)
        headers |= of_arguments(part(inner), value)
        token = part(inner).get("x-mcp-header")
        if isinstance(token, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", token, re.ASCII):
            text = str(value).lower() if isinstance(value, bool) else str(value)
            headers[f"mcp-param-{token.lower()}"] = text if isinstance(value, str | int) else None
    return headers


def encode(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip():
        return text if not _WRAPPED.fullmatch(text) else _wrap(text)
    return _wrap(text)


def _wrap(text: str) -> str:
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def check(wanted: Mapping[str, str | None], given: Mapping[str, str]) -> None:
    for name, text in wanted.items():
        if given.get(name) not in ((None,) if text is None else (encode(text), _wrap(text))):
            raise Fault(MISMATCH, f"The header {name} does not match the request.")
