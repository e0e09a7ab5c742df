import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import libos


def states(kernel):
    return [process.state for process in kernel.ps(all=True)]


def test_attach_starts_anew_and_resume_takes_up_the_unfinished(kernel, pay, paid):
    def job(fail, **how):
        with suppress(ZeroDivisionError), kernel.attach("job", [pay], **how) as proc:
            proc.call_sync("pay", to="ann", amount=1)
            proc.call_sync("pay", to="bob", amount=2 // (not fail))
        return proc.pid

    first = job(fail=True, resume=True)
    assert (states(kernel), kernel.show(first).error[:17]) == (["failed"], "ZeroDivisionError")
    assert job(fail=False, resume=True) == first
    assert paid == [("ann", 1), ("bob", 2)]
    assert len({first, job(fail=False), job(fail=False, resume=True)}) == 3
    assert states(kernel) == ["done"] * 3


def test_a_session_goes_on_at_its_end_until_it_is_closed(open_kernel, pay, paid):
    pids = set()
    for _ in range(3):
        with open_kernel().attach("chat", [pay], session=True) as proc:
            pids.add(proc.pid)
            proc.call_sync("pay", to="each", amount=1)
            assert proc.keyed("call-1").call_sync("pay", to="once", amount=2) == "paid 2"
    assert (len(pids), paid.count(("each", 1)), paid.count(("once", 2))) == (1, 3, 1)
    kernel = open_kernel()
    assert states(kernel) == ["ready"]
    proc.close()
    with kernel.attach("chat", [pay], session=True) as proc:
        proc.close()
    assert states(kernel) == ["done", "done"]


async def test_a_sessions_second_owner_waits_its_turn(open_kernel):
    inside = []

    async def turn(kernel):
        async with kernel.attach("chat", session=True) as proc:
            inside.append(1)
            await proc.sleep(0.005)
            assert inside.pop() and not inside
            return proc.pid

    kernels = [open_kernel(), open_kernel()]
    assert len(set(await asyncio.gather(*map(turn, kernels * 3)))) == 1


def test_a_process_has_one_owner(open_kernel):
    here, there = open_kernel(), open_kernel()
    with here.attach("job", resume=True):
        for kernel in (here, there):
            with pytest.raises(libos.BadInput, match="already running"):
                kernel.attach("job", resume=True)
        assert states(there) == ["running"]
        with pytest.raises(TimeoutError):
            there.wait("job", timeout=0.01)
    assert there.wait("job").state == "done"


def test_many_threads_share_a_kernel_and_a_process(kernel, pay, paid):
    def work(n):
        with kernel.attach(f"own-{n}", [pay]) as own:
            for amount in range(25):
                for proc in (own, shared):
                    assert proc.call_sync("pay", to=str(n), amount=amount) == f"paid {amount}"
            return asyncio.run(shared.call("pay", to="loop", amount=n))

    with kernel.attach("shared", [pay]) as shared, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [f"paid {n}" for n in range(8)]
    assert len(paid) == 8 * 51
    assert len(kernel.log(shared.pid)) == 8 * 26
    assert kernel.verify().records


def test_threads_resume_too(kernel, pay, paid):
    for attempt in range(2):
        with suppress(KeyboardInterrupt), kernel.attach("job", [pay], resume=True) as proc:
            with ThreadPoolExecutor(4) as pool:
                results = pool.map(lambda n: proc.call_sync("pay", to="a", amount=n), range(40))
                assert list(results) == [f"paid {n}" for n in range(40)]
            if not attempt:
                raise KeyboardInterrupt
    assert (len(paid), states(kernel)) == (40, ["done"])


async def test_a_run_cancelled_from_outside_resumes_at_the_same_call(kernel):
    attempts = []

    @libos.tool(effect="read")
    async def look():
        attempts.append(1)
        await asyncio.sleep(60 if len(attempts) == 1 else 0)
        return "seen"

    async def job():
        async with kernel.attach("job", [look], resume=True) as proc:
            return await proc.call("look")

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(job(), 0.1)
    assert (await job(), states(kernel)) == ("seen", ["done"])


def test_every_mix_of_blocking_and_async(kernel):
    def blocking(proc: libos.Process, then: list):
        return proc.call_sync(then[0], then=then[1:]) if then else "end"

    async def awaiting(proc: libos.Process, then: list):
        return await proc.call(then[0], then=then[1:]) if then else "end"

    async def stubborn(proc: libos.Process, then: list):
        return proc.call_sync(then[0], then=then[1:])

    then = ["blocking", "awaiting", "stubborn", "awaiting", "blocking", "blocking"]
    with kernel.attach("a", [blocking, awaiting, stubborn]) as proc:
        assert proc.call_sync("awaiting", then=then) == "end"
        assert asyncio.run(proc.call("blocking", then=then)) == "end"
    assert [step.parent for step in kernel.log(proc.pid)[:7]] == [None, 1, 2, 3, 4, 5, 6]


async def test_blocking_tools_run_side_by_side(kernel):
    barrier = threading.Barrier(20, timeout=30)

    def meet():
        return barrier.wait()

    async with kernel.attach("a", [meet]) as proc:
        assert sorted(await asyncio.gather(*(proc.call("meet") for _ in range(20)))) == [*range(20)]


def test_pause_holds_the_next_call_and_kill_ends_it(open_kernel, pay, paid, until):
    kernel, operator = open_kernel(), open_kernel()
    with kernel.attach("a", [pay]) as proc, ThreadPoolExecutor() as pool:
        operator.pause("a")
        call = pool.submit(proc.call_sync, "pay", to="ann", amount=1)
        until(lambda: proc.run.parked)
        assert (paid, states(operator)) == ([], ["paused"])
        operator.resume("a")
        assert call.result() == "paid 1"
        operator.kill("a", by="olga")
        with pytest.raises(libos.Stopped, match="killed"):
            proc.call_sync("pay", to="ann", amount=2)
    assert (len(paid), kernel.show("a").error) == (1, "Killed by olga.")


@pytest.mark.parametrize(("command", "state"), [("pause", "paused"), ("kill", "killed")])
def test_a_running_image_stops_for_an_operator(open_kernel, image, ledger, until, command, state):
    kernel, operator = open_kernel(), open_kernel()
    body = "while True:\n await proc.call('pay', to='a', amount=1)\n await proc.sleep(0.01)"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(kernel.run, image(body))
        until(ledger)
        getattr(operator, command)("agent")
        assert running.result().state == state
    assert kernel.approvals() == []


def test_a_kernel_works_on_both_sides_of_a_fork(kernel):
    program = """if True:
        import asyncio, os, libos
        def note(n: int): return n
        kernel = libos.Kernel()
        early = kernel.attach("master", [note])
        asyncio.run(early.call("note", n=0))
        workers = []
        for _ in range(3):
            if pid := os.fork():
                workers.append(pid)
                continue
            try:
                early.call_sync("note", n=1)
                os._exit(1)
            except libos.Stopped:
                pass
            for n in range(20):
                with kernel.attach("chat", [note], session=True) as proc:
                    assert asyncio.run(proc.call("note", n=n)) == n
            raise SystemExit
        early.call_sync("note", n=2)
        assert [os.waitpid(pid, 0)[1] for pid in workers] == [0, 0, 0]
        early.call_sync("note", n=3)
        early.close()
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
    assert [(each.name, each.steps) for each in kernel.ps(all=True)] == [
        ("master", 3),
        ("chat", 60),
    ]
    assert kernel.verify().records


def test_the_policy_is_the_argument_else_the_variable_else_the_images(
    open_kernel, image, write, monkeypatch
):
    for name in ("argument", "variable", "own"):
        write(f"{name}.yaml", f"rules: [{{id: {name}, effect: deny, op: tool}}]")
    path = image("await proc.call('pay', to='a', amount=1)", "policy: own.yaml")
    assert "Rule own" in open_kernel().run(path).error
    monkeypatch.setenv("LIBOS_POLICY", "variable.yaml")
    assert "Rule variable" in open_kernel().run(path).error
    assert "Rule argument" in open_kernel("argument.yaml").run(path).error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": ["pay"]}, "is a function"),
        ({"tools": [os.path.join]}, "can't be passed by name"),
        ({"tools": [lambda: 1, lambda: 2]}, "Two tools"),
        ({"grants": {"op": "tool"}}, "expected a list"),
        ({"grants": [{"op": "toll"}]}, "did you mean 'tool'"),
        ({"budget": {"calls": -1}}, "budget.calls"),
        ({"budget": {"cals": 1}}, "budget.cals"),
        ({"context": {1: 2}}, "context"),
        ({"workspace": "nowhere"}, "not a folder"),
        ({"on_defer": "ignore"}, "on_defer"),
        ({"resume": True, "session": True}, "not both"),
    ],
)
def test_bad_arguments_to_attach_start_nothing(kernel, home, arguments, message):
    with pytest.raises(libos.BadInput, match=message):
        kernel.attach("a", **arguments)
    assert not home.exists()


def test_every_public_name_resolves_and_importing_loads_no_dependency():
    assert all(getattr(libos, name) for name in libos.__all__)
    program = "import libos, sys; print(*[m for m in sys.modules if m.startswith('libos')])"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert sorted(loaded.stdout.split()) == ["libos"]
