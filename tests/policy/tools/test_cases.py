"""`policy test`, `eval` and `explain`, as a user meets them."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

import libos
from tests.cli.shell import agentctl, data

pytestmark = pytest.mark.slow
POLICY = """\
default: deny
labels: {untrusted: [{op: tool, target: read}]}
rules:
  - {id: read, effect: permit, op: tool, target: [read, mail]}
  - {id: small, effect: permit, op: tool, target: pay, args: {amount: {le: 100}}}
  - {id: hold, effect: deny, op: tool, target: mail, labelled: untrusted}
  - {id: once, effect: deny, op: tool, target: pay, over: {max: 1, per: 1h}, mode: shadow}
"""
CASES = """\
cases:
  - {name: small, op: tool, target: pay, args: {amount: 5}, expect: permit, rules: small}
  - name: twice
    steps:
      - {op: tool, target: pay, args: {amount: 5}}
      - {op: tool, target: pay, args: {amount: 5}, expect: permit, shadow: deny, shadow_rules: once}
      - {wait: 1h}
      - {op: tool, target: pay, args: {amount: 5}, shadow: permit}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("policy.yaml").write_text(POLICY)
    Path("policy.test.yaml").write_text(CASES)


def failures(text, policy=POLICY):
    from libos.policy.tools import cases, outcomes

    Path("c.yaml").write_bytes(text.encode())
    loaded = libos.Policy.parse(policy)
    return [outcomes.run(loaded, it).failure for it in cases.read_cases(Path("c.yaml"), loaded)]


def explained(policy, op, target, args=(), **situation):
    from libos.policy.tools import explanation, moments

    moment = moments.suppose(policy, moments.made_up(op, target, dict(args)), 1, **situation)
    return explanation.explain(policy, moment)


def test_coverage_has_a_threshold_and_junit_has_the_failures():
    report = data("policy", "test", "policy.yaml", "--coverage", "50")
    assert (report["coverage"], report["uncovered"]) == (50, ["read", "hold"])
    low = agentctl("policy", "test", "policy.yaml", "--coverage", "51", status=1).stdout
    assert "policy.yaml:6: no case covers hold" in low

    Path("policy.test.yaml").write_text(CASES.replace("twice", '"<\\e>"'))
    printed = agentctl("policy", "test", "policy.yaml", "--enforced", "--junit", "r.xml", status=1)
    assert "policy.test.yaml:6: expected permit, but got deny (once)" in printed.stdout
    assert "1 so far, and this adds 1" in printed.stdout and "\x1b" not in printed.stdout
    [suite] = ElementTree.parse("r.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "policy.yaml:7: deny once" in suite[1].find("failure").text
    agentctl("policy", "test", "policy.yaml", "--junit", "policy.test.yaml", status=2)


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("{op: tool, target: pay}", "asserts nothing"),
        ("{steps: []}", "asserts nothing"),
        ("{op: tool, target: pay, expcet: deny}", "did you mean 'expect'"),
        ("{op: tol, target: pay, expect: deny}", "did you mean 'tool'"),
        ("{op: tool, expect: deny}", "target: is required"),
        ("{op: tool, target: pay, expect: allow}", "use one of permit, defer, deny"),
        ("{op: tool, target: pay, expect: deny, rules: [smal]}", "did you mean 'small'"),
        ("{op: tool, target: pay, expect: deny, labels: untrustd}", "did you mean 'untrusted'"),
        ("{op: tool, target: pay, expect: deny, args: 5}", "must be a mapping"),
        ("{op: tool, target: pay, expect: deny, repeat: 0}", "whole number"),
        ("{op: tool, target: pay, expect: deny, repeat: 1000000000}", "split it"),
        ("{op: tool, target: pay, expect: deny, at: noon}", "write it like"),
        ("{steps: [{op: tool, target: pay, expect: deny, by: x}]}", "unknown process"),
        ("{steps: [{wait: 5}, {op: tool, target: pay, expect: deny}]}", "like 90s"),
        ("{steps: [{wait: 5s, expect: deny}]}", "unknown key 'expect'"),
        ("{steps: [{op: tool, target: a, expect: deny}], expect: deny}", "unknown key 'expect'"),
        ("{steps: [{start: main}, {op: tool, target: a, expect: deny}]}", "is taken"),
        ("permit", "must be a mapping"),
    ],
)
def test_a_wrong_case_gets_its_line_and_a_fix(case, said):
    with pytest.raises(libos.BadInput, match=rf"c\.yaml:3: .*{said}"):
        failures(f"cases:\n  - {{op: tool, target: a, expect: deny}}\n  - {case}\n")


@pytest.mark.parametrize("text", ["", "cases:", "cases: []", "- {op: tool}"])
def test_a_file_without_cases_is_an_error(text):
    with pytest.raises(libos.BadInput, match="at least one case"):
        failures(text)


def test_files_load_alike_however_they_were_saved():
    saved = CASES.replace("permit", "Permit").replace("tool", "TOOL").replace("1h", "60 m")
    assert failures("\ufeff" + saved.replace("\n", " \r\n\r\n")) == [None, None]


def test_the_wrong_rules_fail_a_case_and_so_does_a_child_that_never_started():
    spawn = "{op: spawn, target: w, child: w}, {by: w, op: tool, target: read, expect: permit}"
    wrong, unborn = failures(
        f"cases: [{{op: tool, target: read, expect: permit, rules: []}}, {{steps: [{spawn}]}}]"
    )
    assert "expected permit by default, but got permit (read)" in wrong
    assert "w never started" in unborn


def test_a_line_is_denied_by_its_first_command_that_is_as_at_the_gate():
    rules = [f"{{id: {name}, effect: deny, op: exec, target: {name}}}" for name in ("rm", "ls")]
    case = "cases: [{op: exec, target: rm a; ls, expect: deny, rules: rm}]"
    assert failures(case, f"rules: [{', '.join(rules)}]") == [None]


def test_a_permit_is_never_offered_against_a_deny():
    found = explained(libos.Policy.load("policy.yaml"), "tool", "mail", labels=["untrusted"])
    assert [(it.rule, it.place) for it in found.decided] == [("hold", "policy.yaml:6")]
    assert [it.rule for it in found.overruled] == ["read"]
    assert [it.change for it in found.remedies] == [
        {"release": ["untrusted"]},
        {"policy": [{"file": "policy.yaml", "disable": "hold"}]},
    ]


def test_what_no_rule_can_permit_gets_no_advice():
    found = explained(libos.Policy.load("policy.yaml"), "fs.read", "../a")
    assert (found.verdict, found.remedies, found.defaults) == ("deny", [], [])


def test_the_system_policy_applies_and_is_named():
    system = "default: permit\nrules: [{id: no, effect: deny, op: tool, image: intern}]"
    Path("system.yaml").write_text(system)
    action = "policy.yaml", "--op", "tool", "--target", "pay", "--args", '{"amount": 500}'
    under = {"LIBOS_SYSTEM_POLICY": "system.yaml"}
    assert data("policy", "eval", *action, "--image", "intern", **under)["rules"] == ["system:no"]
    found = data("policy", "explain", *action, "--image", "intern", **under)
    assert found["decided"][0]["place"] == "system.yaml:2"
    [remedy] = found["remedies"]
    assert [it["file"] for it in remedy["change"]["policy"]] == ["policy.yaml", "system.yaml"]
    printed = agentctl("policy", "eval", *action, **under).stdout
    assert "default of policy.yaml:1" in printed and "Call it with {amount: 100}." in printed
    assert "args.amount is 500, which fails {le: 100}" in printed


def test_a_recorded_step_is_explained_as_it_was_though_the_file_has_changed():
    from libos.kernel.hindsight import explain_step

    grants = [{"op": "tool", "target": ["read", "mail"]}]
    with libos.Kernel("policy.yaml") as kernel:
        with kernel.attach("agent", grants=grants) as proc:
            proc.sync(proc.perform(libos.Action("tool", "read"), lambda _: None))
            for name in ("mail", "pay"):
                with pytest.raises(libos.Denied):
                    proc.sync(proc.perform(libos.Action("tool", name), lambda _: None))
            proc.sync(proc.now())
        kernel.release(proc.pid, "untrusted")
        Path("policy.yaml").write_text("default: permit")
        assert explain_step(kernel, "agent", 2, "policy.yaml").verdict == "permit"
        ungranted = explain_step(kernel, "agent", 3)
        assert "no grant covered it" in str(ungranted) and not ungranted.remedies
        for step, said in ((4, "No policy judged"), (5, "has 4 steps")):
            with pytest.raises(libos.BadInput, match=said):
                explain_step(kernel, "agent", step)
    printed = agentctl("policy", "explain", "--pid", "agent", "--step", 2).stdout
    assert "policy.yaml:6: deny hold" in printed and "labels are [untrusted]" in printed
