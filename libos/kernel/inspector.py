"""Reading a store. Nothing here creates one, or runs an agent's code."""

import os
import threading
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from libos.audit.log import stored_head
from libos.audit.store import Place
from libos.errors import BadInput
from libos.kernel import approvals, index, reports
from libos.kernel.approvals import Request
from libos.kernel.journal import Journal, open_journal
from libos.kernel.lifecycle import has_owner
from libos.kernel.reports import Report, StepReport, Summary
from libos.kernel.state import ENDS, State

if TYPE_CHECKING:
    from libos.audit.verify import Progress, Verified
    from libos.kernel.export import Exported

T = TypeVar("T")
PathLike = str | os.PathLike[str]


def default_home() -> Path:
    if named := os.environ.get("LIBOS_HOME"):
        return Path(named)
    from platformdirs import user_state_path

    return user_state_path("libos")


class Inspector:
    def __init__(
        self,
        home: PathLike | None,
        clock: Callable[[], float],
        database: str | None = None,
        evidence: PathLike | None = None,
    ) -> None:
        self.home = Path(home or default_home()).expanduser().absolute()
        url = os.environ.get("LIBOS_DATABASE_URL", "") if database is None else database
        self.place = Place(self.home, url.strip())
        if evidence is None and home is None:
            evidence = os.environ.get("LIBOS_EVIDENCE") or None
        self.evidence = None if evidence is None else Path(evidence).expanduser().absolute()
        if self.evidence:
            from libos.kernel.evidence import Evidence

            self.place = Evidence.at(self.evidence)
            self.home = self.place.home
        self._clock = clock
        self._opened: Journal | None = None
        self._opening = threading.Lock()

    def _journal(self) -> Journal:
        if self._opened is None:
            with self._opening:
                self._opened = self._opened or open_journal(self.place, self._clock)
        return self._opened

    def _exists(self) -> bool:
        return self._opened is not None or self.place.exists()

    def _existing(self) -> Journal:
        if not self._exists():
            raise BadInput(
                f"There is no store at {self.place}: nothing has run yet, or LIBOS_HOME differs."
            )
        return self._journal()

    def _read(self, pid: str, job: Callable[[Journal, State], T]) -> T:
        journal = self._existing()
        return journal.read(
            lambda _: job(journal, journal.state(index.find_pid(journal.store, pid)))
        )

    def ps(self, all: bool = False) -> list[Summary]:
        """Oldest first. Those that have ended only with `all`."""
        if not self._exists():
            return []
        journal = self._journal()
        where = "1 = 1" if all else f"state NOT IN {ENDS}"
        return journal.read(lambda _: [summary(journal, row) for row in journal.rows(where)])

    def show(self, pid: str) -> Report:
        """Wherever a pid is taken, a unique start of it will do, or a name that only one has."""

        def job(journal: Journal, state: State) -> Report:
            report = reports.report(state, journal.account(state), is_orphaned(journal, state))
            if state.wake is not None and state.wake <= journal.now:
                report.unplaced.update(journal.owners.unplaced(state.pid))
            return report

        return self._read(pid, job)

    def log(self, pid: str, steps: Container[int] | None = None) -> list[StepReport]:
        def job(journal: Journal, state: State) -> list[StepReport]:
            orphaned = is_orphaned(journal, state)
            wanted = (step for step in state.steps if steps is None or step.number in steps)
            return [reports.report_step(state, step, orphaned) for step in wanted]

        return self._read(pid, job)

    def approvals(self, pid: str | None = None) -> list[Request]:
        """All that waits for a person, oldest first: approvals, questions and unknown outcomes."""
        if pid is not None:
            return self.show(pid).requests
        if not self._exists():
            return []
        journal = self._journal()

        def job(_: None) -> list[Request]:
            states = map(journal.state, asking(journal))
            return [
                approvals.describe(state, step)
                for state in states
                for step in approvals.waiting(state, is_orphaned(journal, state))
            ]

        return sorted(journal.read(job), key=lambda request: request.time)

    def key(self) -> str:
        """The public key, in the text form of C2SP `signed-note`."""
        journal = self._existing()
        if self.evidence:
            from libos.audit.evidence import named_key

            return str(named_key(journal.store, latest=True))
        return journal.read(lambda _: str(journal.log.key.signer.verifier))

    def head(self) -> str:
        """A signed, durable head over the whole log, as a C2SP `tlog-checkpoint`."""
        journal = self._existing()
        return (journal.read if self.evidence else journal.write)(signed_head, journal)

    def verify(
        self,
        key: str | None = None,
        head: str | None = None,
        proof: str | None = None,
        progress: "Progress" = lambda *_: None,
    ) -> "Verified":
        """Check every record and rebuild the indexes. Raises Tampered at the first fault.

        `proof` is one of consistency, between a bundle's own head and `head`.
        """
        from libos.kernel.verification import verify

        if not self._exists():
            self._existing()
        return verify(self.place, key, head, proof, progress)

    def export(
        self,
        pid: str,
        file: PathLike,
        payloads: bool = True,
        progress: "Progress" = lambda *_: None,
    ) -> "Exported":
        """Write a bundle of a process and all below it, and put that on record."""
        from libos.kernel.export import export

        pid = self._read(pid, lambda _, state: state.pid)
        return export(self._journal(), pid, Path(file), payloads, progress)

    def prove(
        self,
        pid: str | None = None,
        step: int | None = None,
        *,
        record: int | None = None,
        since: str | None = None,
        head: str | None = None,
    ) -> str:
        """That a step's call, or a record, is in the log; or that the log extends `since`.

        The proof is against `head`, or else a fresh one.
        """
        from libos.kernel.proving import call_of, prove

        if (pid is None) != (step is None) or [pid, record, since].count(None) != 2:
            raise BadInput("Give one of: a PID and a STEP, --record N, and --since FILE.")
        if pid is not None and step is not None:
            record = self._read(pid, lambda _, state: call_of(state, step))
        journal, note = self._existing(), self.head() if head is None else head
        return journal.read(lambda _: prove(journal, record, since, note))


def signed_head(journal: Journal) -> str:
    """Inside a job, which writes unless the store is evidence."""
    if journal.store.evidence:
        return str(journal.store.query("SELECT note FROM head")[0][0].decode())
    journal.make_durable()
    journal.log.flush(sign=True)
    return stored_head(journal.store, journal.log.key.signer.verifier)[0]


def summary(journal: Journal, row: index.Row) -> Summary:
    orphaned = row.state == "running" and not has_owner(journal, row.pid, row.owner)
    in_doubt = orphaned and bool(approvals.waiting(journal.state(row.pid), orphaned))
    state = reports.shown_state(row.state, orphaned, in_doubt)
    return Summary(row.pid, row.name, state, row.parent, row.steps, row.started)


def is_orphaned(journal: Journal, state: State) -> bool:
    return state.owner is not None and not has_owner(journal, state.pid, state.owner)


def asking(journal: Journal, prefix: str = "") -> list[str]:
    """The processes that may have a request whose id starts so."""
    sql = "SELECT pid FROM requests WHERE id BETWEEN ?1 AND ?1 || 'g'"
    pids = [pid for (pid,) in journal.store.query(sql, (prefix,))]
    if len(prefix) < 12 or not pids:
        # Each query is worded so that it uses a partial index.
        lending = f"state NOT IN {ENDS} AND state IN ('running', 'paused')"
        rows = journal.store.query("SELECT * FROM processes WHERE owner IS NOT NULL")
        owned = sorted([*index.listed(journal.store, lending), *map(index.Row._make, rows)])
        pids += [row.pid for row in owned if not has_owner(journal, row.pid, row.owner)]
    return list(dict.fromkeys(pids))
