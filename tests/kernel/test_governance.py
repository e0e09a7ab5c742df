"""Includes, shadow mode, the system policy and signatures, as a running process meets them."""

import re
import time
from pathlib import Path

import pytest

import libos
from libos.audit.notes import Signer
from libos.kernel import policies, signatures

NO_BIG = "rules: [{id: big, effect: deny, op: tool, args: {amount: {gt: 100}}}]\n"
NO_ONE = "rules: [{id: one, effect: deny, op: tool, args: {amount: 1}}]\n"


def pay(amount: int): ...


def verdicts(kernel, attempt, name="me"):
    with kernel.attach(name, [pay], on_defer="raise", session=True) as proc:
        return [attempt(proc, "pay", amount=amount) for amount in (1, 500)]


@pytest.mark.parametrize("page", ["history", "governance"])
def test_the_policies_in_the_docs_load(page, write):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    write("shared/base.yaml", ""), write("project/next.yaml", "")
    blocks = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert all(libos.Policy.load(write("project/p.yaml", block)).rules for block in blocks)


def test_includes_are_followed_kept_and_guarded(under, write, attempt, folder):
    write("rules/a.yaml", "include: [b.yaml, ../rules/b.yaml]"), write("rules/b.yaml", NO_BIG)
    kernel = under("include: rules/a.yaml")
    assert verdicts(kernel, attempt) == ["permit", "deny"]
    kept = libos.Policy.restore(libos.Policy.load("policy.yaml").text)
    write("rules/b.yaml", NO_ONE)
    assert verdicts(kernel, attempt) == ["deny", "permit"]
    assert [rule.id for rule in kept.rules] == ["big"]
    assert verdicts(under("include: rules/a.yaml\ndisable: [one]"), attempt) == ["permit"] * 2
    with kernel.attach("other", grants=[{"op": "fs.write"}], workspace=folder) as proc:
        assert attempt(proc, proc.fs.write("rules/b.yaml", "")) == "deny"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("include: policy.yaml", "other.yaml:1: include.0.: policy.yaml would include itself"),
        ("include: gone.yaml", "other.yaml:1: .*Can't read .*gone.yaml"),
        ("include: 'pack:nope'", "unknown pack 'nope'"),
        ("\ndefault: deny", "other.yaml:2: default: is stricter"),
        (NO_BIG, "other.yaml:1: .*'big' is already the id"),
        ("signers: [a]", "only the system policy"),
    ],
)
def test_a_wrong_include_loads_no_part(under, write, other, message):
    write("other.yaml", other)
    with pytest.raises(libos.BadInput, match=message):
        under(f"include: other.yaml\n{NO_BIG}")


@pytest.mark.parametrize(
    "text",
    [
        f"mode: shadow\n{NO_BIG}",
        NO_BIG.replace("id: big", "id: big, mode: Shadow"),
        "include: [{file: big.yaml, mode: shadow}]",
    ],
)
def test_shadow_rules_are_recorded_and_not_enforced(under, write, attempt, text):
    write("big.yaml", NO_BIG)
    assert verdicts(kernel := under(text), attempt) == ["permit"] * 2
    assert [step.shadow for step in kernel.log("me")] == [
        None,
        {"verdict": "deny", "rules": ["big"]},
    ]


def test_a_shadow_file_keeps_the_baseline_and_a_shadow_permit_opens_nothing():
    reading, paying = libos.Action("fs.read", ".env"), libos.Action("tool", "pay")
    quiet = libos.Policy.parse("mode: shadow")
    assert [quiet.decide(each).verdict for each in (reading, paying)] == ["deny", "permit"]
    opening = libos.Policy.parse("rules: [{id: p, effect: permit, op: tool, mode: shadow}]")
    assert [each.decide(paying).verdict for each in (opening, opening.shadow)] == ["deny", "permit"]


def test_shadow_weights_trip_no_rule_in_force(under, attempt):
    kernel = under(
        """
        rules:
        - {id: heavy, effect: score, op: tool, weight: 50, mode: shadow}
        - {id: stop, effect: deny, op: tool, risk: 10}
        """
    )
    assert verdicts(kernel, attempt) == ["permit"] * 2
    assert kernel.log("me")[0].shadow == {"verdict": "deny", "rules": ["stop"]}


@pytest.fixture
def system(write, monkeypatch, folder):
    monkeypatch.setattr(policies, "SYSTEM", folder / "etc/policy.yaml")
    return lambda text: write("etc/policy.yaml", f"default: permit\n{text}")


def test_the_system_policy_always_applies(system, under, open_kernel, attempt, monkeypatch, write):
    system(NO_BIG)
    monkeypatch.setenv("LIBOS_SYSTEM_POLICY", str(write("lax.yaml", "default: permit")))
    wide = "rules: [{id: big, effect: permit, op: tool}]"
    for at, kernel in enumerate(
        [open_kernel(), open_kernel(libos.Policy.parse(wide)), under(wide)]
    ):
        assert verdicts(kernel, attempt, f"p{at}") == ["permit", "deny"]
    assert kernel.log("p2")[1].rules == ["system:big"]
    assert verdicts(under(NO_ONE), attempt) == ["deny", "deny"]
    with pytest.raises(libos.BadInput, match="unknown rule 'system:big'"):
        under("disable: ['system:big']")
    loose = policies.load(libos.Policy.parse("default: permit\ndisable: baseline-env"))
    assert loose.decide(libos.Action("fs.read", ".env")).verdict == "deny"
    system("rules: 1")
    with pytest.raises(libos.BadInput, match="etc/policy.yaml:2"):
        open_kernel().attach("other")


def test_a_project_can_not_loosen_it_through_names(system, under, attempt):
    system(
        "roles: {staff: [ann]}\nlabels: {secret: []}\ntrusted: {ok: []}\nrules:\n"
        "- {id: ask, effect: defer, op: tool, approvers: staff, unless: {from: {amount: ok}}}"
    )
    kernel = under(
        "roles: {staff: [eve]}\nlabels: {secret: [], mine: []}\nquarantine: [secret, mine]\n"
        "trusted: {ok: {op: tool, fields: .}}"
    )
    assert verdicts(kernel, attempt) == ["defer"] * 2
    with pytest.raises(libos.BadInput, match="not one of staff"):
        kernel.approve(kernel.approvals()[0].id, "eve")
    assert policies.load("policy.yaml").quarantined == {"mine"}
    system(
        "labels: {vetted: []}\nrules: [{id: r, effect: deny, op: net, unless: {labelled: vetted}}]"
    )
    with pytest.raises(libos.BadInput, match="can only restrict"):
        under("")


def test_a_system_policy_from_the_environment_stays(write, monkeypatch, open_kernel, attempt):
    monkeypatch.setenv("LIBOS_SYSTEM_POLICY", str(write("s.yaml", f"default: permit\n{NO_BIG}")))
    assert verdicts(open_kernel(), attempt) == ["permit", "deny"]
    monkeypatch.delenv("LIBOS_SYSTEM_POLICY")
    assert verdicts(open_kernel(), attempt) == ["permit", "deny"]
    assert verdicts(open_kernel(write("p.yaml", "default: permit")), attempt) == ["permit", "deny"]


@pytest.mark.slow
def test_a_broken_project_file_does_not_hold_back_the_system_policy(
    system, open_kernel, write, attempt
):
    with open_kernel(write("policy.yaml", "default: permit")).attach("me", [pay]) as proc:
        assert attempt(proc, "pay", amount=500) == "permit"
        write("policy.yaml", "rules: 1"), system(NO_BIG)
        time.sleep(0.4)
        assert attempt(proc, "pay", amount=500) == "deny"


@pytest.mark.slow
def test_signers(system, open_kernel, write, attempt):
    def sign(signer):
        write("policy.yaml.sig", signatures.sign(libos.Policy.load("policy.yaml"), signer))

    ours, theirs = Signer(bytes(32)), Signer(b"x" * 32)
    system(f"signers: ['{ours.verifier}']")
    write("policy.yaml", "default: permit\ninclude: big.yaml"), write("big.yaml", NO_BIG)
    for given, why in [(None, "requires a signed"), ("policy.yaml", "no policy.yaml.sig")]:
        with pytest.raises(libos.BadInput, match=why):
            open_kernel(given).attach("me")
    sign(theirs)
    with pytest.raises(libos.BadInput, match="no valid signature"):
        open_kernel("policy.yaml")
    sign(ours)
    write("big.yaml", NO_BIG.replace("\n", "\r\n"))
    with open_kernel("policy.yaml").attach("me", [pay]) as proc:
        write("big.yaml", "")
        time.sleep(0.4)
        assert attempt(proc, "pay", amount=500) == "deny"
        with pytest.raises(libos.BadInput, match="changed since signing"):
            open_kernel("policy.yaml")
        sign(ours)
        time.sleep(0.4)
        assert attempt(proc, "pay", amount=500) == "permit"
