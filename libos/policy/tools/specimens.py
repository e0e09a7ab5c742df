"""Guesses at targets and values that a pattern or test is about. Whoever uses one must try it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from libos.capabilities.action import OPS
from libos.capabilities.arguments import ArgumentTest, OneOf, Range, texts
from libos.capabilities.containment import Shape, shape_of, values_of
from libos.capabilities.globs import PathGlob, clean
from libos.capabilities.targets import EVERYTHING, canonical, outline
from libos.capabilities.urls import UrlPattern

_ANYTHING = {"url": ["https://example.com/", "http://localhost/"], "path": ["x", "x/y"]}
_REGEX = (
    (r"\(\?[a-zA-Z]+\)|\\[bAz]|(?<![\\\[])[$^]|(?:\\.|\[[^\]]*\]|[^\\)])[*?]\??", ""),
    (r"\[\^[^\]]*\]|\\[wS]|(?<!\\)\.", "x"),
    (r"\[(\\?.)[^\]]*\]", r"\1"),
    (r"\\[sW]", " "),
    (r"\\d", "1"),
    (r"(.)\{(\d{1,2})[^}]*\}", lambda found: found[1] * int(found[2])),
    (r"(?<!\\)\+", ""),
)


def _fill(glob: str, filler: str) -> str:
    sets = re.sub(r"\[(!?)(.)[^\]]*\]", lambda found: "_" if found[1] else found[2], glob)
    return sets.replace("?", "x").replace("*", filler)


def _path(pattern: PathGlob, deep: str, filler: str) -> str:
    parts = [deep if part == "**" else _fill(part, filler) for part in pattern.parts]
    return clean("/".join(filter(None, parts)))


def targets(kind: str, shape: Shape, filler: str = "x") -> Iterator[str]:
    """The plainest first. `filler` stands in for wildcards."""
    pattern = shape.pattern
    if pattern is EVERYTHING:
        yield from _ANYTHING.get(kind, ["x"])
    elif isinstance(pattern, PathGlob):
        name = filler.rpartition("/")[2]
        deeps = ("", filler, "x/y") if shape.text[-2:] != "**" else (filler, "", "x/y")
        yield from (_path(pattern, deep, it) for it in (name, "", "y") for deep in deeps)
    elif isinstance(pattern, UrlPattern):
        host = "example.com" if pattern.host == "*" else pattern.host.replace("*", "x")
        for path in targets("path", Shape("**", pattern.raw, False), filler):
            for scheme in ("https", "http") if pattern.scheme == "*" else [pattern.scheme]:
                for port in ("", ":8443") if pattern.port == "*" else [f":{pattern.port}"]:
                    url = f"{scheme}://{host}{port}/{path}"
                    yield canonical("url", url) or url
    elif kind == "command":
        yield from (f"{shape.text}{more}" for more in ("", f" {filler}"))
        yield from (f"./{shape.text}", "$X") if shape.wide else ()
    else:
        yield from (_fill(shape.text, it) for it in (filler, "", "y"))
        yield from [f"x/{_fill(shape.text, filler)}"] * (kind == "tool")


def clue(op: str, shape: Shape) -> str:
    """The text under which the index finds the patterns that might contain this one."""
    if OPS[op] == "command":
        return "/".join(shape.text.split())
    target = canonical(OPS[op], next(targets(OPS[op], shape)))
    return outline(OPS[op], target) if target else ""


def values(test: ArgumentTest) -> Iterator[Any]:
    """On both sides of it."""
    if isinstance(test, OneOf):
        yield from values_of(test)
        for value in values_of(test)[:2]:
            if isinstance(value, str):
                yield from ("other", value.swapcase())
            elif isinstance(value, int | float):
                yield from [not value] if isinstance(value, bool) else around(value)[1:3]
    elif isinstance(test, Range):
        yield from (it for bound in test.operand.values() for it in around(bound))
    else:
        yield "https://other.example/" if test.name == "url" else "other"
        for text in texts(test.operand):
            if test.name == "regex":
                yield from (_spelt(text, choice) for choice in range(8))
            else:
                kind, root = test.name, "/" * (test.name == "path" and text[0] == "/")
                yield from (root + it for it in targets(kind, shape_of(kind, text, False)))


def around(number: float) -> list[float]:
    return [number, number + 1, number - 1, round(number + 0.01, 9), round(number - 0.01, 9)]


def _spelt(regex: str, choice: int) -> str:
    def pick(text: str) -> str:
        return (options := re.split(r"(?<!\\)\|", text))[choice % len(options)]

    for pattern, replacement in _REGEX:
        regex = re.sub(pattern, replacement, regex)
    group, count = re.compile(r"(?<!\\)\((?:\?:)?((?:\\.|[^\\()])*)\)([*?]?)"), 1
    while count:
        regex, count = group.subn(lambda found: "" if found[2] else pick(found[1]), regex)
    return re.sub(r"\\(.)", r"\1", pick(regex))


def literals(cel: str) -> Iterator[Any]:
    for found in re.finditer(r"'([^']*)'|\"([^\"]*)\"|(?<![\w.])(\d{1,15}(?:\.\d+)?)", cel):
        text = found[1] or found[2] or ""
        yield from around((float if "." in found[3] else int)(found[3])) if found[3] else [text]
    yield from (True, False)


def put(data: Any, steps: list[str], value: Any) -> Any:
    """`data`, with this value at a field."""
    if not steps:
        return value
    step, rest = steps[0], steps[1:]
    if step == "*":
        return [put(data[0] if isinstance(data, list) and data else None, rest, value)]
    if step == "$json":
        import json

        before = None
        with suppress(TypeError, ValueError):
            before = json.loads(data)
        return json.dumps(put(before, rest, value))
    data, step = data if isinstance(data, dict) else {}, "x" if step == "$values" else step
    if step == "$keys":
        return {str(value): "x"}
    return {**data, step: put(data.get(step), rest, value)}
