"""The proof that one grant is within another never holds where an action shows otherwise."""

import itertools
import random

import pytest

from libos.capabilities.action import Action
from libos.capabilities.globs import ToolGlob
from libos.capabilities.grants import Grant
from libos.capabilities.narrowing import delegate
from libos.errors import Denied

SEGMENTS = ["a", "b", "ab", "*", "**", "a*", "*b", "?", "[ab]"]
PATHS = [
    "/".join(it) for n in (1, 2, 3) for it in itertools.product(["a", "b", "ab", "c"], repeat=n)
]
URLS = [f"{s}://{h}/{p}" for s in ("http", "https") for h in ("x.io", "a.x.io") for p in PATHS[:20]]
KINDS = {
    "fs.read": (lambda rng: "/".join(rng.choices(SEGMENTS, k=rng.randint(1, 3))), PATHS),
    "model": (lambda rng: "".join(rng.choices("ab*?", k=rng.randint(1, 3))), PATHS),
    "tool": (lambda rng: "".join(rng.choices("ab*/?", k=rng.randint(1, 4))), PATHS),
    "exec": (
        lambda rng: rng.choice(["*", "a", "a b", "a b c", "b", "X=1 a"]),
        ["a", "a b", "a c", "a b c", "b", "X=1 a"],
    ),
    "net": (
        lambda rng: (
            rng.choice(["", "https://"])
            + rng.choice(["*", "x.io", "*.x.io", "a.x.io"])
            + rng.choice(["", "/a", "/a/**", "/*", "/*/b"])
        ),
        URLS,
    ),
}
TESTS = [1, [1, 2], {"le": 1}, {"lt": 3}, {"gt": 0, "le": 2}, "a", {"glob": "a*"}, {"glob": "*"}]


@pytest.mark.parametrize(
    ("outer", "inner", "within"),
    [("x*", "srv/x*", False), ("x*", "srv/xy", True), ("*_file", "srv/*_file", True)],
)
def test_a_star_after_a_server_spans_slashes(outer, inner, within):
    assert ToolGlob(outer, False).contains(ToolGlob(inner, False)) == within


def grant(rng, op, id):
    spec = {"op": op, "target": KINDS[op][0](rng)}
    if rng.random() < 0.3:
        spec["except"] = KINDS[op][0](rng)
    if rng.random() < 0.3:
        spec["args"] = {"n": rng.choice(TESTS)}
    return Grant.parse(spec, id, 0)


@pytest.mark.parametrize("op", KINDS)
def test_what_is_proved_within_a_grant_matches_nothing_outside_it(op):
    rng, proved = random.Random(0), 0
    for _ in range(600):
        outer, inner = grant(rng, op, "g1"), grant(rng, op, "g2")
        delegate(outer, [outer])
        try:
            delegate(inner, [outer])
        except Denied:
            continue
        proved += 1
        for target in KINDS[op][1]:
            action = Action(op, target, {"n": rng.choice([0, 1, 2, 3, "a", "ab", "b"])})
            assert outer.matches(action) or not inner.matches(action), (outer.spec, inner.spec)
    assert 30 < proved < 400
