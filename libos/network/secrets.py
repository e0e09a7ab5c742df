"""Brokered secrets. The agent holds a placeholder, and the value goes in at the edge."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from libos.capabilities.arguments import texts
from libos.capabilities.hosts import is_loopback
from libos.capabilities.urls import UrlPattern
from libos.documents import Problem, describe, read_text, strays
from libos.errors import BadInput
from libos.network.scrubbing import Filter, spellings

PLACEHOLDER = re.compile(r"libos_secret_\w+_[0-9a-f]{8}")
_KEYS = ("env", "file", "hosts")
_BASIC = re.compile(r"(?i:basic) +((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?)")


def placeholders(specs: Mapping[str, Any]) -> dict[str, str]:
    """Made from the names alone, so a replay needs no values."""
    return {name: f"libos_secret_{name}_{sha256(name.encode()).hexdigest()[:8]}" for name in specs}


def problems(specs: Any) -> list[Problem]:
    """All that is wrong with an image's `secrets`, located within them."""
    if not isinstance(specs, Mapping):
        return [((), "must map names to secrets: {TOKEN: {hosts: [api.example.com]}}")]
    return [
        ((str(name), *where), message)
        for name, spec in specs.items()
        for where, message in _problems(name, spec)
    ]


def _problems(name: Any, spec: Any) -> Iterator[Problem]:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        yield (), "a secret is named like an environment variable, such as GITHUB_TOKEN"
    if not isinstance(spec, Mapping):
        yield (), "must be a mapping such as {hosts: [api.example.com]}"
        return
    yield from strays(spec, _KEYS)
    for key in ("env", "file"):
        if key in spec and not (isinstance(spec[key], str) and spec[key]):
            yield (key,), "must be text"
    if "env" in spec and "file" in spec:
        yield ("file",), "a secret comes from `env` or from `file`; remove one"
    try:
        _hosts(spec)
    except BadInput as error:
        yield ("hosts",), str(error)


def _hosts(spec: Mapping[str, Any]) -> list[UrlPattern]:
    if "hosts" not in spec:
        raise BadInput("is required: list the hosts that may be sent this secret")
    patterns = [UrlPattern(host, wide=False) for host in texts(spec["hosts"])]
    for pattern in patterns:
        if pattern.host == "*":
            raise BadInput("* would let the agent send the secret to anyone; list the hosts")
        if pattern.scheme == "*" and not is_loopback(pattern.host):
            pattern.scheme = "https"
    return patterns


class Secrets:
    """`file:` sources are relative to `folder`. Those of `others` are scrubbed, and never sent."""

    def __init__(
        self,
        specs: Mapping[str, Any],
        folder: Path | None = None,
        others: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        if found := problems(specs):
            raise BadInput("\n".join(f"secrets: {describe(*problem)}" for problem in found))
        self.env = placeholders(specs)
        self.files: list[Path] = []
        self._secrets = [
            (self.env[name].encode(), self._read(name, spec, folder), _hosts(spec))
            for name, spec in specs.items()
        ]
        self.hosts = [pattern for _, _, hosts in self._secrets for pattern in hosts]
        pairs = [(each, held) for held, value, _ in self._secrets for each in spellings(value)]
        for other in others:
            pairs += Secrets(other, folder)._replacements.items()
        self._replacements: dict[bytes, bytes] = dict(sorted(pairs, key=lambda pair: -len(pair[0])))

    def _read(self, name: str, spec: Mapping[str, Any], folder: Path | None) -> str:
        if "file" in spec:
            path = ((folder or Path()) / os.path.expanduser(spec["file"])).resolve()
            self.files.append(path)
            try:
                value, advice = read_text(path).strip(), f"Put it in {path}."
            except BadInput as error:
                raise BadInput(f"The secret {name} has no value. {error}") from None
        else:
            variable = spec.get("env", name)
            value, advice = os.environ.get(variable, "").strip(), f"Set the variable {variable}."
        if not value:
            raise BadInput(f"The secret {name} has no value. {advice}")
        if not value.isprintable():
            raise BadInput(f"The secret {name} must be one line of text, to fit in a header.")
        return value

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def go_to(self, url: str) -> bool:
        """Whether the origin of a clean URL may have been sent a secret."""
        return any(pattern.matches_origin(url) for pattern in self.hosts)

    def inject(self, url: str, header: str) -> bytes:
        """The value of a header as it is sent to that URL."""
        basic = _BASIC.fullmatch(header)
        data = original = b64decode(basic[1]) if basic else header.encode("latin-1")
        for placeholder, value, hosts in self._secrets:
            if any(pattern.matches(url) for pattern in hosts):
                data = data.replace(placeholder, value.encode())
        if data == original:
            return header.encode("latin-1")
        return b"Basic " + b64encode(data) if basic else data

    def scrub(self, data: bytes) -> bytes:
        return self.filter().whole(data)

    def filter(self) -> Filter:
        return Filter(self._replacements)


NONE = Secrets({})
