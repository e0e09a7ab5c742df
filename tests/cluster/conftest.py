"""One `agentctl cluster local` for all tests, in a network that has only its own loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import libos
from tests.postgres import Server

LEASE = 2


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


def in_sessions(*leaders):
    """The OS processes of those sessions, but for zombies."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
            found += [int(stat.parent.name)] * (int(session) in leaders and state != "Z")
    return found


class Cluster:
    def __init__(self, said, log):
        self.variables, self.leaders, self.log = said["variables"], said["nodes"], log
        self.url = self.variables["LIBOS_DATABASE_URL"]
        self.folder = Path(self.variables["LIBOS_HOME"]).parent
        self.postgres = Server()
        self.postgres.folder.rmdir()
        self.postgres.folder = Path(self.url.partition("host=")[2].partition("&")[0])

    def kernel(self, home="home"):
        return libos.Kernel(home=self.folder / home, database=self.url)

    def agentctl(self, *words, status=0):
        command, env = [sys.executable, "-m", "libos.cli", *words], os.environ | self.variables
        ran = subprocess.run(command, env=env, capture_output=True, text=True)
        assert ran.returncode == status, ran.stderr
        return ran.stdout + ran.stderr

    def signal(self, node, number):
        for pid in in_sessions(self.leaders[node]):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def nodes(self, kernel):
        from libos.cluster.nodes import listed

        return {node.name: node for node in listed(kernel._journal().store)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    Server().folder.rmdir()  # which skips without PostgreSQL
    log = tmp_path_factory.mktemp("cluster") / "log"
    env = {name: value for name, value in os.environ.items() if not name.startswith("LIBOS_")}
    command = ["bwrap", "--unshare-net", "--dev-bind", "/", "/", "sh", "-c", 'echo $$; exec "$@"']
    command += ["sh", sys.executable, "-m", "libos.cli", "cluster", "local", "--port=0", "--json"]
    with open(log, "w") as out:
        run = subprocess.Popen(
            command, env=env | {"LIBOS_LEASE": f"{LEASE}s"}, stdout=out, stderr=subprocess.STDOUT
        )

    def said():
        assert run.poll() is None, log.read_text()
        return log.read_text()

    pid = int(until(said).split()[0])
    try:
        until(lambda: said().count("It serves.") == 2, 180)
        it = Cluster(json.loads(next(line for line in said().split("\n") if line[0] == "{")), log)
        it.pid = pid
        yield it
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, 15)
        status = run.wait(120)
    assert status == 0 and "Traceback" not in log.read_text(), log.read_text()[-3000:]
    assert not it.folder.exists() and not it.postgres.folder.exists()
    until(lambda: not in_sessions(*it.leaders.values()), 20)
