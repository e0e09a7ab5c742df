"""Tools' definitions are pinned when first seen. A change waits for a person, with a diff.

The pins of a server are the outcomes of the processes named `mcp-pins:SERVER`, so they are in the
signed log, and hold for every gateway and image of the store.
"""

import asyncio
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
    return json.dumps(kept, sort_keys=True, ensure_ascii=False)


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


class Pins:
    def __init__(self, run: Run, server: str) -> None:
        self._run, self._server, self._name = run, server, f"mcp-pins:{server}"
        self._accepted: dict[str, list[str]] = {}  # as last read, since no pin is taken back

    async def check(self, definitions: list[Json]) -> list[Pinned]:
        if _has(self._accepted, definitions) or _has(self._read(), definitions):
            return [*map(Pinned, definitions)]
        journal = self._run.journal
        attaching = Attaching(self._name, {}, GRANTS, None, None, None, "session", {})
        attaching.policy, attaching.on_defer = self._run.policy, "raise"
        async with Attached(lambda: attaching.claim(journal), session=True) as proc:
            proc.run.policy = _policy()  # only now, as a process may need a signed one to start
            pins = self._read()  # as the last owner left them
            pinning = [_pin(proc, self._server, it, pins.get(it["name"], [])) for it in definitions]
            found = await asyncio.gather(*pinning, return_exceptions=True)  # to share syncs
            for error in (each for each in found if isinstance(each, BaseException)):
                raise error
            if not journal.read(lambda _: journal.state(proc.pid).open):
                proc.close()
        return [each for each in found if isinstance(each, Pinned)]

    def _read(self) -> dict[str, list[str]]:
        journal = self._run.journal
        self._accepted = journal.read(lambda _: _recorded(journal, self._name))
        return self._accepted


def _has(pins: dict[str, list[str]], definitions: list[Json]) -> bool:
    return all(_text(each) in pins.get(each["name"], ()) for each in definitions)


def _lines(text: str) -> list[str]:
    return json.dumps(json.loads(text), indent=1, ensure_ascii=False).split("\n")


async def _pin(proc: Attached, server: str, definition: Json, accepted: list[str]) -> Pinned:
    if (text := _text(definition)) in accepted:
        return Pinned(definition)
    args: Json = {"changed": bool(accepted), "sha256": sha256(text.encode()).hexdigest()}
    if accepted:
        old, new = _lines(accepted[-1]), _lines(text)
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
