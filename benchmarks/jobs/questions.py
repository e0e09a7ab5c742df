"""Whether a question takes longer as the store fills. The job `opening` runs this on its store."""

import asyncio
import subprocess
import sys
from functools import partial

import libos
from benchmarks.lap import pay_async
from benchmarks.runtimes.on_libos import kernel_at
from benchmarks.table import Row, duration, megabytes, times, within
from benchmarks.timing import expect, race, timed

ROUNDS, PAGE = 51, 20
# In an OS process of its own, whose peak memory is that of indexing alone.
INDEX = """import libos, re, sys, time
began = time.perf_counter()
libos.Kernel(home=sys.argv[1]).search(limit=1)
seconds, status = time.perf_counter() - began, open("/proc/self/status").read()
print(seconds, re.search(r"VmHWM:\\s+(\\d+)", status)[1])
"""


def rows(full, small):
    """Each store gets a long run, with a tenth as many records again."""
    sizes = {home: add_run(home) for home in (full, small)}
    (seconds, most), (_, least) = map(index, sizes)
    many, few = (f"{records:,} records" for records, _ in sizes.values())
    for work, ask in (("A filtered search", search), ("A page of a long run's timeline", page)):
        sides = {home.name: partial(ask, home, steps) for home, (_, steps) in sizes.items()}
        medians = race(sides, ROUNDS)
        yield within(f"{work}, {many}", medians[full.name], medians[small.name], f"libos, {few}", 2)
    yield Row("Building the search index, per record", duration(seconds / sizes[full][0]))
    against = f"{megabytes(least)} (libos, {few})"
    yield Row("Peak memory of that", megabytes(most), against, times(most / least))


def add_run(home):
    async def long(kernel, steps):
        async with kernel.attach("long", tools=[pay_async]) as proc:
            for start in range(0, steps, 100):
                calls = (proc.call("pay_async", to="x", amount=start + n) for n in range(100))
                await asyncio.gather(*calls)

    with kernel_at(home, "default: permit") as kernel:
        steps = max(size(kernel) // 2000 * 100, 1100)
        asyncio.run(long(kernel, steps))
        return size(kernel), steps


def size(kernel):
    return int(kernel.head().splitlines()[1])


def index(home):
    printed = subprocess.check_output([sys.executable, "-c", INDEX, home]).split()
    return float(printed[0]), int(printed[1]) * 1024


def search(home, _):
    """In a kernel that has read nothing yet, as is the page."""
    with libos.Kernel(home=home) as kernel:
        kernel.key()
        tests = {"op": "tool", "target": "pay*", "verdict": "permit", "since": "1d", "limit": PAGE}
        seconds, found = timed(partial(kernel.search, "acct7", **tests))
    expect("payees", [hit.step.args["to"] for hit in found.hits], ["acct7"] * PAGE)
    return seconds


def page(home, steps):
    with libos.Kernel(home=home) as kernel:
        kernel.key()
        seconds, found = timed(kernel.timeline, "long", steps // 2, PAGE)
    expect("steps", [it.step - steps // 2 for it in found.steps], [*range(1, PAGE + 1)])
    return seconds
