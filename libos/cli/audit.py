"""`agentctl audit`: the log's key and head, and checking the log against them."""

from typing import Annotated

import typer

import libos
from libos.cli.commands import command, group
from libos.cli.output import emit, verbatim
from libos.cli.rendering import fields

audit = group("audit", "Check the signed log.")


@command(audit)
def key() -> None:
    """Print the public key, as C2SP signed-note text."""
    with libos.Kernel() as kernel:
        verbatim(f"{kernel.key()}\n")


@command(audit)
def head() -> None:
    """Print a signed head, as C2SP tlog-checkpoint text."""
    with libos.Kernel() as kernel:
        verbatim(kernel.head())


@command(audit)
def verify(
    key: Annotated[str | None, typer.Option(metavar="FILE", help="A saved `audit key`.")] = None,
    head: Annotated[str | None, typer.Option(metavar="FILE", help="A saved `audit head`.")] = None,
) -> None:
    """Check every record, and say what that can't prove."""
    with libos.Kernel() as kernel:
        verified = kernel.verify(_read(key), _read(head))
    lines = [f"The log verifies: {verified.records} records under the key {verified.key}"]
    lines += [f"Note: {caveat}" for caveat in verified.caveats]
    emit({"ok": True, **fields(verified)}, "\n".join(lines))


def _read(file: str | None) -> str | None:
    from pathlib import Path

    from libos.documents import read_text

    return None if file is None else read_text(Path(file))
