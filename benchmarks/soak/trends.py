"""Samples of a server, and whether they have grown."""

import ctypes
import os
import time
from collections import defaultdict
from statistics import median

from benchmarks.runtimes.served import status
from benchmarks.table import Row, duration, megabytes, times, verdict

# By kind: how it is shown, and by what factor it may grow.
SIZES = {
    "Memory": (megabytes, 1.05),
    "Descriptors": ("{:g}".format, 1.1),
    "Threads": ("{:g}".format, 1.2),
}
TIMES = {"Latency": (duration, 1.5), "Server's CPU time": (duration, 1.5)}


class Samples:
    def __init__(self, server):
        self._server, self._clock = server, ctypes.c_int()
        if failure := ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(self._clock)):
            raise OSError(failure, os.strerror(failure))
        self.clear()

    def clear(self):
        self.sizes, self.times = defaultdict(list), defaultdict(list)

    def cpu_time(self):
        return time.clock_gettime(self._clock.value)

    def measure(self, name, operation):
        began, used = time.perf_counter(), self.cpu_time()
        operation()
        self.times["Latency", name].append(time.perf_counter() - began)
        self.times["Server's CPU time", name].append(self.cpu_time() - used)

    def look(self):
        """Anonymous memory only: the system decides how much of a mapped file is resident."""
        self.sizes["Memory"].append(1024 * status(self._server, "RssAnon"))
        self.sizes["Descriptors"].append(len(os.listdir(f"/proc/{self._server.pid}/fd")))
        self.sizes["Threads"].append(status(self._server, "Threads"))


def growth(sizes):
    """The last third of the samples against the first."""
    for kind, values in sizes.items():
        third = max(len(values) // 3, 1)
        yield _row(kind, values[-third:], values[:third], "the first third", *SIZES[kind])


def slowing(soaked, new):
    for kind, how in TIMES.items():
        for key in (key for key in soaked if key[0] == kind):
            yield _row(": ".join(key), soaked[key], new[key], "a new server", *how)


def _row(work, late, early, about, show, most):
    late, early = median(late), median(early)
    target, met = f"≤ {times(most)}", late <= early * most
    return Row(
        work, show(late), f"{show(early)} ({about})", times(late / early), target, verdict(met)
    )
