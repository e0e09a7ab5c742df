"""What the figures were measured on."""

import os
import platform
import re
import sqlite3
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.table import duration


def describe(folder):
    pins = Path(__file__).with_name("requirements.txt").read_text()
    names = ["libos", *re.findall(r"^([\w-]+)==", pins, re.MULTILINE)]
    return (
        f"{os.cpu_count()} cores of {_processor()}, load {os.getloadavg()[0]:.1f} at the start; "
        f"{platform.system()} {platform.release()}; {filesystem(folder)}, where a 4 KiB write and "
        f"sync takes {duration(_sync_seconds(folder))}; Python {platform.python_version()}; "
        f"SQLite {sqlite3.sqlite_version}.\n"
        f"{', '.join(f'{name} {version(name)}' for name in names)}."
    )


def filesystem(folder):
    kinds = {}
    for line in _proc("mounts").splitlines():
        _, point, kind, *_ = line.split()
        kinds[Path(point.replace(r"\040", " "))] = kind
    folder = folder.resolve()
    return next((kinds[at] for at in (folder, *folder.parents) if at in kinds), "unknown disk")


def _processor():
    found = re.search(r"model name\s*: (.+)", _proc("cpuinfo"))
    return found[1] if found else platform.machine()


def _proc(name):
    path = Path("/proc", name)
    return path.read_text() if path.exists() else ""


def _sync_seconds(folder):
    sync, times = getattr(os, "fdatasync", os.fsync), []
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(200):
            block, began = os.urandom(4096), time.perf_counter()
            os.pwrite(file.fileno(), block, 0)
            sync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times)
