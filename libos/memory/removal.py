"""Removes a folder that a command has had the run of. No link is followed."""

import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

from libos.memory.paths import FOLDER_FLAGS


def remove(folder: Path | str, outer: int | None = None) -> None:
    """Whatever its modes and depth: each subfolder moves to the top, and is emptied there."""
    with suppress(OSError), ExitStack() as held:  # what stays is left to the next sweep
        top = os.open(folder, FOLDER_FLAGS, dir_fd=outer)
        held.callback(os.close, top)
        waiting = _empty(top, top)
        while waiting:
            handle = os.open(name := waiting.pop(), FOLDER_FLAGS, dir_fd=top)
            try:
                waiting += _empty(handle, top)
            finally:
                os.close(handle)
            os.rmdir(name, dir_fd=top)
        os.rmdir(folder, dir_fd=outer)


def _empty(handle: int, top: int) -> list[str]:
    """Returns the names in `top` of the subfolders that have something in them."""
    full = []
    for child in list(os.scandir(handle)):
        name = child.name
        if not child.is_dir(follow_symlinks=False):
            os.unlink(name, dir_fd=handle)
            continue
        try:
            os.rmdir(name, dir_fd=handle)
        except OSError:
            os.chmod(name, 0o700, dir_fd=handle)
            if handle != top:
                os.rename(name, name := secrets.token_hex(8), src_dir_fd=handle, dst_dir_fd=top)
            full.append(name)
    return full
