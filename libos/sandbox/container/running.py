"""What either back end hands over once the command has started."""

import resource
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from libos.sandbox.container.cgroups import Group

KILLED = 137


class Running(NamedTuple):
    backend: str
    process: subprocess.Popen[bytes]
    """The back end's own program, which carries the command's streams."""
    init: int | None
    """The host's id for the sandbox's first process, if it runs on this kernel."""
    overhead: int
    """How many processes in the sandbox are the back end's own."""
    group: Group | None
    ended: int
    """A descriptor that can be read once the command has ended."""
    kill: Callable[[], None]
    finish: Callable[[bytes], int]
    """Given what was printed, end what is left and return the exit code, or raise SandboxError."""


def within_rlimit(kind: int, wanted: int) -> int:
    """A sandbox can't be given more than this process's own hard limit."""
    hard = resource.getrlimit(kind)[1]
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
