"""Measuring on a noisy machine, and refusing a figure for work that wasn't done."""

import random
import statistics
import sys
import time

from benchmarks.table import duration


def race(sides, rounds):
    """The median for each side, a function that returns the seconds it took for a unit of work.

    Every round runs every side, so that a slow spell hits them alike, and in a new order, so that
    none always follows the same one. A first round warms them all and isn't counted.
    """
    samples = {name: [] for name in sides}
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        for name in shuffler.sample([*sides], len(sides)):
            samples[name].append(sides[name]())
    medians = {}
    for name, (_, *counted) in samples.items():
        medians[name] = statistics.median(counted)
        spread = f"{duration(min(counted))} to {duration(max(counted))}"
        print(f"  {name}: {duration(medians[name])} ({spread})", file=sys.stderr)
    return medians


def only(medians, names):
    return {name: medians[name] for name in names}


def timed(function, *args):
    """The seconds that a call took, and its result."""
    began = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - began, result


def expect(what, found, wanted):
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")
