import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import libos
from libos.kernel import turns
from libos.kernel.pricing import price_of
from libos.models.draft import estimate
from tests.needs import needs_bubblewrap
from tests.scripted_model import FORMATS, Fail, Raw, Say, ScriptedModel

GRANTS = [{"op": "model", "target": "openai:scripted"}]
PRICES = {"openai:scripted": {"input": 2, "output": 10}}
HI = estimate([[{"role": "user", "content": "hi"}], []])
slow = pytest.mark.slow


def greedy(request):
    """Writes as much as it is allowed to."""
    time.sleep(0.01)
    return Say("word", tokens=(HI, request.body["max_tokens"]))


@slow
@pytest.mark.parametrize(("name", "total"), [("tokens", 1000), ("usd", 0.01)])
async def test_parallel_calls_spend_the_budget_and_no_more(kernel, name, total):
    with ScriptedModel([greedy] * 30) as model:
        attached = kernel.attach("solo", grants=GRANTS, budget={name: total}, prices=PRICES)
        async with kernel, attached as proc:
            calls = [proc.model("hi", max_tokens=150) for _ in range(30)]
            ends = await asyncio.gather(*calls, return_exceptions=True)
            spent = kernel.show("solo").spent
    caps = [request.body["max_tokens"] for request in model.requests]
    assert 0.98 * total < spent[name] <= total
    assert spent["tokens"] == sum(caps) + HI * len(caps)
    assert sorted(caps)[0] < 150 and sorted(caps)[1:] == [150] * 6
    assert sum(isinstance(end, libos.BudgetExceeded) for end in ends) == 23


async def test_a_call_waits_for_what_another_holds_rather_than_be_refused_or_cut(kernel):
    with ScriptedModel(["one", "two", "three"]) as model:
        async with kernel, kernel.attach("solo", grants=GRANTS, budget={"tokens": 500}) as proc:
            await asyncio.gather(*(proc.model("hi") for _ in range(3)))
            assert kernel.show("solo").spent["tokens"] == 45
    assert [it.body["max_tokens"] + HI for it in model.requests] == [500, 485, 470]


async def test_a_call_that_blocks_the_loop_does_not_wait_for_calls_on_it(kernel):
    hold = threading.Event()
    with ScriptedModel([Say("slow", hold=hold)]) as model:
        async with kernel, kernel.attach("solo", grants=GRANTS, budget={"tokens": 500}) as proc:
            first = asyncio.ensure_future(proc.model("hi"))
            while not model.requests:
                await asyncio.sleep(0.005)
            with pytest.raises(libos.BudgetExceeded, match="in flight"):
                proc.sync(proc.model("hi"))
            hold.set()
            await first


SPENDER = """
import sys, libos
with libos.Kernel() as kernel, kernel.attach(sys.argv[1], session=True) as proc:
    try:
        while True:
            proc.sync(proc.model("hi", max_tokens=50))
    except libos.BudgetExceeded:
        pass
"""


@slow
def test_os_processes_share_one_budget_exactly(kernel):
    with kernel.attach("solo", grants=GRANTS, budget={"tokens": 3000}, session=True) as proc:
        pids = [proc.pid, kernel.fork(proc.pid)]
    with ScriptedModel([greedy] * 100) as model:
        spenders = [subprocess.Popen([sys.executable, "-c", SPENDER, pid]) for pid in pids]
        assert [spender.wait(100) for spender in spenders] == [0, 0]
    billed = sum(HI + request.body["max_tokens"] for request in model.requests)
    assert 3000 - HI <= billed == kernel.show(pids[1]).spent["tokens"] <= 3000


@slow
def test_a_crash_costs_the_input_and_frees_the_rest_even_for_another_process(kernel, until):
    with kernel.attach("solo", grants=GRANTS, budget={"tokens": 60}, session=True) as proc:
        fork = kernel.fork(proc.pid)
    hold = threading.Event()
    with ScriptedModel([Say("slow", hold=hold), "done"]) as model:
        with subprocess.Popen([sys.executable, "-c", SPENDER, proc.pid]) as spender:
            until(lambda: model.requests)
            os.kill(spender.pid, signal.SIGKILL)
        with kernel.attach(fork, session=True) as other:
            assert other.sync(other.model("hi")).text == "done"
        hold.set()
    assert model.requests[1].body["max_tokens"] == 60 - 2 * HI
    assert kernel.show(fork).spent["tokens"] == HI + 15


def test_a_resume_charges_nothing_twice_and_a_refusal_costs_nothing(kernel, open_kernel, image):
    path = image(
        "return [(await proc.model(text)).text for text in 'ab']",
        f"grants: {GRANTS}\nbudget: {{usd: 1}}\nprices: {PRICES}",
    )
    with ScriptedModel(["one", Fail(404), "two"]):
        failed = kernel.run(path)
        assert (failed.state, failed.spent["tokens"]) == ("failed", 15)
        assert kernel.resume(failed.pid).result == ["one", "two"]
    spent = open_kernel().show(failed.pid).spent
    assert spent == {"processes": 1, "calls": 2, "tokens": 30, "usd": 0.00014}


async def test_a_stream_that_a_kill_abandons_is_charged_for_what_it_wrote(kernel, image):
    path = image("await proc.model('hi')", f"grants: {GRANTS}\nprices: {PRICES}")
    hold, pid = threading.Event(), kernel.start(path)
    with ScriptedModel([Say("x" * 800, hold=hold)]):
        async with kernel:
            watch = libos.Watch(text=lambda _: kernel.kill(pid))
            spent = (await kernel.resume_async(pid, watch=watch)).spent
        hold.set()
    assert (spent["tokens"], spent["usd"]) == (HI + 100, (2 * HI + 1000) / 1e6)


CACHED = {
    "openai:gpt-4o": [
        {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]},
        {"usage": {"prompt_tokens": 1000, "completion_tokens": 10}},
    ],
    "anthropic:claude-sonnet-4-5": [
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {}},
        {"type": "message_stop"},
    ],
}
CACHED["openai:gpt-4o"][1]["usage"]["prompt_tokens_details"] = {"cached_tokens": 800}
CACHED["anthropic:claude-sonnet-4-5"][0]["usage"] = {
    "input_tokens": 100,
    "cache_read_input_tokens": 800,
    "cache_creation_input_tokens": 100,
    "output_tokens": 10,
}


@slow
@pytest.mark.parametrize(
    ("name", "micros"),
    [
        ("openai:gpt-4o", 200 * 2.5 + 800 * 1.25 + 10 * 10),
        ("anthropic:claude-sonnet-4-5", 100 * 3 + 800 * 0.3 + 100 * 3.75 + 10 * 15),
    ],
)
async def test_published_prices_count_cached_tokens_with_no_budget_too(kernel, name, micros):
    with ScriptedModel([Raw(CACHED[name])]) as model:
        async with kernel, kernel.attach("solo", grants=[{"op": "model", "target": name}]) as proc:
            await proc.model("hi")
            assert kernel.show("solo").spent["usd"] == micros / 1e6
    assert ("max_tokens" in model.requests[0].body) == name.startswith("anthropic")


def test_given_prices_come_first_and_cached_tokens_default_to_the_input_price():
    prices = {"openai:gpt-4o": {"input": 0.1, "output": 1, "cache_read": 0.01}}
    price = price_of("openai:gpt-4o", {"prices": prices})
    assert price({"input": 1000, "output": 7, "cache_read": 500, "cache_write": 100}) == 62


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"prices": {"gpt": {"input": 1, "output": 1}}}, "names no model"),
        ({"prices": {"openai:a": {"input": 1}}}, "`input` and `output`"),
        ({"prices": {"openai:a": {"input": -1, "output": 1}}}, "input.*per million"),
        ({"prices": {"openai:a": {"input": 1, "output": 1, "cache": 1}}}, "cache"),
        ({"prices": 3}, "expected a mapping"),
        ({"budget": {"time": "soon"}}, "budget.time.*90s"),
        ({"weight": 0}, "weight.*0.001"),
        ({"priority": 1.5}, "priority.*whole number"),
    ],
)
def test_bad_settings_are_named(kernel, options, error):
    with pytest.raises(libos.BadInput, match=error):
        kernel.attach("solo", **options)


def test_a_child_pays_its_parents_prices(kernel, image):
    child = {"model": "openai:scripted", "prices": {}}
    path = image(
        f"return await proc.wait(await proc.spawn({child}))",
        f"grants: {[*GRANTS, {'op': 'spawn'}]}\nbudget: {{usd: 1}}\nprices: {PRICES}",
    )
    with ScriptedModel(["done"]):
        report = kernel.run(path)
    assert (report.result, report.spent["usd"]) == ("done", 0.00007)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
async def test_a_cap_that_a_small_model_refuses_is_halved(kernel, format):
    def small(request):
        return "ok" if request.body["max_tokens"] <= 2048 else Fail(400, "max_tokens is too large")

    grants = [{"op": "model", "target": f"{format}:small"}]
    with ScriptedModel([small] * 3):
        async with kernel, kernel.attach("solo", grants=grants, budget={"tokens": 10**5}) as proc:
            assert (await proc.model("hi")).text == "ok"


# Time


def test_after_its_time_a_process_is_refused_until_it_is_given_more(open_kernel, pay):
    now = [1e9]
    kernel = open_kernel(clock=lambda: now[0])
    with kernel.attach("solo", tools=[pay], budget={"time": "1h"}) as proc:
        now[0] += 3599
        proc.call_sync("pay", to="a", amount=1)
        fork = kernel.fork(proc.pid)
        now[0] += 1
        with pytest.raises(libos.BudgetExceeded, match="3600s time is spent.*--budget time="):
            proc.call_sync("pay", to="a", amount=1)
        with kernel.attach(fork, session=True) as other, pytest.raises(libos.BudgetExceeded):
            other.sync(other.sleep(1))
        kernel.grant(proc.pid, budget={"time": "2h"})
        assert proc.call_sync("pay", to="a", amount=2) == "paid 2"


@slow
async def test_waits_and_running_calls_end_at_the_deadline_but_external_ones_finish(careful, pay):
    @libos.tool(effect="read")
    async def hang():
        await asyncio.sleep(60)

    async def deliver():
        await asyncio.sleep(0.7)
        return "sent"

    hold = threading.Event()
    grants = [*GRANTS, {"op": ["tool", "ask"]}]
    with ScriptedModel(["warm", Say("x" * 80, hold=hold)]):
        async with careful.attach("warm", grants=GRANTS) as proc:
            await proc.model("hi")
        tools, budget = [pay, hang, deliver], {"time": "0.5s"}
        async with (
            careful,
            careful.attach("solo", tools=tools, grants=grants, budget=budget) as proc,
        ):
            calls = [proc.sleep(60), proc.recv(), proc.call("hang"), proc.model("hi")]
            calls += [proc.ask("Well?"), proc.call("pay", to="a", amount=500)]
            calls += [asyncio.to_thread(proc.call_sync, "hang"), proc.call("deliver")]
            *cut, sent = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 20)
            assert ([*map(type, cut)], sent) == ([libos.BudgetExceeded] * 7, "sent")
            assert (careful.approvals(), careful.show("solo").spent["tokens"]) == ([], HI + 10)
        hold.set()


@slow
async def test_code_ends_at_the_deadline(kernel):
    async with kernel.attach("warm", grants=[{"op": "code"}]) as proc:
        await proc.code("pass")
    async with kernel.attach("solo", grants=[{"op": "code"}], budget={"time": "0.3s"}) as proc:
        with pytest.raises(libos.BudgetExceeded):
            await proc.code("while True: pass", timeout=20)
    assert kernel.log("solo")[0].verdict == "deny"


@slow
@needs_bubblewrap
def test_a_blocking_callers_command_ends_at_the_deadline(kernel):
    with kernel.attach("solo", grants=[{"op": "exec"}], budget={"time": "0.5s"}) as proc:
        with pytest.raises(libos.BudgetExceeded):
            proc.sync(proc.exec("sleep 30"))


def test_a_deadline_is_no_reason_to_stay_with_a_process_that_waits_for_mail(kernel, image):
    report = kernel.run(image("return await proc.recv()", "budget: {time: 1m}"))
    assert report.state == "waiting"
    kernel.send(report.pid, "hello")
    assert kernel.resume(report.pid).result == "hello"


@slow
async def test_more_time_reaches_the_calls_that_are_under_way(kernel, monkeypatch):
    monkeypatch.setattr(turns, "DEADLINE_CHECK_SECONDS", 60)
    runs = []

    @libos.tool(effect="read")
    async def work():
        runs.append(kernel.grant("solo", budget={"time": "1h"}))
        await asyncio.sleep(0.7)

    async with kernel.attach("solo", tools=[work], budget={"time": "0.5s"}) as proc:
        began = time.monotonic()
        await asyncio.gather(proc.sleep(0.9), proc.call("work"))
    assert len(runs) == 1 and time.monotonic() - began >= 0.9


@slow
def test_a_deadline_holds_for_children_and_a_resume_with_more_time_goes_on(kernel, image, child):
    child("await proc.sleep(1.2)\nreturn 'woke'", "budget: {time: 1d}")
    body = "return await proc.wait(await proc.spawn('worker'))"
    failed = kernel.run(image(body, "grants: [{op: spawn}]\nbudget: {time: 0.8s}"))
    worker = kernel.show(failed.children[0])
    assert failed.state == worker.state == "failed" and "shares with" in worker.error
    kernel.replay(worker.pid)
    kernel.grant(failed.pid, budget={"time": "none"})
    assert kernel.resume(worker.pid).result == kernel.resume(failed.pid).result == "woke"


@slow
@pytest.mark.parametrize("page", ["budgets", "scheduling"])
def test_the_manuals_images_run(kernel, write, page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    (image,) = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    with ScriptedModel(["Done."]):
        assert kernel.run(write("agent.yaml", image)).result == "Done."


@pytest.mark.slow
def test_a_deadline_alone_keeps_no_run_attached(kernel, child, image, monkeypatch):
    monkeypatch.setattr("libos.limits.EVICT_SECONDS", 0.02)
    child("await proc.recv()")
    body = "pid = await proc.spawn('worker'); await proc.sleep(0.3); await proc.wait(pid)"
    report = kernel.run(image(body, "grants: [{op: spawn}]\nbudget: {time: 1h}"))
    assert (report.state, report.waits_for) == ("waiting", report.children)
