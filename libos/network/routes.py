"""How a permitted URL is reached: straight to a checked address, or through the host's proxy."""

import os
import socket
import ssl
from base64 import b64encode
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from libos import limits
from libos.capabilities.hosts import is_loopback
from libos.capabilities.urls import clean_url, split_url
from libos.errors import Denied, NetError
from libos.network.wire import Switch, Wire
from libos.policy.baseline import PRIVATE_NET, is_private


class Upstream(NamedTuple):
    host: str
    port: int
    headers: tuple[tuple[str, str], ...]


class Route(NamedTuple):
    """Two requests may share a connection only if their routes are equal."""

    scheme: str
    host: str
    port: int
    private: bool  # it may lead to a private address
    upstream: Upstream | None = None

    @classmethod
    def to(cls, url: str, private: bool) -> "Route":
        scheme, host, port, _ = split_url(url)
        return cls(scheme, host, int(port), private, _upstream(scheme, host, port))

    def open(self, switch: Switch) -> socket.socket:
        """A connection on which to speak HTTP."""
        if self.scheme == "http":
            return self._dial(switch)
        with self.tunnel(switch) as sock, switch.holding(sock):
            trust = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            return trust.wrap_socket(sock, server_hostname=self.host.strip("[]"))

    def tunnel(self, switch: Switch) -> socket.socket:
        """A connection whose bytes reach the server as they are."""
        import h11

        sock = self._dial(switch)
        if self.upstream is None:
            return sock
        with sock, switch.holding(sock):
            wire, target = Wire(sock), f"{self.host}:{self.port}"
            headers = [("host", target), *self.upstream.headers]
            wire.send(h11.Request(method="CONNECT", target=target, headers=headers))
            wire.send(h11.EndOfMessage())
            if (status := wire.response().status_code) >= 300:
                raise ConnectionRefusedError(f"the upstream proxy answered {status}")
            sock.settimeout(limits.CONNECT_SECONDS)
            return sock.dup()

    def _dial(self, switch: Switch) -> socket.socket:
        host, port = self.upstream[:2] if self.upstream else (self.host.strip("[]"), self.port)
        found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        if not (self.private or self.upstream):
            check_public(host, [str(address[0]) for *_, address in found])
        failure = OSError("the name has no address")
        for family, kind, protocol, _, address in found[: limits.CONNECT_ADDRESSES]:
            try:
                with socket.socket(family, kind, protocol) as sock, switch.holding(sock):
                    sock.settimeout(limits.CONNECT_SECONDS)
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    sock.connect(address)
                    return sock.dup()
            except OSError as error:
                failure = error
        raise failure


def check_public(host: str, addresses: list[str]) -> None:
    for address in addresses:
        url = clean_url(f"http://[{address}]/" if ":" in address else f"http://{address}/")
        if url is None or is_private(url):
            raise Denied(
                f"Rule {PRIVATE_NET} denies this: {host} resolves to a private address, which "
                "needs a grant that names the host.",
                [PRIVATE_NET],
            )


def _upstream(scheme: str, host: str, port: str) -> Upstream | None:
    """Loopback never goes to a proxy, whose own loopback is another machine's."""
    written = _variable(f"{scheme}_proxy")
    if not written or is_loopback(host):
        return None
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(f"{host}:{port}", {"no": _variable("no_proxy")}):
        return None
    url = clean_url(written := written if "://" in written else f"http://{written}")
    if url is None or not url.startswith("http:"):
        raise NetError(f"{scheme.upper()}_PROXY must look like http://HOST:PORT.")
    parts, (_, host, port, _) = urlsplit(written), split_url(url)
    login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    headers = (("proxy-authorization", f"Basic {login}"),) if parts.username else ()
    return Upstream(host.strip("[]"), int(port), headers)


def _variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), ""))


@lru_cache(maxsize=4)
def _trust(*variables: str | None) -> ssl.SSLContext:
    """OpenSSL reads the variables itself. They are arguments only to key the cache."""
    return ssl.create_default_context()
