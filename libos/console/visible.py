"""The characters that a person would not see, for the console and the terminal alike."""

import re
from collections.abc import Iterator
from itertools import groupby

# Python calls these printable, but they take up no room or look like a space.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)


def is_plain(text: str) -> bool:
    """It has no control, format, private or unassigned character, and no odd space."""
    return text.replace("\t", "").replace("\n", "").isprintable() and not _BLANK.search(text)


def runs(text: str) -> Iterator[tuple[bool, str]]:
    """The text in pieces, each with whether it is plain."""
    if is_plain(text):
        return iter([(True, text)])
    return ((plain, "".join(run)) for plain, run in groupby(text, is_plain))


def spelt(text: str) -> str:
    return "".join(run if plain else ascii(run)[1:-1] for plain, run in runs(text))
