"""What every adapter shares: a conversation is a session, which is held for one turn at a time.

    sessions = Sessions(policy)
    with sessions.turn(conversation_id, goal=message, after=len(history)) as turn:  # or async with
        ...  # run the framework. In its tool hook, where `active()` also gives the turn:
        try:
            result = turn.call_sync(name, args, run_the_tool, id=call_id, at=step, declared=tool)
        except REFUSED as error:
            ...  # give the model `explain(error)` as a tool error
        except Deferred as deferred:
            ...  # the framework's own pause, or let it end the run

Any other error is the tool's own, as it raised it, or libos's, and then the tool has not run.
"""

from libos.adapters.attempts import failure
from libos.adapters.hold import Hold, conversation, within
from libos.adapters.sandbox import sandbox_tools
from libos.adapters.sessions import Sessions
from libos.adapters.turns import Turn, active
from libos.errors import BadInput, Denied, ToolError
from libos.tools.results import explain

__all__ = [
    "REFUSED",
    "Hold",
    "Sessions",
    "Turn",
    "active",
    "conversation",
    "explain",
    "failure",
    "sandbox_tools",
    "ungateable",
    "within",
]


REFUSED = (Denied, ToolError)
"""What a model is told, as a tool error. The run goes on."""


def ungateable(what: str, why: str = "the model's provider runs it") -> BadInput:
    return BadInput(f"libos can't gate {what}: {why}. Remove it, or use a function tool instead.")
