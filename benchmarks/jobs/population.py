"""What a server needs for many processes, and whether they slow down `ps` or waking one."""

import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.runtimes.served import agentctl, resident, served, until
from benchmarks.table import Row, duration, megabytes, verdict, within
from benchmarks.timing import expect, race, timed

LIVE, WAITING, FEW, ROUNDS = 10_000, 100_000, 100, 9
PROGRAM = """
import asyncio, time
import libos

@libos.tool(effect="read")
async def hold() -> None:
    await asyncio.Event().wait()

def act() -> float:
    return time.time()

async def live(proc, goal):
    await proc.call("hold")

async def waiting(proc, goal):
    await proc.recv()
    return await proc.call("act")

async def parent(proc, goal):
    image, count = goal.split()
    for _ in range(int(count) // 100):
        await asyncio.gather(*(proc.spawn(image) for _ in range(100)))
    await proc.recv()
"""
IMAGES = {
    "live": "tools: ['a.py:hold']",
    "waiting": "tools: ['a.py:act']",
    "parent": "grants: [{op: [spawn, tool], target: '*'}]",
}
SHAPES = {"in trees of 1,000": 1000, "all of one parent": WAITING}


def run(folder):
    work = folder / "work"
    (work / "empty").mkdir(parents=True)
    (work / "a.py").write_text(PROGRAM)
    for name, rest in IMAGES.items():
        (work / f"{name}.yaml").write_text(f"program: a.py:{name}\n{rest}\n")
    with served(folder / "live") as (kernel, server):
        start(kernel, work, f"live {LIVE}")
        until(lambda: sum(it.steps == 1 for it in kernel.ps() if it.parent) == LIVE, every=1)
        expect("live processes", kernel.activity(0).states["running"], LIVE)
        yield memory(f"{LIVE:,} live processes", resident(server), 500e6)
    yield from waiting(folder, work)


def waiting(folder, work):
    with ExitStack() as stack:
        stores = {name: stack.enter_context(served(folder / name)) for name in [*SHAPES, "few"]}
        fill(stores["few"][0], work, FEW, FEW)
        with ThreadPoolExecutor() as pool:
            filling = [
                pool.submit(fill, stores[name][0], work, WAITING, size)
                for name, size in SHAPES.items()
            ]
            for each in filling:
                each.result()
        sizes = {name: resident(stores[name][1]) for name in SHAPES}
        listing = race({name: partial(ps, it) for name, (it, _) in stores.items()}, ROUNDS)
        waking = race(
            {name: partial(wake, it, sleepers(it)) for name, (it, _) in stores.items()}, ROUNDS
        )
    few = f"libos, {FEW} waiting"
    for name in SHAPES:
        yield memory(f"{WAITING:,} waiting processes, {name}", sizes[name], 200e6)
        yield within("`agentctl ps` with those", listing[name], listing["few"], few, 2)
        yield within("Waking one of those", waking[name], waking["few"], few, 2)
    with served(folder / name) as (kernel, _):
        seconds = wake(kernel, sleepers(kernel))
    yield Row("Waking the first of those under a new server", duration(seconds))


def start(kernel, work, goal):
    return kernel.start(work / "parent.yaml", goal, workspace=work / "empty", detach=True)


def memory(work, size, most):
    print(f"  {work}: {megabytes(size)}", file=sys.stderr)
    return Row(work, megabytes(size), target=f"≤ {megabytes(most)}", result=verdict(size <= most))


def fill(kernel, work, count, tree):
    """One tree after another, as a queue of work would arrive."""
    began = time.monotonic()
    for _ in range(count // tree):
        pid = start(kernel, work, f"waiting {tree}")
        until(lambda pid=pid: has_spawned(kernel, pid, tree), every=0.05)
    until(lambda: kernel.activity(0).states == {"waiting": count + count // tree}, every=0.2)
    time.sleep(2)  # for the last of them to be evicted
    print(f"  {count:,} made in {duration(time.monotonic() - began)}", file=sys.stderr)


def has_spawned(kernel, pid, count):
    with closing(sqlite3.connect(kernel.home / "log.db")) as db:
        sql = "SELECT steps FROM processes WHERE pid = ?"
        return db.execute(sql, (pid,)).fetchone()[0] > count


def sleepers(kernel):
    pids = [each.pid for each in kernel.ps() if each.parent and each.state == "waiting"]
    return random.Random(0).sample(pids, 1 + ROUNDS)


def ps(kernel):
    seconds, table = timed(
        partial(subprocess.check_output, **agentctl(kernel.home, "ps"), stderr=subprocess.DEVNULL)
    )
    expect("a table", table.count(b" waiting ") >= FEW, True)
    return seconds


def wake(kernel, pids):
    pid = kernel.find(pids.pop())
    time.sleep(random.random() / 50)  # or it would keep in step with the server's polling
    began = time.time()
    kernel.send(pid, "go")
    *_, acted = kernel.follow(pid)
    return acted.result - began
