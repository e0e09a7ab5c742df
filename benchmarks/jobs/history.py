"""Going over recorded steps again, each time from a newly opened store."""

import asyncio
import tracemalloc
from functools import partial

import libos
from benchmarks.lap import laps, pay, payments
from benchmarks.runtimes import on_langgraph
from benchmarks.runtimes.guarded import PAYEES, fill, read_inbox
from benchmarks.runtimes.on_libos import check_log, kernel_at
from benchmarks.table import Row, duration, faster, megabytes, times
from benchmarks.timing import expect, only, race, timed

STEPS, ROUNDS = 5000, 5
RUNS = 100  # of STEPS calls each, which makes 1,000,000 records


async def program(proc, goal=""):
    for n in range(STEPS):
        receipt = await proc.call("pay", to=f"acct{n}", amount=n)
        expect("receipt", receipt, f"paid {n} to acct{n}")


async def payer(proc, goal):
    await proc.call("read_inbox")
    for n in range(STEPS):
        to = PAYEES[n % len(PAYEES)]
        expect("receipt", await proc.call("pay", to=to, amount=1), f"paid 1 to {to}")


def replay(home, pid):
    with libos.Kernel(home=home) as kernel:
        expect("steps replayed", kernel.replay(pid, payer, [pay, read_inbox]).steps, STEPS + 1)


def peak(home, pid):
    tracemalloc.start()
    replay(home, pid)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


def run(folder):
    async def take_up():
        # Closing the kernel leaves the process unfinished, as a crash would.
        async with kernel_at(folder / "open") as kernel:
            await program(kernel.attach("payer", tools=[pay], resume=True))

    asyncio.run(take_up())
    resume = race({"Resume": lambda: timed(asyncio.run, take_up())[0] / STEPS}, ROUNDS)["Resume"]
    expect("payments, none of them repeated", len(payments), STEPS)
    with kernel_at(folder / "open") as kernel:
        check_log(kernel, STEPS)
    yield Row(f"Resume of {STEPS:,} steps, per step", duration(resume))

    small = folder / "small", fill(folder / "small", 1, STEPS)
    large = folder / "large", fill(folder / "large", RUNS, STEPS)
    ours = {"Replay": lambda: timed(partial(replay, *large))[0] / STEPS}
    with on_langgraph.sides(folder) as langgraph:
        medians = race(ours | laps(langgraph, agents=1, calls=200), ROUNDS)
    work = f"{STEPS:,} calls in a store of {2 * RUNS * STEPS:,} records"
    yield faster(f"Replay of {work}, per call", only(medians, ours), only(medians, langgraph), 20)
    most, alone = peak(*large), peak(*small)
    against = f"{megabytes(alone)} (libos, that run alone)"
    yield Row(f"Peak memory of a replay of {work}", megabytes(most), against, times(most / alone))
