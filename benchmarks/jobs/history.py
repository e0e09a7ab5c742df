"""Going over recorded steps again, each time from a newly opened store."""

import asyncio

from benchmarks.lap import pay, payments
from benchmarks.runtimes.on_libos import check_log, kernel_at
from benchmarks.table import Row, duration
from benchmarks.timing import expect, race, timed

STEPS, ROUNDS = 5000, 5


async def program(proc, goal=""):
    for n in range(STEPS):
        receipt = await proc.call("pay", to=f"acct{n}", amount=n)
        expect("receipt", receipt, f"paid {n} to acct{n}")


def run(folder):
    async def take_up():
        # Closing the kernel leaves the process unfinished, as a crash would.
        async with kernel_at(folder) as kernel:
            proc = kernel.attach("payer", tools=[pay], resume=True)
            await program(proc)
            return proc.pid

    def replay():
        with kernel_at(folder) as kernel:
            expect("steps replayed", kernel.replay(pid, program, [pay]).steps, STEPS)

    pid = asyncio.run(take_up())
    sides = {
        "Resume": lambda: timed(asyncio.run, take_up())[0] / STEPS,
        "Replay": lambda: timed(replay)[0] / STEPS,
    }
    medians = race(sides, ROUNDS)
    expect("payments, none of them repeated", len(payments), STEPS)
    with kernel_at(folder) as kernel:
        check_log(kernel, STEPS)
    for name, seconds in medians.items():
        yield Row(f"{name} of {STEPS:,} steps, per step", duration(seconds))
