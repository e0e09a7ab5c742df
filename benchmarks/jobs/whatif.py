"""Judging recorded runs under another policy, against the time of one LangGraph step."""

import tracemalloc
from functools import partial

import libos
from benchmarks.lap import laps
from benchmarks.runtimes import on_langgraph
from benchmarks.runtimes.guarded import HISTORY, PAYEES, PLAIN, fill
from benchmarks.table import Row, faster, megabytes, times
from benchmarks.timing import expect, only, race, timed

RUNS, CALLS, ROUNDS = 4, 1000, 7
POLICIES = {"plain policy": PLAIN, "with history": HISTORY}


def run(folder):
    pid = fill(folder / "one", 1, RUNS * CALLS)
    fill(folder / "all", RUNS, CALLS)
    ways = {"one run": (folder / "one", pid), "`--all`": (folder / "all", None)}
    sides = {
        (way, name): partial(review, *ways[way], text, RUNS * CALLS)
        for way in ways
        for name, text in POLICIES.items()
    }
    with on_langgraph.sides(folder) as langgraph:
        medians = race(sides | laps(langgraph, agents=1, calls=200), ROUNDS)
    for way in ways:
        ours = {name: medians[way, name] for name in POLICIES}
        yield faster(f"What-if, {way}, per record", ours, only(medians, langgraph), 20)
    # What is inside a window has to be remembered, so here the window is on another tool.
    brief = HISTORY.replace("pay,\n     over:", "refund,\n     over:")
    longer = 5 * RUNS * CALLS
    small = peak(*ways["one run"], brief, RUNS * CALLS)
    large = peak(folder / "long", fill(folder / "long", 1, longer), brief, longer)
    work = f"Peak memory of what-if with history, one run of {2 * longer:,} records"
    yield Row(work, megabytes(large), f"{megabytes(small)} (libos, a fifth)", times(large / small))


def review(home, pid, text, calls):
    """In a kernel that has read nothing yet. The policy closes one more account."""
    policy = libos.Policy.parse(text.replace("old2", PAYEES[7]))
    with libos.Kernel(home=home) as kernel:
        seconds, changed = timed(kernel.what_if, pid, policy)
    expect("changes", [it.rules for it in changed], [["closed"]] * (calls // len(PAYEES)))
    return seconds / (2 * calls)


def peak(home, pid, text, calls):
    tracemalloc.start()
    review(home, pid, text, calls)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most
