"""Whether a process slows down as its history grows."""

from benchmarks.lap import pay, payments
from benchmarks.runtimes.on_libos import check_log, kernel_at
from benchmarks.table import Row, duration, within
from benchmarks.timing import expect, race, timed

CALLS, WINDOW, ROUNDS = 100_000, 200, 21
WARM = 2000


def run(folder):
    with kernel_at(folder / "old") as old, kernel_at(folder / "young") as young:

        def early(calls=WINDOW):
            with young.attach("payer", tools=[pay]) as proc:
                return sum(call_times(proc, calls)) / calls

        # Syncs are slower while a new write-ahead file still grows, which would flatter the ratio.
        early(WARM)
        with old.attach("payer", tools=[pay]) as veteran:
            slowest = max(call_times(veteran, CALLS))
            sides = {"late": lambda: sum(call_times(veteran, WINDOW)) / WINDOW, "early": early}
            medians = race(sides, ROUNDS)
        raced = WINDOW * (1 + ROUNDS)
        expect("payments", len(payments), CALLS + WARM + 2 * raced)
        check_log(old, CALLS + raced)
        check_log(young, WARM + raced)
    work = f"Call {CALLS:,} of one process"
    yield within(work, medians["late"], medians["early"], f"libos, call {WINDOW // 2}", 1.2)
    yield Row(f"The slowest of those {CALLS:,} calls", duration(slowest))


def call_times(proc, calls):
    def call(n):
        proc.call_sync("pay", to=f"acct{n}", amount=1 + n)

    return [timed(call, n)[0] for n in range(calls)]
