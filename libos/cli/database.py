"""`agentctl database`: setting up a PostgreSQL store."""

from typing import Annotated

import typer

import libos
from libos.cli.commands import command, group
from libos.cli.output import emit

database = group("database", "Set up the PostgreSQL store that LIBOS_DATABASE_URL names.")


def _url() -> str:
    if not (url := libos.Kernel().place.url):
        raise libos.BadInput("Set LIBOS_DATABASE_URL to postgresql://USER@HOST/DATABASE.")
    return url


@command(database)
def migrate(
    role: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Let this role use it, but not change a leaf."),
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
