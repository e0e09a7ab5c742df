"""One event of Claude Code's, from its bytes to those of the reply."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from libos.adapters.arguments import digest
from libos.adapters.claude.calls import GRANTS, Calls, check
from libos.adapters.claude.files import Site
from libos.adapters.sessions import Sessions
from libos.errors import BadInput
from libos.kernel.kernel import Kernel
from libos.policy.policy import Policy


@cache
def sessions(home: Path, policy: str, database: str | None = None) -> Sessions:
    """Hooks with two policies may see the same call, so each has sessions of its own."""
    name = f"claude-{digest(policy)[:6]}" if policy else "claude"
    kernel = Kernel(policy or Policy.permissive(), home, database=database)
    return Sessions(kernel, name=name, grants=GRANTS)


def answer(
    home: Path, policy: str, folders: Sequence[str], env: Mapping[str, str], data: bytes
) -> bytes:
    try:
        event = json.loads(data)
    except ValueError as error:
        raise BadInput(f"The hook's input is not JSON: {error}.") from None
    check(event)
    governing = sessions(home, policy, env.get("LIBOS_DATABASE_URL"))
    with Calls(governing, Site(env, (*folders,)), event) as calls:
        return json.dumps(calls.answer()).encode()
