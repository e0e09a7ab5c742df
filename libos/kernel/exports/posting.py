"""A POST to an address that the operator named. No redirect is followed."""

from collections.abc import Mapping

import httpx2

from libos import limits
from libos.errors import BadInput, NetError


def parse(option: str, text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadInput(f"{option} takes a URL that starts with https:// or http://.")
    return url


def post(url: httpx2.URL, body: bytes, headers: Mapping[str, str]) -> bytes:
    """The start of the answer. An error names only the host, as a path can be a secret."""
    sent = {"Content-Type": "application/json", **headers}
    try:
        with httpx2.stream(
            "POST", url, content=body, headers=sent, timeout=limits.EXPORT_SECONDS
        ) as answer:
            if answer.is_success:
                return next(answer.iter_bytes(), b"")
            why = f"it answered {answer.status_code}"
    except httpx2.HTTPError as error:
        why = type(error).__name__
    raise NetError(f"Nothing was delivered to {url.netloc.decode()}: {why}.")
