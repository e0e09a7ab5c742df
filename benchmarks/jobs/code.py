"""A fresh Python for each snippet: through the gate into WASM, or as a process under bubblewrap."""

import asyncio
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import libos
from benchmarks.runtimes.on_libos import check_log
from benchmarks.table import Row, durations, faster
from benchmarks.timing import expect, only, race, timed

WORK, TARGET = "Fresh Python through the gate", 7
# Back to back, and so many that the work done between two runs of libos is in its time.
RUNS, PEER_RUNS, ROUNDS = 200, 20, 11
SNIPPETS = [f"print({n} * 7)" for n in range(RUNS)]


def run(folder):
    problem = bubblewrap_problem()
    plain, bare = ({}, {}) if problem else (peers("-c"), peers("-I", "-S", "-c"))
    with asyncio.Runner() as loop, libos.Kernel(home=folder) as kernel:
        with kernel.attach("coder", grants=[{"op": "code"}]) as proc:

            async def awaiting():
                return [(await proc.code(source)).stdout for source in SNIPPETS]

            ours = {
                "blocking": lambda: [proc.sync(proc.code(source)).stdout for source in SNIPPETS],
                "async": lambda: loop.run(awaiting()),
            }
            sides = {name: partial(sample, side, RUNS) for name, side in ours.items()}
            for name, side in (plain | bare).items():
                sides[name] = partial(sample, side, PEER_RUNS)
            medians = race(sides, ROUNDS)
        check_log(kernel, len(ours) * RUNS * (1 + ROUNDS))
    ours = only(medians, ours)
    if problem:
        yield Row(WORK, durations(ours), problem, result="not compared")
        return
    yield faster(WORK, ours, only(medians, plain), TARGET)
    yield faster("The same, the peer without `site`", ours, only(medians, bare), TARGET)


def sample(side, runs):
    seconds, printed = timed(side)
    expect("output", printed, [f"{n * 7}\n" for n in range(runs)])
    return seconds / runs


def peers(*flags):
    """A distribution's Python often starts faster than one built locally, so both are tried."""
    found = {Path(sys.executable).resolve(): "this", Path("/usr/bin/python3").resolve(): "system"}
    return {
        f"bubblewrap, {whose} `python {' '.join(flags)}`": partial(run_all, python, flags)
        for python, whose in found.items()
        if python.exists()
    }


def run_all(python, flags):
    return [confined(python, *flags, source) for source in SNIPPETS[:PEER_RUNS]]


def confined(*command):
    """Every namespace, and the fewest mounts under which Python starts."""
    options = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for path in dict.fromkeys(["/usr", "/lib", "/lib64", sys.base_prefix]):
        link = os.path.islink(path) and path != sys.base_prefix
        options += ["--symlink", os.readlink(path), path] if link else ["--ro-bind-try", path, path]
    whole = [shutil.which("bwrap"), *options, *command]
    return subprocess.run(whole, capture_output=True, text=True, check=True, env={}).stdout


def bubblewrap_problem():
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    try:
        confined("/usr/bin/true")
    except subprocess.CalledProcessError as error:
        return f"bubblewrap doesn't work here: {' '.join(error.stderr.split())}"
    return None
