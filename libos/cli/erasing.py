"""`agentctl audit erase`."""

from typing import Annotated

import libos
from libos.cli.arguments import parse_pairs
from libos.cli.audit import audit
from libos.cli.commands import FAILED, FINE, command
from libos.cli.output import emit, table
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import fields
from libos.console.phrases import some
from libos.limits import SHOWN_ERASED


@command(audit)
def erase(
    pids: Annotated[list[str] | None, argument("PID", "Each with all below it.")] = None,
    context: Annotated[list[str] | None, option("K=V", "Every run with this fact.")] = None,
    older_than: Annotated[
        str | None, option("AGE", "Every run that has been still so long: 90d.")
    ] = None,
    kill_failed: Annotated[bool, flag("End failed runs for good, so that they can go.")] = False,
    yes: Annotated[bool, flag("Do it. It can't be undone.")] = False,
) -> int:
    """Erase the text of runs, on record. Without --yes, show what would go."""
    facts = parse_pairs("--context", context)
    with libos.Kernel() as kernel:
        found = kernel.erase(
            *pids or (), context=facts, older_than=older_than, kill_failed=kill_failed, yes=yes
        )
        shown = [] if yes else [*map(kernel.show, found.processes[:SHOWN_ERASED])]
    lines = [table((it.pid, it.state, it.name) for it in shown)] if shown else []
    count, refused = len(found.processes), bool(found.blocked) and older_than is None
    if count:
        held = some(found.payloads, "payload"), some(found.shared, "shared object version")
        processes = some(count, "process", "processes")
        lines.append(f"{'Erased' if yes else 'To erase'}: {processes}, with {' and '.join(held)}.")
    elif not (pids or facts or older_than):
        lines.append("No run was named, so none was erased. Earlier erasures are finished.")
    elif not found.blocked:
        lines.append("Nothing that is not erased already matches.")
    lines += [f"Stays: {pid} {why}" for pid, why in [*found.blocked.items()][:SHOWN_ERASED]]
    if len(found.blocked) > SHOWN_ERASED:
        lines.append(f"{len(found.blocked) - SHOWN_ERASED:,} more stay. --json lists them.")
    if refused:
        lines.append("--yes erases nothing while any has to stay.")
    elif count and not yes:
        lines.append("Nothing was changed. Add --yes to erase, which can't be undone.")
    emit(fields(found), "\n".join(lines + [f"Note: {note}" for note in found.notes]))
    return FAILED if refused else FINE
