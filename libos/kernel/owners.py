"""Who is alive. An owner holds a lock on a file, which the system frees however it dies."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from libos.errors import StoreError

SERVING = "serving"


class Owners:
    def __init__(self, home: Path) -> None:
        self._folder = home / "owners"
        self._file: int | None = None
        self.mine: str | None = None

    def enrol(self) -> str:
        if self.mine is None:
            token = os.urandom(8).hex()
            try:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                self._file = os.open(self._folder / token, os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise StoreError(f"The store can't be written: {error}.") from error
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.mine = token
        return self.mine

    def holds(self) -> bool:
        """Whether nobody can have taken this owner for dead."""
        return True

    def news(self) -> object:
        """Differs from the last answer if another writer may have announced something."""
        return object()

    def alive(self, token: str | None) -> bool:
        if not token or not re.fullmatch("[0-9a-f]{16}", token):
            return False
        return _is_locked(self._folder / token, fcntl.LOCK_SH)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Any number of servers can hold this at once."""
        with open(self._folder.parent / SERVING, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def is_served(self) -> bool:
        return _is_locked(self._folder.parent / SERVING, fcntl.LOCK_EX)

    def unplaced(self, pid: str) -> dict[str, str]:
        """What each node of a cluster lacks for a process, if no server can run it."""
        return {}

    def bury(self, token: str) -> None:
        (self._folder / token).unlink(missing_ok=True)

    def leave(self) -> None:
        if self.mine:
            self.bury(self.mine)
        self.disown()

    def disown(self) -> None:
        """After fork() this leaves the lock with the parent alone."""
        if self._file is not None:
            os.close(self._file)
        self._file = self.mine = None


def _is_locked(path: Path, probe: int) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, probe | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
