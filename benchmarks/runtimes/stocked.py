"""A store with a bit of everything that people look at, in two sizes."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import libos

POLICY = """
default: permit
rules:
  - {id: large, effect: defer, op: tool, target: pay, args: {amount: {gt: 1000000}}}
"""
CALLS, AT_ONCE = 48, 50  # with its start, its owner and its end, a run has 99 records


class Size(NamedTuple):
    processes: int
    requests: int
    steps: int
    """Of the run named `long`."""
    characters: int
    """In the result of the run named `large`."""


SMALL, LARGE = Size(100, 20, 100, 1000), Size(10_000, 1000, 10_000, 10_000_000)


async def pay(to: str, amount: int) -> str:
    return f"paid {amount} to {to}"


async def report(characters: int) -> str:
    return "".join(f"line {n:<14}\n" for n in range(characters // 20))


def stock(home, policy, size):
    """The runs named `oldest` and `newest` are like most."""
    policy.write_text(POLICY)
    with libos.Kernel(policy, home) as kernel:
        asyncio.run(_fill(kernel, size))


async def _fill(kernel, size):
    async def payer(name="payer", calls=CALLS):
        async with kernel.attach(name, [pay]) as proc:
            for n in range(calls):
                await proc.call("pay", to=f"acct{n % 100}", amount=n)

    async def asker():
        with suppress(libos.Deferred):
            async with kernel.attach("asker", [pay], on_defer="raise") as proc:
                await proc.call("pay", to="acct7", amount=2_000_000)

    await payer("oldest")
    for work, count in ((payer, size.processes), (asker, size.requests)):
        for done in range(0, count, AT_ONCE):
            await asyncio.gather(*(work() for _ in range(min(AT_ONCE, count - done))))
    await payer("long", size.steps)
    async with kernel.attach("large", [report]) as proc:
        await proc.call("report", characters=size.characters)
    await payer("newest")
