"""Clean up after this process, however it dies.

The janitor is one idle shell in a session of its own. Its input is a pipe from this process, over
which it is told what to do on exit, and it exits when the kernel closes that pipe.
"""

import os
import shlex
import subprocess
import threading
from contextlib import ExitStack

_lock = threading.Lock()
_chores: list[str] = []
_shell: subprocess.Popen[bytes] | None = None


def cover(stack: ExitStack, chore: str) -> None:
    """Have the shell command `chore` run if this process ends before `stack` closes."""
    add(chore)
    stack.callback(_remove, chore)


def add(chore: str) -> None:
    """Have `chore` run when this process ends. The latest runs first."""
    with _lock:
        _chores.insert(0, chore)
        _tell()


def _remove(chore: str) -> None:
    with _lock:
        _chores.remove(chore)
        _tell()


def _tell() -> None:
    global _shell
    if _shell is None or _shell.poll() is not None:
        _shell = subprocess.Popen(
            ["/bin/sh", "-s", "libos-janitor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    if _shell.stdin:
        _shell.stdin.write(os.fsencode(f"trap {shlex.quote('; '.join(_chores))} EXIT\n"))
        _shell.stdin.flush()


def _forget() -> None:
    """A forked child must not keep the pipe open after its parent has died."""
    global _lock, _shell
    if _shell and _shell.stdin:
        _shell.stdin.close()
    _lock, _shell = threading.Lock(), None
    _chores.clear()


os.register_at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release())
os.register_at_fork(after_in_child=_forget)
