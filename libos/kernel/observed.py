"""What recorded runs did, needed to see, and were refused: all that a policy is learned from."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from libos import limits
from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.kernel import index, judge, tracking
from libos.kernel.inspector import Inspector
from libos.kernel.journal import Journal
from libos.kernel.review import PAGE
from libos.kernel.state import State, inherited
from libos.policy.policy import Policy
from libos.policy.situation import NOTHING, Situation
from libos.policy.tools.learning import Seen, learn

_READ = {"do": "read"}


def learn_policy(kernel: Inspector, pids: Sequence[str]) -> tuple[str, list[str]]:
    """From these processes and all below them: a policy's text, and what to check in it."""
    journal, family = kernel._existing(), set()
    for given in pids:
        family |= kernel._read(given, _family)
    return learn(seen for pid in sorted(family) for seen in _Observer(journal, pid).all())


def _family(journal: Journal, state: State) -> set[str]:
    below = (row.pid for row in index.descendants(journal.store, state.check_whole()))
    return {state.pid, *(pid for pid in below if not tracking.is_erased(journal, pid))}


class _Observer:
    def __init__(self, journal: Journal, pid: str) -> None:
        self._journal, self._pid = journal, pid
        self._origin = journal.read(lambda _: tracking.find_origin(journal, pid))
        self._policy = cache(lambda digest: Policy.restore(journal.store.blob(digest).decode()))
        # By step: the calls whose outcome says what they saw.
        self._open: dict[int, tuple[Action, Leaf]] = {}

    def all(self) -> Iterator[Seen]:
        """It holds the store for one page at a time."""
        journal = self._journal
        records = journal.read(lambda _: inherited(journal.log, journal.chain, self._pid))
        calls = [(at, leaf) for at, leaf in records if leaf["kind"] == "call"]
        last = {leaf["step"]: at for at, leaf in calls}
        records = [
            (at, leaf)
            for at, leaf in records
            if leaf["kind"] == "outcome"
            or (leaf["kind"] == "call" and (tracking.is_admitted(leaf) or last[leaf["step"]] == at))
        ]

        def page(first: int) -> list[Seen]:
            return [
                seen
                for at, leaf in records[first : first + PAGE]
                for seen in (self._call if leaf["kind"] == "call" else self._outcome)(at, leaf)
            ]

        for first in range(0, len(records), PAGE):
            yield from journal.read(page, first)

    def _seen(
        self, verdict: str, action: Action, how: Any = NOTHING, beneath: bool = False
    ) -> Seen:
        return Seen(verdict, self._origin.actor.images, action, how, beneath)

    def _call(self, position: int, leaf: Leaf) -> Iterator[Seen]:
        if "policy" not in leaf or leaf.get("by") in ("call", "budget"):
            return
        args, notes = self._journal.log.read(position)[1]
        actions = tracking.judged(leaf["op"], args, notes)
        how = tracking.flags(notes) or NOTHING
        admitted, held = tracking.is_admitted(leaf), []
        if not admitted or "approval" in leaf:
            held = self._held(leaf, actions, "folder" in how)
            rehearsed = admitted and leaf["rules"] and judge.REASONS.keys() >= {*leaf["rules"]}
            held = held or ([] if rehearsed else actions)
        if not admitted:
            yield from (self._seen("deny", action, how) for action in held)
            return
        ids = {*map(id, held)}
        yield from (self._seen("defer" if id(it) in ids else "permit", it, how) for it in actions)
        if actions and (leaf["op"] == "exec" or "folder" in how):
            self._open[leaf["step"]] = actions[0], leaf
        elif leaf["op"] == "memory.read" and args.get("do") in ("list", "search"):
            keys = actions[0]._replace(target=actions[0].target.rpartition("/")[0] + "/")
            yield self._seen("defer" if held else "permit", keys, beneath=True)

    def _held(
        self, leaf: Leaf, actions: list[Action], folder: bool = False, surely: bool = False
    ) -> list[Action]:
        """Those of a call's actions that its policy may have held up, or surely would."""
        policy, actor = self._policy(leaf["policy"]), self._origin.actor
        history = Situation(actor, assume=not surely)
        return [
            action
            for action in actions
            if policy.decide(
                action, actor.context, now=leaf["time"], folder=folder, situation=history
            )[0]
            != "permit"
        ]

    def _outcome(self, position: int, leaf: Leaf) -> Iterator[Seen]:
        if leaf.get("verdict") == "permit":
            for write in tracking.writes(self._journal, self._origin, leaf):
                yield self._seen("permit", write._replace(args={**write.args, "command": True}))
        if leaf["step"] not in self._open:
            return
        action, call = self._open.pop(leaf["step"])
        value, notes = self._journal.log.read(position)[1]
        if action.op == "exec" and "sandbox" in leaf and self._origin.workspace:
            result = notes if "error" in leaf else value
            hidden = result.get("hidden", []) if isinstance(result, dict) else []
            yield self._seen("permit", Action("fs.read", ".", {"do": "command"}), NOTHING, True)
            for path in hidden:
                cut = {"more": True} if len(hidden) >= limits.EXEC_LISTED_PATHS else {}
                yield self._seen(
                    "deny", Action("fs.read", path, {"do": "hide", **cut}), NOTHING, True
                )
            if leaf.get("verdict") == "deny":
                writes = tracking.writes(self._journal, self._origin, leaf)
                yield from (self._seen("deny", it) for it in self._held(call, writes) or writes)
        elif action.op == "fs.read" and action.args.get("do") == "list" and "error" not in leaf:
            above = "" if action.target == "." else f"{action.target}/"
            for name in value:
                entry = Action("fs.read", above + name.rstrip("/"), _READ)
                held = self._held(call, [entry], name.endswith("/"), surely=True)
                yield self._seen(
                    "defer" if held else "permit", entry, {"folder": name.endswith("/")}
                )
        elif action.op != "exec" and "error" not in leaf:
            yield self._seen("permit", action, {"folder": True}, True)
