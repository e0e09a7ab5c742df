"""A turn or a recording follows the work that it hands to a thread, as it follows a task.

Otherwise a tool or a model call that ran in a `ThreadPoolExecutor` would be outside the gate.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, thread
from contextvars import Context, ContextVar, copy_context
from functools import partial, wraps
from typing import Any

from libos.adapters.once import once
from libos.kernel.call import current

_followed: list[ContextVar[Any]] = []


def followed(name: str) -> ContextVar[Any]:
    """A variable that threads inherit. While none is set, they are started as they were."""
    _install()
    _followed.append(variable := ContextVar(name, default=None))
    return variable


def _carrying(work: Callable[..., Any]) -> Callable[..., Any]:
    """With what is followed here, and the call that this is inside."""
    if not any(map(ContextVar.get, _followed)):
        return work
    values = [(variable, variable.get()) for variable in (*_followed, current)]

    def inside(*args: Any, **more: Any) -> Any:
        for variable, value in values:
            variable.set(value)
        return work(*args, **more)

    return lambda *args, **more: copy_context().run(inside, *args, **more)


def _has_context(work: Any) -> bool:
    """As has nearly all that the frameworks submit themselves, a dozen times for each call."""
    return type(getattr(work.func if type(work) is partial else work, "__self__", None)) is Context


@once
def _install() -> None:
    submit: Any = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @wraps(submit)
    def submit_inside(pool: Any, work: Any, /, *args: Any, **more: Any) -> Any:
        return submit(pool, work if _has_context(work) else _carrying(work), *args, **more)

    @wraps(start)
    def start_inside(new: Any) -> None:
        """A daemon or a pool's worker goes on to serve others, so it belongs to no turn."""
        serves = new.daemon or getattr(new, "_target", None) is thread._worker
        if not serves and any(map(ContextVar.get, _followed)):
            new.run = _carrying(new.run)
        start(new)

    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign]
    threading.Thread.start = start_inside  # type: ignore[method-assign, assignment]
