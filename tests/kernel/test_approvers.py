"""Roles, quorums, expiry, and approvals that are remembered."""

import getpass

import pytest

import libos

ROLES = f"roles: {{managers: [ann, bob, cy, {getpass.getuser()}], legal: [lee]}}\nrules:\n"


def rule(more, id="r"):
    return f"- {{id: {id}, effect: defer, op: tool, target: pay, {more}}}\n"


def pay(to: str = "a", amount: int = 1): ...


def attach(kernel, name="me", **how):
    return kernel.attach(name, [pay], on_defer="raise", session=True, **how)


def test_a_quorum_of_the_role_and_never_the_requester(under, attempt):
    text = ROLES + rule("approvers: {role: managers, quorum: 2}") + rule("approvers: legal", "l")
    with attach(under(text), context={"user": "Cy"}) as proc:
        assert attempt(proc, "pay") == "defer"
        desk = under(text)
        id = desk.approvals()[0].id
        assert len(desk.approve(id, "ann").needs) == 2
        for by, why in [(None, "asked"), ("cy", "asked"), ("eve", "not one"), (" ANN", "already")]:
            with pytest.raises(libos.BadInput, match=why):
                desk.approve(id, by)
        assert desk.approve(id, "bob").needs == [{"role": "legal", "quorum": 1}]
        assert attempt(proc, "pay") == "defer"
        assert desk.approvals()[0].approvers == ["ann", "bob"]
        assert desk.approve(id, "lee").needs == []
        assert [attempt(proc, "pay") for _ in range(2)] == ["permit", "defer"]
    assert desk.log("me")[0].by == "ann, bob, lee"
    desk.verify()


def test_no_crowd_of_rules_hides_one_that_names_approvers(under, attempt):
    crowd = "".join(rule("reason: x", f"r{n}") for n in range(12))
    with attach(kernel := under(ROLES + crowd + rule("approvers: legal"))) as proc:
        attempt(proc, "pay")
        with pytest.raises(libos.BadInput, match="not one of legal"):
            kernel.approve(kernel.approvals()[0].id, "ann")


def test_the_gate_counts_again_under_the_policy_in_force(under, attempt):
    with attach(kernel := under(ROLES + rule("approvers: managers"))) as proc:
        attempt(proc, "pay")
        kernel.approve(kernel.approvals()[0].id, "ann")
        under(ROLES.replace("ann", "dee") + rule("approvers: managers"))
        assert attempt(proc, "pay") == "defer"
        kernel.approve(kernel.approvals()[0].id, "dee")
        assert attempt(proc, "pay") == "permit"


def test_approvals_and_votes_expire(under, attempt, clock):
    kernel = under(ROLES + rule("approvers: {role: managers, quorum: 2}, expires: 1h"))
    with attach(kernel) as proc:
        attempt(proc, "pay")
        kernel.approve(id := kernel.approvals()[0].id, "ann")
        clock.now += 3601
        assert kernel.approve(id, "bob").needs
        assert not kernel.approve(id, "ann").needs
        clock.now += 3601
        assert attempt(proc, "pay") == "defer"
        assert kernel.approvals()[0].approvers == []


def remember(kernel, proc, attempt):
    assert attempt(proc, "pay") == "defer"
    return kernel.approve(kernel.approvals()[0].id, remember=True).remember


@pytest.mark.parametrize(
    ("more", "args", "other_amount"),
    [("reason: x", {"to": "a", "amount": 1}, "defer"), ("remember: [to]", {"to": "a"}, "permit")],
)
def test_what_is_remembered_is_what_was_shown(under, attempt, more, args, other_amount):
    with attach(kernel := under(ROLES + rule(more))) as proc:
        assert remember(kernel, proc, attempt)["args"] == args
        assert [attempt(proc, "pay") for _ in range(3)] == ["permit"] * 3
        assert [attempt(proc, "pay", amount=2), attempt(proc, "pay", to="b")] == [
            other_amount,
            "defer",
        ]
    with attach(kernel, "other") as other, attach(kernel, kernel.fork("me", live=True)) as fork:
        assert attempt(other, "pay") == attempt(fork, "pay") == "defer"


@pytest.mark.parametrize("end", ["time", "revoke", "edit", "another rule"])
def test_a_remembered_approval_ends(under, attempt, clock, end):
    text = ROLES + rule("expires: 8h")
    with attach(kernel := under(text)) as proc:
        remember(kernel, proc, attempt)
        assert [attempt(proc, "pay") for _ in range(2)] == ["permit"] * 2
    if end == "time":
        clock.now += 8 * 3600
    elif end == "revoke":
        kernel.revoke("me", *kernel.show("me").remembered)
    else:
        under(
            text + rule("expires: 8h", "s")
            if end != "edit"
            else ROLES + rule("expires: 8h, args: {amount: 1}")
        )
    with attach(kernel) as proc:
        assert attempt(proc, "pay") == "defer"


@pytest.mark.parametrize("more", ["remember: false", "approvers: legal", "over: {max: 0, per: 1h}"])
def test_some_rules_ask_every_time(under, attempt, more):
    with attach(kernel := under(ROLES + rule(more))) as proc:
        with pytest.raises(libos.BadInput, match="can't be remembered"):
            remember(kernel, proc, attempt)
        assert len(kernel.approvals()) == 1
