"""What to run, what it may see and use, and how it ended."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from libos import limits
from libos.errors import BadInput
from libos.mounts import Mount


class Filter(Protocol):
    def feed(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


@dataclass(frozen=True)
class Limits:
    seconds: float | None = limits.EXEC_SECONDS
    memory: int = limits.EXEC_MEMORY_BYTES
    processes: int = limits.EXEC_PROCESSES
    disk: int = limits.EXEC_DISK_BYTES
    output: int = limits.EXEC_OUTPUT_BYTES

    def __post_init__(self) -> None:
        amounts = (self.memory, self.processes, self.disk, self.output)
        if not all(0 < n < 2**62 for n in (*amounts, 1 if self.seconds is None else self.seconds)):
            raise BadInput(f"Each limit of a command must be positive and finite: {self}.")


@dataclass(frozen=True)
class Sandbox:
    """Bubblewrap, or with an `image` that is already on this machine, podman or Docker."""

    image: str | None = None
    runtime: str | None = None

    def __post_init__(self) -> None:
        if self.runtime and not self.image:
            raise BadInput(f"The runtime {self.runtime} is for OCI containers: name an image too.")


@dataclass(frozen=True, kw_only=True)
class Spec:
    argv: list[str]
    cwd: Path
    scratch: Path
    """An empty private folder, for the command's home and /tmp. The caller removes it, and
    must cope with any modes and depth."""
    mounts: list[Mount] = field(default_factory=list)
    aliases: dict[Path, Path] = field(default_factory=dict)
    """Other names of mounted folders, which become links to them."""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    expose: list[Path] = field(default_factory=list)
    """Host paths to show read-only."""
    masked: list[Path] = field(default_factory=list)
    """Host paths to hide, even inside an exposed folder or a toolchain."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Small read-only files, by absolute path."""
    listeners: dict[int, Callable[[socket.socket], None]] = field(default_factory=dict)
    """Who gets each connection to a port of the sandbox's loopback. It is closed on return."""
    limits: Limits = Limits()
    sandbox: Sandbox = Sandbox()
    stdin: bytes = b""
    inherit: bool = False
    """Relay this process's own streams, through a pty if they are a terminal."""
    scrub: Callable[[], Filter] | None = None

    def __post_init__(self) -> None:
        if not self.argv or not self.argv[0]:
            raise BadInput("The command is empty.")
        if self.argv[0].startswith("-"):  # the shell's `exec` would take it for an option
            raise BadInput(f"The program {self.argv[0]!r} starts with '-'. Give its path instead.")
        # A NUL would end one of bubblewrap's options and begin another.
        paths = [self.cwd, *self.expose, *self.files, *self.aliases]
        paths += [mount.at for mount in self.mounts]
        if "\0" in "".join([*self.argv, *self.env.values(), *map(str, paths)]):
            raise BadInput("A command, its paths and its environment can't hold a NUL character.")
        for name in self.env:
            if not (name.isascii() and name.isidentifier()):
                raise BadInput(f"{name!r} can't be the name of an environment variable.")
        if not all(0 < port < 65536 for port in self.listeners):
            raise BadInput("A port is a number from 1 to 65535.")


class Ended(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes
    limit: str | None
    """What ended it, if not itself: time, memory, processes, disk, output or stopped."""
    error: str | None
    peak: dict[str, int]
    """Those of ms, cpu_ms, memory, processes and disk that were measured."""
    backend: str
