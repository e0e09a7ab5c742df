"""The command's private home and /tmp, which lie on disk in the caller's scratch folder."""

import contextlib
import os
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

DEEPEST_CHARS = 1000  # past this, Python's own tools may run out of stack or of path


@contextlib.contextmanager
def folders(scratch: Path) -> Iterator[list[str]]:
    """Make them, and afterwards leave them so that their owner can remove them."""
    made = [f"{scratch}/home", f"{scratch}/tmp"]
    for folder in made:
        os.mkdir(folder)
    try:
        yield made
    finally:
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
    except OSError:
        return False
    return True
