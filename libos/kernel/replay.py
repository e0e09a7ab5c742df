"""Going over a recorded run again without touching anything."""

from dataclasses import dataclass
from typing import Any

from libos.audit.values import freeze
from libos.errors import Diverged
from libos.kernel import lifecycle
from libos.kernel.process import Process
from libos.kernel.runner import Program, drive
from libos.kernel.state import State
from libos.kernel.tape import Tape


@dataclass(frozen=True)
class Replayed:
    pid: str
    state: str
    steps: int
    result: Any
    error: str | None


async def replay(process: Process, program: Program, state: State) -> Replayed:
    """`state` is a private fold, which no later record changes. Raises Diverged."""
    run = process.run
    run.replaying = True

    def load(_: None) -> tuple[Tape, dict[str, Any]]:
        ending = state.records.read(state.ending)[1] if state.ending else {}
        return Tape(state, [step for step in state.steps if not step.parent]), ending

    tape, was = run.journal.read(load)
    run.scope.tape = tape
    _, result, error = await drive(process, program)
    if isinstance(error, KeyboardInterrupt):
        raise error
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
