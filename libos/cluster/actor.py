"""A node's kernel, as a Ray actor.

Its database URL, key and secrets are the node's own, and none passes through Ray. Its log is
fetched by `serve`, and so stays out of Ray's files.
"""

import asyncio
import logging
import os
import re
import threading
from collections import deque
from contextlib import suppress

from libos import limits
from libos.cluster.placement import Placement
from libos.errors import BadInput, LibosError, StoreError
from libos.kernel import hosting
from libos.kernel.journal import Journal
from libos.kernel.kernel import Kernel

Line = tuple[int, str, str | None]  # a level, a message and the pid that it is about


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.kept: deque[Line] = deque(maxlen=limits.NODE_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append((record.levelno, record.getMessage(), getattr(record, "pid", None)))


class NodeKernel:
    def __init__(self, name: str, resources: dict[str, float], tenant: str, store: str) -> None:
        self._name, self._resources, self._tenant, self._store = name, resources, tenant, store
        self._lines, self._stopping, self._drained = _Lines(), threading.Event(), False
        self._log = logging.getLogger("libos")
        self._log.setLevel(logging.INFO)
        self._log.handlers, self._log.propagate = [self._lines], False
        self._thread = threading.Thread(target=self._run, name="libos-kernel", daemon=True)
        self._thread.start()

    def news(self) -> list[Line]:
        if not self._thread.is_alive():
            raise RuntimeError("The kernel has stopped.")
        return [self._lines.kept.popleft() for _ in range(len(self._lines.kept))]

    def stop(self) -> bool:
        """Once its external calls are on record. A drained node stays so, and this is False."""
        if not self._drained:
            self._stopping.set()
            self._thread.join()
        return self._stopping.is_set()

    def _run(self) -> None:
        said = ""
        while not self._stopping.is_set():
            try:
                with Kernel(database=self._url()) as kernel:
                    if kernel._existing().store.home.name != self._store:
                        raise BadInput(f"Its LIBOS_DATABASE_URL is another store: {kernel.place}.")
                    asyncio.run(self._live(kernel._journal()))
            except LibosError as error:
                if said != (said := str(error)):
                    self._log.error("It can't serve, and keeps trying. %s", error)
                self._stopping.wait(limits.NODE_RETRY_SECONDS)

    def _url(self) -> str:
        if not (url := os.environ.get("LIBOS_DATABASE_URL", "").strip()):
            raise BadInput("Set LIBOS_DATABASE_URL where `ray start` is run, and start Ray again.")
        url = re.sub(r"(?<=[?&])store=[^&]*&?", "", url).rstrip("?&")
        return url + f"{'&' if '?' in url else '?'}store={self._tenant}" * bool(self._tenant)

    async def _live(self, journal: Journal) -> None:
        while not self._stopping.is_set():
            placement, stop = Placement(journal, self._name, self._resources), asyncio.Event()
            placement.drained = self._drained
            await placement.beat()
            beating = asyncio.create_task(self._beat(placement, self._drained, stop))
            try:
                self._log.info("It is drained." if self._drained else "It serves.")
                if not self._drained:
                    with journal.owners.serving():
                        await hosting.serve(journal, stop, placement)
                await beating
            finally:
                beating.cancel()
                self._drained = placement.drained

    async def _beat(self, placement: Placement, drained: bool, stop: asyncio.Event) -> None:
        try:
            while placement.drained == drained and not self._stopping.is_set():
                await asyncio.sleep(limits.NODE_BEAT_SECONDS)
                with suppress(StoreError):  # which the dispatcher meets too, and reports
                    await placement.beat()
        finally:
            stop.set()
