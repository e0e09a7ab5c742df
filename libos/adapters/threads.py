"""A turn or a recording follows the work that it hands to a thread, as it follows a task.

Otherwise a tool or a model call that ran in a `ThreadPoolExecutor` would be outside the gate.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, thread
from contextvars import Context, ContextVar, copy_context
from enum import IntEnum
from functools import partial, wraps
from typing import Any

from libos.adapters.once import once
from libos.kernel.call import current

Values = dict[ContextVar[Any], Any]
_to_pools: list[ContextVar[Any]] = []
_to_threads: list[ContextVar[Any]] = []
started_with: ContextVar[Values] = ContextVar("libos.started_with")
"""What this thread has inherited."""


class _Daemon(IntEnum):
    BY_DEFAULT = 1  # as is any thread that a tool or a web server's worker starts


def followed(name: str, to_threads: bool = True) -> ContextVar[Any]:
    """A variable that a pool's work inherits. While none is set, work is started as it was."""
    _install()
    _to_pools.append(variable := ContextVar(name, default=None))
    if to_threads:
        _to_threads.append(variable)
    return variable


def _values(variables: list[ContextVar[Any]]) -> Values:
    """If any is set, also the call that this is inside."""
    if not any(map(ContextVar.get, variables)):
        return {}
    return {variable: variable.get() for variable in (*variables, current)}


def _carrying(work: Callable[..., Any], values: Values) -> Callable[..., Any]:
    def inside(*args: Any, **more: Any) -> Any:
        for variable, value in values.items():
            variable.set(value)
        return work(*args, **more)

    return lambda *args, **more: copy_context().run(inside, *args, **more)


def _has_context(work: Any) -> bool:
    """As has nearly all that the frameworks submit themselves, a dozen times for each call."""
    return type(getattr(work.func if type(work) is partial else work, "__self__", None)) is Context


@once
def _install() -> None:
    submit: Any = ThreadPoolExecutor.submit
    make, start = threading.Thread.__init__, threading.Thread.start

    @wraps(submit)
    def submit_inside(pool: Any, work: Any, /, *args: Any, **more: Any) -> Any:
        if not _has_context(work) and (values := _values(_to_pools)):
            work = _carrying(work, values)
        return submit(pool, work, *args, **more)

    @wraps(make)
    def make_inside(new: Any, /, *args: Any, **more: Any) -> None:
        make(new, *args, **more)
        if new._daemonic and more.get("daemon") is None and _values(_to_threads):
            new._daemonic = _Daemon.BY_DEFAULT

    @wraps(start)
    def start_inside(new: Any) -> None:
        """A pool's worker, or one that was made a daemon, serves others and belongs to no turn."""
        chosen = new.daemon and new.daemon is not _Daemon.BY_DEFAULT
        serves = chosen or getattr(new, "_target", None) is thread._worker
        if not serves and (values := _values(_to_threads)):
            new.run = _carrying(new.run, {**values, started_with: values})
        start(new)

    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign]
    threading.Thread.__init__ = make_inside  # type: ignore[method-assign, assignment]
    threading.Thread.start = start_inside  # type: ignore[method-assign, assignment]
