"""Globs over names and paths. No match takes more than pattern length times text length.

A *wide* pattern is one for which matching is the safe answer: the target of a deny or defer rule,
or the `except` of a grant or permit. It also matches in any case and Unicode form, and
takes a no-break space for a plain one.
"""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from unicodedata import normalize

from libos.errors import BadInput

Match = Callable[[str], bool]
Clue = tuple[str, str]
"""Something true of all that a pattern matches, for the index: the text has this `part` between
slashes, this `start` or this `end`, or its last part, the `name`, starts like this."""

_WILD = re.compile(r"[*?\[\]]")


def fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    return normalize("NFC", normalize("NFD", text).casefold()).replace("\xa0", " ")


def clean(path: str) -> str:
    """A path without `.`, `..` or doubled slashes, except for any `..` that it starts with."""
    if path and "/." not in path and "//" not in path and path[0] != "." and path[-1] != "/":
        return path
    from posixpath import normpath

    return normpath(path).replace("//", "/")


def is_literal(pattern: str) -> bool:
    return not _WILD.search(pattern)


def glob_contains(outer: str, inner: str) -> bool:
    """Read as plain text, the wildcards of `inner` can be matched only by a `*`."""
    if outer in (inner, "*") or is_literal(inner):
        return outer == inner or fnmatchcase(inner, outer)
    return "[" not in inner + outer and "?" not in outer and fnmatchcase(inner, outer)


class Pattern:
    """Matches everything. Each kind of pattern narrows it."""

    literal: str | None = None  # a text that it is known to match, which spares a call

    def matches(self, text: str) -> bool:
        return True

    def reaches(self, folder: str) -> bool:
        """Whether it could match this folder or anything beneath it."""
        return self.matches(folder)

    def covers(self, folder: str) -> bool:
        """Whether it matches this folder and everything beneath it."""
        return self.matches(folder)

    def contains(self, other: "Pattern") -> bool:
        """Whether it provably matches all that another pattern of its kind does."""
        return True

    def clues(self) -> list[Clue]:
        return []


class NameGlob(Pattern):
    """`*` matches any run of characters, slashes too."""

    def __init__(self, pattern: str, wide: bool) -> None:
        _refuse_braces(pattern)
        self.text, self.literal = pattern, pattern if is_literal(pattern) else None
        self._exact = _glob(pattern)
        self._folded = _glob(fold(pattern)) if wide else None

    def matches(self, text: str) -> bool:
        return self._exact(text) or (self._folded is not None and self._folded(fold(text)))

    def contains(self, other: Pattern) -> bool:
        return isinstance(other, NameGlob) and glob_contains(self.text, other.text)

    def clues(self) -> list[Clue]:
        start, *rest = _WILD.split(self.text)
        if not rest and "/" not in start:
            return [("part", start)]
        return [("start", start), ("end", rest[-1] if rest else "")]


class ToolGlob(NameGlob):
    """A bare name matches that tool on every server."""

    def matches(self, text: str) -> bool:
        name = text if "/" in self.text else text.rpartition("/")[2]
        return self._exact(name) or (self._folded is not None and self._folded(fold(name)))

    def contains(self, other: Pattern) -> bool:
        if not isinstance(other, ToolGlob):
            return False
        if "/" in self.text:
            return "/" in other.text and super().contains(other)
        _, slash, name = other.text.rpartition("/")
        if slash and not is_literal(name):  # srv/x* takes in srv/x/y, whose name is y
            after = name.rpartition("*")[2]
            known = "*" in name and is_literal(after)
            return self.text == "*" or (known and glob_contains(self.text, f"*{after}"))
        return glob_contains(self.text, name)

    def clues(self) -> list[Clue]:
        clues = super().clues()
        if "/" in self.text:
            return clues
        return [("name" if place == "start" else place, text) for place, text in clues]


class PathGlob(Pattern):
    """`*` stays in a segment and `**` spans zero or more. Takes paths that are already clean."""

    def __init__(self, pattern: str, wide: bool) -> None:
        _refuse_braces(pattern)
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        if ".." in parts or "\\" in pattern:
            raise BadInput(f"write {pattern!r} with forward slashes and without `..`")
        if any("**" in part and part != "**" for part in parts):
            raise BadInput(f"** must stand alone between slashes in {pattern!r}, as in **/*.key")
        self.parts = [*parts, "**"] if pattern.endswith("/") else parts
        self._exact = _segments(self.parts)
        self._folded = _segments([fold(part) for part in self.parts]) if wide else None

    def matches(self, text: str) -> bool:
        return _walk(self._exact, text, False) or (
            self._folded is not None and _walk(self._folded, fold(text), False)
        )

    def reaches(self, folder: str) -> bool:
        return _walk(self._exact, folder, True) or (
            self._folded is not None and _walk(self._folded, fold(folder), True)
        )

    def covers(self, folder: str) -> bool:
        return self.parts[-1:] == ["**"] and self.matches(folder)

    def contains(self, other: Pattern) -> bool:
        def segment(part: str) -> Match | None:
            return None if part == "**" else lambda its: its != "**" and glob_contains(part, its)

        inner = "/".join(other.parts) if isinstance(other, PathGlob) else "**"
        return _walk([*map(segment, self.parts)], inner, False)

    def clues(self) -> list[Clue]:
        pieces = _WILD.split("/".join(self.parts))
        return [
            *(("part", part) for part in reversed(self.parts) if not _WILD.search(part)),
            *(("name", _WILD.split(part)[0]) for part in self.parts[-1:]),
            # `a/**` matches `a` and `**/a` matches `a`, so those slashes prove nothing.
            ("start", pieces[0].removesuffix("/")),
            ("end", pieces[-1].removeprefix("/")),
        ]


def workspace_glob(pattern: str, wide: bool) -> PathGlob:
    """To stop at a folder by its name, and not at what it holds, would only seem to protect it."""
    last = pattern.rpartition("/")[2]
    return PathGlob(f"{pattern}/" if wide and is_literal(last) and last != "." else pattern, wide)


def _refuse_braces(pattern: str) -> None:
    # Read literally, a deny of `*.{key,pem}` would load and protect nothing.
    if "{" in pattern and "," in pattern.partition("{")[2].partition("}")[0]:
        raise BadInput(f"braces aren't expanded in {pattern!r}; write a list of patterns")


def _glob(pattern: str) -> Match:
    if not _WILD.search(pattern):
        return pattern.__eq__
    if not _WILD.search(pattern[1:]) and pattern[0] == "*":
        return lambda text: text.endswith(pattern[1:])
    if not _WILD.search(pattern[:-1]) and pattern[-1] == "*":
        return lambda text: text.startswith(pattern[:-1])
    return lambda text: fnmatchcase(text, pattern)  # its stars are atomic groups: no backtracking


def _segments(parts: list[str]) -> list[Match | None]:
    return [None if part == "**" else _glob(part) for part in parts]


def _walk(segments: list[Match | None], path: str, beneath: bool) -> bool:
    """On a mismatch only the latest `**` takes one more segment; earlier ones never need to."""
    parts = [] if path in (".", "") else path.split("/")
    size, count = len(segments), len(parts)
    at = seen = spanned = 0
    retry = -1
    while seen < count:
        if at < size:
            segment = segments[at]
            if segment is None:
                at = retry = at + 1
                spanned = seen
                if at == size or beneath:
                    return True
                continue
            if segment(parts[seen]):
                at += 1
                seen += 1
                continue
        if retry < 0:
            return False
        at = retry
        seen = spanned = spanned + 1
    return beneath or not any(segments[at:])
