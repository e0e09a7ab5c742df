"""Import time in a new interpreter. `import libos` defers its work, so `Kernel` is timed too."""

import subprocess
import sys
from functools import partial

from benchmarks.table import Row, duration
from benchmarks.timing import race

STATEMENTS = ("import libos", "from libos import Kernel")


def run(folder):
    medians = race({each: partial(sample, each, folder) for each in STATEMENTS}, rounds=9)
    for statement, seconds in medians.items():
        yield Row(f"`{statement}`", duration(seconds))


def sample(statement, folder):
    source = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", source], cwd=folder))
