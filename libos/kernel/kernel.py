"""The kernel as an application holds it: starting, attaching, resuming and replaying processes."""

import asyncio
import time
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, cast

from libos.audit.records import Leaf
from libos.errors import BadInput
from libos.kernel import lifecycle, loading, policies
from libos.kernel.attached import Attached
from libos.kernel.attaching import Attaching
from libos.kernel.branches import Branches
from libos.kernel.callers import forget_loops
from libos.kernel.exports.exporting import Exports
from libos.kernel.hosting import Foreground, hand_over, serve
from libos.kernel.inspector import PathLike
from libos.kernel.people import who
from libos.kernel.primitives.model import close_clients
from libos.kernel.process import Process
from libos.kernel.replay import Replayed, private_fold, replay, telling
from libos.kernel.reports import Report
from libos.kernel.review import Changed, what_if
from libos.kernel.run import Run, Watch
from libos.kernel.runner import Program
from libos.kernel.settings import Settings
from libos.kernel.state import State
from libos.kernel.tools import by_name
from libos.memory.private import wait_for_cleaner
from libos.network.secrets import NONE
from libos.policy.policy import Policy

if TYPE_CHECKING:
    from libos.kernel.erasure import Erasure
    from libos.kernel.stepping import Stop

T = TypeVar("T")
Tools = Iterable[Callable[..., Any]]


class Kernel(Branches, Exports):
    """One store, made on first use. Safe to share between threads and across `fork()`."""

    def __init__(
        self,
        policy: policies.Source = None,
        home: PathLike | None = None,
        clock: Callable[[], float] = time.time,
        database: str | None = None,
        evidence: PathLike | None = None,
    ) -> None:
        """`database` is a PostgreSQL URL, or "" for SQLite whatever LIBOS_DATABASE_URL says.

        `evidence` is a bundle or a copy of someone's store, to be read in place of a store.
        """
        super().__init__(home, clock, database, evidence)
        self._policy = policy
        if policy is not None and not isinstance(policy, Policy):
            # A broken file is reported now. It is read again whenever a process is taken up.
            self._policy = policies.load(policy).path
        self._attached: weakref.WeakSet[Attached] = weakref.WeakSet()

    def attach(
        self,
        name: str,
        tools: Tools = (),
        *,
        goal: str = "",
        grants: lifecycle.Specs | None = None,
        budget: Mapping[str, float | str] | None = None,
        context: Mapping[str, Any] | None = None,
        workspace: PathLike | None = None,
        resume: bool = False,
        session: bool = False,
        on_defer: Literal["wait", "raise"] = "wait",
        watch: Watch | None = None,
        **options: Unpack[Settings],
    ) -> Attached:
        """Make the calling code a process.

        With `resume`, take up the unfinished one of this name from its top; with `session`,
        continue it at its end. Either starts a new one if there is none. `goal` is what the user
        asked for, in their own words.
        """
        if on_defer not in ("wait", "raise"):
            raise BadInput(f"on_defer is 'wait' or 'raise', not {on_defer!r}.")
        if resume and session:
            raise BadInput("Give resume=True or session=True, not both.")
        mode = "session" if session else "resume" if resume else "new"
        attaching = Attaching(
            name, by_name(tools), grants, budget, context, workspace, mode, options
        )
        attaching.policy, attaching.on_defer, attaching.watch = self._policy, on_defer, watch
        attaching.goal = lifecycle.check_goal(goal)
        journal = self._journal()
        if workspace is not None:
            self.recover()
        process = Attached(lambda: attaching.claim(journal), session)
        self._attached.add(process)
        return process

    def start(
        self,
        image: PathLike | Mapping[str, Any],
        goal: str = "",
        *,
        workspace: PathLike | None = None,
        context: Mapping[str, Any] | None = None,
        detach: bool = False,
        cwd: str = ".",
    ) -> str:
        """Create a process, ready for `resume` or, with `detach`, for `serve`. Returns its pid.

        `image` is a file, or a mapping with the same keys and paths from the current folder.
        `cwd` is the working folder, within the workspace.
        """
        from libos.kernel.images import Loaded

        loaded = Loaded.read(image)
        own = loaded.image.policy and loaded.folder / loaded.image.policy
        policy = policies.for_start(self._policy, own)
        spec = loaded.spec() | {"goal": goal, "context": lifecycle.check_context(context)}
        spec |= {"workspace": _workspace(workspace, spec), "session": False, "detached": detach}
        spec |= {"cwd": lifecycle.check_cwd(cwd), "aliases": lifecycle.aliases(workspace)}
        journal = self._journal()
        self.recover()
        with lifecycle.prepared(journal, spec, policy) as record:
            return journal.write(lambda _: lifecycle.start(journal, record, policy)).pid

    async def resume_async(
        self, pid: str, *, wait: bool = False, watch: Watch | None = None
    ) -> Report:
        """Run a process of an image, and all below it, from where they are until they end.

        Unless `wait`, also return when only a person or a message could move them on. A process
        that is running elsewhere is just unpaused.
        """
        journal = self._existing()
        journal.store.check_own()
        before = self.show(pid)
        if before.state == "paused" and (before.owned or not before.image):
            self.unpause(before.pid)
            return self.show(before.pid)
        state = self._read(before.pid, lambda _, state: state)
        foreground = Foreground(journal, state, watch or Watch(), wait)
        if before.state == "done":
            with suppress(BadInput):  # all below it have ended too
                self.unpause(state.pid)
        else:
            foreground.take_up(state, self._policy_for(state), who(None))
        await foreground.run()
        return self.show(state.pid)

    def resume_detached(self, pid: str) -> Report:
        """As `resume`, but it and all below it are left for `serve` to run."""
        journal, before = self._existing(), self.show(pid)
        state = self._read(before.pid, lambda _, state: state)
        if before.owned and self._policy is not None:
            raise BadInput(f"Process {state.pid} is running, so it can't be given another policy.")
        if before.owned or before.state == "done" or (before.paused and not before.image):
            self.unpause(state.pid)
        else:
            loading.recorded_image(state)  # whoever resumes it should be the one to see a fault
            hand_over(journal, state, self._policy_for(state), who(None))
        return self.show(state.pid)

    def _policy_for(self, state: State) -> Policy:
        store = state.records.store
        return policies.for_resume(self._policy, store, state.policy_path, state.policy_digest)

    async def serve_async(self, stop: asyncio.Event | None = None) -> None:
        """Run every process of the store that is due, until `stop` is set or this is cancelled."""
        self._journal().store.check_own()
        with self._journal().owners.serving():
            await serve(self._journal(), stop or asyncio.Event())

    def is_served(self) -> bool:
        """Whether any OS process is serving this store."""
        return self._exists() and self._journal().owners.is_served()

    async def run_async(
        self,
        image: PathLike | Mapping[str, Any],
        goal: str = "",
        *,
        workspace: PathLike | None = None,
        context: Mapping[str, Any] | None = None,
        wait: bool = False,
        watch: Watch | None = None,
    ) -> Report:
        pid = await asyncio.to_thread(self.start, image, goal, workspace=workspace, context=context)
        return await self.resume_async(pid, wait=wait, watch=watch)

    async def replay_async(
        self,
        pid: str,
        program: Program | None = None,
        tools: Tools = (),
        image: PathLike | None = None,
    ) -> Replayed:
        """Run the program against its record, touching nothing. Raises Diverged.

        An attached process has no image, so give its `program`, and `tools` that return types.
        For evidence give that, or your own copy of its `image`.
        """
        process, program, state = self._for_replay(pid, program, tools, image)
        return await replay(
            process, program, state, self.progress and telling(self.progress, state)
        )

    def step_through(
        self,
        pid: str,
        program: Program | None = None,
        tools: Tools = (),
        image: PathLike | None = None,
        *,
        breaks: Iterable[int | str] = (),
    ) -> "Generator[Stop, None, Replayed]":
        """As `replay`, but it stops before each result, or each that `breaks` names."""
        from libos.kernel.stepping import stops

        return stops(self, *self._for_replay(pid, program, tools, image), breaks)

    def _for_replay(
        self, pid: str, program: Program | None, tools: Tools, image: PathLike | None = None
    ) -> tuple[Process, Program, State]:
        journal = self._existing()
        state = journal.read(lambda _: private_fold(journal, pid, self.progress))
        loaded = loading.for_replay(state, image, program is not None)
        if loaded:
            process = loading.process_for(journal, state, Policy.permissive(), NONE, loaded, {})
            program = loaded.program
        else:
            process = Process(Run(journal, state, Policy.permissive()))
            process.run.tools = by_name(tools)
        return process, cast(Program, program), state

    def run(
        self,
        image: PathLike | Mapping[str, Any],
        goal: str = "",
        *,
        workspace: PathLike | None = None,
        context: Mapping[str, Any] | None = None,
        wait: bool = False,
        watch: Watch | None = None,
    ) -> Report:
        """`start`, then `resume`."""
        _check_no_loop()
        pid = self.start(image, goal, workspace=workspace, context=context)
        return self.resume(pid, wait=wait, watch=watch)

    def resume(self, pid: str, *, wait: bool = False, watch: Watch | None = None) -> Report:
        _check_no_loop()
        return self._block(self.resume_async(pid, wait=wait, watch=watch))

    def replay(
        self,
        pid: str,
        program: Program | None = None,
        tools: Tools = (),
        image: PathLike | None = None,
    ) -> Replayed:
        _check_no_loop()
        return self._block(self.replay_async(pid, program, tools, image))

    def what_if(self, pid: str | None, policy: Policy | PathLike) -> list[Changed]:
        """The steps of one run, or of all, that another policy would have judged otherwise."""
        other = policies.load(policy, draft=True)
        return [*what_if(self._existing(), other, None if pid is None else self.find(pid))]

    def erase(
        self,
        *pids: str,
        context: Mapping[str, Any] | None = None,
        older_than: str | None = None,
        kill_failed: bool = False,
        yes: bool = False,
        by: str | None = None,
    ) -> "Erasure":
        """Erase the text of runs, on record. Without `yes`, only say what would go."""
        from libos.kernel.erasure import Request, erase

        return erase(self, self._policy, Request(pids, context, older_than, kill_failed), yes, by)

    def _block(self, work: Coroutine[Any, Any, T]) -> T:
        async def main() -> T:
            try:
                return await work
            finally:
                if self._opened:
                    await close_clients(self._opened)

        return asyncio.run(main())

    def close(self) -> None:
        """Sign and sync the log. A process that is still attached is left to be taken up again."""
        try:
            for dispatcher in [*self._opened.dispatchers.values()] if self._opened else ():
                dispatcher.shut()
            for process in [*self._attached]:
                process.detach()
        finally:
            if self._opened:
                wait_for_cleaner()
                forget_loops(self._opened)
                self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._opened:
                if dispatcher := self._opened.dispatchers.get(asyncio.get_running_loop()):
                    await dispatcher.close()
                await close_clients(self._opened)
        finally:
            self.close()


def _check_no_loop() -> None:
    if asyncio._get_running_loop():
        raise BadInput("On an event loop, await run_async, resume_async or replay_async instead.")


def _workspace(named: PathLike | None, spec: Leaf) -> str | None:
    """The current folder unless named. A home or root folder has to be named."""
    folder = lifecycle.check_workspace(Path.cwd() if named is None else named)
    if named is not None or not Path.home().resolve().is_relative_to(folder):
        return folder
    grants = lifecycle.check_grants(spec["grants"]).values()
    if any(op.startswith("fs.") for grant in grants for op in grant.ops):
        raise BadInput(
            f"The workspace would be all of {folder}. Run in a project's folder, or name this one "
            "with --workspace."
        )
    return None
