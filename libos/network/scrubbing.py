"""Taking secrets out of bytes, whole or as they stream past."""

import base64
import json
import re
from collections.abc import Mapping
from urllib.parse import quote, quote_plus

from libos import limits


def spellings(value: str) -> set[bytes]:
    """A value as it is, and as servers commonly write it back."""
    import html

    raw, in_json = value.encode(), json.dumps(value)[1:-1]
    quoted = {quote(value), quote(value, safe=""), quote_plus(value)}
    texts = {
        *quoted,
        *(re.sub("%..", lambda escape: escape[0].lower(), text) for text in quoted),
        in_json,
        json.dumps(value, ensure_ascii=False)[1:-1],
        in_json.replace("/", "\\/"),
        re.sub("[<>&]", lambda mark: f"\\u{ord(mark[0]):04x}", in_json),
        html.escape(value),
        raw.hex(),
        raw.hex().upper(),
    }
    encoded = {text.encode() for text in texts}
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        encoded.add(encode(raw))
        # Inside longer base64 it starts at one of three offsets, and shares its outer digits.
        for offset, shared in enumerate((0, 2, 3)):
            encoded.add(encode(bytes(offset) + raw)[shared : (offset + len(raw)) * 4 // 3])
    return {raw, *(each for each in encoded if len(each) >= limits.SCRUBBED_BYTES)}


class Filter:
    """Holds back only what could be the start of a secret, so that a stream stays live."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        """The longest spelling comes first."""
        self._replacements = replacements
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        cut = min((_unfinished(data, each) for each in self._replacements), default=len(data))
        for spelling in self._replacements:  # the cut must not split one that is whole
            reach = len(spelling) - 1
            if (start := data.find(spelling, max(cut - reach, 0), cut + reach)) >= 0:
                cut = start + len(spelling)
        self._held = data[cut:]
        return self.whole(data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)

    def whole(self, data: bytes) -> bytes:
        found = [re.escape(spelling) for spelling in self._replacements if spelling in data]
        if not found:
            return data
        return re.sub(b"|".join(found), lambda match: self._replacements[match[0]], data)


def _unfinished(data: bytes, spelling: bytes) -> int:
    """Where a spelling may have begun that the data is too short to finish, else its length."""
    start = max(len(data) - len(spelling) + 1, 0)
    while (start := data.find(spelling[0], start)) >= 0:
        if spelling.startswith(data[start:]):
            return start
        start += 1
    return len(data)
