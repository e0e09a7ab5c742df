"""A run that is replayed: the model's replies are those on record, and no tool runs.

One that can't be given its recorded result is refused. So what Claude Code sends differs from the
record in its tools' results, and in its own notes.
"""

import re
from collections.abc import Container
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

from libos.adapters.claude import stand_ins
from libos.adapters.claude.calls import Event, Reply, decision
from libos.adapters.claude.keys import AGAIN, first
from libos.adapters.wire import Asked
from libos.audit.values import thaw
from libos.errors import Denied, Diverged, ToolError
from libos.kernel.matching import keys_of
from libos.kernel.process import Process
from libos.kernel.recorded import Recorded
from libos.kernel.run import Run
from libos.tools.results import explain, show

_OWN_AGENTS = ("general-purpose", "Explore", "Plan")
_NOTES = ("<system-reminder>", "x-anthropic-billing-header:")
_unmet: WeakKeyDictionary[object, list[list[Any]]] = WeakKeyDictionary()
_met: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()  # keys
_stops: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()  # those not yet taken up again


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


def meet(proc: Process, id: str, waits: bool) -> tuple[str | None, bool]:
    """The key on record for that use of a tool, and whether the run stopped there.

    A use that has none, while an earlier one waits, found that one waiting still.
    """
    journal, scope = proc.run.journal, proc.run.scope
    met, stops = _met.setdefault(scope, set()), _stops.setdefault(scope, set())
    mark = re.compile(f"[^/]*/[^/]*/([^/]*:{re.escape(quote(id, safe=':'))}|/{re.escape(id)})/")

    def job(_: None) -> tuple[str | None, bool]:
        state = journal.state(proc.run.pid)
        for key, number in keys_of(state).items():
            if key not in met and mark.match(key):
                met.add(key)
                step = state.steps[number - 1]
                if state.records.leaf(step.first)["verdict"] != "defer":
                    stops.discard(first(key))
                    return key, False
                if not waits:
                    stops.update([key] if step.lent else [])
                    return key, True
        return None, bool(stops)

    return journal.read(job)


def answer(proc: Process, key: str | None, event: Event, agents: Container[str]) -> Reply:
    """Take the outcome from the record. Unless a stand-in can give it, tell it in a denial."""
    if key is None:
        raise Diverged(f"The record has no call for the tool use {event['tool_use_id']}.")

    def action(key: str) -> Any:
        state = proc.run.journal.state(proc.run.pid)
        return Recorded(state, state.steps[keys_of(state)[key] - 1]).action()

    def never(_: object) -> None:
        raise Diverged("No tool runs in a replay.")

    read = proc.run.journal.read
    if key.startswith(AGAIN):
        proc.sync(proc.keyed(key).checkpoint(read(action, key).target))
    try:
        result = proc.sync(proc.keyed(first(key)).perform(read(action, first(key)), never))
    except Denied as error:
        return decision("deny", explain(error))
    except ToolError as error:
        given, said = stand_ins.give(event, stand_ins.said(str(error)), True), explain(error)
    else:
        if _only_asks(event, agents):
            return decision("allow", "libos: its own calls are replayed.")
        given, said = stand_ins.give(event, result), show(result)
    return given or decision("deny", f"This is a replay, so it was not run. On record: {said}")


def _only_asks(event: Event, agents: Container[str]) -> bool:
    """Whether it starts a sub-agent that does nothing but by way of the relay and the hook.

    One with `isolation`, which an agent's file can set too, gets a worktree or another machine.
    """
    given = event["tool_input"]
    kind = given.get("subagent_type", _OWN_AGENTS[0])
    known = kind in _OWN_AGENTS or kind in agents
    return event["tool_name"] in ("Agent", "Task") and known and not given.get("isolation")
