"""Narrowing: no fork or resume widens authority, refills a budget or copies an approval."""

import pytest

import libos

THREE = """
seen = []
for amount in (1, 2, 3):
    seen.append(await proc.call('pay', to='a', amount=amount))
    await proc.fs.write(f'after-{amount}', '')
    await proc.checkpoint(f'paid-{amount}')
return seen
"""
GRANTS = "grants: [{op: tool%s}, {op: fs.write}]\n"


def files(kernel, pid):
    return [change.path for change in kernel.diff(pid)]


def test_a_fork_is_one_record_and_has_the_past_through_its_step(kernel, image, ledger):
    source = kernel.run(image(THREE, GRANTS % "")).pid
    before = kernel.verify().records
    pid = kernel.fork(source, at=5)
    assert kernel.verify().records == before + 1
    report = kernel.show(pid)
    assert (report.state, report.parent, report.steps) == ("paused", source, 5)
    assert kernel.log(pid) == kernel.log(source)[:5]
    assert files(kernel, pid) == ["after-1", "after-2"]
    assert files(kernel, kernel.fork(source, at="paid-1")) == ["after-1"]
    assert files(kernel, kernel.fork(pid, at=2)) == ["after-1"]
    assert kernel.show(kernel.fork(source, at=0)).steps == 0
    for at in (10, -1, "nowhere", 1.5):
        with pytest.raises(libos.BadInput, match="0 to 9, or one of: paid-1"):
            kernel.fork(source, at=at)


def test_a_forks_external_effects_defer_unless_it_is_live(kernel, image, ledger):
    source = kernel.run(image(THREE, GRANTS % "")).pid
    report = kernel.resume(kernel.fork(source, at="paid-2"))
    assert (report.requests[0].rules, len(ledger())) == (["fork-rehearsal"], 3)
    kernel.approve(report.requests[0].id)
    assert kernel.resume(report.pid).state == "done"
    live = kernel.resume(kernel.fork(source, at="paid-2", live=True))
    assert kernel.replay(live.pid).result == live.result == ["paid 1", "paid 2", "paid 3"]
    assert ledger()[3:] == ["a 3", "a 3"]
    assert kernel.verify().records


@pytest.mark.parametrize(
    ("extra", "why"),
    [(GRANTS % ", uses: 3", "used up"), (GRANTS % "" + "budget: {calls: 6}", "budget of 6")],
)
def test_a_fork_shares_uses_and_budget(open_kernel, image, ledger, extra, why):
    kernel = open_kernel()
    source = kernel.run(image(THREE, extra)).pid
    pid = kernel.fork(kernel.fork(source, at=1), at=0, live=True)
    assert why in open_kernel().resume(pid).error
    assert why in kernel.resume(pid).error
    assert len(ledger()) == 3


def test_a_use_spent_by_a_fork_elsewhere_is_gone_for_its_source(open_kernel, pay, paid):
    here, there = open_kernel(), open_kernel()
    with here.attach("a", [pay], grants=[{"op": "tool", "uses": 1}]) as proc:
        with there.attach(there.fork(proc.pid, live=True), [pay], resume=True) as fork:
            fork.call_sync("pay", to="ann", amount=1)
        with pytest.raises(libos.Denied, match="used up"):
            proc.call_sync("pay", to="ann", amount=2)
    assert paid == [("ann", 1)]


def test_a_revocation_reaches_forks_made_before_and_after_it(kernel, image, ledger):
    source = kernel.run(image(THREE, GRANTS % "")).pid
    earlier = kernel.fork(kernel.fork(source, at=0), live=True)
    kernel.revoke(source, "g1")
    for pid in (earlier, kernel.fork(source, at=0, live=True)):
        assert "revoked" in kernel.resume(pid).error
    assert len(ledger()) == 3


def test_a_fork_copies_no_approval(careful, image, ledger):
    source = careful.run(image("return await proc.call('pay', to='a', amount=500)"))
    careful.approve(source.requests[0].id)
    fork = careful.resume(careful.fork(source.pid, live=True))
    assert (fork.state, ledger()) == ("waiting", [])
    assert careful.resume(source.pid).state == "done"
    assert (careful.resume(fork.pid).state, len(ledger())) == ("waiting", 1)


def test_an_external_call_open_at_the_cut_is_unknown_in_the_fork(kernel):
    forks = []

    def send(proc: libos.Process):
        forks.append(kernel.fork(proc.pid, live=True))

    with kernel.attach("a", [send]) as proc:
        proc.call_sync("send")
    with kernel.attach(forks[0], [send], resume=True, on_defer="raise") as fork:
        with pytest.raises(libos.Deferred, match="may or may not"):
            fork.call_sync("send")
    assert len(forks) == 1


def test_resume_keeps_the_grants_budget_and_policy_file_it_started_with(
    open_kernel, image, write, ledger, monkeypatch
):
    policy = write("policy.yaml", "default: deny")
    kernel = open_kernel()
    pid = kernel.run(image(THREE, "policy: policy.yaml\ngrants: [{op: tool, uses: 1}]")).pid
    image(THREE, GRANTS % "")
    monkeypatch.setenv("LIBOS_POLICY", str(write("open.yaml", "default: permit")))
    assert "No rule" in kernel.resume(pid).error
    policy.unlink()
    for each in (pid, kernel.fork(pid)):
        with pytest.raises(libos.BadInput, match=r"policy\.yaml"):
            kernel.resume(each)
    write("policy.yaml", "default: permit")
    assert "No grant allows this fs.write" in kernel.resume(pid).error
    assert ledger() == ["a 1"]


def test_attaching_again_can_narrow_but_not_widen(kernel, pay, paid):
    def attach(most, calls):
        grants = [{"op": "tool", "args": {"amount": {"le": most}}}]
        return kernel.attach("a", [pay], session=True, grants=grants, budget={"calls": calls})

    with attach(10, 3) as proc:
        proc.call_sync("pay", to="ann", amount=10)
    for most, refused in [(99, 11), (5, 6)]:
        with attach(most, 99) as proc, pytest.raises(libos.Denied, match="No grant"):
            proc.call_sync("pay", to="ann", amount=refused)
    with attach(10, 2) as proc:
        proc.call_sync("pay", to="ann", amount=10)
    with attach(10, 99) as proc, pytest.raises(libos.BudgetExceeded):
        proc.call_sync("pay", to="ann", amount=1)
    with pytest.raises(libos.BadInput, match="context"):
        kernel.attach("a", session=True, context={"tenant": "other"})
    assert len(paid) == 2


def test_what_a_process_may_not_do_its_forks_may_not_and_each_logs_its_own(kernel, pay):
    pid = kernel.attach("a", [pay], grants=[]).pid
    for generation in (1, 2):
        pid = kernel.fork(pid, at=0, live=True)
        with kernel.attach(pid, [pay], grants=[{"op": "tool"}], resume=True) as proc:
            with pytest.raises(libos.Denied):
                proc.call_sync("pay", to="ann", amount=generation)
        assert [(s.verdict, s.args["amount"]) for s in kernel.log(pid)] == [("deny", generation)]
