"""The calls that need no grant. They are steps only so that a replay gets the same answers."""

import asyncio
import secrets
from typing import Any

from libos.capabilities.action import Action
from libos.errors import InvalidCall
from libos.kernel.call import Call
from libos.kernel.history import INTERNAL
from libos.kernel.state import State
from libos.network.secrets import placeholders


class Ambient(Call):
    judged = False
    effect = INTERNAL


class Now(Ambient):
    op = "now"

    def perform(self) -> float:
        return self.run.journal.now / 1000


class Random(Ambient):
    op = "random"

    def perform(self) -> float:
        return secrets.SystemRandom().random()


class Checkpoint(Ambient):
    op = "checkpoint"

    def actions(self, state: State) -> list[Action]:
        if problem := checkpoint_problem(self.target):
            raise InvalidCall(problem)
        return super().actions(state)

    def perform(self) -> None:
        self.extras["checkpoint"] = self.target


def checkpoint_problem(name: str) -> str | None:
    if 0 < len(name) <= 200 and name.isprintable() and not name.strip().lstrip("+-").isdecimal():
        return None
    return "A checkpoint's name is 1 to 200 printable characters, and can't look like a step."


class Catalog(Ambient):
    """What the process may do now, from which the agent loop derives the tools that it offers."""

    op = "catalog"

    def perform(self) -> dict[str, Any]:
        run = self.run
        state = run.journal.state(run.pid)
        revoked = run.journal.account(state).revoked[run.pid]
        grants = [grant for grant in state.grants.values() if grant.id not in revoked]
        tools = [
            tool.describe()
            for name, tool in run.tools.items()
            if any("tool" in g.ops and g.selector.selects("tool", name, False) for g in grants)
        ]
        specs = run.spec["enclosure"].get("secrets", {})
        secrets = {name: [held, specs[name]["hosts"]] for name, held in placeholders(specs).items()}
        return {"grants": [grant.spec for grant in grants], "tools": tools, "secrets": secrets}


class Sleep(Call):
    """Its deadline counts from the first attempt, so a resumed process sleeps only the rest."""

    op = "sleep"
    judged = False
    is_async = True

    def actions(self, state: State) -> list[Action]:
        seconds = self.args["seconds"]
        if type(seconds) not in (int, float) or not 0 <= seconds < 10**10:
            raise InvalidCall(f"seconds must be a number from 0 up, not {seconds!r}.")
        return super().actions(state)

    async def perform(self) -> None:
        elapsed = max(self.run.journal.clock() - (self.step.time + 1) / 1000, 0)
        await asyncio.sleep(self.args["seconds"] - elapsed)
