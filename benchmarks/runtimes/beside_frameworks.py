"""What one framework's adapter adds to a tool call, timed in that framework's environment.

A framework's own work takes several times as long as the gate's, and grows with each message. So
a sample is a difference: a call of a governed turn, less the same call of the plain turn beside it.
"""

import asyncio
import json
import os
import random
import statistics
import sys
from itertools import pairwise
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


def async_sides(kernel, run, loop):
    async def with_process(work):
        async with kernel.attach("bare", tools=[payment_async]) as turn.proc:
            await work

    async def bare():
        while it := order():
            await turn.proc.call("pay", **it[1])

    return {
        "bare": lambda: loop.run(with_process(bare())),
        "inside": lambda: loop.run(with_process(run(False))),
        "plain": lambda: loop.run(run(False)),
        "governed": lambda: loop.run(run(True)),
    }


def compare(sides, load):
    """Each round runs every side, in a new order. The first warms them, and isn't counted."""
    times = {name: [] for name in sides}
    shuffler, padding = random.Random(0), "word " * (load.size // 5)
    for _ in range(1 + load.rounds):
        for name in shuffler.sample([*sides], len(sides)):
            turn.begin(load.calls, padding)
            sides[name]()
            expect("payments", turn.paid, [*range(1, load.calls + 1)])
            times[name] += [b - a for a, b in pairwise(turn.asked)][-load.counted :]
    times = {name: each[load.counted :] for name, each in times.items()}
    medians = {name: statistics.median(times[name]) for name in ("bare", "plain")}
    for name in ("inside", "governed"):
        pairs = zip(times[name], times["plain"], strict=True)
        medians[name] = statistics.median(ours - plain for ours, plain in pairs)
    return medians


def measure(name, folder, loads):
    import libos

    os.environ.update(QUIET)
    with (
        asyncio.Runner() as loop,
        libos.Kernel(libos.Policy.parse(POLICY), folder / name) as kernel,
    ):
        run = FRAMEWORKS[name](kernel)
        is_async = asyncio.iscoroutinefunction(run)
        sides = async_sides(kernel, run, loop) if is_async else blocking_sides(kernel, run)
        medians = {name: compare(sides, load) for name, load in loads.items()}
        steps = (step for each in kernel.ps(all=True) for step in kernel.log(each.pid))
        made = sum(3 * load.calls * (1 + load.rounds) for load in loads.values())
        expect("calls in the log", sum(step.target.endswith("pay") for step in steps), made)
    return medians


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]), LOADS)))
