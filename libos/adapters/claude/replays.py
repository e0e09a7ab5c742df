"""A run that is replayed: the model's replies are those on record, and every tool is refused.

So what Claude Code sends differs from the record in its tools' results, and in its own notes.
"""

from typing import Any
from weakref import WeakKeyDictionary

from libos.adapters.claude.calls import Reply, decision
from libos.adapters.wire import Asked
from libos.audit.values import thaw
from libos.errors import Denied, Diverged, ToolError
from libos.kernel.matching import keys_of
from libos.kernel.process import Process
from libos.kernel.recorded import Recorded
from libos.kernel.run import Run
from libos.tools.results import explain, show

_NOTES = ("<system-reminder>", "x-anthropic-billing-header:")
_unmet: WeakKeyDictionary[object, list[list[Any]]] = WeakKeyDictionary()
_taken: WeakKeyDictionary[object, set[int]] = WeakKeyDictionary()


def align(run: Run, asked: Asked) -> None:
    """Put the recorded message in the place of each that says the same. The tape does the rest."""

    def job(_: None) -> None:
        if run.scope not in _unmet:
            state = run.journal.state(run.pid)
            steps = (Recorded(state, it) for it in state.steps if it.op == "model")
            _unmet[run.scope] = [[*map(thaw, it.args["messages"])] for it in steps]
        if unmet := _unmet[run.scope]:
            now = [*map(_gist, asked.messages)]
            same = (at for at, it in enumerate(unmet) if [*map(_gist, it)] == now)
            for at, message in enumerate(unmet.pop(next(same, 0))[: len(now)]):
                if _gist(message) == now[at]:
                    asked.messages[at] = message

    run.journal.read(job)


def _gist(message: Any) -> list[Any]:
    content, gist = message["content"], [message["role"]]
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if block["type"] == "tool_result":
            gist.append("a result")
        elif not block.get("text", "").lstrip().startswith(_NOTES):
            gist.append({**block, "cache_control": None})
    return gist


def refuse(proc: Process, id: str) -> Reply:
    """Take the outcome of that use of a tool from the record, and tell it in a denial."""

    def find(_: None) -> tuple[str, Any]:
        state = proc.run.journal.state(proc.run.pid)
        for key, number in keys_of(state).items():
            if f"/{id}/" in key and number not in taken and (step := state.steps[number - 1]).lent:
                taken.add(number)
                return key, Recorded(state, step).action()
        raise Diverged(f"The record has no call of its own for the tool use {id}.")

    def never(_: object) -> None:
        raise Diverged("No tool runs in a replay.")

    taken = _taken.setdefault(proc.run.scope, set())
    key, action = proc.run.journal.read(find)
    try:
        said = show(proc.sync(proc.keyed(key).perform(action, never)))
    except (Denied, ToolError) as error:
        said = explain(error)
    return decision("deny", f"This is a replay, so it was not run. On record: {said}")
