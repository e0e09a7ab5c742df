"""URLs and their patterns, parsed as browsers parse them."""

import re
from urllib.parse import unquote

from libos.capabilities.globs import Clue, PathGlob, Pattern, clean, glob_contains
from libos.errors import BadInput

_PORTS = {"http": "80", "https": "443", "ws": "80", "wss": "443"}
_PATTERN = re.compile(
    r"(?:(?P<scheme>https?|wss?|\*)://)?(?P<host>\*|(?:\*\.)?[^*/:@?#\[\\\s]+|\[[0-9a-f:.]+\])"
    r"(?::(?P<port>\*|[0-9]{1,5}))?(?P<path>/[^?#]*)?",
    re.IGNORECASE,
)


def clean_url(text: str) -> str | None:
    """The one spelling of a web URL, without user or fragment. None if it isn't one."""
    from ada_url import URL

    try:
        url = URL(text)
    except ValueError:
        return None
    scheme, named, port = url.protocol, url.hostname, url.port
    if scheme[:-1] not in _PORTS or not (host := named.rstrip(".")):
        return None
    spelt = f"{scheme}//{host}{':' if port else ''}{port}{url.pathname}{url.search}"
    return spelt if host == named else clean_url(spelt)  # `0x7f.1..` is now an address


def split_url(url: str) -> tuple[str, str, str, str]:
    """The scheme, host, port and path of a clean URL. The path has no leading slash."""
    scheme, _, authority, path = url.partition("?")[0].split("/", 3)
    host, colon, port = authority.rpartition(":")
    if not colon or authority.endswith("]"):
        host, port = authority, _PORTS[scheme[:-1]]
    return scheme[:-1], host, port, path


def origin_of(url: str) -> str:
    """A clean URL up to its path."""
    return "/".join(url.split("/", 3)[:3])


def outline_url(url: str) -> str:
    """The text that the clues of a URL pattern are about."""
    _, host, _, path = split_url(url)
    return host.replace(".", "/") + "/" + _decode(path)


class UrlPattern(Pattern):
    def __init__(self, pattern: str, wide: bool) -> None:
        found = _PATTERN.fullmatch(pattern)
        host = found["host"] if found else ""
        stem = "any" if host == "*" else host.removeprefix("*.")
        url = found and clean_url(f"http://{stem}{found['path'] or '/'}")
        if not found or not url or "*" in origin_of(url):  # %2A is decoded to one
            raise BadInput(
                f"{pattern!r} is not a URL pattern; write it like https://example.com or "
                "https://*.example.com/v1/**, with no user or query"
            )
        if re.fullmatch(r"[0-9.]+/[0-9]+", pattern):
            raise BadInput(f"address ranges such as {pattern} aren't read; list the hosts")
        _, stem, _, path = split_url(url)
        self.scheme = (found["scheme"] or "*").lower()
        self.host = "*" if host == "*" else f"*.{stem}" if host[0] == "*" else stem
        port = found["port"] or _PORTS.get(self.scheme, "*")
        self.port = port if port == "*" else str(int(port))
        self.any_path = path in ("", "**")
        self._wide = wide
        self._encoded = "%" in path
        self.raw = PathGlob(path or "**", wide)
        self._decoded = PathGlob(_decode(path) or "**", wide)

    def matches_origin(self, url: str) -> bool:
        scheme, host, port, _ = split_url(url)
        if self.scheme not in ("*", scheme) or self.port not in ("*", port):
            return False
        return host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host

    def matches(self, text: str) -> bool:
        if not self.matches_origin(text):
            return False
        path = split_url(text)[3]
        # Servers disagree on whether %2F separates segments, so the safer reading wins.
        raw = self.raw.matches(clean(f"/{path}")[1:])
        decoded = self._decoded.matches(clean(f"/{_decode(path)}")[1:])
        return raw or decoded if self._wide else raw and decoded

    def contains(self, other: Pattern) -> bool:
        return (
            isinstance(other, UrlPattern)
            and self.scheme in ("*", other.scheme)
            and self.port in ("*", other.port)
            and glob_contains(self.host.replace("[", ""), other.host.replace("[", ""))
            and self.raw.contains(other.raw)
            and self._decoded.contains(other._decoded)
        )

    def clues(self) -> list[Clue]:
        clues = [("part", label) for label in self.host.split(".") if label != "*"]
        return clues + [c for c in self.raw.clues() if c[0] == "part" and not self._encoded]


def _decode(path: str) -> str:
    return unquote(path).replace("\\", "/")
