"""Whether a store takes longer to open as it fills."""

import asyncio
from functools import partial

import libos
from benchmarks.jobs import evidence, questions
from benchmarks.lap import Lap, pay, pay_async
from benchmarks.runtimes.on_libos import awaiting, kernel_at
from benchmarks.table import within
from benchmarks.timing import expect, race, timed

RECORDS, ROUNDS = 1_000_000, 51


def run(folder):
    full, empty = folder / "full", folder / "empty"
    fill(full)
    use(empty)  # making a store and its key is not opening one
    medians = race({"full": partial(use, full), "empty": partial(use, empty)}, ROUNDS)
    work = f"Opening a store of {RECORDS:,} records, one call, closing"
    yield within(work, medians["full"], medians["empty"], "libos, nearly empty", 1.2)
    fill(small := folder / "small", 8000)
    yield from evidence.rows(folder, full, small)
    yield from questions.rows(full, small)


def fill(home, wanted=RECORDS):
    with asyncio.Runner() as loop, kernel_at(home) as kernel:
        records = 0
        while records < wanted:
            Lap(agents=min(100, wanted // 200), calls=100).run(
                lambda lap: loop.run(awaiting(kernel, lap, pay_async))
            )
            records = int(kernel.head().splitlines()[1])


def use(home):
    def once():
        with libos.Kernel(home=home) as kernel, kernel.attach("visitor", tools=[pay]) as proc:
            return proc.call_sync("pay", to="acct0", amount=1)

    seconds, receipt = timed(once)
    expect("receipt", receipt, "paid 1 to acct0")
    return seconds
