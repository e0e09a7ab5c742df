"""`agentctl cluster`: the nodes that `serve --ray` runs kernels on."""

from typing import TYPE_CHECKING, Annotated

import libos
from libos.cli.commands import command, group
from libos.cli.output import emit, table, tell
from libos.cli.parameters import argument, flag, option

if TYPE_CHECKING:
    from libos.audit.store import Store

cluster = group("cluster", "List and drain the nodes of `serve --ray`, or try a cluster here.")
Name = Annotated[str, argument("NODE", "As `cluster nodes` names it.")]


def _store(kernel: "libos.Kernel") -> "Store":
    if not kernel.place.url:
        raise libos.BadInput("Set LIBOS_DATABASE_URL to the cluster's PostgreSQL store.")
    return kernel._existing().store


@command(cluster)
def local(
    port: Annotated[int | None, option("N", "The API's, as for `serve`.", min=0, max=65535)] = None,
) -> None:
    """Start PostgreSQL and two Ray nodes on this machine, and serve them until Ctrl-C."""
    import shlex
    import signal

    from libos.cli.serving import serve
    from libos.cluster import local

    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.default_int_handler)
    with local.cluster() as it:
        tell("This store is deleted when you stop it. To use it from another shell:")
        emit(it, "\n".join(f"export {k}={shlex.quote(v)}" for k, v in it.variables.items()))
        serve(port=port, ray=it.address)


@command(cluster)
def nodes() -> None:
    """List the nodes whose kernels are alive."""
    with libos.Kernel() as kernel:
        store = _store(kernel)
        from libos.cluster.nodes import listed

        found = listed(store)
    rows = [("NODE", "STATE", "PROCESSES", "RESOURCES")]
    for node in found:
        has = (f"{k}={v:.12g}" for k, v in sorted(node.resources.items()) if ":" not in k)
        rows.append((node.name, node.state, str(node.processes), " ".join(has)))
    emit({"nodes": found}, table(rows) if found else "No node is alive. See `serve --ray`.")


@command(cluster)
def drain(node: Name, undo: Annotated[bool, flag("Let it serve again.")] = False) -> None:
    """Move a node's processes to the others, once its external calls have ended."""
    with libos.Kernel() as kernel:
        store = _store(kernel)
        from libos.cluster import nodes

        nodes.drain(store, node, not undo)
    emit({"node": node, "drained": not undo}, f"{node} {'serves again' if undo else 'is drained'}.")
