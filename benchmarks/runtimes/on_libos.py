"""libos with its defaults, and a policy that permits nothing but small payments."""

import asyncio
from contextlib import contextmanager

import libos
from benchmarks.lap import Tally, pay, pay_async
from benchmarks.timing import expect

BLOCKING, PLAIN, ASYNC = "blocking", "`def` tool", "`async def` tool"
POLICY = """
rules:
  - {id: small, effect: permit, op: tool, target: [pay, pay_async], args: {amount: {le: 1000000}}}
"""


def kernel_at(home, policy=POLICY):
    return libos.Kernel(policy=libos.Policy.parse(policy), home=home)


def check_log(kernel, calls):
    expect("steps in the log", sum(process.steps for process in kernel.ps(all=True)), calls)
    verified = kernel.verify()
    expect("an intent and an outcome for each call", verified.records > 2 * calls, True)


def blocking(kernel, lap):
    def agent():
        with kernel.attach("payer", tools=[pay]) as proc:
            lap.line()
            for order in lap.orders:
                proc.call_sync("pay", **order)
            lap.line()

    lap.on_threads(agent)


async def awaiting(kernel, lap, tool):
    async def agent():
        async with kernel.attach("payer", tools=[tool]) as proc:
            await lap.line_async()
            for order in lap.orders:
                await proc.call(tool.__name__, **order)
            await lap.line_async()

    await lap.on_tasks(agent)


@contextmanager
def sides(folder, policy=POLICY):
    tally = Tally()
    with asyncio.Runner() as loop, kernel_at(folder / "libos", policy) as kernel:
        yield {
            BLOCKING: tally(lambda lap: blocking(kernel, lap)),
            PLAIN: tally(lambda lap: loop.run(awaiting(kernel, lap, pay))),
            ASYNC: tally(lambda lap: loop.run(awaiting(kernel, lap, pay_async))),
        }
        check_log(kernel, tally.calls)
