"""What `attach` was asked for, and finding or starting the process that fits."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from libos.audit.records import Leaf
from libos.capabilities.budget import parse_budget
from libos.errors import BadInput
from libos.kernel import index, lifecycle, policies, settings, skills, trees
from libos.kernel.dispatcher import dispatcher_of
from libos.kernel.enclosure import check_present, settle
from libos.kernel.journal import Journal
from libos.kernel.run import Run, Watch
from libos.kernel.state import State
from libos.kernel.tools import HostTool


class _Moved(Exception):
    """Another owner started or ended the process between two transactions."""


class Attaching:
    policy: policies.Source = None
    on_defer = "wait"
    goal = ""
    watch: Watch | None = None

    def __init__(
        self,
        name: str,
        tools: dict[str, HostTool],
        grants: lifecycle.Specs | None,
        budget: Mapping[str, float | str] | None,
        context: Mapping[str, Any] | None,
        workspace: str | os.PathLike[str] | None,
        mode: str,
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise BadInput(f"A process needs a name, not {name!r}.")
        self._tools, self._grants, self._mode = tools, grants, mode
        self.loop = asyncio._get_running_loop()
        self._budget = parse_budget(budget or {})
        listed = [{"op": "tool", "target": name} for name in tools]
        checked = lifecycle.check_grants(listed if grants is None else grants)
        given, enclosure = settings.split(options)
        if "skills" in given:
            given["skills"] = [*map(os.path.abspath, given["skills"])]
            skills.discover(given["skills"])
        self._spec: dict[str, Any] = {
            "name": name,
            "image": None,
            "grants": [grant.spec for grant in checked.values()],
            "grants_left_out": grants is None,
            "budget": {**(budget or {})},
            "context": lifecycle.check_context(context),
            "workspace": None if workspace is None else lifecycle.check_workspace(workspace),
            "enclosure": settle(enclosure, Path()),
            "aliases": [] if workspace is None else lifecycle.aliases(workspace),
            "settings": given,
            "session": mode == "session",
        }

    def claim(self, journal: Journal) -> Run | None:
        """None if it is a session, and another owner has it for now."""
        while True:
            found = None if self._mode == "new" else journal.read(self._find, journal)
            try:
                return self._take_up(journal, found) if found else self._start(journal)
            except _Moved:
                continue
            except lifecycle.Busy:
                if self._mode == "session":
                    return None
                raise

    def _find(self, journal: Journal) -> State | None:
        """By pid, or else the latest unfinished one of this name. A session's fork is not it."""
        name, session = self._spec["name"], self._mode == "session"
        if index.listed(journal.store, "pid = ?", name):
            return journal.state(name).check_whole()
        where = "name = ? AND state NOT IN ('done', 'killed')"
        for row in reversed(index.listed(journal.store, where, name)):
            state = journal.state(row.pid)
            fits = state.spec["session"] == session and not (session and state.source)
            if fits and state.spec["name"] == name and not state.spec["image"]:
                return state
        return None

    def _start(self, journal: Journal) -> Run:
        policy = policies.for_start(self.policy)
        secrets = check_present(self._spec["enclosure"])

        def job(record: tuple[Leaf, bytes]) -> Run:
            if self._mode != "new" and self._find(journal):
                raise _Moved
            state = lifecycle.start(journal, record, policy)
            return self._own(journal, state, Run(journal, state, policy, (), secrets))

        with lifecycle.prepared(journal, self._spec | {"goal": self.goal}, policy) as record:
            return journal.write(job, record)

    def _take_up(self, journal: Journal, found: State) -> Run:
        for name in ("context", "workspace", "enclosure", "settings"):
            if self._spec[name] and self._spec[name] != found.spec[name]:
                raise BadInput(
                    f"Process {found.pid} started with the {name} {found.spec[name]!r}, which "
                    "can't change. Give the same, or use another name."
                )
        policy = policies.for_resume(
            self.policy, journal.store, found.policy_path, found.policy_digest
        )
        run = Run(journal, found, policy, (), check_present(found.spec["enclosure"]))
        run.ceiling = lifecycle.ceiling(found, self._grants)

        def job(_: None) -> Run:
            state = journal.state(found.pid)
            if self._find(journal) is not state:
                raise _Moved
            self._own(journal, state, run)
            lifecycle.add_goal(journal, state, self.goal)
            if lower := self._lower_budget(journal, state):
                lifecycle.grant(journal, state, [], lower, "attach")
            return run

        return journal.write(job)

    def _lower_budget(self, journal: Journal, state: State) -> dict[str, float]:
        """Attaching again never refills a budget. It can lower what the process started with."""
        if not self._budget:
            return {}
        first, now = parse_budget(state.spec["budget"]), journal.account(state).budget
        return {
            name: self._spec["budget"][name]
            for name, amount in self._budget.items()
            if all(amount < limit.get(name, amount + 1) for limit in (first, now))
        }

    def _own(self, journal: Journal, state: State, run: Run) -> Run:
        run.tools, run.on_defer, run.watch = dict(self._tools), self.on_defer, self.watch or Watch()
        lifecycle.claim(journal, state, run, top=self._mode == "resume")
        if state.children:
            trees.revive(journal, state, "attach")
            dispatcher_of(run, self.loop)
        return run
