"""Lengths of time as people write them."""

import re

from libos.errors import BadInput

_UNITS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *(ms|[smhdw]) *"


def parse_duration(text: object) -> int:
    """The milliseconds in `90s`, `1.5h` or `1h30m`. A bare number has no unit, so it is refused."""
    written = text.strip().lower() if isinstance(text, str) else ""
    if re.fullmatch(f"(?:{_PART})+", written):
        total = round(sum(float(n) * _UNITS[unit] for n, unit in re.findall(_PART, written)))
        if 0 < total < 2**53:
            return total
    raise BadInput(f"{text!r} is not a length of time; write it like 90s, 30m, 1h or 7d")
