"""`after`, stages, risk, and rules for one image."""

import asyncio

import pytest

import libos
from tests.needs import needs_bubblewrap

REFUNDS = """
rules:
- id: look-first
  effect: deny
  op: tool
  target: refund
  unless:
    after: {op: tool, target: get_order, same: [order], within: 10m,
            result: "result.customer == context.customer"}
"""
TESTED = """
rules:
- id: tests-first
  effect: deny
  op: tool
  target: deploy
  unless: {after: {op: [tool, exec], target: [check, sh], since: {op: fs.write}}}
"""


def get_order(order):
    return {"customer": "ann" if int(order) < 100 else "bob"}


def refund(order): ...
def deploy(): ...
def step(name: str = ""): ...
def send(to: str = ""): ...


def test_a_refund_needs_a_recent_look_at_that_order_of_that_customer(under, attempt, clock):
    how = {"context": {"customer": "ann"}, "session": True}
    with under(REFUNDS).attach("me", [get_order, refund], **how) as proc:
        with pytest.raises(libos.Denied, match="First, tool get_order for the same order"):
            proc.call_sync("refund", order=1)
        proc.call_sync("get_order", order=1), proc.call_sync("get_order", order=100)
    with under(REFUNDS).attach("me", [get_order, refund], **how) as proc:
        verdicts = [attempt(proc, "refund", order=n) for n in (1, "1", 2, 100, [1], None)]
        assert verdicts == ["permit"] * 2 + ["deny"] * 4
        clock.now += 601
        assert attempt(proc, "refund", order=1) == "deny"


async def test_a_test_counts_only_if_it_passed_last_and_nothing_changed_since(under, folder):
    async def check(passes: bool = True):
        await asyncio.sleep(0.02)
        assert passes

    async def deploys():
        return await asyncio.gather(proc.call("deploy"), return_exceptions=True) == [None]

    grants = [{"op": ["tool", "fs.write"]}]
    async with under(TESTED).attach("me", [check, deploy], grants=grants, workspace=folder) as proc:
        assert not await deploys()
        await proc.call("check")
        assert await deploys()
        await proc.fs.write("a", "1")
        assert not await deploys()
        await asyncio.gather(proc.call("check"), proc.fs.write("a", "2"))
        assert not await deploys()
        await proc.call("check")
        with pytest.raises(libos.ToolError):
            await proc.call("check", passes=False)
        assert not await deploys()


@pytest.mark.slow
@needs_bubblewrap
def test_a_command_has_to_succeed_by_itself(under, attempt, write, folder):
    write("work/good.sh", "date > cache"), write("work/bad.sh", "exit 1")
    grants = [{"op": ["tool", "fs.read", "fs.write", "exec"]}]
    with under(TESTED).attach("me", [deploy], grants=grants, workspace=folder / "work") as proc:
        for line, verdict in [
            ("sh bad.sh", "deny"),
            ("sh bad.sh || true", "deny"),
            ("! sh bad.sh", "deny"),
            ("sh good.sh", "permit"),
            ("cat good.sh", "permit"),
            ("touch new", "deny"),
        ]:
            proc.sync(proc.exec(line))
            assert attempt(proc, "deploy") == verdict, line


def test_what_stops_an_action_need_not_have_succeeded(under, attempt):
    rule = "{id: r, effect: deny, op: tool, target: refund, after: {op: tool, same: [order]}}"
    with under(f"rules: [{rule}]").attach("me", [get_order, refund]) as proc:
        with pytest.raises(libos.ToolError):
            proc.call_sync("get_order", order="A")
        verdicts = [attempt(proc, "refund", order=n) for n in ("a", "b", "b", {})]
        assert verdicts == ["deny", "permit", "deny", "deny"]


STAGES = """
stages:
  plan:
  build: {op: tool, target: step, args: {name: build}, stage: plan}
  ship: {op: tool, target: step, args: {name: ship}, stage: build}
rules: [{id: late, effect: deny, op: tool, target: deploy, unless: {stage: ship}}]
"""


def test_stages_come_in_order_and_children_and_forks_start_where_they_left(under, attempt, child):
    child("await proc.call('deploy')", "grants: [{op: tool}]")

    async def main():
        async with kernel.attach("me", [step, deploy], grants=[{"op": ["tool", "spawn"]}]) as proc:
            for name in ("ship", "build"):
                await proc.call("step", name=name)
                with pytest.raises(libos.ProcessError, match="stage ship"):
                    await proc.wait(await proc.spawn("worker.yaml"))
            await proc.call("step", name="ship")
            await proc.wait(await proc.spawn("worker.yaml"))

    kernel = under(STAGES)
    asyncio.run(main())
    with kernel.attach("s", [step, deploy], session=True) as proc:
        proc.call_sync("step", name="build"), proc.call_sync("step", name="ship")
    for at, verdict in ((1, "deny"), (2, "permit")):
        with kernel.attach(kernel.fork(proc.pid, at, True), [deploy], session=True) as fork:
            assert attempt(fork, "deploy") == verdict


LEAK = """
labels: {secret: [{op: tool, target: get_order}]}
risk: {half_life: 30m, denied: 2}
rules:
- {id: outbound, effect: score, op: tool, target: send, labelled: secret, weight: 1}
- {id: slow-leak, effect: defer, op: tool, target: send, risk: 10}
- {id: closed, effect: deny, op: tool, target: deploy}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reads", "each_half_hour", "held_within"), [(True, 8, 32), (True, 6, None), (False, 60, None)]
)
def test_slow_exfiltration_trips_the_score_and_long_honest_runs_do_not(
    under, attempt, clock, reads, each_half_hour, held_within
):
    with under(LEAK).attach("me", [get_order, send], on_defer="raise") as proc:
        reads and proc.call_sync("get_order", order=1)
        verdicts = []
        for _ in range(held_within or 300):
            clock.now += 1800 / each_half_hour
            verdicts.append(attempt(proc, "send"))
    assert {*verdicts[:20]} == {"permit"}
    assert ("defer" in verdicts) == bool(held_within)


def test_creeping_privilege_trips_it_for_the_whole_family_until_it_decays(under, attempt, clock):
    kernel = under(LEAK)
    with kernel.attach(
        "me", [send, deploy, step], grants=[{"op": "tool", "except": "step"}], session=True
    ) as proc:
        assert {attempt(proc, name) for name in ("deploy", "step") * 3} == {"deny"}
    assert kernel.log("me")[-1].risk == 12
    fork = kernel.fork("me", at=0, live=True)
    with under(LEAK).attach(fork, [send], session=True, on_defer="raise") as proc:
        assert attempt(proc, "send", to="x") == "defer"
        clock.now += 1800
        assert attempt(proc, "send", to="y") == "permit"


def test_a_call_weighs_once_however_often_it_is_judged(under, attempt):
    kernel = under(
        """
        rules:
        - {id: ask, effect: defer, op: tool, weight: 6}
        - {id: stop, effect: deny, op: tool, risk: 10}
        """
    )
    with kernel.attach("me", [send], on_defer="raise") as proc:
        assert attempt(proc, "send") == "defer"
        kernel.approve(kernel.approvals()[0].id)
        assert [attempt(proc, "send") for _ in range(2)] == ["permit", "deny"]


@pytest.mark.parametrize(
    ("rule", "parent", "worker"),
    [
        ("image: boss", "deny", "deny"),
        ("image: worker", "permit", "deny"),
        ("unless: {image: worker}", "deny", "permit"),
        ("context: {tier: free}", "deny", "deny"),
    ],
)
async def test_rules_for_an_image(under, child, rule, parent, worker):
    child("await proc.call('send')", "grants: [{op: tool}]")
    kernel = under(f"rules: [{{id: r, effect: deny, op: tool, {rule}}}]")
    how = {"grants": [{"op": ["tool", "spawn"]}], "context": {"tier": "free"}}
    async with kernel.attach("boss", [send], **how) as proc:
        pid = await proc.spawn("worker.yaml")
        await asyncio.gather(proc.call("send"), proc.wait(pid), return_exceptions=True)
    assert [kernel.log("boss")[1].verdict, kernel.log(pid)[0].verdict] == [parent, worker]


async def test_an_image_that_an_agent_writes_gains_nothing_by_its_name(under):
    kernel = under("rules: [{id: r, effect: deny, op: model, unless: {image: payer}}]")
    async with kernel.attach("boss", grants=[{"op": ["model", "spawn"]}]) as proc:
        pid = await proc.spawn({"name": "payer", "model": "openai:none"})
        with pytest.raises(libos.ProcessError, match="Rule r denies"):
            await proc.wait(pid)
