"""Importing libos and printing agentctl's help, as whole programs, beside an idle interpreter."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.table import within
from benchmarks.timing import race, timed

IDLE = "`python -c pass`"
PROGRAMS = {
    IDLE: [sys.executable, "-c", "pass"],
    "`import libos`": [sys.executable, "-c", "import libos"],
    "`agentctl --help`": [Path(sys.executable).with_name("agentctl"), "--help"],
    "`from libos import Kernel`": [sys.executable, "-c", "from libos import Kernel"],
}
TARGETS = {"`import libos`": 8, "`agentctl --help`": 8}


def run(folder):
    medians = race({name: partial(sample, it, folder) for name, it in PROGRAMS.items()}, rounds=15)
    floor = medians.pop(IDLE)
    for name, seconds in medians.items():
        yield within(f"{name}, from start to exit", seconds, floor, IDLE, TARGETS.get(name))


def sample(command, folder):
    return timed(partial(subprocess.check_output, command, cwd=folder))[0]
