"""Every limit is on its page, with its value."""

import importlib
import re
from pathlib import Path

import pytest

from libos import limits

ROOT = Path(__file__).parents[1]
SIZES = {"GiB": limits.GIB, "MiB": limits.MIB, "KiB": limits.KIB, "bytes": 1}
TIMES = {"days": 86_400, "h": 3600, "s": 1, "ms": 0.001}


def defined():
    names = filter(str.isupper, vars(limits).keys() - {"KIB", "MIB", "GIB"})
    return {name: getattr(limits, name) for name in names}


def sources():
    return {path: path.read_text() for path in (ROOT / "libos").rglob("*.py")}


def elsewhere(names):
    """Those that are set beside the code that they bound."""
    return {
        name: getattr(importlib.import_module(".".join(parts)), name)
        for path, text in sources().items()
        for parts in [path.relative_to(ROOT).with_suffix("").parts]
        for name in names & {*re.findall(r"(?m)^(\w+) = ", text)}
    }


def shown(name, value):
    if isinstance(value, dict):
        return ", ".join(f"{amount} `{key}`" for key, amount in value.items())
    units = SIZES if "BYTES" in name else TIMES if "SECONDS" in name else {}
    for unit, size in units.items():
        if (count := round(value / size, 9)) % 1 == 0:
            return f"{count:,.0f} {unit}"
    return f"{value:,}"


@pytest.mark.slow
def test_the_page_has_every_limit_and_its_value():
    rows = re.findall(
        r"(?m)^\| `([A-Z_]+)` \| (.+?) \| .+ \|$", (ROOT / "docs/limits.md").read_text()
    )
    values = defined() | elsewhere(dict(rows).keys() - defined().keys())
    assert sorted(rows) == sorted((name, shown(name, value)) for name, value in values.items())


def test_every_limit_is_used():
    others = (text for path, text in sources().items() if path.name != "limits.py")
    assert defined().keys() - {*re.findall(r"[A-Z_]{4,}", "".join(others))} == set()
