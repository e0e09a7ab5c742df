"""Transactions on a server, which can go away, and where each round trip counts."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from libos import limits
from libos.audit.log import Log
from libos.audit.postgres import Overtaken, PostgresStore
from libos.audit.store import MOVING, Disconnected
from libos.kernel.journal import Job, Journal
from libos.kernel.leases import Leases

SOLITARY = 8  # transactions that find no other writer's record, before the next expects none


class RemoteJournal(Journal):
    store: PostgresStore

    def __init__(self, store: Any, clock: Callable[[], float]) -> None:
        if (store.home / MOVING).exists():
            from libos.kernel.moving import finish

            finish(store)
        super().__init__(Log(store), Leases(store), clock)
        self._wary, self._latest = SOLITARY, 0.0
        self._alone = False  # it saves the round trip of reading what others wrote
        self._lost: Disconnected | None = None

    def _transact(self, jobs: Sequence[Job], write: bool, patient: bool) -> bool:
        """Jobs whose transaction was lost with its connection have left no trace, and run again."""
        restorers = [job.argument.restorer() for job in jobs if hasattr(job.argument, "restorer")]
        alone = self._wary <= 0 and time.monotonic() - self._latest < limits.TICK_SECONDS
        self._alone = alone and write and all(getattr(job.argument, "plain", 0) for job in jobs)
        try:
            for _ in self.store.attempts():
                self._lost, states = None, self._states
                super()._transact(jobs, write, patient)
                if states is not self._states:
                    # The more there is to fold again, the longer until it takes that risk again.
                    self._wary = SOLITARY + sum(state.seq for state in states.values()) // 4
                if self._lost is None:
                    self._wary, self._latest = max(self._wary - 1, 0), time.monotonic()
                    return True
                self._alone = False
                for restore in restorers:
                    restore()
                for job in jobs:
                    job.done, job.result, job.error = False, None, None
                if not (patient or isinstance(self._lost, Overtaken)):
                    break
        except BaseException as error:
            super()._fail(jobs, error)
            return True
        return False

    def _fail(self, jobs: Sequence[Job], error: BaseException) -> None:
        if isinstance(error, Disconnected):
            self._lost = error
        else:
            super()._fail(jobs, error)

    def _begin(self, write: bool) -> None:
        size = self.log.tree.size
        if self._alone:
            return self.store.begin_after(size - 1, self.log.seal)
        self.store.begin(write)
        self._catch_up()
        if self.log.tree.size > size:
            self._wary = max(self._wary, SOLITARY)

    def _commit(self, appended: bool) -> None:
        writing = self.store.writing
        try:
            self.store.commit()
        except Disconnected as lost:
            unsure = appended and not isinstance(lost, Overtaken)
            if writing and not (unsure and self._has_landed()):
                raise

    def _has_landed(self) -> bool:
        """Whether a commit that got no answer went through. Once the lock is free, it is over."""
        for _ in self.store.attempts():
            self.store.end()
            with suppress(Disconnected), self.store.transaction(write=True):
                return self.log.seal_at(self.log.tree.size - 1) == self.log.seal
        return False
