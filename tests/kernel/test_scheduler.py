import asyncio
import threading
import time
from collections import Counter, deque
from heapq import heappop, heappush

import pytest

import libos
from libos import limits
from libos.kernel import admission, callers, scheduler
from libos.kernel.admission import ModelPool
from libos.kernel.scheduler import Pool, Share, Ticket
from tests.scripted_model import FORMATS, Fail, Say, ScriptedModel

GRANTS = [{"op": "model", "target": "openai:scripted"}]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def pools():
    scheduler.pools.clear()
    yield scheduler.pools
    scheduler.pools.clear()


class Simulation:
    """Each client asks again as soon as it is done. The clock is the test's own."""

    def __init__(self, slots):
        self.now, self.running, self.served = 0.0, [], []
        self.pool = Pool(slots, lambda: self.now)

    def ask(self, share, seconds=1.0, **order):
        ticket, asked = Ticket(self.pool, share, **order), self.now

        def start():
            self.served.append((share.family, seconds, self.now - asked))
            again = lambda: self.ask(share, seconds, **order)  # noqa: E731
            heappush(self.running, (self.now + seconds, len(self.served), ticket, again))

        if self.pool.enter(ticket, start):
            start()

    def run(self, calls):
        self.served = []
        while len(self.served) < calls:
            self.now, _, ticket, again = heappop(self.running)
            self.pool.leave(ticket)
            again()
        used = Counter()
        for family, seconds, _ in self.served:
            used[family] += seconds
        return {family: seconds / used.total() for family, seconds in used.items()}


@pytest.mark.parametrize("slots", [1, 8])
def test_slot_time_follows_the_weights_whatever_the_priority_length_and_number_of_calls(slots):
    simulation = Simulation(slots)
    for share, seconds, clients in [
        (Share("a", 1, 10), 1, 200),
        (Share("b", 2, -10), 5, 20),
        (Share("c", 5), 0.5, 20),
    ]:
        for _ in range(clients):
            simulation.ask(share, seconds)
    simulation.run(200)
    assert simulation.run(3000) == pytest.approx({"a": 1 / 8, "b": 2 / 8, "c": 5 / 8}, rel=0.03)


def test_a_flood_does_not_delay_a_newcomer_and_idleness_saves_nothing_up():
    simulation = Simulation(8)
    for _ in range(500):
        simulation.ask(Share("flood"))
    simulation.run(1000)
    simulation.ask(Share("calm"))
    simulation.run(200)
    assert {waited for family, _, waited in simulation.served if family == "calm"} == {0}
    for _ in range(500):
        simulation.ask(Share("late"))
    shares = simulation.run(100)
    assert shares["late"] == pytest.approx(shares["flood"], rel=0.2)


def order_of(entries):
    now, order, tickets = [0.0], [], deque()
    pool = Pool(1, lambda: now[0])
    tickets.append(Ticket(pool, Share("first")))
    pool.enter(tickets[0], None)
    for name, (now[0], share, options) in entries.items():
        ticket = Ticket(pool, share, **options)
        pool.enter(ticket, lambda name=name, it=ticket: (order.append(name), tickets.append(it)))
    while tickets:
        pool.leave(tickets.popleft())
    return order


def test_priority_and_deadlines_order_a_line_and_age_beats_both():
    one = Share("one")
    assert order_of(
        {
            "old": (0, one, {"priority": -1}),
            "plain": (100, one, {}),
            "later": (100, one, {"left": 600}),
            "sooner": (100, one, {"left": 5}),
            "urgent": (100, one, {"priority": 2}),
        }
    ) == ["old", "urgent", "sooner", "later", "plain"]
    families = {name: (0, Share(name, 1, n), {}) for n, name in enumerate(["low", "high"])}
    assert order_of(families) == ["high", "low"]


def test_a_model_pool_shrinks_when_replies_slow_down_and_recovers():
    now = [1000.0]
    pool = ModelPool(lambda: now[0])
    for _ in range(20):
        pool.enter(Ticket(pool, Share("a")), None)
        pool.answered(0.5)
    assert pool.limit == limits.MODEL_SLOTS
    pool.answered(9)
    assert pool.limit == 16
    for _ in range(40):
        pool.answered(0.5)
    assert 18 < pool.limit < 19
    now[0] += admission.RECOVERY_SECONDS + 1
    pool.answered(0.5)
    assert pool.limit == limits.MODEL_SLOTS


@slow
@pytest.mark.parametrize("format", FORMATS)
async def test_a_flood_gets_through_a_server_that_takes_three_at_a_time(kernel, format):
    slots = threading.Semaphore(3)

    def reply(_):
        if not slots.acquire(blocking=False):
            return Fail(429, retry_after=0.05)
        time.sleep(0.03)
        slots.release()
        return "ok"

    grants = [{"op": "model", "target": f"{format}:scripted"}]
    with ScriptedModel([reply] * 200) as model:
        async with kernel, kernel.attach("solo", grants=grants) as proc:
            await asyncio.gather(*(proc.model("hi") for _ in range(30)))
            assert kernel.show("solo").spent["tokens"] == 30 * 15
    assert 30 < len(model.requests) < 70


@slow
async def test_retry_after_holds_back_other_processes_too(kernel, pools):
    times = []
    steps = [Fail(429, retry_after=0.4), "ok", "ok"]
    with ScriptedModel([lambda _, it=it: times.append(time.monotonic()) or it for it in steps]):
        async with kernel, kernel.attach("solo", grants=GRANTS) as a:
            async with kernel.attach("other", grants=GRANTS) as b:
                first = asyncio.ensure_future(a.model("hi"))
                while not (any(pool.shut for pool in pools.values()) or first.done()):
                    await asyncio.sleep(0.002)
                await asyncio.gather(first, asyncio.to_thread(b.sync, b.model("hi")))
    assert times[1] - times[0] >= 0.4


@slow
async def test_a_queued_call_can_be_cancelled_or_paused_and_costs_nothing(
    kernel, monkeypatch, pools
):
    monkeypatch.setattr(limits, "MODEL_SLOTS", 1)
    hold = threading.Event()
    with ScriptedModel([Say("one", hold=hold), "two"]) as model:
        async with kernel, kernel.attach("solo", grants=GRANTS) as proc:
            first, cancelled, paused = (asyncio.ensure_future(proc.model(it)) for it in "abc")
            while not model.requests:
                await asyncio.sleep(0.005)
            cancelled.cancel()
            kernel.pause("solo")
            hold.set()
            await first
            await asyncio.sleep(0.1)
            assert len(model.requests) == 1
            kernel.unpause("solo")
            assert (await paused).text == "two"
            assert kernel.show("solo").spent == {"processes": 1, "calls": 3, "tokens": 30}
    assert [pool.held for pool in pools.values()] == [0]


def test_children_and_forks_queue_as_their_family_with_its_weight(kernel, image, child):
    child("return list(proc.run.share)", "weight: 100\npriority: 9")
    body = "return await proc.wait(await proc.spawn('worker'))"
    report = kernel.run(image(body, "grants: [{op: spawn}]\nweight: 2"))
    assert report.result == [report.pid, 2, 0]
    assert kernel.resume(kernel.fork(report.children[0])).result == report.result


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(limits, "HOST_THREADS", 1)
    monkeypatch.setattr(callers, "QUICK_THREADS", 0)


@slow
async def test_800_blocking_calls_stay_bounded_and_another_tree_gets_past_them(kernel, pay):
    running, peaks, go = set(), [], threading.Event()

    def block(n: int):
        running.add(n)
        peaks.append(len(running))
        go.wait(30)
        running.remove(n)

    async with kernel.attach("flood", tools=[block]) as flood:
        calls = asyncio.gather(*(flood.call("block", n=n) for n in range(800)))
        while len(running) < limits.HOST_THREADS:
            await asyncio.sleep(0.01)
        async with kernel.attach("calm", tools=[pay]) as calm:
            await asyncio.wait_for(calm.call("pay", to="a", amount=1), 20)
        go.set()
        await calls
    assert len(peaks) == 800 and max(peaks) <= limits.HOST_THREADS + callers.QUICK_THREADS


async def test_nested_calls_never_wait_for_their_callers_threads(kernel, two_threads):
    def nest(depth: int, proc: libos.Process):
        return asyncio.run(proc.call("nest", depth=depth - 1)) if depth else "bottom"

    async with kernel.attach("solo", tools=[nest]) as proc:
        calls = asyncio.gather(*(proc.call("nest", depth=3) for _ in range(4)))
        assert await asyncio.wait_for(calls, 20) == ["bottom"] * 4


async def test_an_external_call_that_is_cancelled_in_line_never_ran(kernel, two_threads, until):
    go, ran = threading.Event(), []

    def block(n: int):
        ran.append(n)
        go.wait(30)

    async with kernel.attach("solo", tools=[block]) as proc:
        calls = [asyncio.ensure_future(proc.call("block", n=n)) for n in range(2)]
        await asyncio.to_thread(until, lambda: len(ran) == 2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(proc.call("block", n=2), 0.05)
        await asyncio.to_thread(until, lambda: kernel.log("solo")[2].outcome == "cancelled")
        go.set()
        await asyncio.gather(*calls)
    assert sorted(ran) == [0, 1]


@pytest.mark.parametrize("outer", ["tool", pytest.param("code", marks=slow)])
async def test_a_call_that_waits_for_a_person_frees_its_slot(
    careful, pay, two_threads, monkeypatch, until, pools, outer
):
    monkeypatch.setitem(limits.SANDBOX_SLOTS, "code", 1)

    def relay(proc: libos.Process):
        return proc.call_sync("pay", to="a", amount=500)

    source = "import libos\nlibos.call('pay', to='a', amount=500)"
    async with careful.attach(
        "solo", tools=[pay, relay], grants=[{"op": ["tool", "code"]}]
    ) as proc:
        make = (lambda: proc.call("relay")) if outer == "tool" else (lambda: proc.code(source))
        calls = asyncio.gather(*(make() for _ in range(4)))
        await asyncio.to_thread(until, lambda: len(careful.approvals()) == 4)
        for request in careful.approvals():
            careful.approve(request.id)
        await calls
    assert {pool.held for pool in pools.values()} == {0}


@slow
async def test_sandboxes_are_bounded(kernel, monkeypatch):
    monkeypatch.setitem(limits.SANDBOX_SLOTS, "code", 2)
    running, peaks = set(), []

    def probe(n: int):
        running.add(n)
        time.sleep(0.05)
        peaks.append(len(running))
        running.remove(n)

    async with kernel.attach("solo", tools=[probe], grants=[{"op": ["tool", "code"]}]) as proc:
        sources = [f"import libos\nlibos.call('probe', n={n})" for n in range(8)]
        blocking = [asyncio.to_thread(proc.sync, proc.code(source)) for source in sources[:4]]
        await asyncio.gather(*blocking, *map(proc.code, sources[4:]))
    assert len(peaks) == 8 and max(peaks) <= 2
