"""`agentctl database`: setting up a PostgreSQL store."""

from typing import Annotated

import libos
from libos.cli.bar import bar
from libos.cli.commands import command, group
from libos.cli.output import emit
from libos.cli.parameters import option

database = group("database", "Set up the PostgreSQL store that LIBOS_DATABASE_URL names.")


def _url() -> str:
    if not (url := libos.Kernel().place.url):
        raise libos.BadInput("Set LIBOS_DATABASE_URL to postgresql://USER@HOST/DATABASE.")
    return url


@command(database)
def migrate(
    role: Annotated[
        str | None,
        option("NAME", "Let this role use it, but not change a leaf."),
    ] = None,
) -> None:
    """Create the store's tables, or bring them up to date. Run it as their owner."""
    from libos.audit import migrations
    from libos.audit.server import Server, psycopg

    server = Server(_url())
    try:
        with server.connect() as db:
            was, now = migrations.migrate(server, db, role)
    except psycopg.Error as error:
        raise libos.StoreError(server.explain(error)) from None
    if now > len(migrations.MIGRATIONS):
        raise libos.StoreError(f"The store at {server} has format {now}. Upgrade libos.")
    emit({"was": was, "now": now}, f"The store at {server} has format {now}.")


@command(database)
def move() -> None:
    """Move the SQLite store in LIBOS_HOME there, with its name, key and proofs."""
    from libos.audit.store import DATABASE
    from libos.kernel import moving

    _url()
    with bar("Verifying") as progress:
        verified = moving.move(place := libos.Kernel().place, progress)
    old = place.home / DATABASE
    emit(
        {"records": verified.records, "key": verified.key, "old": str(old)},
        f"The store is now at {place}: {verified.records} records, verified under the key "
        f"{verified.key}\nSet LIBOS_DATABASE_URL wherever libos runs, and install any hook again."
        f"\n{old} can't be written any more, but still holds all the data, and no erasure "
        "reaches it. Delete it once you have a backup.",
    )
