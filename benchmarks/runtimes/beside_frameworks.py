"""What one framework's adapter adds to a tool call, timed in that framework's environment.

A framework's own work takes several times as long as the gate's, and grows with each message. So
the turns that are compared take their calls in step, each on a thread that waits for the others,
and a sample is a call of one less the same call of the plain turn.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.runtimes.on_frameworks import FRAMEWORKS, order, payment, payment_async, turn
from benchmarks.timing import expect
from tests.quiet import QUIET

POLICY = """
rules:
  - {id: small, effect: permit, op: tool, target: pay, args: {amount: {le: 1000000}}}
"""


class Load(NamedTuple):
    rounds: int
    calls: int
    counted: int
    """How many of a turn's last calls are samples."""
    size: int = 0


WARMING = 20
LOADS = {
    "usual": Load(rounds=40, calls=10, counted=10),
    "long": Load(rounds=5, calls=100, counted=50),
    "large": Load(rounds=7, calls=1, counted=1, size=10_000_000),
}


def blocking_sides(kernel, run):
    def with_process(work):
        with kernel.attach("bare", tools=[payment]) as turn.proc:
            work()

    def bare():
        while it := order():
            turn.proc.call_sync("pay", **it[1])

    return {
        "bare": lambda: with_process(bare),
        "inside": lambda: with_process(lambda: run(False)),
        "plain": lambda: run(False),
        "governed": lambda: run(True),
    }


def async_sides(kernel, run):
    async def with_process(work):
        async with kernel.attach("bare", tools=[payment_async]) as turn.proc:
            await work

    async def bare():
        while it := order():
            await turn.proc.call("pay", **it[1])

    return {
        "bare": lambda: asyncio.run(with_process(bare())),
        "inside": lambda: asyncio.run(with_process(run(False))),
        "plain": lambda: asyncio.run(run(False)),
        "governed": lambda: asyncio.run(run(True)),
    }


class Stepped:
    """A turn that goes from one request to the model to the next when it is told to."""

    def __init__(self, pool, side, load):
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.facts = beginning(load, self._between)
        self.ended = pool.submit(lambda: self._go.acquire() and side())
        self.ended.add_done_callback(lambda _: self._stopped.release())

    def _between(self):
        self._stopped.release()
        self._go.acquire()

    def step(self):
        vars(turn).update(self.facts)
        self._go.release()
        self._stopped.acquire()
        self.facts = {**vars(turn)}


def beginning(load, between):
    given = {"calls": load.calls, "padding": "word " * (load.size // 5), "between": between}
    return given | {"proc": None, "paid": [], "times": [], "began": 0}


def counted(facts, load):
    expect("payments", facts["paid"], [*range(1, load.calls + 1)])
    return facts["times"][-load.counted :]


def compare(sides, load):
    """Bare calls are timed at their best, in a loop of their own. The first round only warms up."""
    alone = load if load.size else load._replace(calls=load.counted + WARMING)
    times, shuffler = {name: [] for name in sides}, random.Random(0)
    with ThreadPoolExecutor(len(sides)) as pool:
        for _ in range(1 + load.rounds):
            vars(turn).update(beginning(alone, between=lambda: None))
            sides["bare"]()
            times["bare"] += counted(vars(turn), alone)
            turns = {name: Stepped(pool, sides[name], load) for name in sides if name != "bare"}
            while going := [each for each in turns.values() if not each.ended.done()]:
                for each in shuffler.sample(going, len(going)):
                    each.step()
            for name, each in turns.items():
                each.ended.result()
                times[name] += counted(each.facts, load)
    times = {name: each[load.counted :] for name, each in times.items()}
    medians = {name: statistics.median(times[name]) for name in ("bare", "plain")}
    for name in ("inside", "governed"):
        pairs = zip(times[name], times["plain"], strict=True)
        medians[name] = statistics.median(ours - plain for ours, plain in pairs)
    return medians


def measure(name, folder, loads):
    import libos

    os.environ.update(QUIET)
    with libos.Kernel(libos.Policy.parse(POLICY), folder / name) as kernel:
        run = FRAMEWORKS[name](kernel)
        is_async = asyncio.iscoroutinefunction(run)
        sides = (async_sides if is_async else blocking_sides)(kernel, run)
        medians = {name: compare(sides, load) for name, load in loads.items()}
        logs = (kernel.log(each.pid) for each in kernel.ps(all=True) if each.name != "bare")
        recorded = sum(step.target.endswith("pay") for log in logs for step in log)
        made = sum(load.calls * (1 + load.rounds) for load in loads.values())
        expect("governed calls in the log", recorded, made)
    return medians


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]), LOADS)))
