"""The log in batches of durable records, from a cursor that moves only when one is delivered."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path

import orjson

from libos import limits
from libos.audit.keys import write_durably
from libos.documents import read_text
from libos.errors import BadInput
from libos.kernel.journal import Journal


def ranges(
    journal: Journal, what: str, cursor: Path | None, follow: bool
) -> Iterator[tuple[int, int]]:
    """Ranges of positions. Asking for the next one says that the last has been delivered."""
    with ExitStack() as stack:
        start = 0
        if cursor:
            try:
                fcntl.flock(
                    stack.enter_context(open(f"{cursor}.lock", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
            except BlockingIOError:
                raise BadInput(f"Another export is using the cursor {cursor}.") from None
            except OSError as error:
                raise BadInput(f"The cursor {cursor} can't be kept: {error.strerror}.") from None
            start = _load(journal, what, cursor) if cursor.exists() else 0
        while True:
            with journal.store.lock:  # or a fork() could close the store before its sync
                size = journal.read(lambda _: journal.log.tree.size)
                if start < size:
                    journal.store.sync()  # a power cut can take back what is only committed
            while start < size:
                stop = min(size, start + limits.EXPORT_BATCH)
                yield start, stop
                if cursor:
                    write_durably(cursor, orjson.dumps(_mark(journal, what, stop)) + b"\n")
                start = stop
            if not follow or journal.store.evidence:
                return
            time.sleep(limits.EXPORT_POLL_SECONDS)


def _mark(journal: Journal, what: str, position: int) -> dict[str, object]:
    last = journal.read(lambda _: [it for _, it, _ in journal.log.stream(position - 1, position)])
    return {"export": what, "position": position, "after": sha256(orjson.dumps(last)).hexdigest()}


def _load(journal: Journal, what: str, cursor: Path) -> int:
    advice = "Name a new file, to start from the first record"
    try:
        saved = orjson.loads(read_text(cursor))
        position = int(saved["position"])
    except (LookupError, TypeError, ValueError):
        raise BadInput(f"{cursor} is not a cursor. {advice}.") from None
    size = journal.read(lambda _: journal.log.tree.size)
    if not 0 < position <= size or saved != _mark(journal, what, position):
        raise BadInput(
            f"The cursor {cursor} is of another export or store, or the store has lost records "
            f"since it was saved. {advice}."
        )
    return position
