"""A turn follows the work that it hands to a thread, as it follows a task.

Otherwise an agent or a tool that ran in a `ThreadPoolExecutor` would be outside the gate.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, thread
from contextvars import Context
from functools import partial, wraps
from typing import Any

from libos.adapters.once import once
from libos.adapters.turns import Turn, active
from libos.kernel.call import Call, current


def _inside(
    turn: Turn, call: Call | None, work: Callable[..., Any], /, *args: Any, **more: Any
) -> Any:
    outer = current.set(call)
    try:
        with turn.running():
            return work(*args, **more)
    finally:
        current.reset(outer)


def _has_context(work: Any) -> bool:
    """As has nearly all that the frameworks submit themselves, a dozen times for each call."""
    return type(getattr(work.func if type(work) is partial else work, "__self__", None)) is Context


@once
def install() -> None:
    submit: Any = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @wraps(submit)
    def submit_inside(pool: Any, work: Any, /, *args: Any, **more: Any) -> Any:
        if (turn := active()) and not _has_context(work):
            return submit(pool, _inside, turn, current.get(), work, *args, **more)
        return submit(pool, work, *args, **more)

    @wraps(start)
    def start_inside(new: Any) -> None:
        """A daemon or a pool's worker goes on to serve others, so it belongs to no turn."""
        if (turn := active()) and not new.daemon and new._target is not thread._worker:
            new.run = partial(_inside, turn, current.get(), new.run)
        start(new)

    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign]
    threading.Thread.start = start_inside  # type: ignore[method-assign, assignment]
