"""Hard limits on memory and processes, where this process may make control groups."""

import contextlib
import functools
import glob
import os
import shlex
import time
from collections.abc import Iterator
from typing import NamedTuple

from libos.sandbox.container import janitor

ROOT = "/sys/fs/cgroup"
STALE_SECONDS = 60
MOST_PIDS = 4 * 1024 * 1024  # the kernel refuses a larger limit

_spent: list[str] = []


class Group(NamedTuple):
    """The folders of the two controllers. Under cgroup v2 they are one."""

    memory: str
    pids: str

    @property
    def unified(self) -> bool:
        return self.memory == self.pids

    def limit(self, memory: int, processes: int) -> None:
        _write(f"{self.pids}/pids.max", min(processes, MOST_PIDS))
        _write(f"{self.memory}/memory.{'max' if self.unified else 'limit_in_bytes'}", memory)
        name, swap = ("swap.max", 0) if self.unified else ("memsw.limit_in_bytes", memory)
        with contextlib.suppress(FileNotFoundError):  # the kernel doesn't account for swap
            _write(f"{self.memory}/memory.{name}", swap)

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        """Under v1, have this thread's children born in the group.

        A thread moves itself in microseconds; moving another process waits out an RCU period.
        """
        folders = () if self.unified else self
        try:
            for folder in folders:
                _write(f"{folder}/tasks", 0)
            yield
        finally:
            for folder in folders:
                _write(f"{os.path.dirname(folder)}/tasks", 0)

    def adopt(self, pid: int) -> None:
        """Under v2, where a thread can't leave its process, move the child instead."""
        if self.unified:
            _write(f"{self.pids}/cgroup.procs", pid)

    def hit(self) -> str | None:
        events = "events" if self.unified else "oom_control"
        if _figure(f"{self.memory}/memory.{events}", b"oom_kill"):
            return "memory"
        return "processes" if _figure(f"{self.pids}/pids.events", b"max") else None

    def peak(self) -> dict[str, int]:
        memory = f"{self.memory}/memory.{'peak' if self.unified else 'max_usage_in_bytes'}"
        return {"memory": _figure(memory), "processes": _figure(f"{self.pids}/pids.peak")}


def of(pid: int | str) -> Group | None:
    """The group that a process is in."""
    with open(f"/proc/{pid}/cgroup") as lines:
        paths = dict(line.rstrip("/\n").split(":", 2)[1:] for line in lines)
    if "memory" in paths and "pids" in paths:
        return Group(f"{ROOT}/memory{paths['memory']}", f"{ROOT}/pids{paths['pids']}")
    return Group(ROOT + paths[""], ROOT + paths[""]) if "" in paths else None


@functools.cache
def parent(pid: int) -> Group | None:
    """Where this process, whose id is `pid`, can make groups."""
    group = of(pid)
    if group and group.unified:
        # A v2 group with processes can't hand controllers down, so ours go beside our own.
        folder = ROOT if group.pids == ROOT else os.path.dirname(group.pids)
        usable = {b"memory", b"pids"} <= set(_read(f"{folder}/cgroup.subtree_control"))
        group = Group(folder, folder) if usable else None
    if not group or not all(os.access(f"{folder}/cgroup.procs", os.W_OK) for folder in group):
        return None
    ours = " ".join(f"{shlex.quote(folder)}/libos-{pid}-*" for folder in set(group))
    janitor.add(f"rmdir {ours} || {{ sleep 2; rmdir {ours}; }}")
    for folder in group:  # left by a process whose janitor was killed with it
        for path in glob.glob(f"{glob.escape(folder)}/libos-*"):
            with contextlib.suppress(OSError):
                if os.stat(path).st_mtime < time.time() - STALE_SECONDS:
                    os.rmdir(path)
    return group


def fresh(stack: contextlib.ExitStack) -> Group | None:
    above = parent(os.getpid())
    name = f"libos-{os.getpid()}-{os.urandom(4).hex()}"
    group = above and Group(f"{above.memory}/{name}", f"{above.pids}/{name}")
    for folder in set(group or ()):
        os.mkdir(folder)
        stack.callback(_spent.append, folder)
    return group


def tidy() -> None:
    """Remove the groups of earlier commands, which were still unmounting when they returned."""
    for folder in _spent.copy():
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        if not os.path.exists(folder):
            with contextlib.suppress(ValueError):  # another thread was first
                _spent.remove(folder)


def _write(path: str, value: int) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, b"%d" % value)
    finally:
        os.close(fd)


def _read(path: str) -> list[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096).split()
    except OSError:  # older kernels lack the peaks, and an engine removes its group at the end
        return []


def _figure(path: str, key: bytes = b"") -> int:
    words = [b"", *_read(path)]
    return int(words[words.index(key) + 1]) if key in words[:-1] else 0
