"""Two patterns and a text: matching agrees with a naive model, and no proof about it is wrong."""

from fnmatch import fnmatchcase

from libos.capabilities import containment
from libos.capabilities.containment import Shape
from libos.capabilities.globs import fold
from libos.capabilities.targets import EVERYTHING, canonical, compile_pattern, outline
from libos.errors import BadInput
from libos.policy.clues import Clues
from libos.policy.tools.spelling import literal
from tests.fuzz.mutations import fields, of_text

SEEDS = [
    b"**/*.key\nkeys/*.key\nkeys/a.key",
    b"src/**\nsrc/a?/[a-c]*\nsrc/ab/b.py",
    b"bank/pay*\nbank/pay\nbank/pay",
    b"a/**/b/**/c\na/b/c\na/b/c",
    b"*\n[!a]\nb",
    "**/café*\nCAFE\u0301\ncafe\u0301".encode(),
]
mutate = of_text(
    [*"*?[]!-/.ab\\{},ßéİ\u0301\u212a", "**", "/**/", "..", "[a-z]", "[!a]", "A", "ss"]
)


def check(data):
    first, second, written = fields(data, 3)
    for kind in ("path", "name", "tool"):
        if not (text := canonical(kind, written)):
            continue
        assert canonical(kind, text) == text
        for shape in (shapes := [*shapes_of(kind, first, second)]):
            matches = shape.pattern.matches(text)
            assert matches == model(kind, shape, text), (kind, shape)
            if kind == "path" and "/" in text:
                folder = text.rpartition("/")[0]
                assert shape.pattern.reaches(folder) or not matches, shape
                assert matches or not shape.pattern.covers(folder), shape
        check_proofs(kind, shapes, text)
        if kind != "tool" and len(text) < 100 and "\0" not in text:
            assert compile_pattern(kind, literal(text), False).matches(text)


def shapes_of(kind, *texts):
    for text in filter(None, texts):
        for wide in (False, True):
            try:
                yield Shape(text, compile_pattern(kind, text, wide), wide)
            except BadInput:
                break


def check_proofs(kind, shapes, text):
    """The index finds what matches, and the text disproves no claim of one within another."""
    matching = [it for it in shapes if it.pattern.matches(text)]
    for one in matching:
        for clue in one.pattern.clues():
            only = type("Only", (), {"clues": lambda _, clue=clue: [clue]})()
            assert Clues([(only, 1)]).candidates(outline(kind, text)), (kind, one, clue)
        for other in shapes:
            if other in matching:
                assert not containment.disjoint(one, other), (kind, one, other)
            else:
                assert not containment.contains(other, one), (kind, other, one)


def model(kind, shape, text):
    pattern = shape.text
    if shape.pattern is EVERYTHING:
        return True
    if kind == "tool" and "/" not in pattern:
        text = text.split("/")[-1]
    if kind == "path":
        last = pattern.split("/")[-1]
        folder = shape.wide and last != "." and not {*last} & {*"*?[]"}
        pattern += "/**" * (folder or not last)
    match = matches_path if kind == "path" else fnmatchcase
    return match(text, pattern) or (shape.wide and match(fold(text), fold(pattern)))


def matches_path(path, pattern):
    names, globs = (
        [it for it in each.split("/") if it not in ("", ".")] for each in (path, pattern)
    )
    places = {0}  # how many names the globs so far can take up
    for glob in globs:
        if glob == "**":
            places = {*range(min(places, default=len(names) + 1), len(names) + 1)}
        else:
            places = {at + 1 for at in places if at < len(names) and fnmatchcase(names[at], glob)}
    return len(names) in places
