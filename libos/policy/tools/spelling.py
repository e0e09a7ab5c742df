"""Writing recorded text into a policy so that it stays text: in YAML, and in a pattern."""

import re
from collections.abc import Mapping
from typing import Any

_PLAIN = re.compile(r"(?!(?i:true|false|null)\Z)[A-Za-z_$][\w./$-]*(?: [\w./-]+)*", re.ASCII)
_SPECIAL = re.compile(r"[*?\[\\\ud800-\udfff]|\{(?=.*,)|\A[!~\s]|\s\Z|(?<=,) ", re.DOTALL)


def flow(value: Any) -> str:
    """One line of YAML that `Document` reads back as this value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    if value.isprintable() and "'" not in value and ("\\" in value or '"' in value):
        return f"'{value}'"
    return quoted(value)


def quoted(text: str) -> str:
    """For YAML and for CEL."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in escaped) + '"'


def literal(text: str) -> str:
    """A glob that matches only this name or path."""
    return _SPECIAL.sub(lambda found: _one(found[0]), text)


def _one(char: str) -> str:
    if "\ud800" <= char <= "\udfff":  # a byte that isn't UTF-8, which no policy file can hold
        return "[!\x01-\ud7ff\ue000-\U0010ffff]"
    if char in "!\\{":  # refused or special even between brackets, so: none of the others
        return f"[!{chr(ord(char) + 1)}-\U0010ffff\x01-{chr(ord(char) - 1)}]"
    return f"[{char}]"


def one_or_list(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
