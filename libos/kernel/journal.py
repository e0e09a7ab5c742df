"""Transactions over the log and its folds.

A job is a function that reads states and appends records. Whoever gets the lock runs all the jobs
that are waiting in one transaction, so that they share one signature. The sync comes after the
lock is free again, so that a slow disk holds up only those who need it.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, TypeVar

from libos.audit.log import Log
from libos.audit.store import Place
from libos.errors import StoreError
from libos.kernel import ticker
from libos.kernel.folds import Folds
from libos.kernel.owners import Owners
from libos.kernel.state import State

T = TypeVar("T")
_BUSY = "libos was called from a signal handler or finalizer while busy"


class Job:
    __slots__ = ("argument", "done", "error", "function", "result", "unsynced")

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        self.function, self.argument = function, argument
        self.done = self.unsynced = False
        self.result: Any = None
        self.error: BaseException | None = None


def open_journal(place: Place, clock: Callable[[], float]) -> "Journal":
    store = place.open()
    if store.remote:
        from libos.kernel.remote import RemoteJournal

        return RemoteJournal(store, clock)
    if store.evidence:
        from libos.audit.evidence import EvidenceLog

        return Journal(EvidenceLog(store), Owners(store.home), clock)
    return Journal(Log(store), Owners(store.home), clock)


class Journal(Folds):
    def __init__(self, log: Log, owners: Owners, clock: Callable[[], float]) -> None:
        super().__init__(log)
        self.owners, self.clock = owners, clock
        self.queue: deque[Job] = deque()
        self.dispatchers: dict[Any, Any] = {}  # by event loop, for attached processes' children
        self.opened = time.time_ns()
        self.sync_seconds = 0.0  # a moving average of what callers wait
        self.transactions = 0
        self.unsigned_since: float | None = None  # of outcomes that no intent has followed
        self.ticking = False
        self._durable: list[Job] = []  # those of this transaction that need a sync
        self._unsynced: deque[Job] = deque()  # and those that have committed
        self._watching: dict[str, Callable[[State], None]] = {}
        self._afterwards: list[Callable[[], object]] = []
        self._job: Any = None  # that is running
        self._syncer = 0  # the thread that is in a sync
        self._news = object()
        ticker.journals.add(self)

    # Outside a job

    def write(self, function: Callable[[Any], T], argument: Any = None) -> T:
        self._check_idle()
        job = Job(function, argument)
        self.queue.append(job)
        with self.store.lock:
            if not job.done:
                self.drain()
        return self._finish(job)  # type: ignore[no-any-return]

    def read(self, function: Callable[[Any], T], argument: Any = None) -> T:
        """Run a job that appends nothing, without holding up writers in other OS processes."""
        self._check_idle()
        job = Job(function, argument)
        with self.store.lock:
            self._transact([job], write=False, patient=True)
        return self._finish(job)  # type: ignore[no-any-return]

    def poll(self, function: Callable[[Any], T]) -> T | None:
        """For looking again and again. None at once if the store's server is away."""
        job = Job(function, None)
        with self.store.lock:
            self._transact([job], write=False, patient=False)
        return self._finish(job)  # type: ignore[no-any-return]

    def drain(self, patient: bool = True) -> bool:
        """Commit every job that is queued. Unless `patient`, not if the store's server is away."""
        with self.store.lock:
            queue = self.queue
            jobs = [queue.popleft() for _ in range(len(queue))]
            if not jobs or self._transact(jobs, True, patient):
                return True
            queue.extendleft(reversed(jobs))
            return False

    def sync(self, job: Job, typical: bool = True) -> None:
        """For a job that is `unsynced`. Whoever comes first syncs for all that have committed."""
        with self.store.syncing:
            if job.unsynced:
                self._syncer = get_ident()
                jobs = [self._unsynced.popleft() for _ in range(len(self._unsynced))]
                try:
                    self.sync_seconds += typical * (self.store.sync() - self.sync_seconds) / 4
                except BaseException as error:
                    self._fail(jobs, error)
                finally:
                    self._syncer = 0
                    for each in jobs:
                        each.unsynced = False

    def unwatch(self, pid: str, watcher: Callable[[State], None]) -> None:
        with self.store.lock:
            if self.watchers.get(pid) == watcher:
                del self.watchers[pid]

    def tick(self, busy: bool = False) -> bool:
        """Sync outcomes that no intent has followed, and notice what other writers did.

        Returns whether there may be more of that to do. An error is left for the next caller.
        """
        ticking = busy or self._look_after()  # `busy` callers do all that, and would have to wait
        for job in [*self._unsynced][-1:]:
            self.sync(job, typical=False)  # of a tick's worth of commits
        return ticking

    def _look_after(self) -> bool:
        with self.store.lock:
            if self.unsigned_since:
                self._sign()
            elif self.queue:  # left by an event loop that has stopped, or is busy
                self.drain(patient=False)
            elif not self.watchers:
                self.ticking = False
            elif self._news != (news := self.owners.news()) or self.followers:
                self._news = news
                self._transact([Job(bool, None)], write=False, patient=False)
            return self.ticking

    def _sign(self) -> Job:
        """What is committed gets its sync even if there is no room for a head."""
        job = Job(self.make_durable, None)
        self._transact([job], write=True, patient=False)
        if not job.unsynced:
            self._await_sync(job)
        self.unsigned_since = None
        return job

    def close(self) -> None:
        self._check_idle()
        with self.store.lock:
            try:
                if self.unsigned_since:
                    self._finish(self._sign())
            finally:
                self.watchers.clear()
                self.owners.leave()
                self.store.close()

    def after_fork(self) -> None:
        """The child owns nothing. What was queued is the parent's to do."""
        self.owners.disown()
        for held in (self.queue, self._unsynced, self.watchers, self.dispatchers):
            held.clear()
        self.ticking, self.unsigned_since = False, None

    def _check_idle(self) -> None:
        """To take the store's lock in mid-sync could deadlock."""
        if self._syncer and self._syncer == get_ident():
            raise RuntimeError(_BUSY)

    def _finish(self, job: Job) -> Any:
        if job.unsynced:
            self.sync(job)
        if job.error:
            raise job.error
        return job.result

    def _transact(self, jobs: Sequence[Job], write: bool, patient: bool) -> bool:
        """Whether they are done, each with a result or an error."""
        if self._job:
            raise RuntimeError(_BUSY)
        log = self.log
        mark = log.mark()
        self._job = jobs[0]
        self.transactions += 1
        try:
            try:
                self._begin(write)
                self.now, self.committed = int(self.clock() * 1000), log.tree.size
                for job in jobs:
                    self._attempt(job)
                log.flush(sign=bool(self._durable))
                if appended := log.tree.size > self.committed:
                    self._index()
                self._commit(appended)
            except BaseException:
                log.rewind(mark)
                self._forget()
                raise
            finally:
                self.store.end()
            self._settle(appended)
        except BaseException as error:
            self._fail(jobs, error)
        finally:
            self._watching.clear()
            self._afterwards.clear()
            self._durable.clear()
            self._job = None
        return True

    def _begin(self, write: bool) -> None:
        self.store.begin(write)
        if not self.log.is_current():
            self._catch_up()

    def _attempt(self, job: Job) -> None:
        size, job.done, self._job = self.log.tree.size, True, job
        try:
            job.result = job.function(job.argument)
        except Exception as error:
            if self.log.tree.size != size or isinstance(error, StoreError):
                raise  # never commit half of a job
            job.error = error

    def _commit(self, appended: bool) -> None:
        self.store.commit()

    def _settle(self, appended: bool) -> None:
        self.committed = self.log.tree.size
        if self._durable:
            for job in self._durable:
                self._await_sync(job)
            self.unsigned_since = None
        elif appended and self.unsigned_since is None:
            self.unsigned_since = time.monotonic()
        if self._watching:
            self.watchers.update(self._watching)
        if not self.ticking and (self.watchers or self.unsigned_since):
            self.ticking = True
            ticker.start(self)
        self._tell()
        for action in self._afterwards:
            action()

    def _await_sync(self, job: Job) -> None:
        job.unsynced = True
        self._unsynced.append(job)

    def _fail(self, jobs: Sequence[Job], error: BaseException) -> None:
        """Whatever is not the store's own error is also raised, in this thread alone."""
        failure = error if isinstance(error, StoreError) else StoreError(f"Stopped by {error!r}")
        for job in jobs:
            job.error, job.done = failure, True
            if hasattr(job.argument, "unpin"):
                job.argument.unpin()
        if failure is not error:
            raise error

    # Inside a job

    def make_durable(self, _: None = None) -> None:
        """Sign and sync before this job returns."""
        self._durable.append(self._job)

    def watch(self, pid: str, watcher: Callable[[State], None]) -> None:
        """From this transaction's commit on, call `watcher` when the process has new records."""
        self._watching[pid] = watcher

    def owns(self, pid: str) -> bool:
        return pid in self.watchers or pid in self._watching

    def then(self, action: Callable[[], object]) -> None:
        """Do this once the transaction has committed, and not otherwise."""
        self._afterwards.append(action)
