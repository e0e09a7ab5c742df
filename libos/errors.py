"""Every error that libos raises on purpose. Each message says what to do next."""

from collections.abc import Iterable
from typing import Any


class LibosError(Exception):
    """Catch this to catch them all."""

    step: int | None = None
    """The step whose outcome this error is, if it came through the gate."""


class BadInput(LibosError, ValueError):
    """A file, id or argument from the operator is wrong. Nothing was changed."""


class Unrecordable(BadInput):
    """A value would not come back from the log as it went in."""


class Erased(BadInput):
    """What this needs was erased."""


class Denied(LibosError):
    """The gate refused an action. `rules` is empty when a grant or a permit rule is missing."""

    result: Any = None
    """If what was refused is the changes of a command, how that command ended."""

    def __init__(self, reason: str, rules: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.reason = reason
        self.rules = list(rules)


class BudgetExceeded(Denied):
    """The process has spent its budget."""


class InvalidCall(Denied):
    """The arguments don't fit the tool or primitive, so there was no action to judge."""


class Deferred(LibosError):
    """The call waits for a person. Make the same call again once request `id` is answered."""

    def __init__(self, reason: str, id: str = "") -> None:
        super().__init__(reason)
        self.id = id


class ToolError(LibosError):
    """A host tool raised. `kind` is the name of the exception's class."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class ModelError(LibosError):
    """A model call failed. `partial` is the text that arrived first, `tokens` what it cost."""

    def __init__(
        self, message: str, retryable: bool = False, partial: str = "", tokens: int = 0
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.partial = partial
        self.tokens = tokens


class ProcessError(LibosError):
    """A child failed or was killed, or another process can't take a message or an order."""


class NetError(LibosError):
    """A request got no answer, and either was not sent or is safe to send again."""


class SandboxError(LibosError):
    """The sandbox can't be built or started, so the code did not run."""


class Conflict(LibosError):
    """`apply` would overwrite files that the user has changed since. Nothing was written."""

    def __init__(self, message: str, paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.paths = list(paths)


class StoreError(LibosError):
    """The store can't be read or written, so nothing runs."""


class Tampered(StoreError):
    """The log is not what its key signed."""


class Diverged(LibosError):
    """A resumed or replayed program did not make the calls that it made before."""


class Stopped(LibosError):
    """The gate is closed to this process: it ended, was killed or has another owner."""
