"""What grants and rules say about a host, apart from any one request to it."""

from collections.abc import Iterable, Iterator
from ipaddress import ip_address

from libos.capabilities.grants import Grant
from libos.capabilities.selectors import Selector
from libos.capabilities.urls import UrlPattern, clean_url

_ANYWHERE = UrlPattern("*", wide=False)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def targets(selector: Selector) -> list[UrlPattern]:
    patterns = selector.patterns["net"][0] if "net" in selector.ops else ()
    return [each if isinstance(each, UrlPattern) else _ANYWHERE for each in patterns]


def naming(grants: Iterable[Grant], target: str) -> list[Grant]:
    """The grants that match a URL with no wildcard in the host."""
    url = clean_url(target)
    return [
        grant
        for grant in grants
        if url and any("*" not in it.host and it.matches(url) for it in targets(grant.selector))
    ]


def detailed(selector: Selector, conditional: bool = False) -> Iterator[UrlPattern]:
    """The origins at which a selector can tell one request from another."""
    for pattern in targets(selector):
        if conditional or selector.tests or not pattern.any_path:
            yield pattern
    for exception in selector.patterns["net"][1] if "net" in selector.ops else ():
        if isinstance(exception, UrlPattern) and not exception.any_path:
            yield exception
