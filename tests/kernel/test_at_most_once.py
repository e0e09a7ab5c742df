"""At most once, and Write-ahead."""

import asyncio
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

import libos
from libos.audit.sqlite import SqliteStore as Store

DYING = """
def count() -> int:
    pay("counter", 1)
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)
    return 2
"""


def crash(path):
    program = f"import libos; libos.Kernel().run({str(path)!r})"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("outcome", "state", "result", "rows"),
    [("done", "done", 1, 1), ("retry", "done", 2, 2), ("failed", "failed", None, 1)],
)
@pytest.mark.parametrize("resumed_first", [False, True])
def test_a_crash_in_an_external_call_waits_for_a_person(
    kernel, image, ledger, outcome, state, result, rows, resumed_first
):
    crash(image("return await proc.call('count')", tools=DYING))
    (process,) = kernel.ps()
    assert process.state == "waiting"
    if resumed_first:
        assert kernel.resume(process.pid).state == "waiting"
    (request,) = kernel.approvals()
    assert (request.kind, kernel.log(process.pid)[0].outcome) == ("unknown", "unknown")
    assert len(ledger()) == 1
    with pytest.raises(libos.BadInput, match="agentctl resolve"):
        kernel.approve(request.id)
    kernel.resolve(request.id, outcome, result=1)
    report = kernel.resume(process.pid)
    assert (report.state, report.result, len(ledger())) == (state, result, rows)
    assert report.spent["calls"] == 1
    assert kernel.verify().records


def test_an_idempotent_call_is_retried_under_the_same_key(kernel, image, ledger):
    tools = DYING.replace("def count", "@libos.tool(effect='idempotent')\ndef count")
    tools = tools.replace('"counter"', "libos.idempotency_key()")
    body = "return [await proc.call('count') for _ in range(2)]"
    crash(image(body, "grants: [{op: tool, uses: 2}]", tools))
    assert kernel.resume(kernel.ps()[0].pid).result == [2, 2]
    first, retry, second = ledger()
    assert first == retry != second


def test_a_timeout_makes_it_unknown_and_holds_identical_calls(kernel):
    sent = []

    def send(to: str, urgent: bool = False):
        sent.append(to)
        if len(sent) == 1:
            raise RuntimeError("client error") from TimeoutError()

    with kernel.attach("a", [send], on_defer="raise") as proc:
        for _ in range(2):
            with pytest.raises(libos.Deferred, match="may or may not"):
                proc.call_sync("send", to="ann")
        for caller, args in [(proc.keyed("new"), {}), (proc, {"urgent": False})]:
            with pytest.raises(libos.Deferred, match="identical call"):
                caller.call_sync("send", to="ann", **args)
        proc.call_sync("send", to="bob")
        kernel.resolve(kernel.approvals()[0].id, "done", "sent")
        assert proc.call_sync("send", to="ann") == "sent"
    assert sent == ["ann", "bob"]


def test_a_refused_connection_and_a_failed_read_are_plain_errors(kernel):
    def send():
        raise ConnectionRefusedError

    @libos.tool(effect="read")
    def look():
        raise TimeoutError

    with kernel.attach("a", [send, look], on_defer="raise") as proc:
        for name in ("send", "look"):
            with pytest.raises(libos.ToolError):
                proc.call_sync(name)
    assert kernel.approvals() == []


@pytest.mark.parametrize("name", ["blocking", "awaiting"])
async def test_a_cancelled_external_call_goes_on_and_records_its_late_outcome(kernel, name):
    started, finish = threading.Event(), threading.Event()

    def blocking():
        started.set()
        finish.wait()
        return "late"

    async def awaiting():
        return await asyncio.to_thread(blocking)

    async with kernel.attach("a", [blocking, awaiting], on_defer="raise") as proc:
        call = asyncio.create_task(proc.keyed("k").call(name))
        await asyncio.to_thread(started.wait)
        call.cancel()
        await asyncio.wait([call])
        assert [request.kind for request in kernel.approvals()] == ["unknown"]
        finish.set()
        while kernel.approvals():
            await asyncio.sleep(0.001)
        assert await proc.keyed("k").call(name) == "late"
    assert [(step.outcome, step.result) for step in kernel.log(proc.pid)] == [("ok", "late")]


@pytest.mark.parametrize("ticks", range(1, 7))
async def test_a_call_cancelled_at_any_moment_either_ran_on_record_or_did_not(kernel, ticks):
    ran = []

    async def send():
        ran.append(1)

    async with kernel.attach("a", [send]) as proc:
        call = asyncio.create_task(proc.call("send"))
        for _ in range(ticks):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
    assert [step.outcome for step in kernel.log(proc.pid)] == ["ok" if ran else "cancelled"]
    assert (kernel.approvals(), kernel.show(proc.pid).state) == ([], "done")


async def test_a_key_runs_its_action_once(kernel, pay, paid):
    async with kernel.attach("a", [pay]) as proc:
        calls = [proc.keyed("k").call("pay", to="ann", amount=1) for _ in range(5)]
        assert await asyncio.gather(*calls) == ["paid 1"] * 5
        with pytest.raises(libos.BadInput, match="another action"):
            await proc.keyed("k").call("pay", to="ann", amount=2)
    assert paid == [("ann", 1)]


@pytest.fixture
def syncs(home, monkeypatch):
    """The kinds of the records that the database had at each real sync."""
    seen, sync = [], Store._sync

    def spy(store):
        with closing(sqlite3.connect(home / "log.db")) as db:
            kinds = [kind for (kind,) in db.execute("SELECT leaf ->> 'kind' FROM records")]
        sync(store)
        seen.append(kinds)

    monkeypatch.setattr(Store, "_sync", spy)
    return seen


@pytest.mark.sqlite
async def test_the_intent_is_synced_first_and_the_outcome_committed_before_it_is_seen(
    kernel, home, syncs, until
):
    def send():
        return syncs[-1][-1]

    async with kernel.attach("a", [send]) as proc:
        assert proc.call_sync("send") == await proc.call("send") == "call"
        with closing(sqlite3.connect(home / "log.db")) as other:
            last = "SELECT CAST(leaf AS TEXT) FROM records ORDER BY position DESC"
            assert '"kind":"outcome"' in other.execute(last).fetchone()[0]
        until(lambda: syncs[-1][-1] == "outcome")


@pytest.mark.sqlite
async def test_concurrent_calls_share_a_sync(kernel, pay, syncs):
    processes = [kernel.attach(f"p{n}", [pay]) for n in range(50)]
    await asyncio.gather(*(proc.call("pay", to="ann", amount=1) for proc in processes))
    assert {kinds.count("call") for kinds in syncs} <= {0, 50}


@pytest.mark.sqlite
async def test_a_slow_disk_does_not_hold_up_the_event_loop(kernel, pay, monkeypatch):
    on, sync = [], Store.sync

    def slow(store):
        on.append(threading.current_thread())
        time.sleep(0.01)
        return 0.01 + sync(store)

    monkeypatch.setattr(Store, "sync", slow)
    async with kernel.attach("a", [pay]) as proc:
        for amount in range(6):
            await proc.call("pay", to="ann", amount=amount)
    assert on.count(threading.current_thread()) <= 1 < len(on)


@pytest.fixture
def fill_disk():
    """No file can be written from the call on, until the function that it returns is called."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield (
        lambda: (
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, before[1]))
            or (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, before))
        )
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.sqlite
def test_an_intent_that_cannot_be_written_does_not_run_and_later_ones_do(
    kernel, pay, paid, fill_disk
):
    with kernel.attach("a", [pay], grants=[{"op": "tool", "uses": 2}]) as proc:
        proc.call_sync("pay", to="ann", amount=1)
        free = fill_disk()
        with pytest.raises(libos.StoreError, match="free space"):
            proc.call_sync("pay", to="ann", amount=2)
        free()
        proc.call_sync("pay", to="ann", amount=3)
    assert paid == [("ann", 1), ("ann", 3)]
    assert [step.args["amount"] for step in kernel.log(proc.pid)] == [1, 3]
    assert kernel.verify().records == 8


@pytest.mark.sqlite
def test_an_outcome_that_cannot_be_written_is_not_seen_and_not_repeated(kernel, fill_disk):
    frees = []

    def send():
        frees.append(fill_disk())

    with kernel.attach("a", [send], on_defer="raise") as proc:
        with pytest.raises(libos.StoreError):
            proc.call_sync("send")
        frees[0]()
        with pytest.raises(libos.Deferred, match="may or may not"):
            proc.call_sync("send")
    assert len(frees) == 1


@pytest.mark.sqlite
def test_after_a_failed_sync_nothing_runs(home, pay, paid, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    kernel = libos.Kernel()
    proc = kernel.attach("a", [pay])
    with monkeypatch.context() as patch, pytest.raises(libos.StoreError):
        patch.setattr(os, "fdatasync", fail)
        proc.call_sync("pay", to="ann", amount=1)
    with pytest.raises(libos.StoreError, match="Input/output"):
        proc.call_sync("pay", to="bob", amount=1)
    with pytest.raises(libos.StoreError):
        kernel.close()
    assert paid == []


@pytest.mark.parametrize("name", ["failover", "grouped"])
def test_a_timeout_is_unknown_after_a_refusal_and_inside_a_group(kernel, name):
    def failover():
        try:
            raise ConnectionRefusedError
        except OSError:
            raise TimeoutError  # noqa: B904

    def grouped():
        raise ExceptionGroup("tasks", [ValueError(), TimeoutError()])

    with kernel.attach("a", [failover, grouped], on_defer="raise") as proc:
        with pytest.raises(libos.Deferred):
            proc.call_sync(name)
    assert [request.kind for request in kernel.approvals()] == ["unknown"]


@pytest.mark.sqlite
async def test_an_outcome_lost_along_with_another_calls_intent_is_not_repeated(kernel, fill_disk):
    frees, started = [], asyncio.Event()

    async def send():
        frees.append(fill_disk())
        started.set()

    async def other():
        await started.wait()
        await proc.now()

    async with kernel.attach("a", [send], on_defer="raise") as proc:
        errors = await asyncio.gather(proc.call("send"), other(), return_exceptions=True)
        frees[0]()
        assert [type(error) for error in errors] == [libos.StoreError] * 2
        try:
            with pytest.raises(libos.Deferred, match="may or may not"):
                await proc.call("send")
        finally:
            frees[-1]()


@pytest.mark.sqlite
def test_an_interrupt_before_the_sync_lets_nothing_run(kernel, pay, paid, monkeypatch):
    def interrupt(*_, **__):
        del kernel._journal().sync
        raise KeyboardInterrupt

    with kernel.attach("a", [pay]) as proc, closing(asyncio.new_event_loop()) as loop:
        kernel._journal().sync_seconds = 1e-6
        monkeypatch.setattr(libos.limits, "TICK_SECONDS", 5)
        time.sleep(0.05)  # or the timer might do the sync
        kernel._journal().sync = interrupt
        call = loop.create_task(proc.call("pay", to="ann", amount=1))
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(call)
        with pytest.raises(libos.StoreError, match="before its record was durable"):
            loop.run_until_complete(call)
    assert paid == []


@pytest.mark.sqlite
def test_a_signal_handler_is_refused_in_mid_sync(kernel, pay, paid, monkeypatch):
    def handler(descriptor, sync=os.fdatasync):
        with pytest.raises(RuntimeError, match="signal handler"):
            kernel.ps()
        refused.append(sync(descriptor))

    refused = []
    with kernel.attach("a", [pay]) as proc, monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", handler)
        proc.call_sync("pay", to="ann", amount=1)
    assert refused and len(paid) == 1
