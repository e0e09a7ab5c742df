"""Durable calls on a disk whose sync takes 5 ms more, and whether the event loop waits for it."""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.lap import laps, pay
from benchmarks.runtimes import on_libos
from benchmarks.runtimes.on_libos import ASYNC, BLOCKING, PLAIN
from benchmarks.table import faster, within
from benchmarks.timing import expect, only, race, timed

SYNC, AGENTS, SECONDS = 0.005, 10, 4


def run(folder):
    source, library = Path(__file__).with_suffix(".c"), folder / "slow.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    os.environ["LD_PRELOAD"] = str(library)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield from pool.submit(stalls, folder).result()
        yield from pool.submit(calls, folder).result()


def calls(folder):
    from benchmarks.runtimes import on_dbos, on_langgraph

    with (
        on_libos.sides(folder) as ours,
        on_langgraph.sides(folder) as langgraph,
        on_dbos.sides(folder) as dbos,
    ):
        one = race(laps(ours | langgraph | dbos, agents=1, calls=20), rounds=3)
        many = race(laps(ours | langgraph | dbos, agents=100, calls=2), rounds=1)
    work, peers = "Durable call, slow disk", langgraph | dbos
    return [
        faster(work, only(one, [BLOCKING, PLAIN, ASYNC]), only(one, peers)),
        faster(f"{work}, 100 at once", only(many, [BLOCKING, PLAIN, ASYNC]), only(many, peers)),
    ]


def stalls(folder):
    with open(folder / "probe", "wb") as file:
        expect("a slow sync", timed(os.fsync, file)[0] > SYNC, True)
    (folder / "child.py").write_text("async def main(proc, goal):\n    return goal\n")
    (image := folder / "child.yaml").write_text("program: child.py:main\n")
    grants = [{"op": "tool", "target": "pay"}, {"op": "spawn", "target": "child"}]

    async def calling(kernel):
        async with kernel.attach("payer", [pay]) as proc:
            while True:
                await proc.call("pay", to="acct", amount=1)

    async def visiting(kernel):
        while True:
            async with kernel.attach("visitor", [pay], grants=grants) as proc:
                await proc.call("pay", to="acct", amount=1)
                await proc.wait(await proc.spawn(image, ""))
                with suppress(TimeoutError):
                    await asyncio.wait_for(proc.sleep(60), SYNC)

    kinds = {"calls": calling, "starts, children and cancellations": visiting}
    with on_libos.kernel_at(folder / "stalls", "default: permit") as kernel:
        found = {name: asyncio.run(longest_stall(kernel, agent)) for name, agent in kinds.items()}
        kernel.verify()
    work = "Longest stall of the event loop, slow disk"
    return [within(f"{work}: {name}", it, SYNC, "a sync", 1) for name, it in found.items()]


async def longest_stall(kernel, agent):
    """How late a timer of 1 ms is at worst, once the imports are done."""
    tasks = [asyncio.create_task(agent(kernel)) for _ in range(AGENTS)]
    await asyncio.sleep(1)
    gc.freeze()  # or this would time a collection of all that was imported
    longest, end = 0.0, time.monotonic() + SECONDS
    while (began := time.monotonic()) < end:
        await asyncio.sleep(0.001)
        longest = max(longest, time.monotonic() - began - 0.001)
    expect("agents that stopped", [task for task in tasks if not task.cancel()], [])
    await asyncio.wait(tasks)
    return longest
