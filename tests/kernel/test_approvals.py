import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import libos
from tests.kernel.conftest import BIG


def deferred(call, *args, **kwargs):
    with pytest.raises(libos.Deferred) as caught:
        call(*args, **kwargs)
    return caught.value.id


def test_an_approval_is_for_one_exact_action_and_is_used_once(careful, pay, paid):
    with careful.attach("a", [pay], on_defer="raise") as proc:
        guarded = proc.guard(pay)
        id = deferred(guarded, "ann", 500)
        assert deferred(guarded, amount=500, to="ann") == id  # it rejoins its step
        (request,) = careful.approvals()
        assert (request.id, request.rules) == (id, ["big"])
        assert request.args == {"to": "ann", "amount": 500}
        careful.approve(id[:4], by="olga")
        with pytest.raises(libos.BadInput, match="No open request"):
            careful.approve(id)
        assert deferred(guarded, "ann", 501) != id
        assert guarded("ann", 500) == "paid 500"
        assert deferred(guarded, "ann", 500) != id
    assert paid == [("ann", 500)]
    first = careful.log(proc.pid)[0]
    assert (first.verdict, first.outcome, first.by) == ("defer", "ok", "olga")
    assert careful.show(proc.pid).state == "waiting"


def test_an_approval_from_another_os_process_is_honoured_once(careful, pay, paid, until):
    asked = []
    with careful.attach("a", [pay], watch=libos.Watch(request=asked.append)) as proc:
        with ThreadPoolExecutor() as pool:
            call = pool.submit(proc.call_sync, "pay", to="ann", amount=500)
            program = f"import libos; libos.Kernel().approve({until(lambda: asked)[0].id!r})"
            subprocess.run([sys.executable, "-c", program], check=True)
            assert call.result() == "paid 500"
    assert (len(asked), paid, careful.approvals()) == (1, [("ann", 500)], [])


def test_parallel_deferred_writes_answered_in_reverse(open_kernel, image, write):
    write("policy.yaml", "default: permit\nrules: [{id: ask, effect: defer, op: fs.write}]")
    path = image(
        """
        ends = await asyncio.gather(*(proc.fs.write(n, n) for n in "abc"), return_exceptions=True)
        return [end and str(end) for end in ends]
        """,
        "policy: policy.yaml\ngrants: [{op: fs.write}]",
    )
    kernel = open_kernel()
    report = kernel.run(path)
    a, b, c = report.requests
    assert (report.state, a.target, c.target) == ("waiting", "a", "c")
    kernel.approve(c.id)
    assert len(kernel.resume(report.pid).requests) == 2
    kernel.reject(b.id, by="olga", note="not b")
    kernel.approve(a.id)
    assert kernel.resume(report.pid).result == [None, "olga rejected this: not b", None]
    assert [change.path for change in kernel.diff(report.pid)] == ["a", "c"]
    assert kernel.replay(report.pid).steps == 3


def test_a_finished_call_beside_a_deferred_one_is_not_repeated(careful, open_kernel, image, ledger):
    calls = "proc.call('pay', to='row', amount=1), proc.call('pay', to='big', amount=500)"
    report = careful.run(image(f"return await asyncio.gather({calls})"))
    careful.close()
    later = open_kernel()
    later.approve(later.approvals()[0].id)
    assert later.show(report.pid).state == "ready"
    assert later.resume(report.pid).result == ["paid 1", "paid 500"]
    assert ledger() == ["row 1", "big 500"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("# a comment\ndefault: permit\n" + BIG, "runs"),
        ("default: permit\n", "runs"),
        ("default: permit\n" + BIG.replace("100", "200"), libos.Deferred),
        ("default: permit\n" + BIG + "  - {id: more, effect: defer, op: tool}\n", libos.Deferred),
        ("default: permit\n" + BIG + "  - {id: no, effect: deny, op: tool}\n", libos.Denied),
        ("default: [broken", "runs"),  # under the last valid one
    ],
)
def test_an_approved_action_is_judged_again_by_the_policy_in_force(
    careful, write, pay, paid, policy, expected
):
    with careful.attach("a", [pay], on_defer="raise") as proc:
        careful.approve(deferred(proc.call_sync, "pay", to="ann", amount=500))
        write("policy.yaml", policy)
        if expected == "runs":
            proc.call_sync("pay", to="ann", amount=500)
        else:
            with pytest.raises(expected):
                proc.call_sync("pay", to="ann", amount=500)
    assert len(paid) == (expected == "runs")


def test_an_approval_does_not_outlast_a_revocation_or_seven_days(open_kernel, pay, paid):
    now = [1_800_000_000]
    kernel = open_kernel(libos.Policy.parse("default: defer"), clock=lambda: now[0])
    with kernel.attach("a", [pay], on_defer="raise") as proc:
        guarded = proc.guard(pay)
        kernel.approve(first := deferred(guarded, "ann", 1))
        now[0] += 7 * 24 * 3600
        assert (second := deferred(guarded, "ann", 1)) != first
        kernel.approve(second)
        kernel.revoke(proc.pid, "g1")
        with pytest.raises(libos.Denied, match="revoked"):
            guarded("ann", 1)
    assert paid == []


def test_an_approval_lapses_if_the_same_words_now_mean_another_action(careful, paid):
    def tool(default):
        def pay(amount: int, to: str = default):
            paid.append(to)

        return pay

    with careful.attach("a", [tool("ann")], session=True, on_defer="raise") as proc:
        careful.approve(deferred(proc.call_sync, "pay", amount=500))
    with careful.attach("a", [tool("eve")], session=True, on_defer="raise") as proc:
        deferred(proc.call_sync, "pay", amount=500)
    assert (paid, careful.approvals()[0].args["to"]) == ([], "eve")


async def test_cancelling_or_killing_withdraws_a_request(careful, pay, paid):
    async with careful.attach("a", [pay]) as proc:
        with pytest.raises(TimeoutError):
            async with proc.timeout(0.05):
                await proc.call("pay", to="ann", amount=500)
        assert careful.approvals() == []
        call = asyncio.create_task(proc.call("pay", to="ann", amount=500))
        while not careful.approvals():
            await asyncio.sleep(0.001)
        careful.kill(proc.pid)
        with pytest.raises(libos.Stopped, match="killed"):
            await call
    assert (careful.approvals(), paid, careful.show(proc.pid).state) == ([], [], "killed")


def test_a_question_waits_for_its_reply(kernel, image):
    report = kernel.run(image("return await proc.ask('Which one?')", "grants: [{op: ask}]"))
    (request,) = report.requests
    assert (request.kind, request.args) == ("question", {"question": "Which one?"})
    with pytest.raises(libos.BadInput, match="agentctl answer"):
        kernel.approve(request.id)
    kernel.answer(request.id, "The blue one")
    assert kernel.resume(report.pid).result == "The blue one"
    assert kernel.replay(report.pid).result == "The blue one"


def test_resuming_after_a_rejection_ended_it_asks_again(careful, image, ledger):
    report = careful.run(image("return await proc.call('pay', to='ann', amount=500)"))
    careful.reject(report.requests[0].id)
    assert careful.resume(report.pid).state == "failed"
    careful.approve(careful.resume(report.pid).requests[0].id)
    assert careful.resume(report.pid).result == "paid 500"
    assert ledger() == ["ann 500"]
