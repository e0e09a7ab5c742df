"""The questions, as methods of the kernel. What answers them is imported late."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.errors import BadInput
from libos.kernel import index
from libos.kernel.history import NEVER
from libos.kernel.inspector import Inspector, PathLike

if TYPE_CHECKING:
    from libos.kernel.questions.catalog import Catalog, Progress
    from libos.kernel.questions.causes import Chain
    from libos.kernel.questions.parting import Comparison
    from libos.kernel.questions.search import Found, Timeline, When
    from libos.kernel.questions.spread import Spread
    from libos.kernel.questions.writers import Blame

_FOLDED_PER_INDEXED = 10  # a run is read whole if the index lacks this many records for each step


class Questions(Inspector):
    progress: "Progress | None" = None
    """Told how far the search index has got, when a question has to wait for it."""

    @contextmanager
    def _catalog(self, current: bool = True) -> Iterator["Catalog"]:
        from libos.kernel.questions.catalog import opened

        with opened(self._existing()) as catalog:
            if current:
                catalog.catch_up(self.progress)
            yield catalog

    def _row(self, pid: str) -> index.Row:
        journal = self._existing()
        [row] = journal.read(lambda _: journal.rows("pid = ?", index.find_pid(journal.store, pid)))
        return row

    def search(
        self,
        text: str | None = None,
        *,
        op: str | None = None,
        target: str | None = None,
        verdict: str | None = None,
        rule: str | None = None,
        label: str | None = None,
        context: Mapping[str, Any] | None = None,
        pid: str | None = None,
        since: "When" = None,
        until: "When" = None,
        limit: int = 50,
        before: int | None = None,
    ) -> "Found":
        """A page of the steps of any run that pass all these tests, latest first."""
        from libos.kernel.questions.search import Filter, check_limit, moment, search

        check_limit(limit)
        now, pid = self._clock(), None if pid is None else self._row(pid).pid
        times = moment("since", since, now, 0), moment("until", until, now, NEVER)
        wanted = Filter(op, target, verdict, rule, label, text, pid, context or {}, *times)
        with self._catalog() as catalog:
            return search(catalog, wanted, limit, before)

    def timeline(self, pid: str, after: int = 0, limit: int = 50) -> "Timeline":
        """A page of `log`: the steps that come after this one."""
        from libos.kernel.questions.search import Timeline, check_limit, report

        check_limit(limit)
        if after < 0:
            raise BadInput(f"after: a step's number is 0 or more, not {after}.")
        row, journal = self._row(pid), self._existing()
        pid, numbers = row.pid, range(after + 1, min(after + limit, row.steps) + 1)
        if row.steps <= limits.TIMELINE_FOLD_STEPS:
            return Timeline(pid, self.log(pid, numbers), row.steps)
        with self._catalog(current=False) as catalog:
            if catalog.backlog() > _FOLDED_PER_INDEXED * row.steps:
                return Timeline(pid, self.log(pid, numbers), row.steps)
            catalog.catch_up(self.progress)
            steps = journal.read(
                lambda _: [report(journal, pid, n, catalog.records(pid, n)) for n in numbers]
            )
        return Timeline(pid, steps, row.steps)

    def explain(self, pid: str, step: int) -> "Chain":
        """What led to a step: its rule, grant and approver, its labels and its arguments."""
        from libos.kernel.questions.causes import explain

        return explain(self, self._row(pid).pid, step)

    def blame(self, path: PathLike) -> "Blame":
        """Who wrote a file. A relative path is taken from here, and from every workspace."""
        from libos.kernel.questions.writers import blame

        with self._catalog() as catalog:
            return catalog.journal.read(lambda _: blame(catalog, os.fspath(path)))

    def touched(
        self,
        pid: str | None = None,
        step: int | None = None,
        *,
        op: str | None = None,
        target: str | None = None,
        limit: int = limits.SEARCH_PAGE,
    ) -> "Spread":
        """All that came after a source: one step, or those with an `op` and `target` like these."""
        from libos.kernel.questions.search import Filter, check_limit
        from libos.kernel.questions.spread import spread

        check_limit(limit)
        if (step is None) == (target is None) or (step is not None and pid is None):
            raise BadInput("Name the source by its process and step, or else by its target.")
        wanted = Filter(op, target, pid=None if pid is None else self._row(pid).pid)
        with self._catalog() as catalog:
            return spread(catalog, wanted, step, limit)

    def compare(self, left: str, right: str, limit: int = 50) -> "Comparison":
        """Two runs, from the first step at which they differ."""
        from libos.kernel.questions.parting import compare
        from libos.kernel.questions.search import check_limit

        check_limit(limit)
        return compare(self, left, right, limit)
