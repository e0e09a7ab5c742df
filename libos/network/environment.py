"""What tells the programs in a sandbox to use the proxy, and whose certificates to trust."""

import ssl
from pathlib import Path

PROXY_PORT = 19283
BUNDLE = "/run/libos/ca-certificates.crt"

_PROXIES = ("http_proxy", "https_proxy", "npm_config_proxy", "npm_config_https_proxy")
_BUNDLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "npm_config_cafile", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE"),
)


def variables(own_loopback: bool, bundle: bool) -> dict[str, str]:
    """With `own_loopback`, a command reaches the servers that it starts, and not the host's."""
    env = dict.fromkeys(_PROXIES, f"http://127.0.0.1:{PROXY_PORT}")
    env["no_proxy"] = "localhost,127.0.0.1,::1" if own_loopback else ""
    env |= {name.upper(): value for name, value in env.items() if not name.startswith("npm")}
    return env | {"NODE_USE_ENV_PROXY": "1"} | dict.fromkeys(_BUNDLES if bundle else (), BUNDLE)


def host_roots() -> bytes:
    """The certificates that the host trusts, with which a command checks a tunnelled server."""
    path = ssl.get_default_verify_paths().cafile
    return Path(path).read_bytes() + b"\n" if path else b""
