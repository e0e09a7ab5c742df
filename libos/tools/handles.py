"""Text that is too long to show, and the tools with which a model looks into it.

Nothing here is stored: a resume makes the same handles again from the recorded results.
"""

import re
from hashlib import sha256
from itertools import islice

from pydantic import Field

from libos import limits
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.tools.builtin import NOTE_CHARS, Builtin

AROUND_CHARS = 80  # on each side of a match


class Shelf:
    def __init__(self, room: int) -> None:
        self.room = room  # characters in one result
        self.texts: dict[str, str] = {}

    def fit(self, text: str, room: int | None = None) -> str:
        """The text itself, or else a handle with its start and its end."""
        room = self.room if room is None else room
        if len(text) <= room:
            return text
        handle = "r" + sha256(text.encode()).hexdigest()[:10]
        self.texts[handle] = text
        half = max(0, min(room - NOTE_CHARS, limits.PREVIEW_CHARS)) // 2
        note = f"[Cut here. read_result has all {len(text)} characters, with handle={handle}.]"
        return f"{text[:half]}\n{note}\n{text[len(text) - half :]}"

    def text(self, handle: str) -> str:
        if handle not in self.texts:
            known = ", ".join(sorted(self.texts)[:20])
            raise ValueError(f"There is no handle {handle!r:.100}. There are: {known}.")
        return self.texts[handle]


class OnHandle(Builtin):
    op = ""
    handle: str
    _text: str
    _room: int

    @classmethod
    def offered(cls, catalog: Json) -> bool:
        return bool(catalog["handles"]) and (not cls.op or super().offered(catalog))

    def look_in(self, shelf: Shelf) -> None:
        self._text, self._room = shelf.text(self.handle), shelf.room - NOTE_CHARS


class ReadResult(OnHandle):
    """Read part of a long text, by its handle."""

    offset: int = Field(0, ge=0, description="How many characters to skip.")
    length: int = Field(10_000, ge=1, description="How many characters to read at most.")

    async def run(self, proc: Process) -> str:
        text, room = self._text, self._room
        if self.offset >= len(text):
            raise ValueError(f"{self.handle} has only {len(text)} characters.")
        end = self.offset + min(self.length, room)
        note = f"\n[Cut at {end} of {len(text)} characters. Read on with offset={end}.]"
        return text[self.offset : end] + note * (end < len(text))


class SearchResult(OnHandle):
    """Find where a long text has some exact words, in any case, by its handle."""

    text: str = Field(min_length=1, max_length=NOTE_CHARS)
    offset: int = Field(0, ge=0, lt=2**62, description="How many characters to skip.")

    async def run(self, proc: Process) -> str:
        text, room = self._text, self._room
        hits = re.compile(re.escape(self.text), re.IGNORECASE).finditer(text, self.offset)
        lines: list[str] = []
        for hit in islice(hits, limits.HANDLE_MATCHES + 1):
            start = max(0, hit.start() - AROUND_CHARS)
            line = f"offset {start}: {text[start : hit.end() + AROUND_CHARS]}"
            room -= len(line) + 1
            if len(lines) == limits.HANDLE_MATCHES or (lines and room < 0):
                lines.append(f"[There are more. Search on with offset={hit.start()}.]")
                break
            lines.append(line)
        return "\n".join(lines) or "No matches."


class SaveResult(OnHandle):
    """Write all of a long text to a file, by its handle."""

    op = "fs.write"
    path: str

    async def run(self, proc: Process) -> str:
        await proc.fs.write(self.path, self._text)
        return f"Wrote {len(self._text)} characters to {self.path}."


TOOLS: dict[str, type[Builtin]] = {
    "read_result": ReadResult,
    "search_result": SearchResult,
    "save_result": SaveResult,
}
