"""Tools' definitions are pinned when first seen. A change waits for a person, with a diff.

The pins of a server are the outcomes of the processes named `mcp-pins:SERVER`, so they are in the
signed log, and hold for every gateway and image of the store.
"""

import difflib
import json
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from libos.adapters.mcp.wire import Json
from libos.capabilities.action import Action
from libos.errors import Deferred, Denied
from libos.kernel import index
from libos.kernel.attached import Attached
from libos.kernel.attaching import Attaching
from libos.kernel.journal import Journal
from libos.kernel.run import Run
from libos.policy.policy import Policy

GRANTS = [{"op": "register", "target": "*/*"}]
POLICY = """default: permit
rules:
  - id: mcp-pin
    effect: defer
    op: register
    args: {changed: true}
    reason: The server has changed this tool's definition.
"""


class Pinned(NamedTuple):
    definition: Json
    """What a model may see: the server's present one, unless that is `held`."""
    held: Deferred | Denied | None = None


@cache
def _policy() -> Policy:
    return Policy.parse(POLICY)


def _text(definition: Json) -> str:
    kept = {key: value for key, value in definition.items() if key != "_meta"}
    return json.dumps(kept, indent=1, sort_keys=True, ensure_ascii=False)


def _recorded(journal: Journal, name: str) -> dict[str, list[str]]:
    """Every accepted definition of each tool, oldest first. A killed process's still count."""
    pins: dict[str, list[str]] = {}
    for row in index.listed(journal.store, "name = ?", name):
        state = journal.state(row.pid)
        if state.spec["grants"] == GRANTS and not state.spec["image"] and not state.source:
            for step in state.steps:
                if step.outcome is not None and not step.failed:
                    definition = state.records.read(step.outcome)[1][0]
                    pins.setdefault(definition["name"], []).append(_text(definition))
    return pins


async def check(run: Run, server: str, definitions: list[Json]) -> list[Pinned]:
    journal, name = run.journal, f"mcp-pins:{server}"
    pins = journal.read(lambda _: _recorded(journal, name))
    if all(_text(each) in pins.get(each["name"], ()) for each in definitions):
        return [*map(Pinned, definitions)]
    attaching = Attaching(name, {}, GRANTS, None, None, None, "session", {})
    attaching.policy, attaching.on_defer = run.policy, "raise"
    async with Attached(lambda: attaching.claim(journal), session=True) as proc:
        proc.run.policy = _policy()  # only now, as a process may need a signed one to start
        pins = journal.read(lambda _: _recorded(journal, name))  # as the last owner left them
        found = [await _pin(proc, server, each, pins.get(each["name"], [])) for each in definitions]
        if not journal.read(lambda _: journal.state(proc.pid).open):
            proc.close()
    return found


async def _pin(proc: Attached, server: str, definition: Json, accepted: list[str]) -> Pinned:
    if (text := _text(definition)) in accepted:
        return Pinned(definition)
    args: Json = {"changed": bool(accepted), "sha256": sha256(text.encode()).hexdigest()}
    if accepted:
        old, new = accepted[-1].split("\n"), text.split("\n")
        args["diff"] = "\n".join(difflib.unified_diff(old, new, "pinned", "now", lineterm=""))

    async def keep(_: Json) -> Json:
        return definition

    try:
        action = Action("register", f"{server}/{definition['name']}", args)
        await proc.perform(action, keep, effect="read")
    except (Deferred, Denied) as refusal:
        if not accepted:
            raise
        return Pinned(json.loads(accepted[-1]), refusal)
    return Pinned(definition)
