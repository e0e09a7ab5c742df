"""A store under `agentctl serve`, in an OS process of its own."""

import re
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
    """A kernel of the store, and its server, which has a `port` and a `log`."""
    log = Path(f"{home}.log")
    with (
        libos.Kernel(home=home) as kernel,
        log.open("w") as stderr,
        subprocess.Popen(**agentctl(home, "serve", "--port", "0"), stderr=stderr) as server,
    ):
        try:
            until(lambda: server.poll() is not None or kernel.is_served())
            expect(f"the server's exit status, after {log.read_text()}", server.poll(), None)
            server.port = int(re.search(r"127\.0\.0\.1:(\d+)", log.read_text())[1])
            server.log = log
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
    return 1024 * status(server, "VmRSS")


def status(server, name):
    return int(Path(f"/proc/{server.pid}/status").read_text().partition(f"{name}:")[2].split()[0])
