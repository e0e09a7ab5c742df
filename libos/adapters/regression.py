"""One test's processes, recorded in a store of its own or replayed from the file.

For a replay it stands in for the three ways to begin: `attach`, `start` and `resume`.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from libos.adapters import cassette, recording, sdks
from libos.adapters.divergence import Comparing
from libos.errors import Diverged
from libos.kernel import loading, policies, replay
from libos.kernel.attached import Attached
from libos.kernel.attaching import Attaching
from libos.kernel.images import Loaded
from libos.kernel.inspector import Inspector
from libos.kernel.journal import Journal
from libos.kernel.kernel import Kernel
from libos.kernel.process import Process
from libos.kernel.reports import Report
from libos.kernel.run import Run, Scope
from libos.kernel.state import State
from libos.network.secrets import NONE
from libos.policy.policy import Policy

Patch = Callable[[Any, str, Any], None]


class Regression:
    def __init__(self, file: Path, home: Path, replaying: bool) -> None:
        self.file, self.replaying = file, replaying
        self.divergence: list[str] = []
        self._kernel = Kernel(home=home, database="")
        self._kernels: list[Inspector] = [self._kernel]
        self._unclaimed: list[State] = []
        self._named: dict[str, tuple[State, Scope]] = {}
        self._scopes: dict[str, Scope] = {}
        self._claims: Counter[str] = Counter()
        self._started: dict[str, tuple[Process, Loaded, State]] = {}
        self._keyless = recording.keyless(replaying)

    def begin(self, patch: Patch) -> None:
        self._journal = self._kernel._journal()
        for name in ("_journal", "_exists"):
            patch(Inspector, name, self._rehomed(getattr(Inspector, name), patch))
        if self.replaying:
            states = cassette.restore(self._journal, self.file)
            self._unclaimed = [state for state in states if not (state.parent or state.source)]
            sdks.install(recording.route)
            patch(sdks, "routes", [self._offline])
            patch(Attaching, "claim", lambda attaching, journal: self._attach(attaching, journal))
            patch(Attached, "add_goal", lambda *_: None)
            patch(replay, "Tape", lambda state, _: Comparing(state, self.divergence))
            patch(Kernel, "start", lambda *args, **options: self._start(*args, **options))
            patch(Kernel, "resume_async", lambda kernel, pid, **_: self._resume(kernel, pid))
        self._keyless.__enter__()

    def _rehomed(self, method: Callable[[Inspector], Any], patch: Patch) -> Any:
        """Even a kernel that the application made as it was imported leaves its own store alone."""

        def rehomed(kernel: Inspector) -> Any:
            if kernel not in self._kernels:
                self._kernels.append(kernel)
                patch(kernel, "home", self._kernel.home)
                patch(kernel, "place", self._kernel.place)
                patch(kernel, "_opened", None)
            return method(kernel)

        return rehomed

    def end(self) -> str | None:
        """After the test's body: why it fails, if it does."""
        if not self.replaying:
            if not self._kernel.ps(all=True):
                return "The test started no libos process, so there is nothing to record."
            cassette.save(self._journal, self.file)
            return None
        for tape in filter(None, (scope.tape for scope in self._scopes.values())):
            self._journal.read(type(tape).leftover, tape)
        never = (
            f"{state.spec['name']} is on record, but never began." for state in self._unclaimed
        )
        return next(iter(self.divergence), None) or next(never, None)

    def close(self) -> None:
        self._keyless.__exit__(None, None, None)
        for kernel in self._kernels:
            if isinstance(kernel, Kernel):
                kernel.close()

    def _diverge(self, why: str) -> NoReturn:
        self.divergence.append(why)
        raise Diverged(why)

    def _offline(self, provider: str, sdk: Any, is_async: bool) -> sdks.Send:
        return recording.route(provider, sdk, is_async) or self._diverge(
            f"The {provider} SDK was asked outside `recording(proc)`, so there is no reply to give."
        )

    def _take(self, spec: Mapping[str, Any], policy: Policy) -> State:
        """The next process of that name. A name may be random, so else the next of that kind."""
        name, kind = spec["name"], (bool(spec["image"]), spec.get("session", False))
        like = [
            it for it in self._unclaimed if (bool(it.spec["image"]), it.spec["session"]) == kind
        ]
        if not like:
            self._diverge(f"{name} began, but the recording has no such process.")
        state = next((it for it in like if it.spec["name"] == name), like[0])
        self._unclaimed.remove(state)
        for key in ("grants", "budget"):
            if spec[key] != state.spec[key]:
                self._diverge(
                    f"{name} has other {key} than in its recording.\n"
                    f"  recorded: {state.spec[key]}\n  now:      {spec[key]}"
                )
        for change in self._kernel.what_if(state.pid, policy):
            self._diverge(
                f"{name} diverged from its recording at step {change.step}: the policy's verdict "
                f"on {change.op} {change.target!r} was {change.was}, and is now {change.now}."
            )
        return state

    def _attach(self, attaching: Attaching, journal: Journal) -> Run:
        spec, mode = attaching._spec, attaching._mode
        state, scope = self._named.get(spec["name"], (None, Scope()))
        if mode == "new" or state is None or self._claims[state.pid] == state.epoch:
            state, scope = self._take(spec, policies.for_start(attaching.policy)), Scope()
        if mode != "session" or scope.tape is None:
            scope = Scope(Comparing(state, self.divergence))
        self._claims[state.pid] += 1
        self._named[spec["name"]] = self._named[state.pid] = state, scope
        run = Run(journal, state, Policy.permissive())
        run.tools, run.on_defer, run.replaying = dict(attaching._tools), attaching.on_defer, True
        run.scope = self._scopes[state.pid] = scope
        return run

    def _start(self, kernel: Kernel, image: Any, goal: str = "", **_: Any) -> str:
        loaded = Loaded.read(image)
        spec, own = loaded.spec(), loaded.image.policy and loaded.folder / loaded.image.policy
        state = self._take(spec, policies.for_start(kernel._policy, own))
        process = loading.process_for(
            kernel._journal(), state, Policy.permissive(), NONE, loaded, {}
        )
        process.run.spec, process.run.goal = {**state.spec, "image": spec["image"]}, goal
        self._started[state.pid] = process, loaded, state
        return state.pid

    async def _resume(self, kernel: Kernel, pid: str) -> Report:
        if pid in self._started:
            process, loaded, state = self._started.pop(pid)
            try:
                await replay.replay(process, loaded.program, state)
            except Diverged as error:
                self._diverge(str(error))
        return kernel.show(pid)
