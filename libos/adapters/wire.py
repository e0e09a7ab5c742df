"""An HTTP request that an SDK has built, and its response, as they go on record. No I/O."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any

import orjson

from libos import limits
from libos.errors import ModelError, Unrecordable
from libos.models.anthropic_format import AnthropicDraft
from libos.models.draft import Draft, Json
from libos.models.openai_format import OpenAIDraft
from libos.models.providers import PROVIDERS
from libos.models.responses_format import ResponsesDraft
from libos.network.scrubbing import Filter, spellings

_FORMATS: list[type[Draft]] = [OpenAIDraft, ResponsesDraft, AnthropicDraft]
_FREE = re.compile(
    r"^/(files|uploads|conversations|vector_stores|moderations)\b|/(count|input)_tokens$|/cancel$"
)
_SECRET = re.compile("auth|key|token|secret|cookie|password|signature", re.IGNORECASE)
_KEPT = re.compile(r"content-type|retry-after.*|x-should-retry|(x-)?request-id|\w+-ratelimit-.*")
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
_REFUSED_KEY = b'{"error": {"type": "authentication_error", "message": "The key was refused."}}'


@lru_cache(maxsize=64)
def _filter(keys: frozenset[str]) -> Filter:
    found = sorted((each for key in keys for each in spellings(key)), key=len, reverse=True)
    return Filter(dict.fromkeys(found, b"***"))


def _keys(fields: Iterable[tuple[str, str]]) -> set[str]:
    """The credentials among headers or the parameters of a URL."""
    keys = set()
    for name, value in fields:
        if name == "set-cookie":
            value = value.partition(";")[0]
        if name.endswith("cookie"):
            keys |= {each.partition("=")[2] for each in value.split(";")}
        elif _SECRET.search(name) and "ratelimit" not in name and name != "idempotency-key":
            keys |= {*value.split()[-1:]}
    return {
        key
        for key in keys
        if len(key)
        >= (limits.SHORTEST_WORD_KEY_CHARS if key.isalpha() else limits.SHORTEST_KEY_CHARS)
    }


class Asked:
    """`request` is of httpx or of httpx2, and its body has been read."""

    def __init__(
        self, provider: str, base: Any, request: Any, scrub: Callable[[bytes], bytes]
    ) -> None:
        url, self.request, self._scrub = request.url, request, scrub
        self._keys: frozenset[str] = frozenset()
        self.learn([*request.headers.multi_items(), *url.params.multi_items()])
        self.learn([("password", url.password or url.username)])
        self.server = f"{url.scheme}://{url.netloc.decode()}{base.path}".rstrip("/")
        self._official = f".{url.host}".endswith(PROVIDERS[provider].official_hosts)
        path = "/" + url.path.removeprefix(base.path.rstrip("/")).removeprefix("/v1/").lstrip("/")

        body = self._parse()
        model = body.pop("model") if isinstance(body.get("model"), str) else None
        self.target = f"{provider}:{model or '/' + path.split('/')[1]}"
        self.reads = bool(model) or request.method in ("GET", "HEAD")
        self.free = request.method != "POST" or bool(_FREE.search(path))
        self.streams = bool(body.get("stream"))
        known = (
            each for each in _FORMATS if model and url.path.endswith(each.path.removeprefix("/v1"))
        )
        self._format = next(known, None)
        # A signature covers the body, so no cap can be added to it.
        self._signed = request.headers.get("authorization", "").startswith("AWS4")
        self.counted = (self._format or path.endswith("/embeddings")) and not (
            body.get("background") or self._signed
        )
        fields = self._format.conversation if self._format else ("system", "messages", "input")
        self.messages = [each for name in fields for each in _items(name, body.pop(name, None))]
        self.tools = _items("tools", body.pop("tools", None))
        query = [f"{k}={v}" for k, v in url.params.multi_items() if not _SECRET.search(k)]
        endpoint = f"{request.method} {path}?{'&'.join(query)}".removesuffix("?")
        self.options = {**body, "endpoint": self.scrub(endpoint.encode()).decode()}
        usage = body.get("stream_options") or {}
        self.adds_usage = (
            self._format is OpenAIDraft
            and self.streams
            and not (self._signed or usage.get("include_usage"))
        )

    def _parse(self) -> Json:
        """With sorted keys, so that equal messages are stored once. An upload is its digest."""
        kind, data = self.request.headers.get("content-type", ""), self.request.content
        if not data:
            return {}
        if "json" not in kind:
            boundary = kind.partition("boundary=")[2].encode()  # which is random
            return {"sha256": sha256(data.replace(boundary, b"")).hexdigest()}
        try:
            body = orjson.loads(
                orjson.dumps(orjson.loads(self.scrub(data)), option=orjson.OPT_SORT_KEYS)
            )
        except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
            raise Unrecordable(f"The request to the model can't be recorded: {error}.") from None
        return body if isinstance(body, dict) else {"body": body}

    def learn(self, fields: Iterable[tuple[str, str]]) -> None:
        self._keys |= _keys(fields)

    def scrub(self, data: bytes) -> bytes:
        return self._scrub(_filter(self._keys).whole(data))

    def draft(self) -> Draft:
        return (self._format or OpenAIDraft)(self.messages, self.tools)

    @property
    def cap_name(self) -> str:
        if self._format is ResponsesDraft:
            return "max_output_tokens"
        newer = self._format is OpenAIDraft and self._official
        return "max_completion_tokens" if newer else "max_tokens"

    @property
    def shortest_cap(self) -> int:
        thinking = self.options.get("thinking") or {}
        return 16 if self._format is ResponsesDraft else int(thinking.get("budget_tokens", 0)) + 1

    def outgoing(self, cap: Json) -> Any:
        """The request, with a cap on its reply and a wish to be told the usage."""
        request, changes = self.request, {**cap} if self._format else {}
        if self.adds_usage:
            given = self.options.get("stream_options") or {}
            changes["stream_options"] = {**given, "include_usage": True}
        if changes.items() <= self.options.items():
            return request
        headers = request.headers.copy()
        headers.pop("content-length", None)
        content = orjson.dumps(orjson.loads(request.content) | changes)
        return type(request)(
            request.method,
            request.url,
            headers=headers,
            content=content,
            extensions=request.extensions,
        )


def _items(name: str, value: Any) -> list[Json]:
    """A field's share of the conversation. What is no list of messages stands as one message."""
    is_list = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    if value is None or (is_list and name != "system"):
        return value or []
    return [{"role": "user" if name == "input" else name, "content": value}]


class Answer:
    """A response as it arrives, without credentials."""

    def __init__(self, asked: Asked, response: Any, draft: Draft) -> None:
        self._asked, self._draft = asked, draft
        asked.learn(response.headers.multi_items())
        asked.learn(response.request.headers.multi_items())  # a login may have added some
        self.status: int = response.status_code
        self.headers = {
            name: asked.scrub(value.encode()).decode()
            for name, value in response.headers.items()
            if _KEPT.fullmatch(name)
        }
        self.streams = self.status == 200 and "event-stream" in self.headers.get("content-type", "")
        self.body, self._rest = bytearray(), bytearray()
        self.error: Any = None  # that came as an event

    def take(self, piece: bytes) -> list[tuple[bytes, str]]:
        """The events that may be passed on at once, each with its text."""
        self._rest += piece
        if len(self.body) + len(self._rest) > limits.VALUE_BYTES:
            raise ModelError("The reply is too long to record.")
        if not (self.streams and b"\n" in piece):
            return []
        *events, rest = _EVENT_END.split(self._rest)
        self._rest = bytearray(rest)
        return [each for event in events if (each := self._event(bytes(event)))]

    def _event(self, event: bytes) -> tuple[bytes, str] | None:
        event, draft, text = self._asked.scrub(event), self._draft, ""
        with suppress(*_MALFORMED):  # which is for the SDK to complain of
            data = orjson.loads(b"\n".join(re.findall(rb"(?m)^data:(.*)", event)))
            if data.get("error") or data.get("type") in ("error", "response.failed"):
                self.error = data.get("response", data)
            text = draft.add(data)
            if self._asked.adds_usage and data["usage"] and not data["choices"]:
                return None
        self.body += event
        # The agent acts on these, so it gets them when the reply is on record.
        return None if draft.stop or draft.actionable or self.error else (event, text)

    def end(self) -> None:
        rest, self._rest = bytes(self._rest), bytearray()
        if self.streams:
            self._event(rest)
        elif self.status == 401:  # servers quote part of the key here, which scrubbing would miss
            self.body += _REFUSED_KEY
        else:
            self.body += self._asked.scrub(rest)
            with suppress(*_MALFORMED):
                for event in self._draft.events(orjson.loads(self.body)):
                    self._draft.add(event)
