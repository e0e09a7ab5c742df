"""The words of an object, and of a query."""

import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

from libos import limits


def text_of(value: Any) -> str:
    return " ".join(_pieces(value))[: limits.INDEXED_CHARS].replace("\0", " ")


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [*value.items()]
    if isinstance(value, set | frozenset):  # whose order differs between interpreters
        yield from sorted(map(text_of, value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, int):
        yield str(value) if value.bit_length() < 1000 else ""
    elif value is not None and not isinstance(value, bytes):
        yield str(value)


def space_of(name: str) -> str:
    """One token for a namespace, by which a search skips all others."""
    return str(int(sha256(name[: name.index("/", 1)].encode()).hexdigest()[:15], 16))


def words_in(query: str) -> list[str]:
    words = [word for word in query.replace("\0", " ").split() if any(map(str.isalnum, word))]
    if not 0 < len(words) <= limits.QUERY_WORDS or len(query) > limits.QUERY_CHARS:
        raise ValueError(
            f"A query has 1 to {limits.QUERY_WORDS} words, in {limits.QUERY_CHARS} characters."
        )
    return words


def snippet(value: Any, query: str) -> str:
    text, words = text_of(value), re.findall(r"\w+", query)
    stems = [word[:4] for word in words]
    hits = (re.search("|".join(map(re.escape, each)), text, re.I) for each in (words, stems))
    start = max(0, next((hit.start() for hit in hits if hit), 0) - limits.SNIPPET_CHARS // 4)
    return text[start : start + limits.SNIPPET_CHARS]
