"""The body of a unified diff of two texts, in bounded time."""

import difflib
from collections import Counter
from itertools import pairwise

from libos import limits


def hunks(before: str, after: str) -> list[str]:
    old, new = _lines(before), _lines(after)
    if not _is_costly(old, new):
        return [*difflib.unified_diff(old, new, lineterm="")][2:]
    title = f"@@ -1,{len(old)} +1,{len(new)} @@ too costly to compare, so both are shown whole"
    return [title, *(f"-{line}" for line in old), *(f"+{line}" for line in new)]


def _lines(text: str) -> list[str]:
    *lines, last = text.split("\n")
    return [*lines, f"{last}\n\\ No newline at end of file"] if last else lines


def _is_costly(old: list[str], new: list[str]) -> bool:
    """difflib looks through the lines again after every change, which could take minutes."""
    counts, popular = Counter(new), len(new) // 100 + 1
    look = sum(1 + counts[line] * (counts[line] <= popular) for line in old)
    pairs = Counter(pairwise(old)), Counter(pairwise(new))
    breaks = max((pairs[0] - pairs[1]).total(), (pairs[1] - pairs[0]).total())
    return look * (min(breaks, len(old), len(new)) + 1) > limits.DIFF_WORK
