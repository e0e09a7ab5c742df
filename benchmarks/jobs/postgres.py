"""Durable calls on one PostgreSQL server, beside DBOS; and what more kernels cost."""

import multiprocessing
import os
import signal
import time

import psycopg

import libos
from benchmarks.lap import laps, pay
from benchmarks.runtimes import on_libos
from benchmarks.runtimes.on_libos import ASYNC, BLOCKING, PLAIN
from benchmarks.table import faster, within
from benchmarks.timing import expect, only, race, timed
from tests.postgres import Server

CALLS, LEASE = 1200, 2
FLOOR = "two bare commits"
SPAWN = multiprocessing.get_context("spawn")


def run(folder):
    from benchmarks.runtimes import on_dbos  # not in each of the OS processes below

    with Server(folder=folder.parent) as server:
        os.environ["LIBOS_DATABASE_URL"] = server.url()
        address = server.url().partition("&")[0]
        with on_libos.sides(folder) as ours, on_dbos.sides(folder, address) as dbos:
            one = race(laps(ours | dbos, agents=1, calls=100) | {FLOOR: floor(address)}, rounds=7)
            many = race(laps(ours | dbos, agents=100, calls=10), rounds=3)
        work = "Durable call on PostgreSQL"
        yield faster(f"{work}, blocking", only(one, [BLOCKING]), only(one, dbos), 2)
        yield faster("Its two commits alone, without libos", only(one, [FLOOR]), only(one, dbos))
        yield faster(f"{work}, async", only(one, [PLAIN, ASYNC]), only(one, dbos), 2)
        yield faster(f"{work}, 100 at once", only(many, [PLAIN, ASYNC]), only(many, dbos), 10)
        cpu = race({count: lambda count=count: cpu_time(folder, count) for count in (1, 8)}, 3)
        yield within("CPU time of a call, with 8 kernels", cpu[8], cpu[1], "1 kernel", 1.5)
        os.environ["LIBOS_LEASE"] = f"{LEASE}s"
        slowest = max(takeover(folder, f"payer {n}") for n in range(2))
        yield within("Takeover from a frozen kernel", slowest, LEASE, "its lease", 2)


def floor(address):
    """The least that an intent and an outcome can cost: a prepared INSERT each, through libpq."""
    (db := psycopg.connect(address, autocommit=True)).execute("CREATE TABLE bare (leaf BYTEA)")
    db.pgconn.prepare(b"add", b"INSERT INTO bare VALUES ($1)")

    def commits():
        return [db.pgconn.exec_prepared(b"add", [bytes(300)], [1]) for _ in range(200)]

    def side():
        seconds, results = timed(commits)
        expect("rows", sum(result.command_tuples for result in results), 200)
        return seconds / 100

    return side


def cpu_time(folder, kernels):
    """Of the kernels' own OS processes, each with one blocking caller."""
    line, spent = SPAWN.Barrier(kernels), SPAWN.SimpleQueue()
    arguments = folder, CALLS // kernels, line, spent
    workers = [SPAWN.Process(target=pay_many, args=arguments) for _ in range(kernels)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        expect("a kernel's status", worker.exitcode, 0)
    return sum(spent.get() for _ in workers) / CALLS


def pay_many(folder, calls, line, spent):
    with on_libos.kernel_at(folder / "libos") as kernel, kernel.attach("payer", [pay]) as proc:
        proc.call_sync("pay", to="warm", amount=1)
        line.wait()
        began = time.process_time()
        for amount in range(calls):
            proc.call_sync("pay", to="acct", amount=amount)
        spent.put(time.process_time() - began)


def takeover(folder, name):
    """From the freezing of a session's owner to another kernel's first call in that session."""
    busy = SPAWN.Event()
    (owner := SPAWN.Process(target=keep_busy, args=(folder, name, busy))).start()
    try:
        expect("the owner's start", busy.wait(60), True)
        os.kill(owner.pid, signal.SIGSTOP)
        began = time.monotonic()
        with (
            libos.Kernel(home=folder / "libos") as kernel,
            kernel.attach(name, session=True) as proc,
        ):
            proc.sync(proc.now())
            return time.monotonic() - began
    finally:
        owner.kill()
        owner.join()


def keep_busy(folder, name, busy):
    with libos.Kernel(home=folder / "libos").attach(name, session=True) as proc:
        while proc.sync(proc.now()):
            busy.set()
