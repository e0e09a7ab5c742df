"""A PostgreSQL server in a temporary folder, which only a socket in that folder reaches."""

import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from libos.errors import BadInput, StoreError


class LocalServer:
    def __init__(self, fsync: bool = True, folder: Path | None = None) -> None:
        found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))]
        if not any(found):
            raise BadInput("PostgreSQL is not installed. Install it, or put its initdb on PATH.")
        self._programs = Path(next(filter(None, found))).resolve().parent
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder = Path(tempfile.mkdtemp(prefix="libos-pg-", dir=folder))
        self._options = f"-k {self.folder} -h '' -N 200 -c fsync={'on' if fsync else 'off'}"

    def _run(self, program: str, *words: str | Path) -> None:
        command = [self._programs / program, "-D", self.folder / "data", *words]
        ran = subprocess.run(command, user=self._user, cwd="/", capture_output=True, text=True)
        if ran.returncode:
            raise StoreError(f"PostgreSQL's {program} failed in {self.folder}: {ran.stderr}")

    def url(self, store: str = "test", user: str = "postgres") -> str:
        return f"postgresql://{user}@/postgres?host={self.folder}&store={store}"

    def start(self) -> None:
        self._run("pg_ctl", "start", "-l", self.folder / "log", "-o", self._options)

    def stop(self, mode: str = "immediate") -> None:
        self._run("pg_ctl", "stop", "-m", mode)

    def __enter__(self) -> Self:
        try:
            if self._user:
                shutil.chown(self.folder, self._user)
            self._run("initdb", "--no-sync", "-A", "trust", "-U", "postgres", "-E", "UTF8")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)
