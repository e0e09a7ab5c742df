"""Looking at trees and at large stores, at a cost that follows what is shown."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import orjson

from libos import limits
from libos.errors import BadInput
from libos.kernel import approvals, index, reports
from libos.kernel.approvals import Request
from libos.kernel.history import READ, RUNNING, Step
from libos.kernel.inspector import Inspector, asking, is_orphaned, summary
from libos.kernel.journal import Journal
from libos.kernel.lifecycle import has_owner, is_schedulable
from libos.kernel.reports import Report, StepReport, Summary
from libos.kernel.state import ENDS, OVER, STATES, State

_NEWEST = "first IN (SELECT first FROM processes WHERE {} ORDER BY first DESC LIMIT {})"
# Processes that never run, and only keep a token or a server's pins.
_KEEPERS = "state = 'ready' AND parent IS NULL AND (name LIKE 'token:%' OR name LIKE 'mcp-pins:%')"
_BUSIEST = """first IN (SELECT first FROM processes WHERE state NOT IN {}
    ORDER BY state != 'running', last DESC LIMIT {})"""


@dataclass(frozen=True)
class Listed:
    processes: list[Summary]
    """Oldest first."""
    more: int
    """How many others fit, and were left out."""


@dataclass(frozen=True)
class Activity:
    states: dict[str, int]
    """How many processes are on record in each."""
    requests: int
    served: bool
    processes: list[Summary]
    """Those that run, then the unfinished ones that moved last."""


class Listing(Inspector):
    def newest(
        self,
        limit: int | None,
        all: bool = False,
        state: str | None = None,
        ancestors: bool = False,
    ) -> Listed:
        """The end of `ps`, or of those in one `state`, and if asked all that they came from."""
        if state is not None:
            check_state(state)
        if not self._exists():
            return Listed([], 0)
        journal = self._journal()
        where = "1 = 1" if all else f"state NOT IN {ENDS} AND NOT ({_KEEPERS})"

        def job(_: None) -> Listed:
            chosen = shown_as(journal, state) if state else where
            newest = _NEWEST.format(chosen, 2**62 if limit is None else min(int(limit), 2**62))
            rows = {row.pid: row for row in journal.rows(newest)}
            while ancestors and (missing := {row.parent for row in rows.values()} - {None, *rows}):
                found = journal.rows(among("pid"), json_list(missing))
                if len(found) < len(missing):
                    raise journal.store.tampered("its index does not lead to a process's parent")
                rows |= {row.pid: row for row in found}
            count = f"SELECT count(*) FROM processes WHERE {chosen}"
            [(total,)] = journal.store.query(count)
            [(shown,)] = journal.store.query(f"{count} AND {among('pid')}", (json_list(rows),))
            return Listed([summary(journal, row) for row in sorted(rows.values())], total - shown)

        return journal.read(job)

    def after(self, pid: str, limit: int) -> list[Summary]:
        """Those of `ps --all` that follow this one, or with no pid its first."""
        journal = self._existing()
        where = """first IN (SELECT first FROM processes WHERE first > coalesce(
            (SELECT first FROM processes WHERE pid = ?), -1) ORDER BY first LIMIT ?)"""
        return journal.read(
            lambda _: [summary(journal, row) for row in journal.rows(where, pid, limit)]
        )

    def activity(self, limit: int) -> Activity:
        if not self._exists():
            return Activity({}, 0, False, [])
        journal = self._journal()

        def job(_: None) -> Activity:
            store = journal.store
            states = dict(store.query("SELECT state, count(*) FROM processes GROUP BY state"))
            [(requests,)] = store.query("SELECT count(*) FROM requests")
            rows = journal.rows(_BUSIEST.format(ENDS, int(limit)))
            rows.sort(key=lambda row: (row.state != "running", -row.last))
            summaries = [summary(journal, row) for row in rows]
            return Activity(states, requests, journal.owners.is_served(), summaries)

        return journal.read(job)

    def find(self, pid: str) -> str:
        """The whole pid, from a start of it or a name."""
        journal = self._existing()
        return journal.read(lambda _: index.find_pid(journal.store, pid))

    def asker(self, id: str) -> str | None:
        """The process in which the request with this whole id is open."""
        journal = self._existing()

        def job(_: None) -> str | None:
            found = (it for pid in asking(journal, id) for it in open_requests(pid, journal))
            return next((it.pid for it, step in found if step.request_id(it.pid) == id), None)

        return journal.read(job) if re.fullmatch("[0-9a-f]{12}", id) else None

    def stranded(self, pid: str) -> str | None:
        """The process to resume, if nothing else is going to run this one."""

        def job(journal: Journal, state: State) -> str | None:
            if not state.spec["image"] or state.ended in OVER:
                return None
            if state.paused or state.ended:
                return state.pid
            top = journal.state(state.top) if state.rest else state
            if any(has_owner(journal, each.pid, each.owner) for each in (state, top)):
                return None
            if state.rest and journal.owners.is_served():
                return None
            return top.pid if top.spec["image"] and not top.ended else state.pid

        return self._read(pid, job)

    def requests_below(self, pid: str) -> list[Request]:
        """What its descendants ask of a person, oldest first."""
        return sorted(self._read(pid, _requests_below), key=lambda request: request.time)

    def follow(self, pid: str) -> Iterator[StepReport]:
        """All its steps, and each again when it changes, until the process ends."""
        pid, after = self.find(pid), -1

        def news(after: int, journal: Journal, state: State) -> tuple[list[StepReport], int, bool]:
            changed = state.changed_after(after) if state.last > after else []
            orphaned = is_orphaned(journal, state)
            steps = [reports.report_step(state, step, orphaned) for _, step in changed]
            return steps, state.last, bool(state.ended) or journal.store.evidence

        while True:
            steps, after, ended = self._read(pid, partial(news, after))
            yield from steps
            if ended:
                return
            time.sleep(limits.TICK_SECONDS)

    def wait(self, pid: str, timeout: float | None = None) -> Report:
        """Until it has ended, or nothing in its tree can move it on. Raises TimeoutError."""
        pid, calm = self.find(pid), False
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (busy := self._read(pid, _is_busy)) is not False:
            if busy is None and calm:
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Process {pid} is still running after {timeout:g} s.")
            calm = busy is None
            time.sleep(limits.TICK_SECONDS * (5 if calm else 1))
        return self.show(pid)


def open_requests(pid: str, journal: Journal) -> list[tuple[State, Step]]:
    state = journal.state(pid)
    steps = approvals.waiting(state, is_orphaned(journal, state))
    return [(state, step) for step in sorted(steps, key=lambda step: step.number)]


def json_list(names: Iterable[str | None]) -> str:
    return orjson.dumps([*names]).decode()


def among(column: str) -> str:
    return f"{column} IN (SELECT value FROM json_each(?))"


def check_state(state: str) -> str:
    if state not in STATES:
        raise BadInput(f"A state is one of {', '.join(STATES)}, not {state!r:.40}.")
    return state


def shown_as(journal: Journal, state: str) -> str:
    """A condition on rows. One whose owner has died still says that it is running."""
    lending = index.listed(journal.store, "state = 'running' AND owner IS NULL")
    lost = [summary(journal, row) for row in (*_orphans(journal, "state = 'running'"), *lending)]
    firsts = {
        fits: [journal.state(it.pid).first for it in lost if (it.state == state) == fits]
        for fits in (True, False)
    }
    also, but = (",".join(map(str, [-1, *firsts[fits]])) for fits in (True, False))
    return f"((state = '{check_state(state)}' AND first NOT IN ({but})) OR first IN ({also}))"


def _owned(journal: Journal, where: str, *values: str) -> list[index.Row]:
    sql = f"SELECT * FROM processes WHERE owner IS NOT NULL AND {where}"
    return [index.Row(*row) for row in journal.store.query(sql, values)]


def _orphans(journal: Journal, where: str, *values: str) -> list[index.Row]:
    rows = _owned(journal, where, *values)
    dead = {owner for owner in {row.owner for row in rows} if not journal.owners.alive(owner)}
    return [row for row in rows if row.owner in dead]


def _requests_below(journal: Journal, state: State) -> list[Request]:
    if not state.children:
        return []
    sql = "SELECT pid FROM requests CROSS JOIN processes USING (pid) WHERE top = ?"
    pids = {pid for (pid,) in journal.store.query(sql, (state.top,))}
    pids |= {row.pid for row in _orphans(journal, "top = ?", state.top)}
    return [
        approvals.describe(each, step)
        for pid in pids
        if _descends(journal, journal.state(pid), state.pid)
        for each, step in open_requests(pid, journal)
    ]


def _descends(journal: Journal, state: State, ancestor: str) -> bool:
    while state.parent and state.parent != ancestor:
        state = journal.state(state.parent)
    return state.parent == ancestor


def only_follows(state: State) -> bool:
    """A supervisor stays in memory while it waits for another's next step."""
    running = [step for step in state.open.values() if step.status is RUNNING]
    return bool(running) and all(step.op == "supervise" and step.effect == READ for step in running)


def _is_busy(journal: Journal, state: State) -> bool | None:
    """None if all that is left running are supervisors, which may be about to hear something."""
    if has_owner(journal, state.pid, state.owner):
        return True
    if state.ended or state.paused or not (state.rest or state.owner) or not is_schedulable(state):
        return False
    served = journal.owners.is_served()
    if served and (state.owner or state.wake is not None):
        return True
    if not state.waits:
        return False
    due = "SELECT 1 FROM processes WHERE wake IS NOT NULL AND top = ? LIMIT 1"
    if served and journal.store.query(due, (state.top,)):
        return True
    busy: bool | None = False
    for row in _owned(journal, "top = ?", state.top):
        if not has_owner(journal, row.pid, row.owner):
            if served and is_schedulable(journal.state(row.pid)):
                return True
        elif not only_follows(journal.state(row.pid)):
            return True
        else:
            busy = None
    return busy
