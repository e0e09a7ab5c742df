"""PostgreSQL and two Ray nodes on this machine, to try a cluster. As a script, it is one node."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libos import limits
from libos.cluster.database import LocalServer
from libos.cluster.driver import ONE_MACHINE, check_installed
from libos.errors import LibosError
from libos.kernel.kernel import Kernel

NAMES = ("first", "second")
_HOST = "127.0.0.1"
_SETTINGS = ONE_MACHINE | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
}


@dataclass(frozen=True)
class Local:
    address: str
    variables: dict[str, str]
    nodes: dict[str, int]
    """The OS process that leads each node's session."""


@contextmanager
def cluster() -> Iterator[Local]:
    """It becomes this OS process's store. All of it is deleted afterwards."""
    check_installed()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="libos-")))
        url = stack.enter_context(LocalServer()).url("trial")
        variables = {"LIBOS_DATABASE_URL": url, "LIBOS_HOME": str(folder / "home")}
        os.environ.update(variables | _SETTINGS, RAY_AUTH_TOKEN=os.urandom(32).hex())
        os.environ["RAY_TMPDIR"] = str(folder)
        with Kernel() as kernel:
            kernel._journal()  # which makes the store and its key
        with socket.create_server((_HOST, 0)) as spare:
            port = spare.getsockname()[1]
        pids = {name: stack.enter_context(_node(folder, name, port)) for name in NAMES}
        yield Local(f"{_HOST}:{port}", variables, pids)


@contextmanager
def _node(folder: Path, name: str, port: int) -> Iterator[int]:
    """With a home of its own, as on another machine. It stops when its stdin is closed."""
    env = {**os.environ, "LIBOS_HOME": str(shutil.copytree(folder / "home", folder / name))}
    command, pipe = [sys.executable, "-P", "-m", __name__, name, str(port)], subprocess.PIPE
    with (
        open(log := folder / f"{name}.log", "wb") as errors,
        subprocess.Popen(
            command, env=env, stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True
        ) as node,
    ):
        if b"started\n" not in (node.stdout or ()):
            raise LibosError(f"Ray did not start: {log.read_text()[-2000:]}")
        yield node.pid


def _be_node(name: str, port: str) -> None:
    """`ray start` has no way to leave out its API server. With the dashboard and usage statistics
    off, that still probes the clouds' metadata addresses and reports that statistics are off."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = name == NAMES[0]
    where: Any = {"gcs_server_port": int(port)} if is_head else {"gcs_address": f"{_HOST}:{port}"}
    settings = RayParams(
        node_ip_address=_HOST,
        node_name=name,
        num_cpus=1,
        num_gpus=0,
        resources={name: 2, "TPU": 0},  # a TPU that it found would be looked up in the cloud
        object_store_memory=80 * limits.MIB,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        **where,
    )
    quiet = type("Node", (Node,), {"start_api_server": lambda *_, **__: None})
    node = quiet(settings, head=is_head)
    print("started", flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # for the agents that Ray leaves behind


if __name__ == "__main__":
    _be_node(*sys.argv[1:])
