"""`exec`: a real command in a container, on the process's branch, as one transaction."""

import os
import shlex
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.capabilities import allowances
from libos.capabilities.action import Action
from libos.errors import Conflict, Denied, InvalidCall, StoreError
from libos.kernel import changesets, labels, spares
from libos.kernel.call import Call
from libos.kernel.changesets import ChangeSet
from libos.kernel.failures import printable
from libos.kernel.history import IDEMPOTENT
from libos.kernel.primitives.commit import Commit
from libos.kernel.primitives.fs import guarded, recordable
from libos.kernel.situations import Weighing
from libos.kernel.state import State
from libos.memory.branch import Branch
from libos.policy.baseline import UNTRACK

if TYPE_CHECKING:
    from libos.kernel.egress import Egress
    from libos.kernel.process import Process
    from libos.kernel.sites import Site
    from libos.memory.stage import Stage
    from libos.sandbox.container.command import Command
    from libos.sandbox.container.spec import Spec


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    limit: str | None
    """What ended it, if it did not end by itself. Its changes are then set aside."""
    error: str | None
    peak: dict[str, int]
    hidden: list[str]
    """Paths of the workspace that it could not see."""
    notes: list[str]
    """Requests that the proxy refused, and files that a branch can't hold."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class ExecCall(Call):
    """Its only way to the outside is through the calls made inside it, so it can run again.

    Once one of those is external, the fold counts this step as external too.
    """

    op = "exec"
    effect = IDEMPOTENT
    outlives = staged = True
    inherit = False  # it uses this OS process's own streams
    has_portal = False  # it can make its process's calls, through a socket
    deferred: ChangeSet | None = None
    _command: "Command | None" = None
    _changes: ChangeSet | None = None
    _spec: "Spec | None" = None  # once it has run, if a spare could serve one like it

    def __init__(self, process: "Process", command: str | Sequence[Any], asked: Leaf) -> None:
        self._process, self._held = process.bare, ExitStack()
        args = {name: value for name, value in asked.items() if value is not None}
        if isinstance(command, list | tuple):
            args["argv"] = [os.fspath(w) if isinstance(w, os.PathLike) else w for w in command]
            command = shlex.join(map(str, args["argv"]))
        self._is_text = isinstance(command, str)
        super().__init__(process.run, recordable(str(command)), args)

    def actions(self, state: State) -> list[Action]:
        from libos.capabilities import commands

        run, args = self.run, self.args
        words = args.get("argv", [self.target])
        if not (self._is_text and words and all(type(w) is str and "\0" not in w for w in words)):
            raise InvalidCall("A command is text or a list of words, with no NUL character.")
        if not words[0].strip() or not isinstance(args.get("stdin", ""), str | bytes):
            raise InvalidCall("A command can't be empty, and its stdin is text or bytes.")
        account = run.journal.account(state)
        given, asked = (
            run.spec["enclosure"].get("limits", {}),
            {**args, "time": args.get("timeout")},
        )
        self._limits = {
            name: allowances.allow(name, given.get(name), asked.get(name), account.budget)
            for name in allowances.USUAL
        }
        if run.workspace and state.tree and state.cwd != ".":
            branch = Branch(run.journal.store, run.workspace, state.tree)
            if branch.kind(branch.resolve(state.cwd)) != "folder":
                raise InvalidCall(f"The working folder {state.cwd} is missing. Write a file in it.")
        self._tree, self._authority = state.tree, run.authority(state, account, None).frozen()
        self._labels, self._since = state.labels, _last_commands_tree(state)
        self._guarded = guarded(state, self._authority)
        return commands.actions(args.get("argv", self.target), args)

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        """The command line is what the log shows, and its parts follow from it."""

    def binding(self, state: State) -> str | None:
        return state.tree

    def perform(self) -> Leaf:
        from libos.kernel.sites import Plan, Site
        from libos.memory.private import close_later
        from libos.memory.stage import renamed_by

        run, authority = self.run, self._authority
        if run.workspace and self._tree:
            self._take_labels(Branch(run.journal.store, run.workspace, self._tree))
        view, movable = authority.view("command"), (*renamed_by(self.target),)
        self._plan = plan = Plan(self._tree, self._since, view, movable, self._guarded)
        egress = self._egress()
        spec = self._describe(egress)
        # Bubblewrap enters the working folder at once, and below the top that pins what it finds.
        usual = not (self.inherit or self.has_portal) and run.spec.get("cwd", ".") == "."
        with ExitStack() as stack:
            site = spares.take(run, plan, spec) if usual else None
            site = site or Site(run, plan, authority.veils, spec.sandbox)
            stack.push(site.held)
            stage = site.stage
            if stage and stage.hid and run.watch.hidden:
                others = (path for path in stage.hid if path not in stage.withheld)
                run.watch.hidden([*_withheld(stage), *others])
            try:
                value = self._run(site, site.place(spec), egress)
            finally:
                if stage and not stage.is_untouched():
                    self._collect(stage)
            if not (value["limit"] or self.inherit or (self._changes and site.is_short_of_room())):
                close_later(stack)  # else the room, or the terminal, may be needed at once
        if stage:
            most = limits.EXEC_LISTED_PATHS
            value["hidden"] = [*map(printable, stage.hid[:most])]
            value["notes"] += _withheld(stage)[:most]
            skipped = [*stage.skipped.items()][:most]
            value["notes"] += [printable(f"{path} was not kept: {why}") for path, why in skipped]
        self._spec = spec if usual and site.can_wait else None
        return value

    def _take_labels(self, branch: Branch) -> None:
        """Of all that it can see, before it can send any of that anywhere."""
        run, veils, held = self.run, self._authority.veils, self._labels
        sourced = labels.beneath(self._authority.policy, run.origin.actor, branch, ".", veils, held)
        if marks := labels.marks(sourced, labels.stained(branch, ".", veils) - held):
            leaf = {"kind": "label", "step": self.number, **marks}
            run.journal.write(lambda _: run.journal.append(run.state(), leaf))

    def _collect(self, stage: "Stage") -> None:
        from libos.memory.private import pinned

        store = self.run.journal.store
        self._held.enter_context(pinned(store))
        try:
            changes = ChangeSet(str(self._tree), stage.collect())
        except StoreError as error:
            raise StoreError(f"The command ran, but its changes were not kept. {error}") from error
        if changes.after != changes.before:
            self._writes = changes.actions(store, Path(self.run.spec["workspace"]))
            self._changes, self.heavy = changes, True

    def _egress(self) -> "Egress | None":
        forward = self.run.spec["enclosure"].get("forward", ())
        if not (forward or self.run.secrets or self._authority.reaches("net")):
            return None
        from libos.kernel.egress import Egress

        return Egress(self._process, self, forward)

    def _describe(self, egress: "Egress | None") -> "Spec":
        """All but its folders, which its site has."""
        from libos.sandbox.container.spec import Limits, Sandbox, Spec

        run, enclosure, amounts = self.run, self.run.spec["enclosure"], {**self._limits}
        aliases = run.spec.get("aliases", ())
        time, stdin = amounts.pop("time"), self.args.get("stdin", b"")
        env = {name: os.environ.get(name, "") for name in enclosure.get("env", ())}
        env |= {"LIBOS_GOAL": run.spec["goal"].replace("\0", "")} if run.spec["goal"] else {}
        return Spec(
            argv=self.args.get("argv") or ["bash", "-c", self.target],
            cwd=run.workspace / run.spec.get("cwd", ".") if run.workspace else Path("/tmp"),
            scratch=Path(),
            aliases={Path(alias): Path(run.spec["workspace"]) for alias in aliases},
            env=env | run.secrets.env | (egress.env if egress else {}),
            expose=[*map(Path, enclosure.get("expose", ()))],
            masked=run.protected.private,
            files=egress.files if egress else {},
            listeners=egress.listeners if egress else {},
            limits=Limits(None if time == allowances.UNLIMITED else time / 1000, **amounts),
            sandbox=Sandbox(**enclosure.get("sandbox", {})),
            stdin=stdin.encode() if isinstance(stdin, str) else stdin,
            inherit=self.inherit,
            scrub=run.secrets.filter if run.secrets else None,
        )

    def _run(self, site: "Site", spec: "Spec", egress: "Egress | None") -> Leaf:
        from libos.sandbox.container.command import Command

        with ExitStack() as stack:
            portal = None
            if self.has_portal:
                from libos.kernel.portal import Portal

                portal = stack.enter_context(Portal(self._process, self, spec.scratch))
                spec = replace(spec, mounts=[*spec.mounts, portal.mount], env=spec.env | portal.env)
            if egress:
                stack.enter_context(egress)
            ready = site.ready or site.make_ready(spec)
            self._command = Command(spec)
            if self.cancelled or self.run.stopped:
                self._command.stop()
            ended = self._command.run(ready)
        for outlet in (egress, portal):
            if outlet and outlet.unwinding:
                raise outlet.unwinding
        self.extras.update(peak=ended.peak, sandbox=ended.backend)
        return {
            "exit_code": ended.exit_code,
            "stdout_bytes": ended.stdout,
            "stderr_bytes": ended.stderr,
            "limit": ended.limit,
            "error": ended.error,
            "hidden": [],
            "notes": [*egress.denials] if egress else [],
            "peak": ended.peak,
        }

    def succeed(self, value: Any) -> None:
        """A command that was stopped has no outcome: it runs again when its process does."""
        self._value = value
        if value["limit"] != "stopped":
            super().succeed(value)

    def abort(self) -> None:
        if self._command:
            self._command.stop()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with self._command.paused() if self._command else ExitStack(), super().waiting():
            yield

    def unpin(self) -> None:
        """Its changes will never be on record, as their transaction has failed."""
        self._held.close()
        self.run.performing.discard(self)  # or its process would wait for them without end

    def conclude(self, state: State, recorded: bool) -> None:
        """Commit the changes with the outcome, or put them on record as set aside."""
        if self.run.journal.store.remote:  # where this job may have to run again
            self.run.journal.then(self._held.close)
        else:
            self._held.close()  # `gc` can't come between this job and its commit
        if self._changes:
            self._judge(state, recorded, self._changes)
        if self._spec:
            tree, veils = self.extras.get("tree", state.tree), self._authority.veils
            ran = partial(spares.ran, self.run, self._plan, veils, self._spec, tree)
            self.run.journal.then(ran)

    def _judge(self, state: State, recorded: bool, changes: ChangeSet) -> None:
        run = self.run
        authority = run.authority(state, run.journal.account(state), None)
        weighing = Weighing(authority, self._writes, first=True)
        ruling, held = changesets.judge(self._writes, authority)
        judged: Leaf = {"before": changes.before, "after": changes.after, "verdict": ruling.verdict}
        judged |= weighing.marks(ruling) | (
            {"labelled": sorted(state.labels)} if state.labels else {}
        )
        why = ruling.reason
        if not recorded or state.ended or "error" in self.extras:
            why = "The command was interrupted."
        elif self._value["limit"]:
            why = self._value["error"]
        elif ruling.verdict == "defer":
            self.end(None, freeze(self._value), {"deferred": [*changes]})
        elif ruling.verdict == "deny":
            self._refuse(why, ruling.rules)
            self.extras |= judged if ruling.by == "policy" else {}
        else:
            try:
                tree = changes.onto(run.journal.store, state.tree)
                uses = {"uses": ruling.uses} if ruling.uses else {}
                return self.extras.update(judged, tree=tree, **uses)
            except Conflict as conflict:
                why = f"Another call changed {printable(', '.join(conflict.paths[:5]))} meanwhile."
                self._refuse(why, [])
        leaf = {"kind": "aside", "step": self.number, "before": changes.before}
        said = {"reason": why, "held": [*map(os.fsencode, held)]}
        run.journal.append(state, leaf | {"aside": changes.after}, freeze(said))

    def _refuse(self, why: str, rules: list[str]) -> None:
        reason = f"{why} So none of the command's changes are on the branch: they are set aside."
        self.end("Denied", freeze([reason, rules]), self._value)

    def present(self, value: Any, notes: Any) -> ExecResult:
        if not isinstance(value, dict) or "exit_code" not in value:  # a person's word that it ran
            return ExecResult(0, str(value or "").encode(), b"", None, None, {}, [], [])
        if notes:
            self.deferred = ChangeSet(*notes["deferred"])
        return ExecResult(**value)


def _withheld(stage: "Stage") -> list[str]:
    """Each folder of git objects that is hidden, with why and what to do."""
    return [
        printable(
            f"{path} (Git won't work: this repository tracks {cause}, which the process may not "
            f"read, so its objects are hidden too. {UNTRACK})"
        )
        for path, cause in stage.withheld.items()
    ]


def _last_commands_tree(state: State) -> str | None:
    """What the latest command that has ended started from, or else the branch's first tree."""
    ran = (it for it in reversed(state.steps) if it.op == "exec" and it.outcome and not it.refused)
    at = next((step.call for step in ran), 0)
    found = bisect_right(state.trees, at, key=lambda each: each[0])
    return state.trees[max(found - 1, 0)][1] if state.trees else None


async def execute(process: "Process", call: ExecCall) -> ExecResult:
    result: ExecResult = await process._make(call)
    if call.deferred:
        if call.key is not None:
            process = process.keyed(f"{call.key} (changes)")
        try:
            await process._make(Commit(process.run, call.number, call.deferred))
        except Denied as error:
            error.result = result
            raise
    return result
