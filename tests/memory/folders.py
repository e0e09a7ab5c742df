"""The user's side of a workspace: their shell, what their folder holds, and their kill -9."""

import itertools
import os
import stat
import subprocess
import sys
from pathlib import Path

GIT = {f"GIT_{who}_{what}": "a@b" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def shell(script, folder="."):
    command, env = ["sh", "-ec", f"umask 022; {script}"], {**GIT, "PATH": "/usr/bin:/bin"}
    return os.fsdecode(subprocess.check_output(command, cwd=folder, env=env))


def state(folder="."):
    """Every real path, with its mode and its content or target."""
    found = {}
    for above, folders, files in os.walk(folder):
        for path in (Path(above, name) for name in folders + files):
            mode = path.lstat().st_mode
            data = os.readlink(path) if stat.S_ISLNK(mode) else None
            data = path.read_bytes() if stat.S_ISREG(mode) else data
            found[str(path.relative_to(folder))] = (stat.filemode(mode), data)
    return found


def killed(function, fatal=None, meanwhile=bool):
    """Runs it in a child that is killed before its `fatal`th change to any folder."""
    if not (child := os.fork()):
        calls = itertools.count()

        def hook(event, args):
            changes = ("os.mkdir", "os.chmod", "os.remove", "os.rmdir", "os.rename", "os.link")
            if event in changes and next(calls) == fatal:
                os.kill(os.getpid(), 9)

        sys.addaudithook(hook)
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    meanwhile(child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -9)
    return bool(status)
