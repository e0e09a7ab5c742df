"""Trees that share one model, played by the tests' scripted server on loopback."""

import asyncio
import multiprocessing
import os
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import repeat
from statistics import mean

import libos
from benchmarks.table import Row, verdict, within
from tests.scripted_model import ScriptedModel

GRANTS = [{"op": "model", "target": "openai:scripted"}]
REPLY_SECONDS = 0.5
FLOOD = 500  # calls that a tree keeps open
LIGHT_CALLS = 10
WEIGHTS = (1, 2, 5)
COUNTED = 1600  # replies, after the first FLOOD


def run(folder):
    with _server():
        idle, flooded, served = asyncio.run(_measure(folder))
    yield within(f"A model call while another tree floods with {FLOOD}", flooded, idle, "idle", 2)
    shares = [served[weight] / served.total() for weight in WEIGHTS]
    due = [weight / sum(WEIGHTS) for weight in WEIGHTS]
    error = max(abs(share / owed - 1) for share, owed in zip(shares, due, strict=True))
    ours, owed = (", ".join(f"{part:.1%}" for part in parts) for parts in (shares, due))
    work = f"Shares of three flooding trees, weighted {':'.join(map(str, WEIGHTS))}"
    yield Row(work, ours, f"{owed} (weights)", f"{error:.1%} off", "≤ 5%", verdict(error <= 0.05))


def _reply(_):
    time.sleep(REPLY_SECONDS)
    return "ok"


def _serve(pipe):
    with ScriptedModel(repeat(_reply, 100_000)) as model:
        pipe.send(model.env)
        pipe.recv()


@contextmanager
def _server():
    """In an interpreter of its own, so that its threads don't compete for ours."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(theirs,))
    server.start()
    try:
        os.environ.update(ours.recv(), OPENAI_API_KEY="none")
        yield
    finally:
        ours.send(None)
        server.join()


@asynccontextmanager
async def _flood(kernel, weight, served):
    async def ask(proc):
        while True:
            await proc.model("hi")
            served.append(weight)

    async with kernel.attach(f"flood-{weight}", grants=GRANTS, weight=weight) as proc:
        tasks = [asyncio.create_task(ask(proc)) for _ in range(FLOOD)]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _until(served, count, tasks):
    while len(served) < count:
        done, _ = await asyncio.wait(tasks, timeout=0.1)
        for task in done:
            task.result()


async def _lightly(proc):
    """The mean time from asking to the reply."""
    times = []
    for _ in range(LIGHT_CALLS):
        began = time.perf_counter()
        await proc.model("hi")
        times.append(time.perf_counter() - began)
    return mean(times)


async def _measure(folder):
    async with libos.Kernel(home=folder) as kernel:
        async with kernel.attach("light", grants=GRANTS) as light:
            await light.model("hi")
            idle, served = await _lightly(light), []
            async with _flood(kernel, 1, served) as tasks:
                await _until(served, 1, tasks)
                flooded = await _lightly(light)
        async with AsyncExitStack() as stack:
            served, tasks = [], []
            for weight in WEIGHTS:
                tasks += await stack.enter_async_context(_flood(kernel, weight, served))
            await _until(served, FLOOD + COUNTED, tasks)
    return idle, flooded, Counter(served[FLOOD : FLOOD + COUNTED])
