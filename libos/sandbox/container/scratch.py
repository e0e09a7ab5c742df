"""The command's private home and /tmp, which lie on disk in the caller's scratch folder."""

import os
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

DEEPEST_CHARS = 1000  # past this, Python's own tools may run out of stack or of path


def folders(scratch: Path, stack: ExitStack) -> list[str]:
    """Make them. Once `stack` has closed, their owner can remove them."""
    made = [f"{scratch}/home", f"{scratch}/tmp"]
    for folder in made:
        os.mkdir(folder)
    stack.callback(_leave_removable, made)
    return made


def _leave_removable(made: list[str]) -> None:
    if not all(map(_removable, made)):
        subprocess.run(["chmod", "-R", "u+rwX", *made], capture_output=True)
        subprocess.run(["rm", "-rf", *made], capture_output=True)


def _removable(top: str) -> bool:
    pending = [top]
    try:
        while pending:
            folder = pending.pop()
            if len(folder) > DEEPEST_CHARS or ~os.lstat(folder).st_mode & stat.S_IRWXU:
                return False
            with os.scandir(folder) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        return isinstance(error, FileNotFoundError) and not os.path.exists(top)
    return True
