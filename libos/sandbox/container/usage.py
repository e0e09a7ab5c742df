"""Measure what a running command uses, and name the limit that it has passed."""

import contextlib
import os
import stat
import time
from collections.abc import Generator
from pathlib import Path

from libos.sandbox.container.running import Running
from libos.sandbox.container.spec import Spec

WALK_SECONDS = 0.005  # of each poll; a large tree is walked over many
HURRIED_WALK_SECONDS = 0.1  # once the disk has lost more than the limit, to anyone
ENTRY_BYTES = 4096  # the least that a file counts for, so that empty ones are bounded too
PAGE = os.sysconf("SC_PAGE_SIZE")
TICK_MS = 1000 // os.sysconf("SC_CLK_TCK")


class Usage:
    def __init__(self, spec: Spec, own: list[str]) -> None:
        """Files that changed after its `own` folders were made are the command's."""
        self.peak: dict[str, int] = {}
        self._limits = spec.limits
        self._scratch = spec.scratch
        self._folders = [*own, *(str(mount.source) for mount in spec.mounts if mount.writable)]
        self._since = os.stat(own[-1]).st_ctime_ns
        self._free = self._free_bytes()
        self._walk = self._written()
        self._unlinked = 0

    def poll(self, running: Running) -> str | None:
        if running.init:
            with contextlib.suppress(OSError):  # it has just ended, or is the engine's to see
                self._processes(running, f"/proc/{running.init}/root")
        filling = self._free - self._free_bytes() > self._limits.disk
        until = time.monotonic() + (HURRIED_WALK_SECONDS if filling else WALK_SECONDS)
        for size in self._walk:
            self._note("disk", size + self._unlinked)
            if time.monotonic() > until:
                break
        else:
            self._walk = self._written()
        return self._passed(running)

    def last(self, running: Running) -> str | None:
        self._walk.close()  # it may be in the middle of a folder, which it holds open
        self._note("disk", max(self._written()))
        passed = self._passed(running)
        for name, figure in (running.group.peak() if running.group else {}).items():
            if figure:
                self.peak[name] = figure - (running.overhead if name == "processes" else 0)
        return passed

    def _passed(self, running: Running) -> str | None:
        if running.group and (hit := running.group.hit()):
            return hit
        names = ("processes", "memory", "disk")
        return next((n for n in names if self.peak.get(n, 0) > getattr(self._limits, n)), None)

    def _note(self, name: str, figure: int) -> None:
        self.peak[name] = max(figure, self.peak.get(name, 0))

    def _processes(self, running: Running, root: str) -> None:
        if not os.path.samefile(f"{root}/proc/1/ns/pid", f"/proc/{running.init}/ns/pid"):
            return  # it is still being set up, and this is the host's /proc
        folders = [f"{root}/proc/{pid}" for pid in os.listdir(f"{root}/proc") if pid.isdigit()]
        threads = ticks = resident = 0
        unlinked: dict[tuple[int, int], int] = {}
        for folder in folders:
            with contextlib.suppress(OSError, IndexError):
                fields = Path(folder, "stat").read_bytes().rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15]))
                threads += int(fields[17])
                resident += int(fields[21]) * PAGE
                unlinked |= _unlinked(folder)
        self._unlinked = sum(unlinked.values())
        self._note("cpu_ms", ticks * TICK_MS)
        if not running.group:
            self._note("processes", threads - running.overhead)
            if resident > self._limits.memory:  # shared pages were counted in each process
                resident = sum(map(_share, folders))
            memory = [os.statvfs(f"{root}/{name}") for name in ("dev", "dev/shm")]
            in_files = max((fs.f_blocks - fs.f_bfree) * fs.f_frsize for fs in memory)
            self._note("memory", resident + in_files)

    def _written(self) -> Generator[int, None, None]:
        """A running total of the files that have changed since the start."""
        total, folders, linked = 0, list(self._folders), set()
        yield total
        while folders:
            try:
                with os.scandir(folders.pop()) as entries:
                    for entry in entries:
                        with contextlib.suppress(FileNotFoundError):
                            info = entry.stat(follow_symlinks=False)
                            if stat.S_ISDIR(info.st_mode):
                                folders.append(entry.path)
                            if info.st_ctime_ns >= self._since and info.st_ino not in linked:
                                total += max(info.st_blocks * 512, ENTRY_BYTES)
                            if info.st_nlink > 1:
                                linked.add(info.st_ino)
                        yield total
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # locked or too deep to look into, so assume the worst
                yield self._free - self._free_bytes()

    def _free_bytes(self) -> int:
        fs = os.statvfs(self._scratch)
        return fs.f_bfree * fs.f_frsize


def _unlinked(process: str) -> dict[tuple[int, int], int]:
    """The sizes of files that are open but have no name."""
    found = {}
    for fd in os.listdir(f"{process}/fd"):
        with contextlib.suppress(FileNotFoundError):
            info = os.stat(f"{process}/fd/{fd}")
            if not info.st_nlink:
                found[info.st_dev, info.st_ino] = info.st_blocks * 512
    return found


def _share(process: str) -> int:
    """A process's proportional share of memory, or all it has resident if it hides that."""
    with contextlib.suppress(OSError, ValueError):
        words = Path(process, "smaps_rollup").read_bytes().split()
        return int(words[words.index(b"Pss:") + 1]) * 1024
    with contextlib.suppress(OSError):
        return int(Path(process, "statm").read_bytes().split()[1]) * PAGE
    return 0
