"""What grants and rules say about a host, apart from any one request to it."""

from collections.abc import Iterator
from ipaddress import ip_address

from libos.capabilities.selectors import Selector
from libos.capabilities.urls import UrlPattern


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def targets(selector: Selector) -> list[UrlPattern]:
    patterns = selector.patterns["net"][0] if "net" in selector.ops else ()
    return [each if isinstance(each, UrlPattern) else UrlPattern("*", False) for each in patterns]


def names(selector: Selector, url: str) -> bool:
    """Whether it matches a clean URL with no wildcard in the host."""
    return any("*" not in each.host and each.matches(url) for each in targets(selector))


def detailed(selector: Selector, conditional: bool = False) -> Iterator[UrlPattern]:
    """The origins at which a selector can tell one request from another."""
    for pattern in targets(selector):
        if conditional or selector.tests or not pattern.any_path:
            yield pattern
    for exception in selector.patterns["net"][1] if "net" in selector.ops else ():
        if isinstance(exception, UrlPattern) and not exception.any_path:
            yield exception
