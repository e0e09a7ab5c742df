"""A store under `agentctl serve`, in an OS process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager
from os import environ
from pathlib import Path

import libos
from benchmarks.timing import expect

PATIENCE = 300


def agentctl(home, *args):
    return {
        "args": [sys.executable, "-m", "libos.cli", *args],
        "env": environ | {"LIBOS_HOME": str(home)},
    }


@contextmanager
def served(home):
    """A kernel of the store, and its server."""
    with (
        libos.Kernel(home=home) as kernel,
        subprocess.Popen(**agentctl(home, "serve"), stderr=subprocess.DEVNULL) as server,
    ):
        try:
            until(kernel.is_served)
            yield kernel, server
            server.terminate()
            expect("the server's exit status", server.wait(PATIENCE), 0)
        finally:
            server.kill()


def until(condition, every=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        expect("patience left", time.monotonic() < deadline, True)
        time.sleep(every)
    return value


def resident(server):
    """In bytes."""
    status = Path(f"/proc/{server.pid}/status").read_text()
    return 1024 * int(status.partition("VmRSS:")[2].split()[0])
