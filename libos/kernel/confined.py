"""A process as a registered tool holds it, if the tool lists the grants that it needs."""

from collections.abc import Coroutine
from copy import copy
from typing import Any

from libos.capabilities.action import Action
from libos.capabilities.grants import Grant
from libos.errors import Denied
from libos.kernel.call import Call
from libos.kernel.process import Process
from libos.kernel.state import State


class Confined(Process):
    """Refuses what the tool's grants leave out. The gate then judges the rest as usual."""

    def __init__(self, caller: Process, tool: str, grants: list[Grant]) -> None:
        super().__init__(caller.run)
        self.bounds: list[tuple[str, list[Grant]]] = [
            *getattr(caller, "bounds", ()),
            (tool, grants),
        ]

    def _twin(self) -> Process:
        return copy(self)

    def _make(self, call: Call) -> Coroutine[Any, Any, Any]:
        asked = call.actions

        def actions(state: State) -> list[Action]:
            found = asked(state)
            for action in found if call.judged else ():
                for tool, grants in self.bounds:
                    if not any(_allows(grant, action, call.folder) for grant in grants):
                        raise Denied(f"No grant of the tool {tool} allows this {action.op} action.")
            return found

        call.actions = actions  # type: ignore[method-assign]
        return super()._make(call)

    def call_sync(self, name: str, /, **args: Any) -> Any:
        return self.sync(self.call(name, **args))


def _allows(grant: Grant, action: Action, folder: bool) -> bool:
    """A folder's entries are filtered by the caller's grants alone, so all of it must be within."""
    if not grant.matches(action, folder):
        return False
    patterns, exceptions = grant.selector.patterns[action.op]
    return not folder or (
        any(each.covers(action.target) for each in patterns)
        and not any(each.reaches(action.target) for each in exceptions)
    )


def confine(caller: Process, tool: str, specs: list[dict[str, Any]] | None) -> Process:
    if specs is None:
        return caller
    return Confined(caller, tool, [Grant.parse(spec, tool, 0) for spec in specs])
