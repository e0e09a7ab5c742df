"""Faithful: resume and replay give a program what it had, in the order in which it had it."""

import asyncio
import itertools
import random
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from pydantic import BaseModel

import libos
from libos.kernel import tallies


async def record_and_replay(kernel, program, tools):
    """The program's view when live and when replayed. Its tools are absent from the replay."""
    views = []

    async def viewed(proc, goal):
        views.append(await program(proc))

    async with kernel.attach("a", tools) as proc:
        await viewed(proc, "")
    await kernel.replay_async(proc.pid, viewed)
    return views


async def test_calls_that_commit_at_once_keep_their_order_beside_slower_code(kernel):
    async def program(proc):
        seen = []

        async def branch(name, ticks):
            await proc.checkpoint(name)
            for _ in range(ticks):  # as leaving a `timeout` block takes
                await asyncio.sleep(0)
            seen.append(name)

        await asyncio.gather(branch("first", 6), branch("second", 0))
        return seen

    assert await record_and_replay(kernel, program, []) == [["first", "second"]] * 2


async def test_equal_calls_keep_their_branches_when_one_branch_starts_late(kernel):
    async def program(proc):
        async def prompt():
            await proc.now()
            return await proc.random()

        async def late():
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            return await proc.random()

        return await asyncio.gather(late(), prompt())

    live, replayed = await record_and_replay(kernel, program, [])
    assert replayed == live


async def test_a_resume_just_after_a_race_has_the_same_winner(kernel):
    decided = asyncio.Event()

    async def slow():
        await decided.wait()

    for _ in range(2):
        proc = kernel.attach("a", [slow], resume=True)
        calls = [asyncio.create_task(call) for call in (proc.call("slow"), proc.now())]
        done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert done == {calls[1]}
        calls[0].cancel()
        await asyncio.wait(calls)
        decided.set()
        while kernel.approvals():  # until its late outcome is on record
            await asyncio.sleep(0.001)
        proc.detach()


async def test_calls_that_a_resume_holds_back_go_live_in_the_order_they_came(kernel):
    views = []

    async def program(proc, goal):
        async def second():
            await proc.now()
            return await proc.random()

        views.append(await asyncio.gather(proc.random(), second()))

    await (proc := kernel.attach("a", resume=True)).now()
    proc.detach()
    async with kernel.attach("a", resume=True) as proc:
        await program(proc, "")
    await kernel.replay_async(proc.pid, program)
    assert views[0] == views[1]


async def test_a_result_whose_cancellation_was_taken_back_keeps_its_place(kernel):
    views = []

    async def program(proc, goal):
        async def note(call):
            views[-1].append(await call)

        views.append([])
        await asyncio.gather(note(proc.sleep(0.02)), note(proc.now()), note(proc.random()))

    proc = kernel.attach("a", resume=True)
    going_down = asyncio.create_task(program(proc, ""))
    while len(kernel.log(proc.pid)) < 3:
        await asyncio.sleep(0)
    going_down.cancel()
    await asyncio.wait([going_down])
    proc.detach()
    async with kernel.attach("a", resume=True) as proc:
        await program(proc, "")
    await kernel.replay_async(proc.pid, program)
    assert views[1] == views[2]


async def test_cancelling_a_call_whose_request_was_lost_records_nothing(kernel):
    def full():
        raise libos.StoreError("The disk is full.")

    proc = kernel.attach("a")
    sleep = asyncio.create_task(proc.sleep(60))
    await asyncio.sleep(0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(proc.run.journal.store, "commit", full)
        proc.run.journal.drain()
    sleep.cancel()
    await asyncio.wait([sleep])
    assert sleep.cancelled()
    assert kernel.log(proc.pid) == []


async def test_a_cancellation_that_cannot_be_recorded_closes_the_gate(kernel):
    def full():
        raise libos.StoreError("The disk is full.")

    proc = kernel.attach("a")
    sleep = asyncio.create_task(proc.sleep(60))
    await proc.now()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(proc.run.journal.store, "commit", full)
        sleep.cancel()
        await asyncio.wait([sleep])
    with pytest.raises(libos.StoreError):
        await proc.now()  # which a resume would come to only once the sleep had ended


async def test_equal_calls_that_a_pause_holds_back_keep_their_order(kernel):
    views = []

    async def program(proc, goal):
        views.append(await asyncio.gather(*(proc.random() for _ in range(40))))

    async with kernel.attach("a") as proc:
        kernel.pause(proc.pid)
        running = asyncio.create_task(program(proc, ""))
        while len(proc.run.parked) < 40:
            await asyncio.sleep(0.01)
        kernel.unpause(proc.pid)
        await running
    await kernel.replay_async(proc.pid, program)
    assert views[0] == views[1]


async def test_a_call_that_waits_for_a_window_is_not_overtaken_by_its_twin(monkeypatch):
    async def program(proc, goal):
        views.append(await asyncio.gather(proc.random(), proc.random()))

    views, behind = [], iter([True])
    monkeypatch.setattr(tallies, "is_far_behind", lambda *_: next(behind, False))
    policy = libos.Policy.parse("rules: [{id: a, effect: deny, op: tool, over: {max: 9, per: 1h}}]")
    async with libos.Kernel(policy) as kernel:
        async with kernel.attach("a") as proc:
            await program(proc, "")
        await kernel.replay_async(proc.pid, program)
    assert views[0] == views[1] and next(behind, None) is None


async def test_a_timer_that_cannot_be_recorded_is_no_timeout(kernel):
    def full():
        raise libos.StoreError("The disk is full.")

    proc = kernel.attach("a")
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(libos.StoreError):
        monkeypatch.setattr(proc.run.journal.store, "commit", full)
        async with proc.timeout(60):
            await asyncio.sleep(0)
            await proc.now()


@pytest.mark.parametrize("in_doubt", [False, True])
async def test_a_call_cancelled_off_the_record_leaves_a_later_one_its_step(kernel, in_doubt):
    paid = []

    def pay():
        paid.append(len(paid))
        if in_doubt:
            raise TimeoutError
        return "paid"

    async def program(proc, goal, stop=False):
        await proc.checkpoint("first")
        if stop:
            return await proc.now()
        early = asyncio.create_task(proc.call("pay"))  # it waits for the recorded results
        await asyncio.sleep(0)
        await proc.now()
        early.cancel()
        await asyncio.wait([early])
        assert await proc.call("pay") == "paid"

    def attach():
        watch = libos.Watch(request=lambda _: proc.detach())
        return kernel.attach("a", [pay], resume=True, watch=watch)

    await program(proc := attach(), "", stop=True)
    proc.detach()
    with suppress(libos.Stopped):
        await program(proc := attach(), "")
    proc.detach()
    for request in kernel.approvals():
        kernel.resolve(request.id, "done", "paid")
    async with attach() as proc:
        await program(proc, "")
    await kernel.replay_async(proc.pid, program)
    assert paid == [0]


async def test_values_and_errors_come_back_equal(kernel):
    value = {"z": {(1, 2), (3, 4)}, "a": b"\xff", 3: [2**90, -0.0, ("t",)], "none": None}

    def give():
        return value

    def fail():
        raise KeyError("k")

    async def program(proc):
        seen = [
            repr(list((await proc.call("give")).items())),
            await proc.now(),
            await proc.random(),
        ]
        for name in ("fail", "missing"):
            try:
                await proc.call(name)
            except libos.LibosError as error:
                seen.append((type(error), str(error), vars(error)))
        assert await proc.call("give") == value
        return seen

    live, replayed = await record_and_replay(kernel, program, [give, fail])
    assert live == replayed
    assert [kind for kind, *_ in live[3:]] == [libos.ToolError, libos.Denied]


@pytest.mark.parametrize("seed", range(12))
async def test_races_come_out_as_they_did(kernel, seed):
    chance, counter = random.Random(seed), itertools.count()

    @libos.tool(effect="read")
    async def work(n: int):
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(chance.choice([0, 0, 0.001]))
        return next(counter)

    async def program(proc):
        seen = []

        async def chain(name):
            for _ in range(3):  # identical calls, told apart by their occurrence alone
                seen.append((name, await proc.call("work", n=0)))

        await asyncio.gather(*map(chain, "abc"))
        tasks = [asyncio.create_task(proc.call("work", n=n)) for n in range(1, 6)]
        for _ in range(2):
            await asyncio.wait([t for t in tasks if not t.done()], return_when="FIRST_COMPLETED")
            seen.append([task.result() if task.done() else None for task in tasks])
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for end in asyncio.as_completed([asyncio.create_task(chain(name)) for name in "de"]):
            await end
        with suppress(TimeoutError):
            async with proc.timeout(0.001):
                await chain("f")
        return seen

    live, replayed = await record_and_replay(kernel, program, [work])
    assert live == replayed


async def test_a_timeout_replays_without_its_wait_and_a_foreign_one_with_it(kernel):
    @libos.tool(effect="read")
    async def hang():
        await asyncio.Event().wait()

    async def program(proc):
        seen = []
        for limit in (proc.timeout(0.02), asyncio.timeout(0.2)):
            try:
                async with limit:
                    await proc.call("hang")
            except TimeoutError:
                seen.append(await proc.random())
        async with proc.timeout(3600):
            return seen, await proc.random()

    live, replayed = await record_and_replay(kernel, program, [hang])
    assert live == replayed and len(live[0]) == 2


def test_replay_touches_nothing(kernel, image, ledger, home):
    body = "await proc.fs.write('a', 'x'); return await proc.call('pay', to='a', amount=1)"
    report = kernel.run(image(body, "grants: [{op: [tool, fs.write]}]"))
    head = kernel.head()
    assert kernel.replay(report.pid).result == "paid 1"
    assert (kernel.head(), ledger()) == (head, ["a 1"])


PAYS = "await proc.call('pay', to='a', amount=1)\nawait proc.call('pay', to='b', amount={})\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (PAYS.format(3), r"(?s)at step 2.*recorded: tool 'pay'.*'amount': 2.*now: .*'amount': 3"),
        (PAYS.split("\n")[0], r"(?s)at step 2.*the program ended"),
        (PAYS.format(2) + "await proc.now()", "no more calls"),
        (PAYS.format(2) + "return 1", "ended differently"),
        ("try:\n " + PAYS.split("\n")[1].format(7) + "\nexcept Exception: pass", "at step 1"),
    ],
)
@pytest.mark.slow
def test_replay_stops_at_the_first_divergence(kernel, image, ledger, body, message):
    pid = kernel.run(image(PAYS.format(2))).pid
    image(body)
    with pytest.raises(libos.Diverged, match=message):
        kernel.replay(pid)
    assert len(ledger()) == 2


@pytest.mark.slow
def test_a_resumed_program_that_diverges_pauses_and_can_be_put_right(careful, image, ledger):
    last = "await proc.call('pay', to='c', amount=500)"
    report = careful.run(image(PAYS.format(2) + last))
    careful.approve(report.requests[0].id)
    image(PAYS.format(3) + last)
    diverged = careful.resume(report.pid)
    assert (diverged.state, len(ledger())) == ("paused", 2)
    assert "diverged from its record at step 2" in diverged.error
    image(PAYS.format(2) + last)
    assert careful.replay(report.pid).state == "paused"
    assert careful.resume(report.pid).state == "done"
    assert ledger() == ["a 1", "b 2", "c 500"]


def test_calls_meet_their_records_whatever_their_order_of_arrival(careful, image, ledger):
    def program(names):
        calls = f"(proc.call('pay', to=n, amount=ord(n)) for n in {names!r})"
        return image(f"return dict(zip({names!r}, await asyncio.gather(*{calls})))")

    report = careful.run(program("abz"))
    careful.approve(report.requests[0].id)
    program("zba")
    assert careful.resume(report.pid).result == {"a": "paid 97", "b": "paid 98", "z": "paid 122"}
    assert len(ledger()) == 3


FLAKY = """
@libos.tool(effect="read")
def flaky():
    return open("ready").read()
@libos.tool(effect="read")
async def slow():
    import asyncio
    await asyncio.sleep(0 if os.path.exists("ready") else 60)
"""


@pytest.mark.parametrize(
    "body",
    [
        "return await proc.call('flaky')",
        """
        try:
            return await proc.call('flaky')
        finally:
            await proc.call('pay', to='cleanup', amount=0)
        """,
        """
        async with asyncio.TaskGroup() as group:
            group.create_task(proc.call('slow'))
            task = group.create_task(proc.call('flaky'))
        return task.result()
        """,
    ],
)
def test_resuming_a_failed_process_retries_the_read_that_ended_it(
    kernel, image, write, ledger, body
):
    body = "await proc.call('pay', to='a', amount=1)\n" + textwrap.dedent(body)
    report = kernel.run(image(body, tools=FLAKY))
    assert report.state == "failed"
    assert kernel.replay(report.pid).error == report.error
    assert kernel.resume(report.pid).state == "failed"
    write("ready", "now")
    assert kernel.resume(report.pid).result == "now"
    assert kernel.replay(report.pid).result == "now"
    assert len(ledger()) == len(set(ledger()))


def test_an_external_call_that_failed_is_not_retried(kernel, image, ledger):
    tools = "def burn():\n    pay('burnt', 1)\n    raise ValueError('half done')"
    pid = kernel.run(image("await proc.call('burn')", tools=tools)).pid
    assert kernel.resume(pid).error.startswith("ValueError: half done")
    assert len(ledger()) == 1


def test_a_sleep_counts_from_its_first_attempt(open_kernel, image, write):
    now = [1_800_000_000]
    kernel = open_kernel(clock=lambda: now[0])
    body = "await asyncio.gather(proc.sleep(3600), proc.call('flaky')); return await proc.now()"
    pid = kernel.run(image(body, tools=FLAKY)).pid
    write("ready", "")
    now[0] += 3601
    assert kernel.resume(pid).result == now[0]


async def test_a_result_whose_class_is_gone_is_an_error_that_names_it(kernel):
    class Invoice(BaseModel):
        total: int

    def fetch() -> Invoice:
        return Invoice(total=3)

    async def program(proc, goal):
        assert await proc.call("fetch") == Invoice(total=3)

    async with kernel.attach("a", [fetch]) as proc:
        await program(proc, "")
    await kernel.replay_async(proc.pid, program, [fetch])
    with pytest.raises(libos.Diverged, match="recorded a Invoice"):
        await kernel.replay_async(proc.pid, program)


def test_a_finished_outer_call_replays_whole(kernel, pay, paid):
    def outer(proc: libos.Process):
        return [proc.call_sync("pay", to="ann", amount=n) for n in (1, 2)]

    for attempt in range(2):
        with suppress(KeyboardInterrupt), kernel.attach("a", [outer, pay], resume=True) as proc:
            assert proc.call_sync("outer") == ["paid 1", "paid 2"]
            if not attempt:
                raise KeyboardInterrupt
    assert (len(paid), [process.state for process in kernel.ps(all=True)]) == (2, ["done"])


def test_another_policy_names_the_steps_that_would_change(kernel, image):
    pid = kernel.run(image(PAYS.format(200) + "await proc.now()")).pid
    rules = "default: permit\nrules: [{id: big, effect: deny, op: tool, args: {amount: {gt: 9}}}]"
    (changed,) = kernel.what_if(pid, libos.Policy.parse(rules))
    assert (changed.step, changed.was, changed.now, changed.rules) == (2, "permit", "deny", ["big"])


def test_a_program_that_catches_deferred_and_goes_on_can_be_resumed(careful, pay, paid):
    def attempt():
        waiting = []
        with careful.attach("a", [pay], resume=True, on_defer="raise") as proc:
            for amount in (1, 500, 2, 600):
                try:
                    proc.call_sync("pay", to="x", amount=amount)
                except libos.Deferred as deferred:
                    waiting.append(deferred.id)
        return waiting

    first, second = attempt()
    careful.approve(first)
    assert attempt() == [second]
    careful.approve(second)
    assert attempt() == []
    assert [amount for _, amount in paid] == [1, 2, 500, 600]


@pytest.mark.slow
def test_a_branch_that_computes_for_long_beside_a_busy_one_has_not_diverged(kernel, image):
    body = """
        async def slow():
            await asyncio.sleep(1)
            await proc.now()

        async def busy():
            for _ in range(24):
                await proc.sleep(0.05)

        await asyncio.gather(slow(), busy())
    """
    assert kernel.replay(kernel.run(image(body)).pid).state == "done"


def test_calls_from_a_tools_own_threads_are_its_children(kernel, pay):
    def fan_out(proc: libos.Process):
        with ThreadPoolExecutor(2) as pool:
            return [*pool.map(lambda n: proc.call_sync("pay", to="x", amount=n), (1, 2))]

    with kernel.attach("a", [pay, fan_out]) as proc:
        proc.call_sync("fan_out")
    assert [step.parent for step in kernel.log(proc.pid)] == [None, 1, 1]


def test_a_session_retries_a_key_that_failed_but_not_one_that_was_rejected(careful, pay, paid):
    attempts = []

    @libos.tool(effect="idempotent")
    def put():
        attempts.append(libos.idempotency_key())
        return 1 / (len(attempts) - 1)

    with careful.attach("a", [put, pay], session=True, budget={"calls": 1}, on_defer="raise") as p:
        with pytest.raises(libos.ToolError):
            p.keyed("put").call_sync("put")
        assert [p.keyed("put").call_sync("put") for _ in "ab"] == [1, 1]
        with pytest.raises(libos.BudgetExceeded):
            p.keyed("pay").call_sync("pay", to="x", amount=500)
        careful.grant(p.pid, budget={"calls": 9})
        with pytest.raises(libos.Deferred) as deferred:
            p.keyed("pay").call_sync("pay", to="x", amount=500)
        careful.reject(deferred.value.id)
        for _ in "ab":
            with pytest.raises(libos.Denied, match="rejected"):
                p.keyed("pay").call_sync("pay", to="x", amount=500)
    assert (attempts, paid) == ([attempts[0]] * 2, [])


def test_a_full_disk_under_a_task_group_does_not_fail_the_process(kernel, image):
    body = """
        async def call():
            if not os.path.exists("room"):
                raise libos.StoreError("The disk is full.")

        import os
        async with asyncio.TaskGroup() as group:
            group.create_task(call())
    """
    pid = kernel.start(image(body))
    with pytest.raises(libos.StoreError):
        kernel.resume(pid)
    assert kernel.show(pid).state == "ready"
    open("room", "x").close()
    assert kernel.resume(pid).state == "done"


def test_a_run_that_the_store_has_stopped_says_so(kernel, image):
    body = """
        proc.run.stop(libos.StoreError("The disk is full."))
        await asyncio.Event().wait()
    """
    with pytest.raises(libos.StoreError):
        kernel.run(image(body))
