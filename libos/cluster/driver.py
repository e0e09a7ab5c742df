"""`serve --ray`: keeps one kernel on each node that Ray has, and relays what they log.

The kernels outlive a crash of this program, and the next one adopts them.
"""

import logging
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from libos import limits
from libos.audit.server import Server
from libos.cluster.actor import NodeKernel
from libos.errors import BadInput
from libos.kernel.kernel import Kernel

log = logging.getLogger("libos")
ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Whatever its name, this is what keeps Ray on loopback and from probing for its own address."""


def check_installed() -> None:
    if not find_spec("ray"):
        raise BadInput("A cluster needs Ray: pip install 'libos[ray]'.")


def _connect(address: str, namespace: str) -> Any:
    """Only to a cluster that is there: for some addresses Ray would start one of its own."""
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)):
        raise BadInput(f"--ray takes the HOST:PORT of Ray's head node, not {address!r}.")
    check_installed()
    try:
        socket.create_connection((parts[1], int(parts[2])), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise BadInput(f"Ray doesn't answer at {address}: {error}. Start it first.") from None
    os.environ.update(ONE_MACHINE if parts[1] in ("localhost", "127.0.0.1", "::1") else {})
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
    import ray

    try:
        ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
    except (ray.exceptions.RayError, ConnectionError, RuntimeError, ValueError) as error:
        raise BadInput(f"Ray at {address} can't be joined: {error}") from None
    return ray


def serve(kernel: Kernel, address: str, stopped: Callable[[], bool]) -> None:
    if not kernel.place.url:
        raise BadInput("Nodes share a PostgreSQL store. Set LIBOS_DATABASE_URL here and on each.")
    store = kernel._journal().store.home.name
    tenant = Server(kernel.place.url).schema.partition("_")[2]
    ray = _connect(address.strip(), f"libos-{store}")
    log.info("Serving the store at %s, on the nodes of %s.", kernel.place, address)
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    kind = ray.remote(num_cpus=0)(NodeKernel)
    kernels: dict[str, tuple[str, Any, Any]] = {}  # by node: its name, its actor, and its news
    lost: dict[str, float] = {}  # when a node next gets a new kernel

    def start(id: str, name: str, resources: dict[str, float]) -> tuple[str, Any, Any]:
        here = NodeAffinitySchedulingStrategy(id, soft=False)
        lasting = {"name": id, "lifetime": "detached", "get_if_exists": True}
        actor = kind.options(scheduling_strategy=here, **lasting).remote(
            name, resources, tenant, store
        )
        return name, actor, actor.news.remote()

    try:
        while not stopped():
            for node in ray.nodes():
                id = node["NodeID"]
                if node["Alive"] and id not in kernels and lost.get(id, 0) < time.monotonic():
                    kernels[id] = start(id, node["NodeName"], node["Resources"])
            time.sleep(limits.NODE_BEAT_SECONDS)
            for id, (name, actor, news) in [*kernels.items()]:
                try:
                    for level, message, pid in ray.get(news, timeout=0):
                        log.log(level, "%s: %s", name, message, extra={"pid": pid})
                    kernels[id] = name, actor, actor.news.remote()
                except ray.exceptions.GetTimeoutError:
                    pass
                except ray.exceptions.ActorUnavailableError:  # it may be running all the same
                    kernels[id] = name, actor, actor.news.remote()
                except ray.exceptions.RayError as error:
                    why = str(error).strip().rpartition("\n")[2]
                    log.warning("%s: Its kernel is lost. %s", name, why)
                    ray.kill(actor)
                    del kernels[id]
                    lost[id] = time.monotonic() + limits.NODE_RETRY_SECONDS
        for actor, stopping in [(it, it.stop.remote()) for _, it, _ in kernels.values()]:
            with suppress(ray.exceptions.RayError):  # a frozen one stops when it thaws
                if ray.get(stopping, timeout=3 * limits.LATE_OUTCOME_SECONDS):
                    ray.kill(actor)
    finally:
        ray.shutdown()
