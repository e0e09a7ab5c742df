"""Rows of results, how each is judged, and their Markdown."""

from typing import NamedTuple

FAILED = "**failed to run**"
TIMES = "\N{MULTIPLICATION SIGN}"


class Row(NamedTuple):
    work: str
    ours: str = ""
    peer: str = ""
    ratio: str = ""
    target: str = ""
    result: str = ""


def faster(work, ours, peers, target=None):
    """Our slowest way against the peers' fastest. Both are dicts of seconds by name."""
    best = min(peers, key=peers.get)
    ratio = peers[best] / max(ours.values())
    row = Row(work, durations(ours), f"{duration(peers[best])} ({best})", times(ratio))
    if target is None:
        return row
    return row._replace(target=f"≥ {target}{TIMES}", result=verdict(ratio >= target))


def within(work, large, small, about_small, target=None):
    """libos against itself, where the ratio is a slowdown."""
    ratio = large / small
    row = Row(work, duration(large), f"{duration(small)} ({about_small})", times(ratio))
    if target is None:
        return row
    return row._replace(target=f"≤ {target}{TIMES}", result=verdict(ratio <= target))


def verdict(met):
    return "met" if met else "**missed**"


def times(ratio):
    return _digits(ratio) + TIMES


def duration(seconds):
    if seconds >= 1:
        return f"{_digits(seconds)} s"
    return f"{_digits(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_digits(seconds * 1e6)} µs"


def durations(named):
    if len(named) == 1:
        return duration(*named.values())
    return ", ".join(f"{duration(seconds)} ({name})" for name, seconds in named.items())


def megabytes(size):
    return f"{_digits(size / 1e6)} MB"


def _digits(number):
    return f"{number:,.{2 if number < 10 else 1 if number < 100 else 0}f}"


def markdown(rows):
    head = [("Work", "libos", "Against", "Ratio", "Target", "Result"), ["---"] * len(Row._fields)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [*head, *rows])
