"""Errors as plain data, so that a replay raises what the live call raised."""

from typing import Any

from libos import errors

_FIELDS: dict[type[Exception], tuple[str, ...]] = {
    errors.BudgetExceeded: ("rules",),
    errors.InvalidCall: ("rules",),
    errors.Denied: ("rules",),
    errors.ToolError: ("kind",),
    errors.ModelError: ("retryable", "partial", "tokens"),
    errors.NetError: (),
    errors.ProcessError: (),
    errors.Conflict: ("paths",),
    errors.SandboxError: (),
    errors.Unrecordable: (),
    TimeoutError: (),
    ValueError: (),
}
_BY_NAME = {kind.__name__: kind for kind in _FIELDS}
MESSAGE_CHARS = 100_000


def printable(text: str) -> str:
    """Text that can be recorded, whatever bytes a message or file name came from."""
    return text.encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}".removesuffix(": ")[:MESSAGE_CHARS])


def among(error: BaseException | None, kind: Any) -> BaseException | None:
    """The error if it is of that kind, or else the first such one that a task group has wrapped."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, (among(each, kind) for each in error.exceptions)), None)
    return error if isinstance(error, kind) else None


def encode(error: Exception) -> tuple[str, list[Any]]:
    """The error's kind, and the arguments that make it again."""
    if isinstance(error, OSError) and error.errno:
        return "OSError", [error.errno, error.strerror, printable(str(error.filename))]
    for kind, fields in _FIELDS.items():
        if isinstance(error, kind):
            message = printable(str(error)[:MESSAGE_CHARS])
            return kind.__name__, [message, *(getattr(error, field) for field in fields)]
    return "LibosError", [summary(error)]


def decode(kind: str, arguments: list[Any]) -> Exception:
    return (OSError if kind == "OSError" else _BY_NAME.get(kind, errors.LibosError))(*arguments)
