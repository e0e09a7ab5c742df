"""`spawn`, `wait` and the merging of a child's files; and `restrict`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.capabilities import allowances, narrowing
from libos.capabilities.action import Action
from libos.capabilities.budget import parse_budget
from libos.capabilities.grants import Grant, check_asked
from libos.capabilities.ledger import Account
from libos.errors import BadInput, BudgetExceeded, Conflict, Denied, InvalidCall, ProcessError
from libos.kernel import children, judge, labels, lifecycle, quarantine
from libos.kernel.call import Call
from libos.kernel.changesets import ChangeSet
from libos.kernel.dispatcher import dispatcher_of
from libos.kernel.enclosure import check_present
from libos.kernel.failures import printable
from libos.kernel.history import IDEMPOTENT, INTERNAL
from libos.kernel.loading import process_for
from libos.kernel.primitives.ambient import Ambient, Waiting
from libos.kernel.primitives.fs import also
from libos.kernel.run import Run
from libos.kernel.scheduler import share_settings
from libos.kernel.situations import hand_down
from libos.kernel.state import State


def _grants(specs: Any, first: int, now: int) -> dict[str, Grant]:
    if not isinstance(specs, list | tuple) or len(specs) > limits.SPAWN_GRANTS:
        raise InvalidCall(f"grants must be a list of at most {limits.SPAWN_GRANTS} grants.")
    try:
        check_asked(specs)
        return lifecycle.check_grants(specs, first, now)
    except BadInput as error:
        raise InvalidCall(str(error)) from None


class Restrict(Ambient):
    op = "restrict"

    def actions(self, state: State) -> list[Action]:
        journal = self.run.journal
        first = journal.account(state).ledger.grants + 1
        self._ids = [*_grants(self.args["grants"], first, journal.now)]
        return super().actions(state)

    def perform(self) -> None:
        leaf = {"kind": "restrict", "grants": self._ids}
        self.run.journal.append(self.run.state(), leaf, self.frozen)


class Spawn(Call):
    """The child's first record commits with this call's outcome.

    An image's code is imported only after the permit, and outside the log's lock. Once that has
    been done, later children of the same image take a single transaction.
    """

    op = "spawn"

    def __init__(self, run: Run, image: Any, args: Leaf) -> None:
        if isinstance(image, Mapping):
            args, image = {**args, "image": image}, image.get("name", "")
        args = {name: value for name, value in args.items() if value is not None}
        super().__init__(run, os.fspath(image) if isinstance(image, os.PathLike) else image, args)

    def actions(self, state: State) -> list[Action]:
        run, args = self.run, self.args
        if not all(isinstance(args.get(name, ""), str) for name in ("goal", "cwd")):
            raise InvalidCall("A child's goal and working folder are text.")
        if "quarantine" in args:
            quarantine.check(args["quarantine"])
        try:
            self._source = children.find(run, state, args.get("image", self.target))
            self._budget = parse_budget({**self._source.default_budget, **args.get("budget", {})})
        except (BadInput, TypeError) as error:
            raise InvalidCall(str(error)) from None
        self._plan(state)
        self.effect = INTERNAL if self._source.loaded else IDEMPOTENT
        return [Action(self.op, self._source.name, args)]

    def binding(self, state: State) -> str:
        return repr(self._source.image)

    def _plan(self, state: State) -> None:
        """Raises Denied unless the child would be within its parent."""
        run, journal = self.run, self.run.journal
        account = journal.account(state)
        _check_depth(account)
        held = run.authority(state, account, None).live()
        specs, implied = self._source.grants(self.args.get("grants"))
        asked = _grants(specs, account.ledger.grants + 1, journal.now).values()
        self._grants = [
            narrowing.delegate(grant, held, implied=at >= len(asked) - implied)
            for at, grant in enumerate(asked)
        ]
        try:
            self._cwd = lifecycle.check_cwd(os.path.join(state.cwd, self.args.get("cwd", ".")))
        except BadInput as error:
            raise InvalidCall(str(error)) from None

    def perform(self) -> str | None:
        if self.effect == INTERNAL:
            return self._create(self.run.state())
        self._source.load()
        return None

    def conclude(self, state: State, recorded: bool) -> None:
        if recorded and "error" not in self.extras:
            try:
                if state.ended:
                    raise ProcessError(f"Process {state.pid} was {state.ended}.")
                if reason := judge.shortage(self.run.journal.account(state), "processes"):
                    raise BudgetExceeded(reason)
                self._plan(state)
                self.succeed(self._create(state))
            except (Denied, BadInput, ProcessError) as error:
                self.end_with(error)

    def _create(self, state: State) -> str:
        run, journal = self.run, self.run.journal
        spec, loaded, tools = self._source.spec(run, self._grants)
        spec |= {"goal": self.args.get("goal", ""), "cwd": self._cwd}
        if schema := self.args.get("quarantine"):
            spec["quarantine"] = schema
            spec["goal"] += quarantine.instruction(schema) if spec["image"]["model"] else ""
        spec["share"] = share_settings(run.spec)
        if prices := run.spec["settings"].get("prices"):  # those of a budget's owner stand
            spec["settings"] |= {"prices": {**spec["settings"]["prices"], **prices}}
        spec["within"] = {grant.id: narrowing.pack(grant.within) for grant in self._grants}
        here = run.dispatcher is None or run.dispatcher.keeps_children
        secrets = check_present(spec["enclosure"] if here else {})
        payload = freeze(spec, "The child")
        leaf: Leaf = {"kind": "start", "parent": state.pid, "root": state.root, "top": state.top}
        leaf |= {"grants": [*spec["within"]], "policy": run.policy.digest, "rest": "ready"}
        leaf |= {"budget": _inherit(self._budget, journal.account(state).budget)}
        leaf |= {"charges": {"processes": 1}, "spawned": self.number}
        marks = {"tree": state.tree, "paused": state.paused and "tree", "invented": state.invented}
        marks |= {"restored": int(state.restored)}
        marks |= {"fork": state.fork, "rehearsal": state.fork if state.rehearsal else None}
        leaf |= {
            key: mark for key, mark in (marks | {"labels": sorted(state.labels)}).items() if mark
        }
        child = journal.create(leaf, payload)
        hand_down(state, child, leaf)
        self.extras["child"] = child.pid
        if not here:
            return child.pid
        process = process_for(journal, child, run.policy, secrets, loaded, tools)
        process.run.images, process.run.references = run.images, run.references | loaded.references
        lifecycle.claim(journal, child, process.run, top=False)
        journal.then(partial(dispatcher_of(run, self.loop).launch, process, loaded.program))
        return child.pid


def _check_depth(account: Account) -> None:
    for each in account.lineage():
        most = each.budget.get("depth", None if each.above else limits.TREE_DEPTH)
        if most is not None and account.depth - each.depth >= most:
            raise BudgetExceeded(f"The budget allows children only {most} levels deep.")


def _inherit(own: dict[str, int], parents: dict[str, int]) -> dict[str, int]:
    """Other budgets add up along the tree. These bound each command, so they are handed down."""
    bounds = {name: most for name, most in parents.items() if name.startswith("exec.")}
    for name, most in own.items():
        usual = allowances.USUAL[name.removeprefix("exec.")] if "." in name else most
        bounds[name] = min(most, bounds.get(name, usual * limits.EXEC_RAISE))
    return bounds


def _check_child(state: State, pid: str) -> Leaf | None:
    if pid not in state.children:
        heir = " A fork inherits no children." if state.source else ""
        raise InvalidCall(f"{pid[:200]!r} is not the pid of a child of this process.{heir}")
    return state.children[pid]


class Wait(Waiting):
    """Only a child can be waited for, so no two processes ever wait for each other."""

    op = "wait"

    def actions(self, state: State) -> list[Action]:
        _check_child(state, self.target)
        self.awaits = self.target
        return super().actions(state)

    def perform(self) -> Any:
        state, pid = self.run.state(), self.target
        if (end := state.children[pid]) is None:
            raise TimeoutError(f"Process {pid} did not end within {self.args['seconds']:g} s.")
        said = state.records.read(end["at"])[1]
        carried = frozenset(end.get("carries", ()))
        if "bound" in end:
            self.extras["bound"] = 1
            labels.hear(self, pid, end["at"], carried - self.run.policy.quarantined)
            return _bound(pid, end, state.records.read(end["bound"])[1]["quarantine"], said)
        labels.hear(self, pid, end["at"], carried)
        if end["as"] != "done":
            verb = "failed" if end["as"] == "failed" else "was stopped"
            raise ProcessError(f"Process {pid} {verb}: {said['error']}")
        return said["result"]


def _bound(pid: str, end: Leaf, schema: Leaf, said: Leaf) -> Any:
    """Even its error could carry an instruction."""
    with suppress(ValueError):
        if end["as"] == "done":
            return quarantine.answer(schema, said["result"])
    raise ProcessError(f"Process {pid} is quarantined, and gave no answer that fits its schema.")


class Merge(Call):
    """What a child has changed since it started or was last merged, as the parent's own writes."""

    op = "fs.write"
    effect = INTERNAL

    def __init__(self, run: Run, pid: str) -> None:
        super().__init__(run, ".", {"do": "merge", "child": str(pid)})

    def actions(self, state: State) -> list[Action]:
        pid, journal = self.args["child"], self.run.journal
        _check_child(state, pid)
        child = journal.state(pid)
        if not (child.tree and child.trees):
            raise Denied("No grant reaches any file: this process has no workspace.")
        labels.hear(self, pid, child.last, child.labels)  # a refusal too names paths that it chose
        self._changes = ChangeSet(state.merged.get(pid, child.trees[0][1]), child.tree)
        self._writes = self._changes.actions(journal.store, Path(self.run.spec["workspace"]))
        return self._writes

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        notes["also"] = also(actions)
        notes["args"] = {**self.args, "changes": len(actions)}

    def binding(self, state: State) -> str:
        return self._changes.after

    def perform(self) -> list[str]:
        try:
            tree = self._changes.onto(self.run.journal.store, self.run.state().tree)
        except Conflict as conflict:
            paths = [*map(printable, conflict.paths)]
            message = f"Both changed {', '.join(paths[:5])}, so nothing was merged."
            raise Conflict(message, paths) from None
        self.extras.update(tree=tree, merged={self.args["child"]: self._changes.after})
        return [printable(action.target) for action in self._writes]
