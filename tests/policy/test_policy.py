import hashlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from libos.capabilities.action import Action
from libos.capabilities.grants import Grant
from libos.documents import Document
from libos.errors import BadInput
from libos.policy.baseline import BASELINE
from libos.policy.policy import Policy

ROOT = Path(__file__).parents[2]


def policy(*rules, default="permit"):
    lines = [f"  - {{id: r{n}, {rule}}}\n" for n, rule in enumerate(rules)]
    return Policy.parse(f"default: {default}\nrules:\n" + "".join(lines))


def verdict(policy, op, target, args=None, **options):
    return policy.decide(Action(op, target, args or {}), **options).verdict


def test_a_denied_file_is_denied_however_it_is_spelt():
    keys = policy("effect: deny, op: fs.read, target: a/clé.key, reason: Keys stay private.")
    for path in ("a/clé.key", "./a//clé.key", "a/../a/clé.key", "A/CLE\u0301.key", "a/clé.key/"):
        reason = "Rule r0 denies this: Keys stay private."
        assert keys.decide(Action("fs.read", path)) == ("deny", ["r0"], reason)
    assert verdict(keys, "fs.read", "/a/b") == verdict(keys, "fs.read", "a/../../b") == "deny"


def test_env_files_are_denied_except_the_template():
    env = policy("effect: deny, op: fs.read, target: .env*, except: .env.template")
    assert verdict(env, "fs.read", ".env.template") == "permit"
    assert env.decide(Action("fs.read", ".env.qa")).rules == ["r0", "baseline-env"]
    assert verdict(env, "fs.read", ".env.TEMPLATE") == "deny"


def test_a_misspelt_key_and_an_empty_target_are_both_reported(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text(
        "rules:\n  - id: a\n    effect: deny\n    op: tool\n    targte: pay\n"
        "  - id: b\n    effect: permit\n    op: tool\n    target:\n"
    )
    with pytest.raises(BadInput) as caught:
        Policy.load(path)
    assert str(caught.value).splitlines() == [
        f"{path}:5: rules[0].targte: unknown key 'targte'; did you mean 'target'?",
        f"{path}:9: rules[1].target: is empty; give a value or remove the key",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- a", "a policy is a mapping"),
        ("default: allow", "use one of deny, defer, permit"),
        ("default:", "default: must be given"),
        ("labels: [a]", "labels: must be a mapping"),
        ("disable: [baseline-evn]", "did you mean 'baseline-env'"),
        ("rules: {id: a}", "must be a list"),
        ("rules: [a]", "must be a mapping"),
        ("rules: [{}]", "(?s)id: .*effect: .*op: "),
        ("rules: [&r {id: a, effect: deny, op: ask}, *r]", r"already the id of rules\[0\]"),
        ("rules: [{id: baseline-git, effect: deny, op: ask}]", "a baseline rule"),
        ("rules: [{id: a, effect: deny, op: ask, over: {max: 1}}]", "over: is {max: 5, per: 1h}"),
        ("rules: [{id: a, effect: deny, op: ask, labelled: x}]", "labelled: unknown label"),
        ("rules:\n- id: a\n  effect: deny\n  op: ask\n  when: arg.x", "policy:5: .*'arg.x'"),
        ("rules: [{id: a, effect: deny, op: ask, when: 1 + 1}]", "true or false"),
        ("rules: [{id: a, effect: deny, op: ask, when: }]", "must be CEL"),
    ],
)
def test_a_wrong_policy_does_not_load(text, expected):
    with pytest.raises(BadInput, match=expected):
        Policy.parse(text)


def test_load_keeps_the_text_and_path(tmp_path, monkeypatch):
    text = "default: Defer\nrules: [{id: a, effect: DENY, op: Tool}]\n"
    (tmp_path / "p.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    loaded = Policy.load("p.yaml")
    assert (loaded.text, loaded.path, loaded.default) == (text, tmp_path / "p.yaml", "defer")
    assert loaded.digest == hashlib.sha256(text.encode()).hexdigest()
    assert [(rule.id, rule.effect) for rule in loaded.rules] == [("a", "deny")]
    assert verdict(loaded, "tool", "x") == "deny"


def test_a_default_verdict_names_the_target_as_short_plain_text():
    action = Action("fs.read", "./a\x1b[2J" + "b" * 1000)
    reason = Policy.parse("default: defer").decide(action).reason
    assert reason.startswith("No rule of the policy permits fs.read 'a\\x1b[2Jbb")
    assert reason.endswith("to ask for approval.")
    assert len(reason) < 300


def test_targets_that_many_patterns_meet_are_all_decided_alike():
    names = [f"tool{n}" for n in range(50)]
    rules = [{"id": "all", "effect": "permit", "op": "tool", "target": names}]
    rules += [{"id": n, "effect": "deny", "op": "tool", "target": f"*{n}x*"} for n in names]
    rules += [{"id": "odd", "effect": "deny", "op": "tool", "target": "*[13579]"}]
    loaded = Policy.parse(json.dumps({"rules": rules}))
    assert [verdict(loaded, "tool", name) for name in names] == ["permit", "deny"] * 25


def test_the_default_is_deny():
    decision = Policy.parse("").decide(Action("tool", "pay"))
    assert decision == ("deny", [], "No rule of the policy permits tool 'pay'.")


@pytest.mark.parametrize("condition", ["args: {n: {gt: 100}}", "when: args.n > 100"])
@pytest.mark.parametrize("value", [None, "500", True, [500], float("nan"), object()])
def test_a_wrongly_typed_argument_trips_a_deny_and_no_permit(condition, value):
    for args in ({}, {"n": value}):
        for effect, default in (("deny", "permit"), ("defer", "permit"), ("permit", "deny")):
            rules = policy(f"effect: {effect}, op: tool, {condition}", default=default)
            assert verdict(rules, "tool", "t", args) == ("deny" if effect == "permit" else effect)


@pytest.mark.parametrize(
    ("args", "denied", "permitted"),
    [
        ("{x.*: {glob: '*@evil.test'}}", [["a@b", "a@EVIL.test"], ["a@b", 5]], [["a@b"], []]),
        ("{x: {regex: drop +table}}", ["a;\nDROP TABLE b"], ["select 1"]),
        ("{x: {path: '**/.env'}}", ["/a/.env", "a/../.ENV", "../b", "~/b"], ["/a/b", "b"]),
        ("{x: {path: /etc/**}}", ["/a/../etc/b", "etc/b"], ["/a"]),
        ("{x: {url: evil.test}}", ["http://evil.test:81", "evil.test"], ["http://a.test"]),
    ],
)
def test_a_deny_reads_arguments_widely(args, denied, permitted):
    rules = policy(f"effect: deny, op: tool, args: {args}")
    assert [
        x for x in denied + permitted if verdict(rules, "tool", "t", {"x": x}) == "deny"
    ] == denied


def test_urls_and_commands():
    rules = policy(
        "effect: deny, op: net, target: 'https://*.a.test/admin/**'",
        "effect: deny, op: exec, target: git push",
    )
    for path in ("admin", "ADMIN/x", "%61dmin", "/admin", "x/..%2fadmin", "admin/..%2fx"):
        assert verdict(rules, "net", f"https://b.a.test./{path}") == "deny"
    assert verdict(rules, "net", "https://b.a.test/x?/admin") == "permit"
    assert verdict(rules, "exec", " git  push -f") == "deny"
    assert verdict(rules, "exec", "git pushy") == "permit"


def test_when_sees_the_action_the_context_and_the_time():
    when = (
        "op == 'fs.read' && target == 'b' && args.n > 1 && context.t == 'x' && now.getHours() == 2"
    )
    rules = policy(f'effect: permit, op: fs.read, when: "{when}"', default="deny")
    action = Action("fs.read", "a/../b", {"n": 1.5, "pair": (1, 2)})
    assert rules.decide(action, {"t": "x"}, now=7_200_000).verdict == "permit"
    assert rules.decide(action, {"t": "y"}, now=7_200_000).verdict == "deny"
    assert rules.decide(action, {"t": "x"}, now=0).verdict == "deny"


def test_a_when_that_is_not_a_bool_permits_nothing():
    rules = policy("effect: permit, op: tool, when: args.x", default="deny")
    assert [verdict(rules, "tool", "t", {"x": x}) for x in (True, 1)] == ["permit", "deny"]


def test_no_when_takes_long():
    start = time.process_time()
    with pytest.raises(BadInput, match="too many loops"):
        policy(f'effect: deny, op: tool, when: "[target]{".map(x, x + x)" * 20} == []"')
    cubic = "args.l.all(a, args.l.all(b, args.l.all(c, true)))"
    scans = "args.l.all(a, !args.body.contains('ab'))"
    for when in (cubic, scans):
        rules = policy(f'effect: permit, op: tool, when: "{when}"', default="deny")
        assert verdict(rules, "tool", "t", {"l": [1], "body": "a"}) == "permit"
        assert verdict(rules, "tool", "t", {"l": [1] * 5000, "body": "a"}) == (
            "deny" if when == cubic else "permit"
        )
        assert verdict(rules, "tool", "t", {"l": [1] * 5000, "body": "a" * 10**7}) == "deny"
    assert time.process_time() - start < 2


def test_an_error_in_deciding_is_a_deny():
    class Broken(dict):
        def get(self, *_):
            raise OSError

    rules = policy("effect: defer, op: tool, args: {n: 1}")
    for action in (Action("tool", "t", Broken()), Action("nope", "t"), Action("tool", 5), None):
        assert rules.decide(action).verdict == "deny"


def test_the_baseline():
    default = Policy.permissive()
    for path in (
        ".env",
        "a/.env.prod",
        "h/.ssh/config",
        "id_ed25519",
        ".aws/credentials",
        ".NETRC",
    ):
        assert verdict(default, "fs.read", path) == verdict(default, "fs.write", path) == "deny"
    for path in (".env.example", "id_rsa.pub", "a.key", ".git/HEAD", ".git/refs/heads/config"):
        assert verdict(default, "fs.read", path) == verdict(default, "fs.write", path) == "permit"
    for path in (
        ".git/hooks/pre-commit",
        "a/.GIT/config",
        "a/.git",
        ".git/modules/a/b/hooks/x",
        ".git/worktrees/w/config.worktree",
    ):
        assert verdict(default, "fs.write", path) == "deny"
        assert verdict(default, "fs.read", path) == "permit"
    relaxed = Policy.parse("default: permit\ndisable: [baseline-env]")
    assert [verdict(relaxed, "fs.read", path) for path in (".env", ".netrc")] == ["permit", "deny"]


@pytest.mark.parametrize(
    "host",
    [
        "localhost.",
        "0x7f.1",
        "0",
        "10.1.2.3",
        "169.254.0.1",
        "[::1]",
        "[::ffff:a00:1]",
        "a.internal",
    ],
)
def test_a_private_address_needs_naming(host):
    default = Policy.permissive()
    assert default.decide(Action("net", f"http://{host}/")).rules == ["baseline-private-net"]
    assert verdict(default, "net", f"http://{host}/", named=True) == "permit"
    assert verdict(default, "net", "https://example.com/") == "permit"


def test_a_fingerprint_follows_meaning():
    rule = "effect: defer, op: tool, target: [a, b], args: {n: {gt: 1}}"
    before = policy(rule).fingerprint(["r0"])
    reworded = policy(rule.replace("a, b", "b, a") + ", reason: x", "effect: deny, op: ask")
    assert reworded.fingerprint(["r0"]) == before
    for changed in (rule.replace("1", "2"), rule.replace(", b", ""), rule + ", when: 'true'"):
        assert policy(changed).fingerprint(["r0"]) != before
    assert policy().fingerprint(["r0"]) != before
    assert policy().fingerprint([]) == policy(rule).fingerprint([])
    assert policy().fingerprint([]) != policy(default="defer").fingerprint([])


@pytest.mark.parametrize(
    ("rule", "action"),
    [
        ("op: tool, args: {to: aN, n: {gt: N}}", Action("tool", "t", {"to": "a7", "n": 8})),
        ("op: tool, args: {to: aN, n: {gt: N}}", Action("tool", "t", {"n": 10**6})),
        ("op: tool, args: {n: {gt: N}}", Action("tool", "t", {"n": 1})),
        ("op: tool, args: {to: {glob: '*@N'}}", Action("tool", "t", {"to": "a@7"})),
        ("op: fs.read, target: 'src/N/**'", Action("fs.read", "src/7/" + "x" * 600)),
        ("op: fs.read, target: '**/*.N'", Action("fs.read", "x" * 600 + ".7")),
    ],
)
def test_the_work_of_a_decision_is_flat(rule, action):
    def calls(count):
        rules = policy(*(f"effect: deny, {rule.replace('N', str(n))}" for n in range(count)))
        assert rules.decide(action).verdict == "deny"
        events = []
        sys.setprofile(lambda *event: events.append(event))
        rules.decide(action)
        sys.setprofile(None)
        return len(events)

    assert calls(2000) <= 1.2 * calls(10)


def test_starting_up_imports_no_parser():
    code = (
        "import sys; from libos.policy.policy import Policy\n"
        "from libos.capabilities.action import Action\n"
        "from libos.capabilities.grants import Grant\n"
        "action = Action('fs.read', 'a')\n"
        "assert Grant.parse({'op': 'fs.read'}, 'g', 0).matches(action)\n"
        "assert Policy.permissive().decide(action).verdict == 'permit'\n"
        "print({'yaml', 'pydantic', 're2', 'ada_url', 'cel_expr_python'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_reference_is_true():
    page = (ROOT / "docs/policy.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 4
    for example in examples:
        if example.startswith("grants:"):
            assert not any(map(Grant.problems, Document(example, "grants").data["grants"]))
        else:
            assert Policy.parse(example).rules
    assert all(rule["id"] in page for rule in BASELINE)


def test_a_deny_of_a_folder_by_name_covers_what_it_holds():
    rule = "default: permit\nrules: [{id: no, effect: deny, op: %s, target: '%s'}]"
    for target in ("secrets", "**/secrets"):
        policy = Policy.parse(rule % ("fs.read", target))
        verdicts = [
            policy.decide(Action("fs.read", at)).verdict for at in ("secrets/k", "secrets2")
        ]
        assert verdicts == ["deny", "permit"]
    for path in (".git/index", "src/Head/index.js", ".git/rebase-merge/done"):
        assert Policy.permissive().decide(Action("fs.write", path)).verdict == "permit"
    with pytest.raises(BadInput, match="write a list"):
        Policy.parse(rule % ("tool", "pay refund"))
