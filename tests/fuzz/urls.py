"""Two patterns and a URL: it has one spelling, which other parsers read as we do.

Addresses are only judged here. Nothing connects to one.
"""

import socket
from contextlib import suppress
from ipaddress import IPv4Address
from urllib.parse import urlsplit

from libos.capabilities.urls import UrlPattern, clean_url, split_url
from libos.policy.baseline import is_private
from tests.fuzz.globs import check_proofs, shapes_of
from tests.fuzz.mutations import fields, of_text

SEEDS = [
    b"https://*.example.com/v1/**\napi.example.com:443/v1/a*\nhttps://api.example.com/v1/a?b#c",
    b"example.com\n*://example.com:*/a/b\nHTTP://user:pw@EXAMPLE.com.:80/a/./c/../b",
    b"*\nhttp://192.0.2.1\nhttp://0xc0.0.01001/",
    b"[2001:db8::1]:8080\n*:8080/**\nhttp://[2001:DB8:0::1]:8080/",
    b"example.com/a%2Fb/*\nexample.com/a/**\nhttps://example.com/a%2fb/%2e%2e%2Fc",
    "*.bücher.example\nxn--bcher-kva.example\nwss://a.BÜCHER.example/é".encode(),
]
mutate = of_text(
    [
        *"*./:@?#\\[]%0 \t-_。ß",
        "..",
        "**",
        "%2e",
        "%2F",
        "%2a",
        "%5c",
        "%00",
        "0x",
        "xn--",
        "::",
        ":80",
    ]
)


def check(data):
    first, second, written = fields(data, 3)
    shapes = [*shapes_of("url", first, second)]
    if (url := clean_url(written)) is None:
        return
    assert clean_url(url) == url
    scheme, host, port, path = split_url(url)
    theirs = urlsplit(url)
    assert (theirs.scheme, theirs.hostname, theirs.path) == (scheme, host.strip("[]"), f"/{path}")
    assert theirs.port in (None, int(port)) and not theirs.username
    private = is_private(url)
    with suppress(OSError):  # what the resolver would take for an address is judged as one
        address = IPv4Address(socket.inet_aton(host))
        assert host == str(address)
        assert private or address.is_global
        for wrapped in (f"::ffff:{address}", f"64:ff9b::{address}"):
            assert is_private(clean_url(f"http://[{wrapped}]/")) == private
    for text, pattern, wide in shapes:
        if isinstance(pattern, UrlPattern) and pattern.matches(url):
            assert wide or UrlPattern(text, True).matches(url)
            assert "*" in text or host == pattern.host
    check_proofs("url", shapes, url)
