"""Going over a recorded run again without touching anything."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from libos.audit import pages
from libos.audit.values import freeze
from libos.errors import Diverged, StoreError
from libos.kernel import failures, index, lifecycle, tracking
from libos.kernel.history import Step
from libos.kernel.journal import Journal
from libos.kernel.process import Process
from libos.kernel.runner import Program, drive
from libos.kernel.state import State
from libos.kernel.tape import Tape

Progress = Callable[[int, int], object]
PROGRESS_EVERY = 2048  # records, or steps


@dataclass(frozen=True)
class Replayed:
    pid: str
    state: str
    steps: int
    result: Any
    error: str | None


def private_fold(journal: Journal, name: str, progress: Progress | None = None) -> State:
    """A state that no later record changes. This is the first half of `progress`."""
    pid, cut, parts = index.find_pid(journal.store, name), None, []
    while pid:
        opening = tracking.opening(journal, pid)[0]
        positions = pages.links(journal.log, journal.rows("pid = ?", pid)[0].last)
        if cut is not None and positions[-1] < cut:
            raise journal.store.tampered(f"records of process {pid} are missing")
        cut = positions[-1] if cut is None else cut
        parts.append((pid, positions[: bisect_right(positions, cut)]))
        pid, cut = opening.get("source", ""), min(cut, opening.get("cut", cut))
    state, done, total = State(journal.log), 0, sum(len(positions) for _, positions in parts)
    for pid, positions in reversed(parts):
        for position, leaf in pages.leaves(journal.log, pid, positions):
            state.fold(position, leaf)
            if progress and not (done := done + 1) % PROGRESS_EVERY:
                progress(done, 2 * total)
    return state.check_whole()


def telling(progress: Progress, state: State) -> Callable[[Step], None]:
    """The second half."""

    def tell(step: Step) -> None:
        if not step.number % PROGRESS_EVERY:
            progress(len(state.steps) + step.number, 2 * len(state.steps))

    return tell


async def replay(
    process: Process, program: Program, state: State, pause: Callable[[Step], None] | None = None
) -> Replayed:
    """`state` is a private fold. Raises Diverged."""
    run = process.run
    run.replaying = True

    def load(_: None) -> tuple[Tape, dict[str, Any]]:
        ending = state.records.read(state.ending)[1] if state.ending else {}
        return Tape(state, [step for step in state.steps if not step.parent]), ending

    tape, was = run.journal.read(load)
    run.scope.tape, tape.pause = tape, pause
    _, result, error = await drive(process, program)
    if interruption := failures.among(error, StoreError | KeyboardInterrupt):
        raise interruption
    finished = state.ended in ("done", "failed")
    if finished or not tape.played:  # else the record just stops, and so does the replay
        fields, now = lifecycle.ending(run, result, error)
        if fields["as"] == "paused":
            raise Diverged(now["error"])
        if leftover := run.journal.read(lambda _: tape.leftover()):
            raise Diverged(f"{leftover}\nIt ended with: {now.get('error')}")
        if finished and freeze(now) != freeze(was):
            raise Diverged(
                "The program made the same calls, but ended differently.\n"
                f"  recorded: {_brief(was)}\n  now:      {_brief(now)}"
            )
    return Replayed(state.pid, state.state, len(state.steps), was.get("result"), was.get("error"))


def _brief(ending: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value!r:.500}" for name, value in ending.items())
