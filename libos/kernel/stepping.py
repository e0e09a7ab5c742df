"""A replay that stops before it hands the program each result.

It runs on a thread and an event loop of its own, whose clock stands still at a stop.
"""

import asyncio
import linecache
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from libos import limits
from libos.errors import BadInput, Stopped
from libos.kernel.history import Step
from libos.kernel.process import Process
from libos.kernel.replay import Replayed, replay
from libos.kernel.reports import StepReport, report_step
from libos.kernel.runner import Program
from libos.kernel.state import State

if TYPE_CHECKING:
    from libos.kernel.kernel import Kernel
    from libos.memory.changes import Change

_KERNEL, _STANDARD = Path(__file__).parent, Path(sysconfig.get_path("stdlib"))


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str


@dataclass(frozen=True)
class Stop:
    pid: str
    step: StepReport
    inner: list[StepReport]
    """The calls that were made inside it, which are replayed with it."""
    where: list[Frame]
    """In the program's own code, the innermost last."""
    _kernel: "Kernel"

    def matches(self, *breaks: int | str) -> bool:
        """Each is a step's number, op, target, rule, verdict or outcome."""
        steps, wanted = (self.step, *self.inner), {*map(str, breaks)}
        said = ((str(it.step), it.op, it.target, it.verdict, it.outcome, *it.rules) for it in steps)
        return any(not wanted.isdisjoint(words) for words in said)

    def changes(self) -> list["Change"]:
        """To the files, from the start through this step."""
        return self._kernel.diff(f"{self.pid}@{self.step.step}")

    def read(self, path: str) -> bytes:
        """A file as it was after this step."""
        from libos.memory.branch import Branch

        folder, _, tree = self._kernel._tree(f"{self.pid}@{self.step.step}")
        branch = Branch(self._kernel._existing().store, folder, tree)
        return branch.read(branch.resolve(path))

    def fork(self, **otherwise: Any) -> str:
        """At this step, with the keywords of `Kernel.fork`."""
        return self._kernel.fork(self.pid, self.step.step, **otherwise)


class _Loop(asyncio.SelectorEventLoop):
    """A program's own `asyncio.timeout` must not run out while a person looks."""

    clock: tuple[float, float | None] = 0.0, None  # how far behind it is, and where it stands

    def time(self) -> float:
        behind, standing = self.clock
        return time.monotonic() - behind if standing is None else standing


class _Stepper:
    def __init__(self, kernel: "Kernel", process: Process, program: Program, state: State) -> None:
        self._kernel, self._process, self._program, self._state = kernel, process, program, state
        self.news: SimpleQueue[Stop | Replayed | BaseException] = SimpleQueue()
        self.go_on, self._one = threading.Semaphore(0), threading.Lock()
        self._loop, self._main = _Loop(), None
        self._inner: dict[int, list[Step]] = {}
        outermost: dict[int, int] = {}
        for step in state.steps:
            if step.parent:
                outermost[step.number] = outermost.get(step.parent, step.parent)
                self._inner.setdefault(outermost[step.number], []).append(step)

    def run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                ending = runner.run(replay(self._process, self._begin, self._state, self._pause))
            self.news.put(ending)
        except BaseException as error:
            self.news.put(error)

    def _begin(self, process: Process, goal: str) -> Any:
        self._main = self._program(process, goal)  # type: ignore[assignment]
        return self._main

    def _pause(self, step: Step) -> None:
        run, loop, state = self._process.run, self._loop, self._state
        with self._one:
            run.check()
            loop.clock = 0.0, (standing := loop.time())
            try:
                steps = [step, *self._inner.get(step.number, ())]
                own, *inner = run.journal.read(lambda _: [report_step(state, it) for it in steps])
                self.news.put(Stop(state.pid, own, inner, self._where(), self._kernel))
                self.go_on.acquire()
            finally:
                loop.clock = time.monotonic() - standing, None

    def _where(self) -> list[Frame]:
        """A call that is a task of its own has none of the program above it."""
        awaiting: list[FrameType] = []
        outer: Any = self._main
        while frame := getattr(outer, "cr_frame", None):
            awaiting.append(frame)
            outer = outer.cr_await
        above = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        return _own(reversed(above)) or _own(awaiting)


def _own(frames: Iterable[FrameType]) -> list[Frame]:
    places = ((it.f_code.co_filename, it.f_lineno, it.f_code.co_name) for it in frames)
    return [
        Frame(file, line, function, linecache.getline(file, line).strip())
        for file, line, function in places
        if not file.startswith(f"{_KERNEL}/")
        and (not file.startswith(f"{_STANDARD}/") or "-packages/" in file)
    ]


def stops(
    kernel: "Kernel", process: Process, program: Program, state: State, breaks: Iterable[int | str]
) -> Generator[Stop, None, Replayed]:
    breaks = [breaks] if isinstance(breaks, int | str) else [*breaks]
    if not all(isinstance(each, int | str) for each in breaks):
        raise BadInput("A breakpoint is a step's number, op, target, rule, verdict or outcome.")
    stepper = _Stepper(kernel, process, program, state)
    thread = threading.Thread(target=stepper.run, name="libos-stepping", daemon=True)
    thread.start()
    try:
        while isinstance(news := stepper.news.get(), Stop):
            if not breaks or news.matches(*breaks):
                yield news
            stepper.go_on.release()
    finally:
        process.run.stop(Stopped("The replay was left."))
        stepper.go_on.release()
        thread.join(limits.LATE_OUTCOME_SECONDS)
    if isinstance(news, BaseException):
        raise news
    return news
