"""JSON-RPC messages, and lines of them on a pair of pipes."""

import asyncio
import json
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson

from libos import limits
from libos.limits import MIB

CHUNK_BYTES = 65536

Json = dict[str, Any]
Send = Callable[[Json], None]

PARSE, INVALID, NO_METHOD, BAD_PARAMS, INTERNAL = -32700, -32600, -32601, -32602, -32603
REFUSED, MISMATCH, NO_CAPABILITY, BAD_VERSION = -32010, -32020, -32021, -32022
STATELESS, HANDSHAKE = "2026-07-28", "2025-11-25"
HANDSHAKES = ("2024-11-05", "2025-03-26", "2025-06-18", HANDSHAKE)
META = "io.modelcontextprotocol/"
VERSION, CAPABILITIES = f"{META}protocolVersion", f"{META}clientCapabilities"
SUBSCRIPTION = f"{META}subscriptionId"
LIBOS = {"name": "libos", "version": "1"}
OVERSIZED = f"A message is over {limits.MCP_MESSAGE_BYTES // MIB} MiB."

_ENVELOPE = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)


class Fault(Exception):
    """Becomes a JSON-RPC error. `error` can be a peer's own, with whatever fields it has."""

    def __init__(self, code: int, message: str, id: Any = None, error: Json | None = None) -> None:
        super().__init__(message)
        self.code, self.id = code, id
        self.error = error or {"code": code, "message": message}

    def reply(self, id: Any = None) -> Json:
        return {"jsonrpc": "2.0", "id": self.id if id is None else id, "error": self.error}


class Lost(Fault):
    """The request may have been carried out, but no answer will come."""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a JSON number")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def dump(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # half of a surrogate pair, as JavaScript leaves them, or a huge integer
        return _encode(value).encode(errors="replace")


def _load(raw: bytes) -> Any:
    if b"0" * 19 not in raw.translate(_DIGITS):  # or orjson might round an integer
        with suppress(ValueError):
            return orjson.loads(raw)
    value = _decode(raw.decode())
    # Half of a surrogate pair can't be recorded.
    return _decode(dump(value).decode()) if b"\\ud" in raw.lower() else value


def _is_too_deep(message: Json) -> bool:
    level: list[Any] = [message]
    for _ in range(limits.MCP_DEPTH):
        inner = (each.values() if type(each) is dict else each for each in level)
        if not (level := [it for each in inner for it in each if type(it) in (dict, list)]):
            return False
    return True


def parse(raw: bytes | None) -> Json:
    """None stands for a message that was too large to keep."""
    if raw is None:
        raise Fault(INVALID, OVERSIZED)
    try:
        message = _load(raw)
    except (ValueError, RecursionError) as error:
        raise Fault(PARSE, f"A message is not JSON: {error}.") from None
    if not isinstance(message, dict):
        raise Fault(INVALID, "A message is one JSON object. Batches are not supported.")
    id = message.get("id") if is_id(message.get("id")) else None
    if len(raw) > 2 * limits.MCP_DEPTH and _is_too_deep(message):
        raise Fault(INVALID, f"A message is nested more than {limits.MCP_DEPTH} deep.", id)
    if "method" in message:
        fits = isinstance(message["method"], str) and (id is not None or "id" not in message)
        fits = fits and isinstance(message.get("params") or {}, dict)
    elif "result" in message:
        fits = id is not None and isinstance(message["result"], dict) and "error" not in message
    else:
        fits = isinstance(message.get("error"), dict)
    if not fits or message.get("jsonrpc") != "2.0" or lookalike(message, _ENVELOPE):
        raise Fault(INVALID, "A message is not a JSON-RPC 2.0 request or response.", id)
    return message


def is_id(value: Any) -> bool:
    return type(value) in (str, int)


def lookalike(given: Json, known: Iterable[str]) -> str | None:
    """Some parsers ignore the case of keys, and would act on a value that was never judged."""
    if not (others := given.keys() - known):
        return None
    folded = {key.casefold() for key in known}
    return next((key for key in others if key.casefold() in folded), None)


def part(value: Any, *keys: str) -> Json:
    """The object at those keys, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def items(value: Json, key: str) -> list[Any]:
    """The list at that key, or an empty one."""
    return found if isinstance(found := value.get(key), list) else []


def amend(message: Json, **params: Any) -> Json:
    return {**message, "params": {**part(message, "params"), **params}}


def compose(method: str, **params: Any) -> Json:
    return {"jsonrpc": "2.0", "method": method, **({"params": params} if params else {})}


def is_stateless(message: Json) -> bool:
    return VERSION in part(message, "params", "_meta") and message["method"] != "initialize"


def success(result: Json) -> Json:
    return {"jsonrpc": "2.0", "result": result}


def complete(request: Json, result: Json) -> Json:
    """A result of our own, in the request's revision."""
    return {**result, "resultType": "complete"} if is_stateless(request) else result


def result_of(response: Json) -> Json:
    if (error := response.get("error")) is not None:
        raise Fault(error.get("code"), str(error.get("message")), error=error)
    result: Json = response["result"]
    return result


class Pipes:
    """Calls `heard` with each line, or with None for one that is too long, and then `ended`."""

    def __init__(
        self,
        source: int,
        sink: int,
        heard: Callable[[bytes | None], None],
        ended: Callable[[], Any],
    ) -> None:
        self._source, self._sink, self._heard, self._ended = source, sink, heard, ended
        self._loop = asyncio.get_running_loop()
        self._line, self.unsent = bytearray(), bytearray()
        self._skipping = self._closed = False
        os.set_blocking(sink, False)
        self._loop.add_reader(source, self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._source, CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for piece in (data or b"\n").splitlines(keepends=True):
            if self._closed:
                return
            if not self._skipping:
                self._line += piece
            if len(self._line) > limits.MCP_MESSAGE_BYTES:
                self._line, self._skipping = bytearray(), True
                self._heard(None)
            if piece.endswith(b"\n"):
                line, self._line, self._skipping = bytes(self._line), bytearray(), False
                if line:
                    self._heard(line)
        if not (data or self._closed):
            self._loop.remove_reader(self._source)
            self._ended()

    def send(self, message: Json) -> None:
        if self._closed or (len(self.unsent) > limits.MCP_MESSAGE_BYTES and "id" not in message):
            return
        waiting = bool(self.unsent)
        self.unsent += dump(message) + b"\n"
        if not waiting and not self._write():
            self._loop.add_writer(self._sink, self._resume)
        if len(self.unsent) > limits.MCP_BACKLOG_BYTES:
            self._ended()

    def _write(self) -> bool:
        try:
            del self.unsent[: os.write(self._sink, self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # nobody reads any more
            self.unsent.clear()
            self._loop.call_soon(lambda: self._closed or self._ended())
        return not self.unsent

    def _resume(self) -> None:
        if self._write():
            self._loop.remove_writer(self._sink)

    def close(self) -> None:
        """The descriptors stay their owner's."""
        self._closed = True
        self._loop.remove_reader(self._source)
        self._loop.remove_writer(self._sink)
