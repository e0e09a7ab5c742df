"""A naive evaluator, which shares no code with the real one, is its specification."""

import json
import math
import operator
import posixpath
import re
from fnmatch import fnmatchcase
from unicodedata import normalize

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libos import limits
from libos.capabilities.action import Action
from libos.capabilities.grants import Grant
from libos.policy.baseline import BASELINE
from libos.policy.policy import Policy

ABSENT = object()
WHENS = {
    "args.n > 1": lambda args: args["n"] > 1 if type(args.get("n")) in (int, float) else None,
    "has(args.s)": lambda args: "s" in args,
}


def fold(text):
    return normalize("NFC", normalize("NFD", text).casefold())


def sort(value):
    if type(value) in (int, float):
        return "number" if math.isfinite(value) else None
    return type(value)


def walk(pattern, path, beneath):
    if not path:
        return beneath or set(pattern) <= {"**"}
    if pattern[:1] == ["**"]:
        return walk(pattern[1:], path, beneath) or walk(pattern, path[1:], beneath)
    return pattern and fnmatchcase(path[0], pattern[0]) and walk(pattern[1:], path[1:], beneath)


def runs(pattern, command, wide):
    """For one command of plain words, short options and `$X`."""
    if pattern == "*":
        return True
    if command.startswith("$X"):
        return wide
    if not wide:
        return command.split()[: len(pattern.split())] == pattern.split()
    (name, *wanted), (program, *words) = fold(pattern).split(), fold(command).split()

    def atoms(words):
        return {atom for w in words for atom in ([f"-{c}" for c in w[1:]] if w[0] == "-" else [w])}

    same = posixpath.basename(name) == posixpath.basename(program)
    return same and ("$x" in words or atoms(wanted) <= atoms(words))


def widened(pattern):
    return pattern if re.search(r"[*?\[][^/]*$", pattern) else f"{pattern}/**"


def meets(op, pattern, target, wide, beneath=False):
    if op == "exec":
        return runs(pattern, target, wide)
    if wide and op == "fs.read":
        pattern = widened(pattern)
    if wide and meets(op, fold(pattern), fold(target), False, beneath):
        return True
    if op == "fs.read":
        return walk(pattern.split("/"), [] if target == "." else target.split("/"), beneath)
    bare = op == "tool" and "/" not in pattern
    return fnmatchcase(target.split("/")[-1] if bare else target, pattern)


def answer(name, operand, value, wide):
    if name in ("eq", "in"):
        alike = [x for x in (operand if name == "in" else [operand]) if sort(x) == sort(value)]
        if wide and type(value) is str:
            alike, value = [fold(x) for x in alike], fold(value)
        return value in alike if alike else None
    if name in ("lt", "le", "gt", "ge"):
        return getattr(operator, name)(value, operand) if sort(value) == "number" else None
    if type(value) is not str:
        return None
    if name == "glob":
        return meets("model", operand, value, wide)
    return bool(re.search(operand, value, re.I) if wide else re.fullmatch(operand, value))


def fires(rule, op, target, args, folder):
    wide = rule["effect"] != "permit"
    folder = folder and op == "fs.read"
    if rule["op"] != op:
        return False
    if not any(meets(op, each, target, wide, folder and not wide) for each in rule["target"]):
        return False
    for each in rule.get("except", []):
        partial = folder and not wide and not widened(each).endswith("**")
        if not partial and meets(op, each, target, not wide, folder and wide):
            return False
    answers = [
        answer(name, operand, args.get(field, ABSENT), wide)
        for field, tests in rule.get("args", {}).items()
        for name, operand in tests.items()
    ]
    if "when" in rule:
        answers.append(None if any(x != x for x in args.values()) else WHENS[rule["when"]](args))
    return False not in answers if wide else all(answers)


def decide(default, rules, action, folder):
    op, target, args = action
    if op == "fs.read":
        target = posixpath.normpath(target)
        if target.split("/")[0] in ("", ".."):
            return "deny", []
    for effect in ("deny", "defer", "permit"):
        ids = [
            r["id"] for r in rules if r["effect"] == effect and fires(r, op, target, args, folder)
        ]
        if ids:
            return effect, ids[: limits.DECIDING_RULES]
    return default, []


WORDS = ["a", "A", "b", "ab", "a.k", ".k", "é", "e\u0301", "É", "ß", "ss", "e\u0323\u0301"]
GLOBS = [*WORDS, "*", "a*", "*b", "*.k", "a*k", "?", "[ab]*", "[!A]", "é*", "*s"]
NUMBERS = [0, 1, 1.0, 1.5, 2, 3]
VALUES = [*WORDS[:7], *NUMBERS, True, None, "1", ["a"], math.nan, math.inf, ABSENT]


def some(random, choices, most):
    return [random.choice(choices) for _ in range(random.randint(1, most))]


def pattern(random, op):
    return "/".join(
        some(random, GLOBS + ["**"] * 8, 3) if op == "fs.read" else some(random, GLOBS, 2)
    )


def argument_tests(random):
    low, high = sorted(random.sample([0, 1, 1.5, 2, 3], 2))
    return random.choice(
        [
            {"eq": random.choice([*WORDS[:7], *NUMBERS, True])},
            {"in": some(random, WORDS[:4] + NUMBERS[:2], 3)},
            {random.choice(["lt", "le", "gt", "ge"]): random.choice(NUMBERS)},
            {random.choice(["gt", "ge"]): low, random.choice(["lt", "le"]): high},
            {"glob": random.choice(GLOBS)},
            {"regex": random.choice(["a", "^a+", "[ab]+"])},
        ]
    )


def make_rule(random, id, op, effects, crowded):
    rule = {"id": id, "effect": random.choice(effects), "op": op}
    rule["target"] = ["**"] if crowded else [pattern(random, op) for _ in some(random, "x", 2)]
    if random.random() < 0.2:
        rule["except"] = [pattern(random, op)]
    if crowded or random.random() < 0.2:
        rule["args"] = {field: argument_tests(random) for field in some(random, "nst", 3)}
    if random.random() < 0.1:
        rule["when"] = random.choice(list(WHENS))
    return rule


def make_action(random, op):
    args = {field: value for field in "nst" if (value := random.choice(VALUES)) is not ABSENT}
    return Action(op, "/".join(some(random, [*WORDS, ".", ".."], 3)), args)


RANDOM = st.randoms(use_true_random=True)
OPS = st.sampled_from(["fs.read", "tool", "model"])
EFFECTS = st.lists(st.sampled_from(["deny", "defer", "permit"]), min_size=1, max_size=3)


@settings(max_examples=400)
@given(RANDOM, OPS, EFFECTS, st.booleans(), st.sampled_from([1, 5, 20, 80]))
@pytest.mark.slow
def test_the_index_agrees_with_the_specification(random, op, effects, crowded, count):
    rules = [make_rule(random, f"r{n}", op, effects, crowded) for n in range(count)]
    default = random.choice(["deny", "defer", "permit"])
    data = {"default": default, "rules": rules, "disable": [rule["id"] for rule in BASELINE]}
    policy = Policy.parse(json.dumps(data))
    for _ in range(40):
        action, folder = make_action(random, op), random.random() < 0.3
        assert policy.decide(action, folder=folder)[:2] == decide(default, rules, action, folder)


@given(RANDOM, OPS, st.booleans())
def test_a_grant_matches_as_a_permit_does(random, op, crowded):
    rule = make_rule(random, "r", op, ["permit"], crowded)
    rule.pop("when", None)
    grant = Grant.parse({key: rule[key] for key in rule.keys() - {"id", "effect"}}, "g", 0)
    for _ in range(40):
        action, folder = make_action(random, op), random.random() < 0.3
        assert grant.matches(action, folder) == (
            decide("deny", [rule], action, folder)[0] == "permit"
        )


def command(random, extra):
    program = random.choice(["a", "A", "b", "./a", "/x/b", "é", "e\u0301", *extra])
    words = random.choices(["x", "X", "y", "-p", "-q", "-qp", *extra], k=random.randint(0, 2))
    return " ".join([program, *words])


@settings(max_examples=200)
@given(RANDOM, EFFECTS, st.sampled_from([1, 5, 20]))
@pytest.mark.slow
def test_a_line_gets_the_strictest_verdict_of_its_commands(random, effects, count):
    rules = [make_rule(random, f"r{n}", "exec", effects, False) for n in range(count)]
    for rule in rules:
        for key in rule.keys() & {"target", "except"}:
            rule[key] = ["*" if random.random() < 0.1 else command(random, []) for _ in rule[key]]
    default = random.choice(["deny", "defer", "permit"])
    policy = Policy.parse(json.dumps({"default": default, "rules": rules}))
    for _ in range(20):
        args = make_action(random, "exec").args
        commands = [command(random, ["$X"]) for _ in some(random, "x", 3)]
        line = random.choice(["; ", " | ", " && "]).join(commands)
        line = random.choice(["{}", "({})", "sh -c '{}'", "cd x; {}"]).format(line)
        each = [decide(default, rules, Action("exec", text, args), False) for text in commands]
        verdict = min((v for v, _ in each), key=["deny", "defer", "permit"].index)
        deciding = [ids for v, ids in each if v == verdict][: 1 if verdict == "deny" else None]
        ids = list(dict.fromkeys(id for ids in deciding for id in ids))
        assert policy.decide(Action("exec", line, args))[:2] == (verdict, ids)


def test_the_index_finds_a_prefix_whose_accents_normalising_reorders():
    rule = {"id": "r", "effect": "deny", "op": "fs.read", "target": ["é*"]}
    action = Action("fs.read", "é\u0323")
    policy = Policy.parse(json.dumps({"rules": [rule]}))
    assert policy.decide(action)[:2] == decide("deny", [rule], action, False) == ("deny", ["r"])
