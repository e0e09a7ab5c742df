"""What history, labels and risk add to a decision, and whether that grows with the store."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median
from unittest.mock import patch

from benchmarks.runtimes.guarded import HISTORY, PAYEES, PLAIN, cpu, fill, payer
from benchmarks.runtimes.on_libos import kernel_at
from benchmarks.table import Row, duration, times, within
from benchmarks.timing import expect, race, timed
from libos.kernel import gate
from libos.kernel.primitives.tool import ToolCall

RUNS, CALLS, FEW, ROUNDS = 50, 10_000, 50, 21
SMALL, LARGE = f"{2 * FEW} records", f"{2 * RUNS * CALLS:,} records"


def run(folder):
    fill(folder / "plain", 1, FEW)
    fill(folder / "small", 1, FEW)
    fill(folder / "large", RUNS, CALLS)
    unseen, seen, small = (first_apart(folder / name) for name in ("large", "large", "small"))
    with ExitStack() as stack:
        payers = {
            name: stack.enter_context(payer(stack.enter_context(kernel_at(folder / home, policy))))
            for name, home, policy in (
                ("plain", "plain", PLAIN),
                (SMALL, "small", HISTORY),
                (LARGE, "large", HISTORY),
            )
        }
        judging, looping, calling = (
            race({name: partial(measure, it) for name, it in payers.items()}, ROUNDS)
            for measure in (in_calls, in_a_loop, calls)
        )
        paid = RUNS * CALLS + 2 + 2 * (1 + ROUNDS) * len(PAYEES)
        expect("payments in the window", counted(payers[LARGE]), paid)
    work = "The gate's decision with history, labels and risk"
    yield within(work, judging[SMALL], judging["plain"], "libos, plain policy", 2.5)
    yield within(f"The same, {LARGE} in the window", judging[LARGE], judging[SMALL], SMALL, 1.2)
    for work, ours, other, about in (
        ("The same in a tight loop", looping[LARGE], looping["plain"], "plain policy"),
        ("A durable call under that policy", calling[LARGE], calling["plain"], "plain policy"),
        ("A new OS process's first call under it", seen, small, SMALL),
        ("The first call ever under a new `over` rule", unseen, small, SMALL),
    ):
        against = f"{duration(other)} (libos, {about})"
        yield Row(f"{work}, {LARGE}", duration(ours), against, times(ours / other))


def in_calls(proc):
    """The gate's own function, from a call to its ruling, timed inside real durable calls."""
    rule, samples = gate._rule, []

    def watched(*args):
        seconds, result = timed(rule, *args)
        samples.append(seconds)
        return result

    with patch.object(gate, "_rule", watched):
        calls(proc)
    expect("decisions", len(samples), len(PAYEES))
    return median(samples)


def in_a_loop(proc):
    """With nothing between them, where a short path gains most from the processor's caches."""
    asked = [ToolCall(proc, "pay", {"to": to, "amount": 1}) for to in PAYEES] * 10

    def job(_):
        state = proc.run.state()
        return cpu(lambda: {gate._rule(call, state, None)[1].verdict for call in asked})

    seconds, verdicts = proc.run.journal.read(job)
    expect("verdicts", verdicts, {"permit"})
    expect("a rise in risk", bool(asked[0].marks), proc.run.policy.historic)
    return seconds / len(asked)


def counted(proc):
    journal = proc.run.journal
    ((window,),) = (tally.windows.values() for tally in journal.tallies.values())
    return sum(window.total(to, journal.now) for to in PAYEES) // 10**9


def calls(proc):
    seconds, receipts = timed(lambda: [proc.call_sync("pay", to=to, amount=1) for to in PAYEES])
    expect("receipts", receipts, [f"paid 1 to {to}" for to in PAYEES])
    return seconds / len(PAYEES)


def first_apart(home):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first, home).result()


def first(home):
    def once(kernel):
        with payer(kernel) as proc:
            return proc.call_sync("pay", to=PAYEES[0], amount=1)

    with kernel_at(home, HISTORY) as kernel:
        seconds, receipt = timed(once, kernel)
    expect("receipt", receipt, "paid 1 to acct0")
    return seconds
