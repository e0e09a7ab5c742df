"""The exports, as methods of the kernel. What makes them is imported late."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from libos.kernel.inspector import PathLike
from libos.kernel.questions.asking import Questions


class Exports(Questions):
    def events(
        self, *, cursor: PathLike | None = None, follow: bool = False, content: bool = False
    ) -> Iterator[list[dict[str, Any]]]:
        """Every durable record, in batches. `cursor` passes one when the next is asked for."""
        from libos.kernel.exports import events, feed
        from libos.kernel.questions.terms import Reader

        journal = self._existing()

        def job(between: tuple[int, int]) -> list[dict[str, Any]]:
            reader = Reader(journal)  # a new one each time, which has nothing since erased
            return [events.event(reader, *it, content) for it in journal.log.stream(*between)]

        for between in feed.ranges(journal, "events", _path(cursor), follow):
            yield journal.read(job, between)

    def spans(
        self,
        pid: str | None = None,
        *,
        cursor: PathLike | None = None,
        follow: bool = False,
        content: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """As `events`, but OTLP requests with what has ended, in one family or in any."""
        from libos.kernel.exports import feed, spans

        journal, root = self._existing(), None if pid is None else self._row(pid).root
        for between in feed.ranges(journal, f"spans of {root or 'all'}", _path(cursor), follow):
            with self._catalog() as catalog:
                found = journal.read(list, spans.ended(catalog, between, root, content))
            if found:
                yield spans.request(found)

    def metrics(self) -> str:
        """In Prometheus's text format."""
        from libos.kernel.exports.metrics import exposition

        return exposition(self._existing())


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)
