"""The program of a `command:` image: the whole agent is one command in the sandbox."""

import os
import sys
from typing import Any

from libos.errors import LibosError
from libos.kernel.lifecycle import check_grants
from libos.kernel.primitives.exec import ExecCall, execute
from libos.kernel.process import Process

NOT_FOUND = (
    "That means a program was not found. The sandbox has those of the system and on your PATH, "
    "and `expose` adds others. A pipe or a list of commands needs `sh -c`."
)


async def main(proc: Process, goal: str) -> dict[str, Any]:
    command = proc.image.command or ""
    call = ExecCall(proc, [*command, goal] if goal and isinstance(command, list) else command, {})
    call.inherit = proc.run.watch.terminal
    call.has_portal = sys.platform == "linux" and not _is_plain(proc.run.spec)
    ran = await execute(proc, call)
    if ran.exit_code:
        hint = f" {NOT_FOUND}" * (ran.exit_code == 127)
        raise LibosError(ran.error or f"The command exited with status {ran.exit_code}.{hint}")
    return {"exit_code": ran.exit_code, "stdout": ran.stdout, "stderr": ran.stderr}


def _is_plain(spec: dict[str, Any]) -> bool:
    """As under `agentctl exec`: it has no file or parent, and no grant that needs the socket."""
    ops = {op for grant in check_grants(spec["grants"]).values() for op in grant.ops}
    alone = os.path.isdir(spec["image"]["path"]) and not spec.get("parent")
    return alone and ops <= {"fs.read", "fs.write", "net", "exec"}
