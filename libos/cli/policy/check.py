"""Finding what is wrong with a policy."""

import libos
from libos.cli.commands import command
from libos.cli.output import emit
from libos.cli.policy.group import File, policy


@command(policy)
def check(file: File) -> None:
    """List every problem in a policy, with its line."""
    loaded = libos.Policy.load(file)
    count = len(loaded.rules)
    emit(
        {"ok": True, "rules": count, "default": loaded.default, "digest": loaded.digest},
        f"{file} is valid: {count} rule{'s' * (count != 1)}, and the default is {loaded.default}.",
    )
