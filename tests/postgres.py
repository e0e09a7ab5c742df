"""A real PostgreSQL server in a temporary folder, which only a socket in that folder reaches."""

import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path


class Server:
    def __init__(self, fsync=True, folder=None):
        found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))]
        if not any(found):
            import pytest

            lack = "PostgreSQL is not installed: run .ci/packages"
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(lack)
        self._programs = Path(next(filter(None, found))).resolve().parent
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder = Path(tempfile.mkdtemp(prefix="libos-pg-", dir=folder))
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8")
        self._options = f"-k {self.folder} -h '' -N 200 -c fsync={'on' if fsync else 'off'}"

    def _run(self, program, *words):
        command = [self._programs / program, "-D", self.folder / "data", *words]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def url(self, store="test", user="postgres"):
        return f"postgresql://{user}@/postgres?host={self.folder}&store={store}"

    def start(self):
        self._run("pg_ctl", "start", "-l", self.folder / "log", "-o", self._options)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-m", mode)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)
