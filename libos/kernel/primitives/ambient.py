"""The calls that need no grant. They are steps only so that a replay gets the same answers."""

import secrets
from functools import partial
from math import ceil
from typing import Any

from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.errors import InvalidCall
from libos.kernel import registry
from libos.kernel.call import Call
from libos.kernel.history import INTERNAL, NEVER
from libos.kernel.skills import available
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
        self.extras["checkpoint"] = 1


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
        live = run.authority(state, run.journal.account(state), None).live()
        grants = [grant for grant in live if grant.ops]
        covered = partial(registry.covered, grants)
        tools = [tool.describe() for name, tool in run.tools.items() if covered("tool", name)]
        tools += [
            {"name": name, "description": args["description"], "parameters": args["schema"]}
            for _, name, _, _, args in registry.entries(state, "tool").values()
            if name not in run.tools and covered("tool", name) and covered("code", args["language"])
        ]
        images = registry.entries(state, "image")
        skills = available(self)
        specs = run.spec["enclosure"].get("secrets", {})
        secrets = {name: [held, specs[name]["hosts"]] for name, held in placeholders(specs).items()}
        return {
            "grants": [{**grant.spec, "op": [*grant.ops]} for grant in grants],
            "tools": tools,
            "written": [tool["name"] for tool in tools if tool["name"] not in run.tools],
            "secrets": secrets,
            "images": {
                name: each.digest for name, each in images.items() if covered("spawn", name)
            },
            "skills": {name: skill.description for name, skill in skills.items()},
        }


class Restarting(Ambient):
    op = "restart"

    def actions(self, state: State) -> list[Action]:
        if not state.spec["image"] or state.open.keys() - {self.number} or self.parent:
            raise InvalidCall("Only an image's program can restart, and with no other call open.")
        return super().actions(state)

    def perform(self) -> None:
        self.extras["restart"] = 1


class Waiting(Ambient):
    """Is performed once what it `awaits` has come, or its `seconds` have passed.

    They count from the first attempt, so a resumed process waits only for the rest.
    """

    awaits: str | None = None

    def actions(self, state: State) -> list[Action]:
        seconds = self.args.get("seconds", 0)
        if type(seconds) not in (int, float) or not 0 <= seconds < 10**10:
            raise InvalidCall(f"A time is a number of seconds from 0 up, not {seconds!r}.")
        began = state.steps[self.number - 1].time if self.number else self.run.journal.now
        self._until = (
            began + ceil(seconds * 1000) + bool(seconds)
        )  # a record's time is rounded down
        return super().actions(state)

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        if leaf["verdict"] == "permit":
            leaf["until"] = self._until if "seconds" in self.args else NEVER
            leaf |= {"awaits": self.awaits} if self.awaits else {}
        return self.frozen


class Sleep(Waiting):
    op = "sleep"

    def perform(self) -> None:
        """The waiting was all."""
