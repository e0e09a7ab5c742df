"""Processes that nobody runs in the foreground: eviction, waking and taking over."""

import asyncio
import gc

import pytest

from libos import limits
from libos.kernel.run import Run
from libos.kernel.scheduler import Pool

SPAWN = {"op": "spawn", "target": "*"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "EVICT_SECONDS", 0.02)


@pytest.fixture
async def served(open_kernel, folder):
    stop = asyncio.Event()
    serving = asyncio.ensure_future(open_kernel().serve_async(stop))
    yield
    stop.set()
    await serving


async def reaches(kernel, pid, state, owned=False):
    async with asyncio.timeout(30):
        while ((report := kernel.show(pid)).state, report.owned) != (state, owned):
            await asyncio.sleep(0.005)
    return report


async def test_a_waiting_process_gives_up_its_memory_and_comes_back(served, careful, image, ledger):
    body = """
        open('starts', 'a').write('.')
        await proc.call('pay', to='x', amount=1)
        await proc.call('pay', to='x', amount=await proc.recv())
        await proc.sleep(0.3)
        return open('starts').read()
    """
    pid = careful.start(image(body), detach=True)
    await reaches(careful, pid, "waiting")
    gc.collect()
    assert not [it for it in gc.get_objects() if type(it) is Run and it.pid == pid]
    careful.send(pid, 200)
    await reaches(careful, pid, "waiting")
    careful.approve(careful.approvals()[0].id)
    assert (await asyncio.to_thread(careful.wait, pid)).result == "...."
    assert ledger() == ["x 1", "x 200"]
    careful.verify()


async def test_a_childs_end_wakes_its_evicted_parent(served, kernel, child, image):
    child("return await proc.recv()")
    boss = image("return await proc.wait(await proc.spawn('worker'))", f"grants: {[SPAWN]}")
    (worker,) = (await reaches(kernel, pid := kernel.start(boss, detach=True), "waiting")).children
    await reaches(kernel, worker, "waiting")
    kernel.pause(pid)
    kernel.send(worker, 7)
    await asyncio.sleep(0.05)
    assert kernel.show(worker).mail == 1
    kernel.unpause(pid)
    assert (await reaches(kernel, pid, "done")).result == 7


async def test_only_what_was_handed_over_is_served(served, kernel, image):
    path = image("return 1")
    held, detached = kernel.start(path), kernel.start(path, detach=True)
    fork = kernel.fork((await reaches(kernel, detached, "done")).pid, at=0)
    await asyncio.sleep(0.05)
    assert [kernel.show(pid).state for pid in (held, fork)] == ["ready", "paused"]


async def test_a_process_that_cannot_be_loaded_is_paused_with_the_reason(
    served, kernel, image, folder
):
    pid = kernel.start(image("return await proc.recv()"), detach=True)
    await reaches(kernel, pid, "waiting")
    (folder / "agent.py").rename("kept")
    kernel.send(pid, 1)
    assert "there is no file" in (await reaches(kernel, pid, "paused")).error
    (folder / "kept").rename("agent.py")
    kernel.unpause(pid)
    assert (await reaches(kernel, pid, "done")).result == 1


async def test_an_invalid_policy_leaves_the_last_valid_one_in_force(served, kernel, image, write):
    policy = write("policy.yaml", "default: deny")
    body = "await proc.recv(); await proc.call('pay', to='x', amount=1)"
    pid = kernel.start(image(body, "policy: policy.yaml"), detach=True)
    await reaches(kernel, pid, "waiting")
    policy.write_text("default: permit\nrulez: []")
    kernel.send(pid, 1)
    assert "permits" in (await reaches(kernel, pid, "failed")).error


async def test_children_of_an_attached_process_go_on_when_it_is_attached_again(
    served, open_kernel, child, pay, paid
):
    worker = child("return await proc.call('pay', to='x', amount=await proc.recv())")
    grants = [SPAWN, {"op": "tool", "target": "pay"}]
    async with (
        open_kernel() as kernel,
        kernel.attach("boss", [pay], grants=grants, session=True) as proc,
    ):
        pid = await proc.spawn(worker, grants=grants[1:])
    kernel = open_kernel()
    kernel.send(pid, 5)
    await asyncio.sleep(0.05)
    assert (kernel.show(pid).state, paid) == ("ready", [])
    async with kernel, kernel.attach("boss", [pay], session=True) as proc:
        assert await proc.wait(pid) == "paid 5"


def test_the_emergency_stop_first_ends_all_that_could_move(kernel, child, image, monkeypatch):
    child("await proc.recv()")
    boss = image("await proc.wait(await proc.spawn('worker'))", f"grants: {[SPAWN]}")
    asleep = [kernel.run(boss) for _ in range(3)]
    kernel.send(asleep[2].children[0], "due")
    live = kernel.attach("live")
    monkeypatch.setattr("libos.kernel.operator.KILL_BATCH", 1)
    killed = kernel.kill_all()
    assert killed[:4] == [asleep[0].pid, asleep[2].pid, *asleep[2].children, live.pid]
    assert (len(killed), kernel.ps()) == (7, [])
    kernel.verify()


async def test_a_call_that_a_pause_overtook_in_line_goes_on_after_eviction(
    served, kernel, image, monkeypatch, folder
):
    monkeypatch.setattr("libos.kernel.callers.QUICK_THREADS", 0)
    monkeypatch.setattr("libos.kernel.turns.pools", {("threads", 0): Pool(1)})
    tools = "def hold():\n    while not os.path.exists('go'): time.sleep(0.005)"
    body = "await asyncio.gather(proc.call('hold'), proc.call('hold'))"
    pid = kernel.start(image(body, tools=tools), detach=True)
    while kernel.show(pid).steps < 2:
        await asyncio.sleep(0.005)
    await asyncio.sleep(0.05)
    kernel.pause(pid)
    await asyncio.sleep(0.05)
    (folder / "go").touch()
    await reaches(kernel, pid, "paused")
    kernel.unpause(pid)
    await reaches(kernel, pid, "done")


async def test_eviction_undoes_no_cancellation(served, kernel, image):
    body = """
        async def early():
            try:
                return await asyncio.wait_for(proc.recv(), 0.01)
            except TimeoutError:
                return "none"
        return await asyncio.gather(early(), proc.ask("?"))
    """
    pid = kernel.start(image(body, "grants: [{op: ask}]"), detach=True)
    (request,) = (await reaches(kernel, pid, "waiting")).requests
    kernel.send(pid, "late")
    kernel.answer(request.id, "yes")
    assert (await reaches(kernel, pid, "done")).result == ["none", "yes"]


async def test_work_under_a_timeout_is_not_taken_for_waiting(served, kernel, image):
    body = "async with proc.timeout(20):\n    await asyncio.sleep(0.15)"
    await reaches(kernel, kernel.start(image(body), detach=True), "done")
