"""Versioned objects. Each version is a record; the tables only help to find it.

An object's *name* is its key, or `/PID/key` if it is private. A *world* is where a tree writes:
that of a fork is named after it, and all other trees share the one named "".
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from libos.audit.records import Leaf, Records
from libos.memory import objects_text

Layers = list[tuple[str, int]]
"""Worlds, nearest first, each with the last position of the log that shows through."""
_PAST_ALL = "\U0010ffff"  # not printable, so it is in no key
_SEEK = "FROM objects WHERE world = ? AND position <= ? AND name"


@dataclass(frozen=True)
class Version:
    key: str
    version: int
    pid: str
    """With `step`, the call that wrote it."""
    step: int
    time: int
    deleted: bool
    record: int
    """Its place in the log."""
    labels: list[str]
    """Those that its writer had."""
    value: Any = None
    """Left out of a listing or a history. From a search, a snippet."""


class Page(NamedTuple):
    entries: list[Version]
    next: str | None
    """Pass it as `after` for the next page. None on the last."""


class Found(NamedTuple):
    """A version's record, checked."""

    position: int
    leaf: Leaf
    name: str
    erased: bool = False
    """It then counts as a deletion, so that no older version comes back."""

    @property
    def key(self) -> str:
        return key_of(self.name)

    @property
    def deleted(self) -> bool:
        return "deleted" in self.leaf or self.erased

    def describe(self, value: Any = None) -> Version:
        made = {field: self.leaf[field] for field in ("version", "pid", "step", "time")}
        made |= {"record": self.position, "labels": self.leaf.get("carries", [])}
        return Version(self.key, **made, deleted=self.deleted, value=value)


def key_of(name: str) -> str:
    return name.split("/", 2)[2] if name.startswith("/") else name


def row_of(found: Found) -> tuple[int, str, str, int]:
    return found.position, found.leaf["world"], found.name, found.leaf["version"]


def value_of(records: Records, found: Found) -> Any:
    """That of a `put` is among the call's arguments. Only a file's is in the version's record."""
    if found.deleted:
        return None
    if "put" in found.leaf:
        return records.read(found.leaf["put"])[1][0]["value"]
    return records.read(found.position)[1]["value"]


def words_of(found: Found, value: Any) -> tuple[int, str, str]:
    text = f"{found.key} {objects_text.text_of(value)}"
    return found.position, objects_text.space_of(found.name), text


class Objects:
    """All objects as one process sees them. It is for use inside a transaction."""

    def __init__(self, records: Records, layers: Layers) -> None:
        self._records, self._store, self.layers = records, records.store, layers

    def add(self, found: Found, value: Any) -> None:
        self._store.write("INSERT INTO objects VALUES (?, ?, ?, ?)", [row_of(found)])
        if not found.deleted:
            self._store.add_words(words_of(found, value))

    def find(self, name: str, version: int | None = None) -> Found | None:
        """That version, or else the latest, which may be a deletion."""
        for world, cut in self.layers:
            sql = f"SELECT position, version {_SEEK} = ? AND version BETWEEN ? AND ?"
            wanted = (1, 2**62) if version is None else (version, version)
            rows = self._store.query(
                f"{sql} ORDER BY version DESC LIMIT 1", (world, cut, name, *wanted)
            )
            for position, number in rows:
                leaf, said = self._records.read_or(position, gone := {"name": name})
                fits = leaf["kind"] == "object"
                found = Found(position, leaf, said["name"], said is gone) if fits else None
                if not found or row_of(found) != (position, world, name, number):
                    raise self._store.tampered(f"its index of objects differs at record {position}")
                return found
        return None

    def value(self, found: Found) -> Any:
        return value_of(self._records, found)

    def read(self, name: str, version: int | None) -> Version | None:
        found = self.find(name, version)
        return None if not found or found.deleted else found.describe(self.value(found))

    def history(self, name: str, after: str | None, limit: int) -> Page:
        """Newest first."""
        latest = self.find(name)
        first = latest.leaf["version"] if latest else 0
        first = first if after is None else min(first, _number(after) - 1)
        versions = filter(None, (self.find(name, number) for number in range(first, 0, -1)))
        return _page(versions, limit, Found.describe, lambda last: str(last.leaf["version"]))

    def listing(
        self, prefix: str, shows: Callable[[str], bool], after: str | None, limit: int
    ) -> Page:
        """In the order of their keys."""
        start = prefix if after is None else max(prefix, _beside(prefix, after) + "\x01")
        names = (name for name in self._names(start, prefix + _PAST_ALL) if shows(name))
        live = (found for found in map(self.find, names) if found and not found.deleted)
        return _page(live, limit, Found.describe, lambda last: last.key)

    def _names(self, start: str, end: str) -> Iterator[str]:
        """A seek for each name, so that an object's many versions cost nothing."""
        sql = f"SELECT CAST(name AS TEXT) {_SEEK} BETWEEN ? AND ? ORDER BY name LIMIT 1"
        while rows := [r for at in self.layers for r in self._store.query(sql, (*at, start, end))]:
            (name,) = min(rows)
            yield name
            start = name + "\x01"

    def search(
        self, query: str, prefix: str, shows: Callable[[str], bool], after: str | None, limit: int
    ) -> Page:
        """Newest first. A rank would be computed from all objects, hidden ones too."""
        before = 2**62
        if after is not None:
            version, _, key = after.partition(":")
            name, number = _beside(prefix, key), _number(version)
            last = self.find(name, number) if name.startswith(prefix) and shows(name) else None
            if last is None:
                raise ValueError(_NO_CURSOR)
            before = last.position
        return _page(
            self._hits(objects_text.words_in(query), prefix, shows, before),
            limit,
            lambda found: found.describe(objects_text.snippet(self.value(found), query)),
            lambda last: f"{last.leaf['version']}:{last.key}",
        )

    def _hits(
        self, words: list[str], prefix: str, shows: Callable[[str], bool], before: int
    ) -> Iterator[Found]:
        seen: dict[str, Found | None] = {}
        space = objects_text.space_of(prefix) if "/" in prefix else None
        while rows := self._store.find_words(space, words, before):
            for before, name in rows:
                if name not in seen:
                    seen[name] = (
                        self.find(name) if name.startswith(prefix) and shows(name) else None
                    )
                if (found := seen[name]) and found.position == before and not found.deleted:
                    yield found


_NO_CURSOR = "`after` takes the `next` of the page before."


def _number(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise ValueError(_NO_CURSOR)
    return int(text)


def _beside(prefix: str, key: str) -> str:
    """The name of a key that is as private as the prefix."""
    return prefix.removesuffix(key_of(prefix)) + key


def _page(
    found: Iterator[Found],
    limit: int,
    describe: Callable[[Found], Version],
    cursor: Callable[[Found], str],
) -> Page:
    some = [*islice(found, limit + 1)]
    more = cursor(some[limit - 1]) if len(some) > limit else None
    return Page([*map(describe, some[:limit])], more)
