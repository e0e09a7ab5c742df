"""The log and the states folded from it, changed only together. All of this is part of a job."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from libos.audit.log import Log
from libos.audit.records import Leaf
from libos.capabilities.ledger import Account, Ledger
from libos.errors import Erased
from libos.kernel import index
from libos.kernel.state import State, fold_state

if TYPE_CHECKING:
    from libos.kernel.tallies import Tally

IDLE_STATES = 64  # kept folded after their last use, for sessions that come back
LONG_HISTORY = 2000  # records; such states are the last to go


class Folds:
    def __init__(self, log: Log) -> None:
        self.log, self.store = log, log.store
        self.watchers: dict[str, Callable[[State], None]] = {}  # of the processes owned here
        self.followers: dict[str, set[Callable[[], object]]] = {}  # told once, of its next record
        self.types: dict[str, Any] = {}  # a cache of declared schemas, by digest
        self.committed = log.tree.size  # how many records came before this transaction
        self.now = 0  # ms; one time for a whole transaction
        self._changed: set[str] = set()  # those that nobody has been told of yet
        self._forget()

    def _forget(self) -> None:
        """They may have taken in records that were never committed."""
        self.tallies: dict[str, Tally] = {}  # by the counters of a policy
        self._states: dict[str, State] = {}
        self._ledgers: dict[str, Ledger] = {}  # by root
        self._moved: set[State] = set()  # those whose row has to change
        self._tail: index.Tail = {}
        self._has_tail = False  # all of it, and not just what has been seen here

    def rows(self, where: str, *values: Any) -> list[index.Row]:
        tail = self._whole_tail()
        return [index.caught_up(row, tail) for row in index.listed(self.store, where, *values)]

    def _whole_tail(self) -> index.Tail:
        if not self._has_tail:
            for pid, (last, steps) in index.tail(self.store, self.committed).items():
                seen = self._tail.get(pid, (0, 0))
                self._tail[pid] = max(last, seen[0]), max(steps, seen[1])
            self._has_tail = True
        return self._tail

    def chain(self, pid: str, last: int | None = None) -> list[tuple[int, Leaf]]:
        if pid in self._tail:
            last = self._tail[pid][0]
        elif last is None:
            last = next((row.last for row in self.rows("pid = ?", pid)), -1)
        records = self.log.chain(last)
        if records[0][1]["pid"] != pid:
            raise self.store.tampered(f"its index does not lead to process {pid}")
        return records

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
            budgets = []
            for row in self.rows(index.FAMILY, state.root):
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
        self._tail[pid] = position, len(state.steps)
        self._changed.add(pid)
        if state.requests_changed or leaf["kind"] not in ("call", "outcome"):
            self._moved.add(state)
        return position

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
        self._states[pid] = state
        index.insert(self.store, state)
        if state.requests_changed:
            self._moved.add(state)
        return state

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

    def _catch_up(self) -> None:
        """Take in other writers' records, where they concern what is folded here."""
        for position, leaf in self.log.catch_up():
            pid: str = leaf.get("pid", "")
            if state := self._states.get(pid):
                state.fold(position, leaf)
            if state or pid in self.followers or pid in self.watchers:
                self._changed.add(pid)
            if ledger := self._ledgers.get(leaf.get("root") or pid):
                ledger.fold(leaf)
            if state or self.tallies:
                self._track(state, position, leaf, None)
            index.note(self._tail, position, leaf)
            if (position + 1) % index.STRIDE == 0:  # so its writer has brought the rows up
                self._tail, self._has_tail = {}, True
        self.committed = self.log.tree.size
        for pid in self._changed & self.watchers.keys():  # after the commit it might fold too much
            self.state(pid)

    def _index(self) -> None:
        """Once the transaction's records are all appended."""
        if self._moved:
            index.update(self.store, self._moved)
            self._moved.clear()
        if self.committed // index.STRIDE != self.log.tree.size // index.STRIDE:
            index.advance(self.store, self._whole_tail())
            self._tail = {}

    def _tell(self) -> None:
        """Once the transaction has committed."""
        while self._changed:
            pid = self._changed.pop()
            if pid in self.watchers:
                self.watchers[pid](self.state(pid))
            for follower in self.followers.pop(pid, ()):
                follower()
        if len(self._states) > len(self.watchers) + 2 * IDLE_STATES:
            self._evict()

    def _evict(self) -> None:
        idle = [state for pid, state in self._states.items() if pid not in self.watchers]
        idle.sort(key=lambda state: (state.seq > LONG_HISTORY, state.last))
        for state in idle[:-IDLE_STATES]:
            del self._states[state.pid]
        roots = {state.root for state in self._states.values()}
        large = [root for root, it in self._ledgers.items() if len(it.accounts) > IDLE_STATES]
        for root in self._ledgers.keys() - roots - {*large[-IDLE_STATES:]}:
            del self._ledgers[root]
