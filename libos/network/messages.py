"""Requests and responses as values, and the form that each has in a record."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import IO, Any
from urllib.parse import unquote

from libos import limits
from libos.capabilities.urls import clean_url, origin_of
from libos.network.secrets import PLACEHOLDER

CHUNK_BYTES = 256 * limits.KIB
HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
)
_DERIVED = HOP_BY_HOP | {"host", "content-length", "expect"}  # these follow from what was judged
_CREDENTIALS = ("authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key")
_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9a-zA-Z]+")
_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")

Pairs = list[tuple[str, str]]


class Headers(dict[str, str]):
    """Names are in lower case, and are found in any. Repeated fields are joined."""

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> "Headers":
        headers = cls()
        for name, value in pairs:
            name, value = name.lower(), value.strip(" \t")
            glue = "; " if name == "cookie" else ", "
            headers[name] = headers[name] + glue + value if name in headers else value
        return headers

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


@dataclass(frozen=True)
class Upload:
    """A request body that is too large to keep in memory or on record."""

    file: IO[bytes]
    size: int
    sha256: str


@dataclass(frozen=True)
class Request:
    url: str
    method: str
    headers: Mapping[str, str]
    body: bytes | Upload = b""

    @classmethod
    def of(cls, url: Any, method: Any, headers: Any, body: Any) -> "Request":
        """Raises ValueError for what can't be sent."""
        from ada_url import URL

        clean = clean_url(url) if isinstance(url, str) else None
        if clean is None or not clean.startswith("http"):
            raise ValueError("The target is not an http or https URL.")
        if not (isinstance(method, str) and _TOKEN.fullmatch(method)) or (
            method.upper() == "CONNECT"
        ):
            raise ValueError(f"{method!r} is not a method. Use one such as GET or POST.")
        if not isinstance(headers, Mapping):
            raise ValueError("headers must map names to text.")
        for name, value in headers.items():
            texts = isinstance(name, str) and isinstance(value, str)
            if not (texts and _TOKEN.fullmatch(name) and _VALUE.fullmatch(value)):
                raise ValueError(f"The header {name!r} needs a plain name and one line of text.")
            if name.lower() in _OVERRIDES:
                raise ValueError(f"{name} would hide the method from the rules. Use the method.")
        if not isinstance(body, str | bytes | Upload):
            raise ValueError(f"body must be text or bytes, not {type(body).__name__}.")
        sent = Headers.of(pair for pair in headers.items() if pair[0].lower() not in _DERIVED)
        if (parsed := URL(url)).username or parsed.password:
            login = unquote(f"{parsed.username}:{parsed.password}").encode()
            sent.setdefault("authorization", f"Basic {b64encode(login).decode()}")
        return cls(clean, method.upper(), sent, body.encode() if isinstance(body, str) else body)

    @property
    def reads(self) -> bool:
        return self.method in ("GET", "HEAD")

    @property
    def size(self) -> int:
        return self.body.size if isinstance(self.body, Upload) else len(self.body)

    def chunks(self) -> Iterator[bytes]:
        if isinstance(body := self.body, Upload):
            body.file.seek(0)
            yield from iter(lambda: body.file.read(CHUNK_BYTES), b"")
        elif body:
            yield body

    def args(self) -> dict[str, Any]:
        """What is judged and recorded. Of a credential, only enough to know it again."""
        headers = {**self.headers}
        for name in _CREDENTIALS:
            if name in headers and not re.fullmatch(
                rf"(\w+ )?{PLACEHOLDER.pattern}", headers[name]
            ):
                digest = sha256(f"{self.url} {headers[name]}".encode()).hexdigest()
                headers[name] = f"sha256:{digest}"
        return {"method": self.method, "headers": headers, "body": _testable(self.body)}

    def redirected(self, response: "Response") -> "Request | None":
        """The next hop, if there is one. Raises ValueError if it leads off the web."""
        from ada_url import join_url

        status = response.status
        if status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
            return None
        location = response.headers["location"].encode("latin-1").decode(errors="replace")
        url = Request.of(join_url(self.url, location), "GET", {}, b"").url
        hop = replace(self, url=url)
        if origin_of(url) != origin_of(self.url):  # any header of the agent's may be a credential
            safe = ("accept", "content-", "user-agent", "range")
            hop = replace(hop, headers={k: v for k, v in hop.headers.items() if k.startswith(safe)})
        if (status == 303 and not self.reads) or (status < 303 and self.method == "POST"):
            headers = {k: v for k, v in hop.headers.items() if not k.startswith("content-")}
            hop = Request(url, "GET", headers)
        return hop


def _testable(body: bytes | Upload) -> Any:
    if isinstance(body, Upload):
        return {"size": body.size, "sha256": body.sha256}
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


@dataclass(frozen=True)
class Response:
    url: str
    """After any redirects."""
    status: int
    headers: Headers
    body: bytes

    @property
    def text(self) -> str:
        """In the charset that the server names, else UTF-8. What doesn't decode is replaced."""
        named = re.search(r'charset="?([\w-]+)', self.headers.get("content-type", ""), re.I)
        try:
            return self.body.decode(named[1] if named else "utf-8", errors="replace")
        except (LookupError, UnicodeError):
            return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.text)
