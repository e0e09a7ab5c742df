"""Samples of a server, and whether the last third of them is as the first."""

import ctypes
import os
import time
from collections import defaultdict
from statistics import median

from benchmarks.runtimes.served import status
from benchmarks.table import Row, duration, megabytes, times, verdict


def lowest_tenth(samples):
    """Other work on the machine only ever adds time, so the quick ones show the server's own."""
    return sorted(samples)[len(samples) // 10]


# By kind: what stands for its samples, how that is shown, and by what factor it may grow.
KINDS = {
    "Memory": (median, megabytes, 1.05),
    "Descriptors": (median, "{:g}".format, 1.1),
    "Threads": (median, "{:g}".format, 1.2),
    "Latency": (lowest_tenth, duration, 1.5),
    "Server's CPU time": (median, duration, 1.5),
}


class Trends:
    def __init__(self, server):
        self._server, self.samples = server, defaultdict(list)
        self._clock = ctypes.c_int()
        if failure := ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(self._clock)):
            raise OSError(failure, os.strerror(failure))

    def cpu_time(self):
        return time.clock_gettime(self._clock.value)

    def measure(self, name, operation):
        began, used = time.perf_counter(), self.cpu_time()
        operation()
        self.samples["Latency", name].append(time.perf_counter() - began)
        self.samples["Server's CPU time", name].append(self.cpu_time() - used)

    def look(self):
        """Anonymous memory only: the system decides how much of a mapped file is resident."""
        self.samples["Memory", ""].append(1024 * status(self._server, "RssAnon"))
        self.samples["Descriptors", ""].append(len(os.listdir(f"/proc/{self._server.pid}/fd")))
        self.samples["Threads", ""].append(status(self._server, "Threads"))


def rows(samples):
    for kind, (typical, show, most) in KINDS.items():
        for name, values in ((name, it) for (of, name), it in samples.items() if of == kind):
            third = max(len(values) // 3, 1)
            early, late = typical(values[:third]), typical(values[-third:])
            work, against = f"{kind}: {name}".rstrip(": "), f"{show(early)} (the first third)"
            target, met = f"≤ {times(most)}", late <= early * most
            yield Row(work, show(late), against, times(late / early), target, verdict(met))
