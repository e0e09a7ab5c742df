"""One call whose result is large."""

import os

import libos
from benchmarks.runtimes.on_libos import check_log
from benchmarks.table import Row, duration
from benchmarks.timing import expect, race, timed

MEGABYTES, ROUNDS = 10, 9


def run(folder):
    data = b""

    def download() -> bytes:
        return data

    def sample():
        nonlocal data
        data = os.urandom(MEGABYTES * 10**6)
        seconds, result = timed(call)
        expect("the result is intact", result == data, True)
        return seconds

    def call():
        result = proc.call_sync("download")
        kernel.head()  # or the sync of this result would fall outside the measurement
        return result

    with libos.Kernel(home=folder) as kernel:
        with kernel.attach("downloader", tools=[download]) as proc:
            medians = race({"libos": sample}, ROUNDS)
        check_log(kernel, 1 + ROUNDS)
    yield Row(f"A call that returns {MEGABYTES} MB, until synced", duration(medians["libos"]))
