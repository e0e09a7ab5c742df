"""Verifying the log in another OS process, where it takes no lock that an agent needs."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from libos.errors import LibosError, Tampered
from libos.kernel.kernel import Kernel


class Checker:
    def __init__(self, kernel: Kernel) -> None:
        self.status: dict[str, Any] = {}
        """The percentage `done`; at the end `time`, and `verified`, `tampered` or `failed`."""
        self._kernel = kernel
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Unless it is running."""
        kernel = self._kernel
        where = {"home": str(kernel.home), "database": kernel.place.url}
        where = {"evidence": str(kernel.evidence)} if kernel.evidence else where
        with self._lock:
            if "done" not in self.status:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    env=os.environ | {"LIBOS_CHECK": json.dumps(where)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    process_group=0,
                )
                self.status = {"done": 0}
                threading.Thread(target=self._follow, args=[self._child], daemon=True).start()

    def _follow(self, child: subprocess.Popen[bytes]) -> None:
        last = {"failed": "The check stopped before its end. The server's log may say why."}
        with child:
            for said in map(json.loads, child.stdout or ()):
                if "done" in said:
                    self.status = said
                else:
                    last = said
        self.status = last | {"time": time.time_ns() // 1_000_000}

    def stop(self) -> None:
        if self._child:
            self._child.terminate()
            self._child.wait()


def _check() -> None:
    def say(**said: Any) -> None:
        if "done" not in said:  # only the removal of a copy is left, which must not be cut short
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(json.dumps(said), flush=True)

    tell = lru_cache(1)(lambda part: say(done=part))  # only when it has changed
    os.nice(10)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a copy of evidence is removed
    try:
        with Kernel(**json.loads(os.environ["LIBOS_CHECK"])) as kernel:
            verified = kernel.verify(progress=lambda done, total: tell(100 * done // (total or 1)))
            say(verified=asdict(verified))
    except LibosError as error:
        say(**{"tampered" if isinstance(error, Tampered) else "failed": str(error)})


if __name__ == "__main__":
    _check()
