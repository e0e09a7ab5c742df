"""A policy from recorded runs."""

from typing import Annotated

import libos
from libos.cli.commands import command
from libos.cli.output import emit, is_one_stream, tell
from libos.cli.parameters import argument
from libos.cli.policy.group import policy


@command(policy)
def learn(
    pids: Annotated[list[str], argument("PID", "Children are included.")],
) -> None:
    """Print a policy under which these runs pass, and unlike actions don't."""
    from libos.kernel.observed import learn_policy

    with libos.Kernel() as kernel:
        text, notes = learn_policy(kernel, pids)
    emit({"policy": text, "notes": notes}, text)
    for note in () if is_one_stream() else notes:
        tell(note)
