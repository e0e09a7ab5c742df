"""The "libos" logger: all of it with --verbose; otherwise its news, and where a program failed."""

import functools
import logging
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import libos
from libos.cli.output import tell

Say = Callable[[str, str | None, str], None]  # a line, the pid that it is about, and a style


def _listen(handler: logging.Handler, level: int = logging.DEBUG) -> None:
    logger = logging.getLogger("libos")
    logger.setLevel(min(level, logger.level or level))
    logger.propagate = False  # an agent's own logging setup did not ask for these
    logger.addHandler(handler)


class _Verbose(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(self.format(record))


@functools.cache
def be_verbose() -> None:
    from structlog import dev, processors, stdlib

    handler = _Verbose()
    handler.formatter = stdlib.ProcessorFormatter(
        foreign_pre_chain=[
            stdlib.add_log_level,
            stdlib.ExtraAdder(),
            processors.TimeStamper("iso"),
        ],
        # The default traceback shows local variables, and those can hold secrets.
        processor=dev.ConsoleRenderer(colors=False, exception_formatter=dev.plain_traceback),
    )
    _listen(handler)


class _Events(logging.Handler):
    def __init__(self, say: Say, routine: bool) -> None:
        super().__init__(logging.INFO)
        self._say, self._routine = say, routine

    def emit(self, record: logging.LogRecord) -> None:
        if self._routine or not getattr(record, "routine", False):
            style = "yellow" if record.levelno > logging.INFO else "dim"
            self._say(record.getMessage(), getattr(record, "pid", None), style)


@contextmanager
def listening(say: Say, routine: bool) -> Iterator[None]:
    """To warnings, and to what starts and ends. With `routine`, to evictions and wakings too."""
    _listen(handler := _Events(say, routine), logging.INFO)
    try:
        yield
    finally:
        logging.getLogger("libos").removeHandler(handler)


def mute_interrupts() -> None:
    """A second Ctrl-C lands inside a program that blocks, and asyncio would print it in full."""
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and record.exc_info[0] is KeyboardInterrupt)
    )


class Culprits(logging.Handler):
    """The lines of its author's own code at which a program failed. The log has only the error."""

    def __init__(self, pid: str) -> None:
        super().__init__()
        self._pid = pid
        self.lines: list[str] = []
        _listen(self)

    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info or not record.exc_info[1] or vars(record).get("pid") != self._pid:
            return
        paths = sysconfig.get_paths()
        foreign = (*libos.__path__, paths["stdlib"], paths["purelib"], paths["platlib"])
        error: traceback.TracebackException | None
        error, self.lines = traceback.TracebackException.from_exception(record.exc_info[1]), []
        while error:
            own = [
                f"  at {frame.filename}:{frame.lineno}: {frame.line}"
                for frame in error.stack
                if frame.line and not any(map(Path(frame.filename).is_relative_to, foreign))
            ]
            self.lines += own[-3:]
            error = error.exceptions[0] if error.exceptions else error.__cause__
