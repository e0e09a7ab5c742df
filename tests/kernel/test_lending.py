import subprocess
import sys
import time

import pytest

import libos
from libos.errors import BadInput
from libos.kernel import lending

GRANTS = [{"op": "tool", "target": "pay"}, {"op": "fs.read", "target": "notes/**"}]


def session(kernel, **options):
    return kernel.attach("s", session=True, **{"grants": GRANTS} | options)


def lend(kernel, key, amount=5, **how):
    with session(kernel) as proc:
        return lending.lend(proc, key, libos.Action("tool", "pay", {"amount": amount}), **how)


def outcomes(kernel, pid="s"):
    kernel.verify()
    return [step.outcome for step in kernel.log(pid)]


def states(kernel):
    return {kernel.ps()[0].state, kernel.newest(1).processes[0].state, kernel.show("s").state}


def test_a_loan_outlives_its_owner_blocks_nobody_and_is_reported_once(kernel, open_kernel):
    assert lend(kernel, "a").go
    assert not lend(kernel, "a").go
    other = open_kernel()
    assert lend(other, "b").go
    assert (outcomes(other), other.approvals()) == (["lent", "lent"], [])
    assert states(other) == {"ready"}
    assert lending.report(other, "s", "a", {"id": 7}).result == {"id": 7}
    assert lending.report(kernel, "s", "b", error="declined").reason == "declined"
    with pytest.raises(lending.Spent):
        lending.report(kernel, "s", "a", 8)
    again = lend(kernel, "a")
    assert (again.go, again.result) == (False, {"id": 7})
    with pytest.raises(BadInput, match="another action"):
        lend(kernel, "a", 6)
    with pytest.raises(lending.NoLoan):
        lending.report(kernel, "s", "c")
    assert outcomes(kernel) == ["ok", "error"]


@pytest.mark.slow
def test_a_crash_of_the_lender_leaves_it_lent(kernel):
    code = """if True:
        import os, libos
        from libos.kernel import lending
        proc = libos.Kernel().attach("s", session=True, grants=[{"op": "tool", "target": "pay"}])
        assert lending.lend(proc, "a", libos.Action("tool", "pay", {"amount": 5})).go
        os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert (outcomes(kernel), kernel.approvals()) == (["lent"], [])
    assert lend(kernel, "b").go
    assert lending.report(kernel, "s", "a", 1).status == "ok"


def test_every_implied_action_must_pass(kernel):
    assert lend(kernel, "a", implied=[libos.Action("fs.read", "notes/a")]).go
    denied = lend(kernel, "b", implied=[libos.Action("fs.read", "other")])
    assert (denied.status, denied.go) == ("denied", False)
    with pytest.raises(lending.Spent):
        lending.report(kernel, "s", "b")


def test_a_deferral_is_rejoined_and_approved_once(careful):
    asked = lend(careful, "a", 500)
    assert (asked.status, asked.rules, asked.go) == ("deferred", ["big"], False)
    assert lend(careful, "a", 500).request == asked.request == careful.approvals()[0].id
    with pytest.raises(lending.Spent):
        lending.report(careful, "s", "a")
    careful.approve(asked.request, by="ann")
    assert lending.look(careful, "s", "a").status == "approved"
    assert [lend(careful, "a", 500).go for _ in range(2)] == [True, False]
    careful.reject(lend(careful, "b", 500).request, by="ann")
    assert outcomes(careful) == ["lent", "rejected"]
    assert not lend(careful, "b", 500).go


def test_word_from_another_prompt_goes_on_record(careful):
    for key in "abc":
        request = lend(careful, key, 500).request
    careful.reject(request, by="ann")
    for key in "ac":
        with session(careful) as proc:
            lending.vouch(proc, key, by="bo")
        assert lending.report(careful, "s", key, "paid").by == "bo"
    lending.withdraw(careful, "s", "b", "Declined at the prompt.")
    assert (outcomes(careful), careful.approvals()) == (["ok", "unused", "ok"], [])
    assert careful.show("s").spent["calls"] == 2


def test_a_permit_is_redeemed_once_and_in_time(kernel):
    loan = lend(kernel, "a", permit=True)
    assert (loan.status, loan.go) == ("permitted", False)
    with pytest.raises(lending.Spent):
        lending.report(kernel, "s", "a")
    assert lending.redeem(kernel, "s", "a").go
    lend(kernel, "b", permit=True, seconds=0.001)
    time.sleep(0.002)
    assert outcomes(kernel) == ["lent", "unused"]
    for key in "ab":
        with pytest.raises(lending.Spent):
            lending.redeem(kernel, "s", key)
    assert (outcomes(kernel), kernel.approvals()) == (["lent", "unused"], [])


@pytest.mark.parametrize("stop", ["revoke", "kill", "pause"])
def test_a_permit_dies_with_its_authority_but_a_report_is_still_taken(kernel, stop):
    lend(kernel, "a")
    lend(kernel, "b", permit=True)
    kernel.revoke("s", "g1") if stop == "revoke" else getattr(kernel, stop)("s")
    with pytest.raises(lending.Spent):
        lending.redeem(kernel, "s", "b")
    assert [each.kind for each in kernel.approvals()] == ["unknown"] * (stop == "kill")
    lending.report(kernel, "s", "a")
    left = {"revoke": "unused", "kill": "cancelled", "pause": "permitted"}
    assert (outcomes(kernel), kernel.approvals()) == (["ok", left[stop]], [])


def test_what_is_never_reported_is_unknown(kernel, open_kernel):
    lend(kernel, "a", seconds=0.001)
    time.sleep(0.002)
    other = open_kernel()
    [request] = other.approvals()
    assert (request.kind, outcomes(other), states(other)) == ("unknown", ["unknown"], {"waiting"})
    other.resolve(request.id, "done", "found", by="ann")
    with pytest.raises(lending.Spent):
        lending.report(kernel, "s", "a")
    lend(kernel, "b", seconds=0.001)
    time.sleep(0.002)
    assert lend(kernel, "c").rules == ["unknown-outcome"]
    assert not lend(kernel, "b").go
    lending.report(kernel, "s", "b")
    assert outcomes(kernel) == ["ok", "ok", "deferred"]


def test_a_fork_inherits_no_permit_and_a_replay_lends_nothing(kernel):
    pid = lend(kernel, "a", permit=True).pid
    fork = kernel.fork(pid)
    assert outcomes(kernel, fork) == ["unknown"]
    with pytest.raises(lending.NoLoan):
        lending.redeem(kernel, fork, "a")
    assert lending.redeem(kernel, "s", "a").pid == pid
    lending.report(kernel, "s", "a", 7)
    seen = []

    async def program(proc, goal):
        seen.append(lending.lend(proc, "a", libos.Action("tool", "pay", {"amount": 5})))

    kernel.replay(pid, program)
    assert [(loan.go, loan.result) for loan in seen] == [(False, 7)]
