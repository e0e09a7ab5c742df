"""The log and the states folded from it, changed only together.

A job is a function that reads states and appends records. Whoever gets the lock runs all the jobs
that are waiting in one transaction, so that they share one signature and one sync.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from libos import limits
from libos.audit.log import Log
from libos.audit.records import Leaf
from libos.audit.store import MOVING, Disconnected, Overtaken, Place
from libos.capabilities.ledger import Account, Ledger
from libos.errors import Erased, StoreError
from libos.kernel import index
from libos.kernel.owners import Owners
from libos.kernel.state import State, fold_state

if TYPE_CHECKING:
    from libos.kernel.tallies import Tally

T = TypeVar("T")
IDLE_STATES = 64  # kept folded after their last use, for sessions that come back
LONG_HISTORY = 2000  # records; such states are the last to go
SOLITARY = 8  # transactions that find no other writer's record, before the next expects none


class Job:
    __slots__ = ("argument", "done", "error", "function", "result")

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        self.function, self.argument = function, argument
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None


class Journal:
    def __init__(self, place: Place, clock: Callable[[], float]) -> None:
        self.store = place.open()
        if self.store.remote and (self.store.home / MOVING).exists():
            from libos.kernel.moving import finish

            finish(self.store)
        self.log = _log_of(self.store)
        self.owners = _owners_of(self.store)
        self.queue: deque[Job] = deque()
        self.watchers: dict[str, Callable[[State], None]] = {}  # of the processes owned here
        self.followers: dict[str, set[Callable[[], object]]] = {}  # told once, of its next record
        self.dispatchers: dict[Any, Any] = {}  # by event loop, for attached processes' children
        self.types: dict[str, Any] = {}  # a cache of declared schemas, by digest
        self.tallies: dict[str, Tally] = {}  # by the counters of a policy
        self.opened = time.time_ns()
        self.committed = 0  # how many records came before this transaction
        self.now = 0  # ms; one time for a whole transaction
        self.sync_seconds = 0.0  # a moving average
        self.clock = clock
        self._states: dict[str, State] = {}
        self._ledgers: dict[str, Ledger] = {}  # by root
        self._written: dict[str, State] = {}
        self._moved: set[State] = set()  # those of them whose row has to change
        self._behind: dict[str, State] | None = None  # all whose row lags, if that is known
        self._watching: dict[str, Callable[[State], None]] = {}
        self._afterwards: list[Callable[[], object]] = []
        self._changed: set[str] = set()
        self._durable = self._inside = self._ticking = False
        self._transactions = 0
        self._wary, self._latest = SOLITARY, 0.0
        self._unsynced_since: float | None = None
        _journals.add(self)

    # Outside a job

    def write(self, function: Callable[[Any], T], argument: Any = None) -> T:
        job = Job(function, argument)
        self.queue.append(job)
        with self.store.lock:
            if not job.done:
                self.drain()
        if job.error:
            raise job.error
        return job.result  # type: ignore[no-any-return]

    def read(self, function: Callable[[Any], T], argument: Any = None) -> T:
        """Run a job that appends nothing, without holding up writers in other OS processes."""
        return self._run_one(Job(function, argument), write=False, patient=True)  # type: ignore[no-any-return]

    def unwatch(self, pid: str, watcher: Callable[[State], None]) -> None:
        with self.store.lock:
            if self.watchers.get(pid) == watcher:
                del self.watchers[pid]

    def poll(self, function: Callable[[Any], T], write: bool = False) -> T | None:
        """For looking again and again. None at once if the store's server is away."""
        return self._run_one(Job(function, None), write, patient=False)  # type: ignore[no-any-return]

    def _run_one(self, job: Job, write: bool, patient: bool) -> Any:
        with self.store.lock:
            self._transact([job], write, patient)
        if job.error:
            raise job.error
        return job.result

    def drain(self, patient: bool = True) -> bool:
        """Finish every job that is queued. Unless `patient`, not if the store's server is away."""
        with self.store.lock:
            jobs = [self.queue.popleft() for _ in range(len(self.queue))]
            if finished := not jobs or self._transact(jobs, True, patient):
                return finished
            self.queue.extendleft(reversed(jobs))
            return False

    def _transact(self, jobs: Sequence[Job], write: bool, patient: bool = True) -> bool:
        """Jobs whose transaction was lost with its connection have left no trace, and run again."""
        if not self.store.remote:
            self._try(jobs, write)
            return True
        restorers = [job.argument.restorer() for job in jobs if hasattr(job.argument, "restorer")]
        alone = self._wary <= 0 and time.monotonic() - self._latest < limits.TICK_SECONDS
        alone = alone and write and all(getattr(job.argument, "plain", False) for job in jobs)
        try:
            for _ in self.store.attempts():
                self._try(jobs, write, alone)
                if not isinstance(failure := jobs[0].error, Disconnected):
                    self._wary, self._latest = max(self._wary - 1, 0), time.monotonic()
                    return True
                alone = False
                for restore in restorers:
                    restore()
                for job in jobs:
                    job.done, job.result, job.error = False, None, None
                if not (patient or isinstance(failure, Overtaken)):
                    break
        except BaseException as error:
            if self._fail(jobs, error) is not error:
                raise
            return True
        return False

    def _fail(self, jobs: Sequence[Job], error: BaseException) -> StoreError:
        failure = error if isinstance(error, StoreError) else StoreError(f"Stopped by {error!r}")
        for job in jobs:
            job.error = failure
            if hasattr(job.argument, "unpin") and not isinstance(failure, Disconnected):
                job.argument.unpin()
        return failure

    def _try(self, jobs: Sequence[Job], write: bool, alone: bool = False) -> None:
        """If it expects to be `alone`, it saves the round trip of reading what others wrote."""
        if self._inside:
            raise RuntimeError("libos was called from a signal handler or finalizer while busy")
        store, log = self.store, self.log
        mark = log.mark()
        self._inside = True
        self._transactions += 1
        try:
            try:
                if alone:
                    store.begin_after(log.tree.size - 1, log.seal)
                else:
                    store.begin(write)
                    if store.remote or not log.is_current():
                        self._catch_up()
                self.now, self.committed = int(self.clock() * 1000), log.tree.size
                for job in jobs:
                    self._attempt(job)
                log.flush(sign=self._durable)
                if log.tree.size > self.committed:
                    self._index()
                try:
                    store.commit()
                except Disconnected as lost:
                    unsure = log.tree.size > self.committed and not isinstance(lost, Overtaken)
                    if write and not (unsure and log.has_landed()):
                        raise
            except BaseException:
                log.rewind(mark)
                # The more there is to fold again, the longer until it takes that risk again.
                self._wary = SOLITARY + sum(state.seq for state in self._states.values()) // 4
                self._states, self._ledgers, self.tallies, self._behind = {}, {}, {}, None
                raise
            finally:
                store.end()
            self._settle()
        except BaseException as error:
            if self._fail(jobs, error) is not error:
                raise
        finally:
            self._written.clear()
            self._moved.clear()
            self._watching.clear()
            self._afterwards.clear()
            self._inside = self._durable = False

    def _catch_up(self) -> None:
        size = self.log.tree.size
        for position, leaf in self.log.catch_up():
            self._fold(position, leaf)
        if self.log.tree.size > size:
            self._behind, self._wary = None, max(self._wary, SOLITARY)
        self.committed = self.log.tree.size
        for pid in self._changed & self.watchers.keys():  # after the commit it might fold too much
            self.state(pid)

    def _index(self) -> None:
        size = self.committed
        if self._moved:
            index.update(self.store, self._moved)
        if self._behind is not None:
            self._behind |= self._written
            for state in self._moved:
                del self._behind[state.pid]
        if size // index.STRIDE != self.log.tree.size // index.STRIDE:
            index.advance(self.store, size, None if self._behind is None else self._behind.values())
            self._behind = {}

    def _attempt(self, job: Job) -> None:
        size, job.done = self.log.tree.size, True
        try:
            job.result = job.function(job.argument)
        except Exception as error:
            if self.log.tree.size != size or isinstance(error, StoreError):
                raise  # never commit half of a job
            job.error = error

    def _settle(self) -> None:
        if self._durable:
            self.sync_seconds += (self.store.sync() - self.sync_seconds) / 4
            self._unsynced_since = None
        elif self._written and self._unsynced_since is None:
            self._unsynced_since = time.monotonic()
        if self._watching:
            self.watchers.update(self._watching)
        if not self._ticking and (self.watchers or self._unsynced_since):
            self._ticking = True
            threading.Thread(target=self._tick, name="libos-journal", daemon=True).start()
        while self._changed:
            pid = self._changed.pop()
            if pid in self.watchers:
                self.watchers[pid](self.state(pid))
            for follower in self.followers.pop(pid, ()):
                follower()
        for action in self._afterwards:
            action()
        if len(self._states) > len(self.watchers) + 2 * IDLE_STATES:
            idle = [state for pid, state in self._states.items() if pid not in self.watchers]
            idle.sort(key=lambda state: (state.seq > LONG_HISTORY, state.last))
            for state in idle[:-IDLE_STATES]:
                del self._states[state.pid]
            roots = {state.root for state in self._states.values()}
            large = [root for root, it in self._ledgers.items() if len(it.accounts) > IDLE_STATES]
            for root in self._ledgers.keys() - roots - {*large[-IDLE_STATES:]}:
                del self._ledgers[root]

    def _tick(self) -> None:
        """Sync outcomes that no intent has followed, and notice what other writers did."""
        seen, news = -1, object()
        while True:
            time.sleep(limits.TICK_SECONDS)
            since = self._unsynced_since
            overdue = since and time.monotonic() - since > limits.TICK_SECONDS / 2
            if seen != (seen := self._transactions) and not overdue:
                continue  # callers are doing all this themselves, and would have to wait for it
            # The next caller meets an error too. The sync runs last, once the lock is free.
            with suppress(StoreError), ExitStack() as afterwards, self.store.lock:
                if self._unsynced_since:
                    self.poll(lambda _: self.log.flush(sign=True), write=True)
                    self.store.sync_later(afterwards)
                    self._unsynced_since = None
                elif self.queue:  # left by an event loop that has stopped, or is busy
                    self.drain(patient=False)
                elif self.watchers:
                    if news != (news := self.owners.news()) or self.followers:
                        self.poll(lambda _: None)
                else:
                    self._ticking = False
                    return
                seen = self._transactions

    def close(self) -> None:
        with self.store.lock:
            try:
                if self._unsynced_since or self.store.syncing:
                    self.poll(self.make_durable, write=True)
            finally:
                self._unsynced_since = None
                self.watchers.clear()
                self.owners.leave()
                self.store.close()

    # Inside a job

    def make_durable(self, _: None = None) -> None:
        """Sign and sync before any job of this transaction returns."""
        self._durable = True

    def watch(self, pid: str, watcher: Callable[[State], None]) -> None:
        """From this transaction's commit on, call `watcher` when the process has new records."""
        self._watching[pid] = watcher

    def then(self, action: Callable[[], object]) -> None:
        """Do this once the transaction has committed, and not otherwise."""
        self._afterwards.append(action)

    def rows(self, where: str, *values: Any) -> list[index.Row]:
        return index.rows(self.store, self.committed, where, *values)

    def chain(self, pid: str, last: int | None = None) -> list[tuple[int, Leaf]]:
        if pid in self._written:
            last = self._written[pid].last
        elif last is None:
            last = next((row.last for row in self.rows("pid = ?", pid)), -1)
        records = self.log.chain(last)
        if records[0][1]["pid"] != pid:
            raise self.store.tampered(f"its index does not lead to process {pid}")
        return records

    def owns(self, pid: str) -> bool:
        return pid in self.watchers or pid in self._watching

    def state(self, pid: str) -> State:
        state = self._states.get(pid)
        if state is None:
            state = self._states[pid] = fold_state(self.log, self.chain, pid)
        return state

    def account(self, state: State) -> Account:
        ledger = self._ledgers.get(state.root)
        if ledger is None:
            ledger = Ledger()
            # A process is listed after the one that it came from, and no other order matters,
            # but for that of two budgets set on forks that share one.
            where = "pid = ?1 OR (parent IS NOT NULL AND root = ?1)"
            budgets = []
            for row in self.rows(where, state.root):
                for position, leaf in self.chain(row.pid, row.last):
                    ledger.fold(leaf)
                    if leaf["kind"] == "grant":
                        budgets.append((position, leaf["pid"], leaf["budget"]))
            for _, pid, budget in sorted(budgets):
                ledger.accounts[pid].budget.update(budget)
            if state.pid not in ledger.accounts:
                raise self.store.tampered(f"its index does not lead to process {state.pid}")
            self._ledgers[state.root] = ledger
        return ledger.accounts[state.pid]

    def append(self, state: State, leaf: Leaf, payload: bytes | None = None) -> int:
        pid = leaf["pid"] = state.pid
        leaf["seq"], leaf["time"] = state.seq + 1, self.now
        if state.root != pid:
            leaf["root"] = state.root
        position = self.log.append(leaf, payload, state.last)
        state.fold(position, leaf)
        if ledger := self._ledgers.get(state.root):
            ledger.fold(leaf)
        if state.tracker or self.tallies:
            self._track(state, position, leaf, payload)
        self._written[pid] = state
        self._changed.add(pid)
        if state.requests_changed or leaf["kind"] not in ("call", "outcome"):
            self._moved.add(state)
        return position

    def _track(self, state: State | None, position: int, leaf: Leaf, payload: bytes | None) -> None:
        if state and state.tracker:
            try:
                state.tracker.fold(position, leaf, payload)
            except Erased:  # it has ended since, as a later record says
                state.tracker = None
        if leaf["kind"] == "erase":  # their keys are text, and might be saved yet
            self.tallies = {}
        for id, tally in [*self.tallies.items()]:
            if tally.is_idle(position):
                del self.tallies[id]
            else:
                tally.fold(position, leaf, payload)

    def create(self, leaf: Leaf, payload: bytes) -> State:
        """Append the first record of a new process."""
        pid = os.urandom(6).hex()
        leaf.update(pid=pid, seq=0, time=self.now)
        position = self.log.append(leaf, payload, None)
        own = [(position, leaf)]
        state = fold_state(self.log, lambda other: own if other == pid else self.chain(other), pid)
        if state.root == pid:
            self._ledgers[pid] = Ledger()
        if ledger := self._ledgers.get(state.root):
            ledger.fold(leaf)
        self._states[pid] = self._written[pid] = state
        index.insert(self.store, state)
        if state.requests_changed:
            self._moved.add(state)
        return state

    def _fold(self, position: int, leaf: Leaf) -> None:
        """Take in another writer's record, if it concerns what is folded here."""
        pid: str = leaf.get("pid", "")
        if state := self._states.get(pid):
            state.fold(position, leaf)
        if state or pid in self.followers or pid in self.watchers:
            self._changed.add(pid)
        if ledger := self._ledgers.get(leaf.get("root") or pid):
            ledger.fold(leaf)
        self._track(state, position, leaf, None)

    def _after_fork(self) -> None:
        """The child owns nothing and has no threads. What was queued is the parent's to do."""
        self.owners.disown()
        self.queue.clear()
        self.watchers.clear()
        self.dispatchers.clear()
        self._ticking, self._unsynced_since = False, None


def _log_of(store: Any) -> Log:
    if not store.evidence:
        return Log(store)
    from libos.audit.evidence import EvidenceLog

    return EvidenceLog(store)


def _owners_of(store: Any) -> Owners:
    if not store.remote:
        return Owners(store.home)
    from libos.kernel.leases import Leases

    return Leases(store)


_journals: weakref.WeakSet[Journal] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for journal in list(_journals):
        with suppress(StoreError):
            journal.close()


def _after_fork() -> None:
    for journal in _journals:
        journal._after_fork()


os.register_at_fork(after_in_child=_after_fork)
