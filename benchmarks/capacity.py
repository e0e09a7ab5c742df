"""The costs behind the capacity model of docs/operations.md: `python -m benchmarks.capacity`."""

import asyncio
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import libos
from libos.cluster.database import LocalServer
from libos.cluster.placement import Placement
from libos.kernel import hosting

WAITERS = 600
SIZES = """SELECT sum(pg_total_relation_size(oid)), pg_current_wal_lsn() - '0/0' FROM pg_class
    WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"""
CROWD = """INSERT INTO processes SELECT 1e7 + n, substr(md5(n::TEXT), 1, 14), n, NULL, n, n, 0,
    'waiting', NULL, CASE WHEN n % 2 = 0 THEN 4e12 + n END, 0, 1 FROM generate_series(1, 1e6) n"""


async def pay(to: str, amount: int):
    return "ok"


@contextmanager
def costs(what, count, journal):
    def now():
        return journal.log.tree.size, *map(int, journal.store.query(SIZES)[0]), time.process_time()

    before = now()
    yield
    records, size, wal, cpu = ((b - a) / count for a, b in zip(before, now(), strict=True))
    print(
        f"{what}: {records:.1f} records, {size:.0f} B, {wal:.0f} B of WAL, {cpu * 1e3:.2f} ms CPU"
    )


async def calls(kernel, reader, callers, each):
    journal, holds = kernel._journal(), []
    transact = journal._transact

    def timed(jobs, write, patient):
        journal._wary = 1  # as among other writers
        began, size = time.perf_counter(), journal.log.tree.size
        finished = transact(jobs, write, patient)
        holds.extend([time.perf_counter() - began] * (journal.log.tree.size > size))
        return finished

    async def call(proc):
        for amount in range(each):
            await proc.call("pay", to="acct", amount=amount)

    procs = [kernel.attach("payer", [pay]) for _ in range(callers)]
    reader.read(bool)
    journal._transact, size = timed, journal.log.tree.size
    with costs(f"A call, of {callers} at once", callers * each, journal):
        await asyncio.gather(*map(call, procs))
    del journal._transact
    records, began = journal.log.tree.size - size, time.thread_time()
    reader.read(bool)
    print(f"  reading it: {(time.thread_time() - began) / records * 1e6:.1f} µs a record")
    tenths = [seconds * 1e3 for seconds in statistics.quantiles(holds, n=10)]
    print(f"  {records / len(holds):.0f} a batch: {tenths[0]:.2f} ms, median {tenths[4]:.2f} ms")
    for proc in procs:
        proc.close()


async def waiting(kernel, other, folder):
    (folder / "a.py").write_text("async def main(proc, goal):\n    while True: await proc.recv()")
    (image := folder / "a.yaml").write_text("program: a.py:main")
    journal, stop = kernel._journal(), asyncio.Event()
    node = Placement(journal, "node", {})

    async def beats(least):
        busy = "SELECT 1 FROM processes WHERE owner IS NOT NULL OR wake IS NOT NULL LIMIT 1"
        while (least := least - 1) >= 0 or journal.store.query(busy):
            await asyncio.sleep(0.25)
            await node.beat()

    with costs("A waiting process", WAITERS, journal):
        pids = [kernel.start(image, workspace=folder, detach=True) for _ in range(WAITERS)]
        serving = asyncio.create_task(hosting.serve(journal, stop, node))
        await beats(1)
    with costs("A message, with its sender's CPU time, and a waking", WAITERS, journal):
        for pid in pids:
            other.send(pid, 1)
        await beats(1)
    with costs("An idle second", 3, journal):
        await beats(12)
    stop.set()
    await serving
    for what in ("Finding what is due", "  among a million more"):
        began = time.perf_counter()
        for _ in range(200):
            journal.read(node._due)
        print(f"{what}: {(time.perf_counter() - began) * 5:.2f} ms")
        if what[0] != " ":
            journal.store.query(CROWD)


async def main():
    with tempfile.TemporaryDirectory() as folder, LocalServer() as server:
        place = {"home": Path(folder, "home"), "database": server.url()}
        (work := Path(folder, "work")).mkdir()
        with libos.Kernel(**place) as kernel, libos.Kernel(**place) as other:
            for callers, each in ((1, 600), (10, 150), (100, 40)):
                await calls(kernel, other._journal(), callers, each)
            await waiting(kernel, other, work)


if __name__ == "__main__":
    asyncio.run(main())
