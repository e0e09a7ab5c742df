"""The "libos" logger: all of it with --verbose, and otherwise just where a program failed."""

import functools
import logging
import sysconfig
import traceback
from pathlib import Path

import libos
from libos.cli.output import tell


def _listen(handler: logging.Handler) -> None:
    logger = logging.getLogger("libos")
    logger.setLevel(logging.DEBUG)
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


def mute_interrupts() -> None:
    """A second Ctrl-C lands inside a program that blocks, and asyncio would print it in full."""
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and record.exc_info[0] is KeyboardInterrupt)
    )


class Culprits(logging.Handler):
    """The lines of its author's own code at which a program failed. The log has only the error."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        _listen(self)

    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info or not record.exc_info[1]:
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
