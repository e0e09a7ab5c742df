"""`policy diff` says "no wider" only of what is, and shows a run for what is wider."""
# ruff: noqa: E501 - a case a line

import json
import shlex
from itertools import product
from random import Random

import pytest

from libos import Action, BadInput, Policy
from libos.capabilities.commands import parts
from libos.capabilities.containment import Shape, contains, disjoint, excludes, implies
from libos.capabilities.selectors import Selector
from libos.policy.situation import Actor
from libos.policy.tools.parts import tests_of as parsed
from libos.policy.tools.widening import compare
from libos.policy.trial import Trial, parts_of
from libos.policy.verdicts import STRICTNESS
from tests.cli.shell import agentctl, data

pytestmark = pytest.mark.slow
PAY = "op: tool, target: pay"
LABELS = "labels: {u: [{op: tool, target: inbox}, {op: net}]}"
ROLES = "roles: {boss: [ann, bob, eve]}"
TRUST = "trusted: {book: {op: tool, target: contacts, fields: ['*.email']}}"
STAGES = "stages: {one: , two: {op: tool, target: outline}}"
ASK = f"defer, {PAY}, approvers: {{role: boss, quorum: 2}}, expires: 1h"
RISKY = ["score, op: tool, target: look, weight: 2", f"deny, {PAY}, risk: 10"]


def text(default, *said):
    rules = [it for it in said if it.split(",")[0] in (*STRICTNESS, "score")]
    lines = [f"  - {{id: r{at}, effect: {it}}}" for at, it in enumerate(rules)]
    return "\n".join(
        [f"default: {default}", *(it for it in said if it not in rules), "rules:", *lines]
    )


def edit(before, after, *said):
    old = text(*said)
    assert before in old
    return old, old.replace(before, after)


# The new policy of each is wider than the old, which is in turn no wider than the new.
WIDER = {
    "bound": edit("100", "200", "deny", f"permit, {PAY}, args: {{n: {{le: 100}}}}"),
    "threshold": edit("100", "200", "permit", f"defer, {PAY}, args: {{n: {{gt: 100}}}}"),
    "list": edit("b]", "b, c]", "deny", f"permit, {PAY}, args: {{to.*: [a, b]}}"),
    "glob": edit("'*@a.com'", "'*'", "deny", f"permit, {PAY}, args: {{to: {{glob: '*@a.com'}}}}"),
    "regex": edit(", 'rm -\\w+'", "", "permit", f"deny, {PAY}, args: {{q: {{regex: [a, 'rm -\\w+']}}}}"),
    "path": edit("src/**", "**", "deny", "permit, op: fs.read, target: 'src/**'"),
    "less denied": edit("**/*.key", "*.key", "permit", "deny, op: fs.read, target: '**/*.key'"),
    "except": edit("key'", "key', except: a/b.key", "permit", "deny, op: fs.read, target: '**/*.key'"),
    "url": edit("/v1/**", "", "deny", "permit, op: net, target: 'https://a.com/v1/**'"),
    "command": edit("git status", "git", "deny", "permit, op: exec, target: git status"),
    "denied command": edit("push", "push -f", "permit", "deny, op: exec, target: git push"),
    "effect": edit("effect: deny", "effect: defer", "permit", f"deny, {PAY}"),
    "default": edit("default: deny", "default: defer", "deny", f"permit, {PAY}"),
    "shadow": edit("pay", "pay, mode: shadow", "permit", f"deny, {PAY}"),
    "shadow file": edit("rules:", "mode: shadow\nrules:", "deny", f"permit, {PAY}"),
    "baseline": edit("rules:", "disable: [baseline-ssh]\nrules:", "permit"),
    "private": edit("rules:", "disable: [baseline-private-net]\nrules:", "permit"),
    "when": edit(", when: 'args.n < 5'", "", "deny", f"permit, {PAY}, when: 'args.n < 5'"),
    "image": edit("bill", "[bill, ops]", "deny", f"permit, {PAY}, image: bill"),
    "context": edit("gold", "[gold, tin]", "deny", f"permit, {PAY}, context: {{plan: gold}}"),
    "unless": edit("pay", "pay, unless: {args: {to: a}}", "permit", f"deny, {PAY}"),
    "quorum": edit("quorum: 2", "quorum: 1", "permit", ROLES, ASK),
    "members": edit("eve", "eve, joe", "permit", ROLES, ASK),
    "expiry": edit("1h", "2h", "permit", ROLES, ASK),
    "remember": edit("1h", "1h, remember: true", "permit", ROLES, ASK),
    "fewer fixed": edit("to, n", "to", "permit", f"defer, {PAY}, remember: [to, n]"),
    "count": edit("max: 5", "max: 6", "permit", f"deny, {PAY}, over: {{max: 5, per: 1h}}"),
    "sum": edit("500", "900", "permit", f"deny, {PAY}, over: {{sum: n, max: 500, per: 1h}}"),
    "window": edit("1h", "1m", "permit", f"deny, {PAY}, over: {{max: 5, per: 1h}}"),
    "scope": edit("1h", "1h, scope: tree", "permit", f"deny, {PAY}, over: {{max: 5, per: 1h}}"),
    "label source": edit(", {op: net}", "", "permit", LABELS, f"deny, {PAY}, labelled: u"),
    "untested label": edit(", {op: net}", "", "permit", LABELS),
    "trusted field": edit("email'", "email', '*.note'", "permit", TRUST, f"deny, {PAY}, unless: {{from: {{to: book}}}}"),
    "goal": edit("to: book", "to: [book, goal]", "deny", TRUST, f"permit, {PAY}, from: {{to: book}}"),
    "within": edit("1m", "9m", "deny", "permit, op: tool, target: look", f"permit, {PAY}, after: {{op: tool, target: look, same: [id], within: 1m}}"),
    "stage": edit("stage: two", "stage: [one, two]", "deny", STAGES, f"permit, {PAY}, stage: two"),
    "weight": edit("weight: 2", "weight: 1", "permit", *RISKY),
    "risk": edit("risk: 10", "risk: 20", "permit", *RISKY),
    "half life": edit("2h", "1m", "permit", "risk: {half_life: 2h}", *RISKY),
}  # fmt: skip


@pytest.mark.parametrize("name", WIDER)
def test_a_widening_is_shown_and_its_reverse_is_proved_no_wider(name):
    old, new = map(Policy.parse, WIDER[name])
    assert any(each.status == "wider" and each.witness for each in compare(old, new))
    assert compare(new, old) == compare(old, old) == compare(new, new) == []


def test_more_quarantined_labels_and_more_signers_are_wider():
    old, new = edit("rules:", "quarantine: [u]\nrules:", "permit", LABELS)
    assert [it.status for it in compare(Policy.parse(old), Policy.parse(new))] == ["wider"]
    assert compare(Policy.parse(new), Policy.parse(old)) == []
    one, two = (Policy.restore(f"signers: {keys}", system=True) for keys in ("[a]", "[a, b]"))
    assert compare(one, two) and not compare(two, one)


SAME = [
    ([f"permit, {PAY}, args: {{to: [a, b]}}"], [f"permit, {PAY}, args: {{to: {it}}}" for it in "ab"]),
    (
        [f"permit, {PAY}, args: {{n: {{le: 9}}}}"],
        [f"permit, {PAY}, args: {{n: {{lt: 5}}}}", f"permit, {PAY}, args: {{n: {{ge: 5, le: 9}}}}"],
    ),
    (["permit, op: tool, target: [a, b]"], ["permit, op: tool, target: b, reason: Why", "permit, op: [tool], target: [a]"]),
    ([f"permit, {PAY}, args: {{n: {{le: 9}}}}", f"deny, {PAY}, args: {{n: {{gt: 99}}}}"], [f"permit, {PAY}, args: {{n: {{le: 9}}}}"]),
    (["permit, op: tool", f"deny, {PAY}, over: {{max: 5, per: 60m}}"], [f"deny, {PAY}, over: {{per: 1h, max: 5}}", "permit, op: tool"]),
]  # fmt: skip


@pytest.mark.parametrize(("one", "other"), SAME)
def test_another_wording_is_no_wider(one, other):
    one, other = (Policy.parse(text("deny", *each)) for each in (one, other))
    assert compare(one, other) == compare(other, one) == []


def test_what_it_can_neither_prove_nor_show_is_unknown():
    old, new = edit("n < 5", "n + 1 < 6", "deny", f"permit, {PAY}, when: 'args.n < 5'")
    assert [it.status for it in compare(Policy.parse(old), Policy.parse(new))] == ["unknown"]


def test_a_new_defer_opens_other_spellings_unless_the_tools_are_known():
    old = Policy.parse(text("deny", f"permit, {PAY}"))
    new = Policy.parse(text("deny", f"permit, {PAY}", f"defer, {PAY}, args: {{n: {{gt: 9}}}}"))
    (found,) = compare(old, new)
    assert found.witness.steps[0].target == "PAY"
    assert compare(old, new, ["pay", "look"]) == []
    assert compare(old, new, ["pay", "PAY"])


def test_splitting_a_limit_or_dropping_a_deny_of_a_builtin_is_wider():
    limit = "deny, op: tool, target: {}, over: {{max: 2, per: 1h}}".format
    for default, old, new in (
        ("permit", [limit("[a, b]")], [limit("a"), limit("b")]),
        (
            "deny",
            ["permit, op: exec, target: ls", "deny, op: exec, target: echo"],
            ["permit, op: exec, target: ls"],
        ),
    ):
        found = compare(Policy.parse(text(default, *old)), Policy.parse(text(default, *new)))
        assert [it.status for it in found] == ["wider"]


@pytest.mark.parametrize("name", ["context", "sum", "scope", "trusted field"])
def test_what_the_command_shows_can_be_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file, said in zip(("old.yaml", "new.yaml"), WIDER[name], strict=True):
        (tmp_path / file).write_text(said)
    lines = agentctl("policy", "diff", "old.yaml", "new.yaml", status=1).stdout.splitlines()
    if lines[2].startswith("  agentctl"):
        assert data(*shlex.split(lines[2])[1:])["verdict"] == "permit"
        assert data(*shlex.split(lines[2].replace("new.", "old."))[1:])["verdict"] == "deny"
        assert data("policy", "diff", "new.yaml", "old.yaml")["result"] == "no wider"
    else:
        (tmp_path / "cases.yaml").write_text("\n".join(lines[2:-1]))
        agentctl("policy", "test", "old.yaml", "cases.yaml")
        agentctl("policy", "test", "new.yaml", "cases.yaml", status=1)


TARGETS = {
    "tool": (["a", "b", "a*", "*", "s/a", "s/*", "s/a*", "[!a]"], ["a", "A", "b", "ab", "s/a", "s/a/b"]),
    "fs.read": (["**", "a", "a/**", "*.k", "**/*.k", "a/*", "a/b"], ["a", "A", "a/b", "a/b/c", "x.k", "a/x.k"]),
    "exec": (["*", "git", "git push", "echo", "ls"], ["git", "git push", "./git x push", "ls; echo", "$X"]),
    "net": (["*", "a.co", "https://a.co", "*.a.co", "a.co/v/**"], ["https://a.co/", "http://a.co/v/1", "https://b.a.co/", "http://x/"]),
}  # fmt: skip
TESTS = [
    {"n": it} for it in (1, [1, 5], "x", {"gt": 1}, {"le": 5}, {"ge": 1, "lt": 5}, {"glob": "x*"})
]
TESTS += [{"n.*": [1, "x"]}, {"n.*": {"gt": 1}}, {"n": {"regex": "x"}}, {"n": {"eq": None}}]
ARGS = [{}, *({"n": it} for it in (0, 1, 3, 5, 9, "x", "X", "yx", [], [1, 9]))]
TERMS = [{"labelled": it} for it in ("u", ["u", "v"], {"all": ["u", "v"]})]
TERMS += [{"when": "args.n == 1"}, {"stage": "two"}, {"after": {"op": "tool", "target": "b"}}]
SOURCES = [[], *([{"op": "tool", "target": it}] for it in ("a", "b", "*"))]
PASTS = [[], ["a"], ["b"], ["a", "a", "b"]]


def some_rule(random, op):
    pick, patterns = random.choice, TARGETS[op][0]
    rule = {"effect": pick(STRICTNESS), "op": op, "target": pick(patterns)}
    excuse = pick([{"args": pick(TESTS)}, pick(TERMS), {"from": {"n": "t"}}])
    over = {"max": pick([1, 2]), "per": "1h"}
    for more in ({"except": pick(patterns)}, {"args": pick(TESTS)}, {"args": pick(TESTS)}):
        rule |= more if random.random() < 0.25 else {}
    for more in (pick(TERMS), {"unless": excuse}, {"over": over}, {"weight": 1}, {"risk": 2}):
        rule |= more if random.random() < 0.12 else {}
    return rule


def some_policy(random, op):
    pick = random.choice
    return {
        "default": pick(STRICTNESS),
        "disable": ["baseline-git", "baseline-credentials", "baseline-ssh", "baseline-env"],
        "labels": {"u": pick(SOURCES), "v": pick(SOURCES)},
        "trusted": {"t": [{**it, "fields": "."} for it in pick(SOURCES)]},
        "stages": {"one": None, "two": pick(SOURCES[1:])},
        "rules": [some_rule(random, op) for _ in range(random.randint(1, 4))],
    }


def mutated(random, old, op):
    new, other = json.loads(json.dumps(old)), some_policy(random, op)
    rule, twin = random.choice(new["rules"]), some_rule(random, op)
    key = random.choice([*{**rule, **twin}])
    match random.randrange(8):
        case 0 | 1:
            key = random.choice(["default", "labels", "trusted", "stages"])
            new[key] = other[key]
        case 2:
            new["rules"].append(twin)
        case 3:
            new["rules"].remove(rule)
        case _:
            rule.update({key: twin[key]}) if key in twin else rule.pop(key)
    random.shuffle(new["rules"])
    return new


def loaded(said):
    rules = [{"id": f"r{at}", **rule} for at, rule in enumerate(said["rules"])]
    return Policy.parse(json.dumps({**said, "rules": rules}))


def verdicts(policy, op):
    for past in PASTS:
        trial = Trial(policy)
        subject = trial.start(Actor("p", "p"))
        for step, name in enumerate(past):
            trial.judge(subject, actions := [Action("tool", name, {"n": 1})], 1)
            trial.admit(subject, step, actions, 1)
            trial.end(subject, step, "x")
        for target, args in product(TARGETS[op][1], ARGS):
            risk = {**trial.risk}
            decision = trial.judge(subject, parts_of(Action(op, target, args)), 1)
            trial.risk = risk
            yield STRICTNESS.index(decision.verdict)


def test_no_wider_is_never_said_of_a_policy_that_brute_force_finds_wider(monkeypatch, rounds=900):
    monkeypatch.setattr("libos.limits.DIFF_GUESSES", 0)
    random, proved, refused = Random(5), 0, 0
    for _ in range(rounds):
        op = random.choice(["tool", *TARGETS])
        said = some_policy(random, op)
        try:
            old, new = loaded(said), loaded(changed := mutated(random, said, op))
        except BadInput:
            continue
        if compare(old, new):
            refused += 1
        else:
            proved += 1
            pairs = zip(verdicts(old, op), verdicts(new, op), strict=True)
            assert all(was <= now for was, now in pairs), (said, changed)
    assert min(proved, refused) > rounds / 8


def test_every_proof_about_two_tests_or_two_patterns_is_true():
    more = [{"n": {"path": it}} for it in ("a/*", "**/*", "/a/*", "**")]
    more += [{"n": {"url": it}} for it in ("a.co", "https://a.co", "a.co/v/**")]
    more += [{"n": {"glob": it}} for it in ("?", "[!x]", "X", "*")] + [{"n": {"le": 1}}]
    values = [*ARGS, *({"n": it} for it in ("a/b", "/a/b", "/x", "~", None, *TARGETS["net"][1]))]
    tests = [it for said in TESTS + more for wide in (True, False) for it in parsed(said, wide)]
    groups = [
        (
            implies,
            excludes,
            [(it, {at for at, v in enumerate(values) if it.holds(v)}) for it in tests],
        )
    ]
    for op, (patterns, targets) in TARGETS.items():
        targets = [it for line in targets for it, _ in parts(line, {})] if op == "exec" else targets
        shapes = [
            Shape(said, Selector({"op": op, "target": said}, wide).patterns[op][0][0], wide)
            for said, wide in product(
                [*patterns, targets[1].split("/")[0].strip(":")], (True, False)
            )
        ]
        matched = [(it, {*filter(it.pattern.matches, targets)}) for it in shapes]
        groups.append((lambda inner, outer: contains(outer, inner), disjoint, matched))
    for within, apart, things in groups:
        pairs = [
            (within(a, b), apart(a, b), ours, theirs)
            for (a, ours), (b, theirs) in product(things, things)
        ]
        assert all(ours <= theirs for inside, _, ours, theirs in pairs if inside)
        assert not any(ours & theirs for _, away, ours, theirs in pairs if away)
        assert any(it[1] for it in pairs) and sum(it[0] for it in pairs) > len(things)
