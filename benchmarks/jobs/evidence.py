"""Verifying, proving and exporting, in a large store. The job `opening` runs this on its own."""

import random
import subprocess
import sys
from functools import partial

import libos
from benchmarks.lap import laps
from benchmarks.runtimes import on_langgraph
from benchmarks.table import Row, duration, faster, megabytes, times, within
from benchmarks.timing import expect, only, race, timed

PEAK = """import libos, sys, tracemalloc
kernel = libos.Kernel(home=sys.argv[1]); import libos.kernel.verification
tracemalloc.start(); kernel.verify(); print(tracemalloc.get_traced_memory()[1])"""


def rows(folder, full, small):
    with libos.Kernel(home=full) as large, libos.Kernel(home=small) as little:
        size, few = (int(it.head().split()[1]) for it in (large, little))
        with on_langgraph.sides(folder) as langgraph:
            ours = {"verify": partial(verify, large, size)}
            medians = race(ours | laps(langgraph, agents=1, calls=200), rounds=3)
        work = f"Verifying {size:,} records, per record"
        yield faster(work, only(medians, ours), only(medians, langgraph), 75)
        most, less, about = peak(full), peak(small), f"libos, {few:,} records"
        against = f"{megabytes(less)} ({about})"
        yield Row("Peak heap of that", megabytes(most), against, times(most / less))
        sides = {"large": prover(large, size), "small": prover(little, few)}
        medians = race(sides, rounds=21)
        work = f"A proof of inclusion among {size:,} records"
        yield within(work, medians["large"], medians["small"], about, 2)
        runs = {"oldest": large.after("", 1)[0], "newest": large.newest(1, True).processes[0]}
        for which, run in runs.items():
            seconds, exported = timed(large.export, run.pid, bundle := folder / which)
            expect("verified", libos.Kernel(evidence=bundle).verify().records, exported.records)
            yield Row(f"Exporting the {which} run from that store", duration(seconds))


def verify(kernel, size):
    seconds, verified = timed(kernel.verify)
    expect("verified records", verified.records, size)
    return seconds / size


def peak(home):
    return int(subprocess.check_output([sys.executable, "-c", PEAK, home]))


def prover(kernel, size):
    """Of other records each time. The head is at hand, so that no sync hides the difference."""
    head, chooser = kernel.head(), random.Random(0)

    def side():
        records = chooser.sample(range(size), 50)
        seconds, proofs = timed(lambda: [kernel.prove(record=at, head=head) for at in records])
        expect("proofs", [it.split("\n")[2] for it in proofs], [f"index {at}" for at in records])
        return seconds / len(records)

    return side
