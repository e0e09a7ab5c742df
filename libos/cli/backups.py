"""`agentctl audit backup` and `restore`."""

from pathlib import Path
from typing import Annotated, Any

import libos
from libos.cli.arguments import read_file
from libos.cli.audit import audit
from libos.cli.bar import bar
from libos.cli.commands import command
from libos.cli.keys import Agent, SshKey, outside_signer
from libos.cli.output import emit, tell
from libos.cli.parameters import argument, flag, option

LOST = """\
All that happened after this copy was made is missing from it, and may have had its effect:
- Unfinished processes are paused: {held}. Once resumed, they need approval for each outside effect.
- Processes that began later are unknown. Running one again repeats what it did.
- Later revocations, kills and erasures are undone. Do them again before you resume anything.
- Later uses, spending and `over` counts are forgotten, and unused approvals are void."""


@command(audit)
def backup(folder: Annotated[Path, argument("FOLDER", "A new one.")]) -> None:
    """Copy the store while it is in use, without its secret key, and verify the copy."""
    from libos.kernel import backups

    with libos.Kernel() as kernel, bar("Verifying") as progress:
        kernel._existing().store.check_own()
        verified = backups.back_up(kernel.place, folder.absolute(), progress)
    said = f"{folder} has {verified.records} records, verified under the key {verified.key}"
    emit({"folder": str(folder), "records": verified.records, "key": verified.key}, said)


@command(audit)
def restore(
    folder: Annotated[Path | None, argument("FOLDER", "A backup.")] = None,
    in_place: Annotated[bool, flag("The store itself was put back, or lost its key.")] = False,
    key: Annotated[str | None, option("FILE", "A saved `audit key`.")] = None,
    head: Annotated[str | None, option("FILE", "One it must contain.")] = None,
    trust_unsigned: Annotated[bool, flag("Keep last records that nothing can check.")] = False,
    ssh_agent: Agent = None,
    ssh_key: SshKey = None,
) -> None:
    """Verify a backup, and go on from it under a new name and key."""
    import time

    from libos.kernel import backups

    if bool(folder) == in_place:
        raise libos.BadInput("Name a backup's FOLDER, or give --in-place.")
    how: Any = {"key": read_file(key), "head": read_file(head), "trust_unsigned": trust_unsigned}
    how |= {"outside": outside_signer(ssh_agent, ssh_key), "now": int(time.time() * 1000)}
    with libos.Kernel() as kernel, bar("Verifying") as how["progress"]:
        if kernel.evidence:
            kernel._journal().store.check_own()
        if folder:
            verified, held = backups.restore(kernel.place, folder, **how)
        elif kernel.place.exists():
            verified, held = backups.take_over(kernel.place, **how)
        else:
            raise libos.BadInput(f"There is no store at {kernel.place}. Name a backup's FOLDER.")
    said = f"Restored {verified.records} records. The log goes on under the key {verified.key}"
    emit({"records": verified.records, "key": verified.key, "paused": held}, said)
    tell(LOST.format(held=len(held)), "yellow")
    if key is None:
        tell("Without --key, a copy that someone else had made and signed would have passed too.")
