"""Finds lines in a branch's files, in time linear in their size."""

from collections.abc import Iterable, Iterator
from typing import Any

from libos import limits


def search(files: Iterable[tuple[str, bytes]], pattern: str) -> list[dict[str, Any]]:
    """The matching lines. If there are too many, a last item with line 0 and no path says so."""
    expression = _compile(pattern)
    matches: list[dict[str, Any]] = []
    for path, data in files:
        if b"\0" in data:
            continue
        for line, text in _lines(expression, data.replace(b"\r\n", b"\n")):
            if len(matches) == limits.SEARCH_MATCHES:
                note = f"[cut after {len(matches)} matches: narrow the pattern or the path]"
                return [*matches, {"path": "", "line": 0, "text": note}]
            matches.append({"path": path, "line": line, "text": text})
    return matches


def _compile(pattern: str) -> Any:
    import re2

    if len(pattern) > limits.PATTERN_CHARS:
        raise ValueError(f"A search pattern may have {limits.PATTERN_CHARS} characters at most.")
    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture = False, True, True
    try:
        return re2.compile(b"(?m)" + pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        raise ValueError(f"{pattern!r} is not an RE2 regular expression: {reason}") from None


def _lines(expression: Any, data: bytes) -> Iterator[tuple[int, str]]:
    position, line = 0, 1
    while position < len(data) and (match := expression.search(data, position)):
        at = match.start()
        start = data.rfind(b"\n", 0, at) + 1
        if start == len(data):
            return
        end = data.find(b"\n", at)
        end = len(data) if end < 0 else end
        line += data.count(b"\n", position, start)
        first = max(start, min(at - limits.SEARCH_LINE_BYTES // 2, end - limits.SEARCH_LINE_BYTES))
        last = min(end, first + limits.SEARCH_LINE_BYTES)
        text = data[first:last].decode(errors="replace")
        yield line, "…" * (first > start) + text + "…" * (last < end)
        position, line = end + 1, line + 1
