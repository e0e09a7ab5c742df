"""Waiting for a process's next record. However many wait, the store is read once a tick."""

import asyncio
import time

from libos import limits
from libos.kernel.journal import Journal


class News:
    def __init__(self, journal: Journal) -> None:
        self.closing = False
        self._journal = journal
        self._wanted: set[str] = set()
        self._marks: dict[str, int] = {}
        self._due = 0.0

    async def after(self, pid: str, mark: int, until: float) -> int | None:
        """A later mark than this, or None once it is `until` on the monotonic clock."""
        while time.monotonic() < until and not self.closing:
            self._wanted.add(pid)
            await asyncio.sleep(limits.TICK_SECONDS / 2)
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + limits.TICK_SECONDS / 2
                wanted, self._wanted = self._wanted | {pid}, set()
                self._marks = await asyncio.to_thread(self._journal.read, self._read, wanted)
            if self._marks.get(pid, mark) > mark:
                return self._marks[pid]
        return None

    def _read(self, pids: set[str]) -> dict[str, int]:
        return {pid: self._journal.state(pid).last for pid in pids}
