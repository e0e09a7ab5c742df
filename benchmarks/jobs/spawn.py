"""Starting a child whose program returns at once, and having its result."""

import asyncio
import time
from functools import partial

from benchmarks.lap import Lap, pay
from benchmarks.runtimes import on_dbos
from benchmarks.runtimes.on_libos import POLICY, awaiting, kernel_at
from benchmarks.table import faster, within
from benchmarks.timing import expect, only, race, timed

COUNT, ROUNDS = 100, 11
IN_TURN, AT_ONCE, CALL = "in turn", "at once", "libos, an async durable call"
SPAWNS = "  - {id: children, effect: permit, op: spawn, target: child}\n"


def run(folder):
    (folder / "child.py").write_text("async def main(proc, goal):\n    return goal\n")
    (image := folder / "child.yaml").write_text("program: child.py:main\n")
    with (
        asyncio.Runner() as loop,
        kernel_at(folder / "libos", POLICY + SPAWNS) as kernel,
        on_dbos.starters(folder) as dbos,
    ):
        sides = {name: partial(per_workflow, start) for name, start in dbos.items()}
        sides[IN_TURN] = lambda: loop.run(per_child(kernel, image, in_turn))
        sides[AT_ONCE] = lambda: loop.run(per_child(kernel, image, at_once))
        sides[CALL] = lambda: Lap(1, COUNT).run(lambda lap: loop.run(awaiting(kernel, lap, pay)))
        medians = race(sides, ROUNDS)
        ended = [each.state for each in kernel.ps(all=True) if each.parent]
        expect("children", ended, ["done"] * (2 * (COUNT + 1) * (1 + ROUNDS)))
        kernel.verify()
    work, peers = "Spawning a process and having its result", only(medians, dbos)
    yield faster(work, only(medians, [IN_TURN]), peers, 3)
    yield within("The same, in durable calls", medians[IN_TURN], medians[CALL], CALL, 3)
    yield within(f"The same, {COUNT} at once", medians[AT_ONCE], medians[CALL], CALL, 3)


def per_workflow(start):
    return timed(start, COUNT)[0] / COUNT


async def per_child(kernel, image, way):
    goals = [*map(str, range(COUNT))]
    async with kernel.attach("parent", grants=[{"op": "spawn", "target": "child"}]) as proc:

        async def child(goal):
            return await proc.wait(await proc.spawn(image, goal))

        await child("")  # which imports its code
        began = time.perf_counter()
        results = await way(child, goals)
        seconds = time.perf_counter() - began
    expect("results", results, goals)
    return seconds / COUNT


async def in_turn(child, goals):
    return [await child(goal) for goal in goals]


async def at_once(child, goals):
    return await asyncio.gather(*map(child, goals))
