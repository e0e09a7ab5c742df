"""What an adapter adds to each tool call of its framework, against a bare durable call.

The frameworks are in the environments of the tests, so each is timed there, with the bare call.
A bare call is slower after a framework's own work than in a loop of its own, and no adapter can
add less than that. So the target is set against a bare call inside the framework's tool, and the
next row has the one in a loop.
"""

import json
import os
import subprocess
from pathlib import Path

import libos
from benchmarks.runtimes.on_frameworks import FRAMEWORKS
from benchmarks.table import within
from benchmarks.timing import expect, race, timed
from libos.adapters.core import Sessions

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = {"CrewAI": ".venv-crewai"}
WORK = {
    "usual": "Added to a tool call",
    "long": "The same, in a turn of 100 calls",
    "large": "The same, with a result of 10 MB",
}
TURNS, CALLS, ROUNDS = 100, 5, 20


def run(folder):
    for name in FRAMEWORKS:
        python = ROOT / ENVIRONMENTS.get(name, ".venv") / "bin" / "python"
        if not python.exists():
            raise FileNotFoundError(f"{python} is missing: `make test` installs {name}")
        command = [python, "-m", "benchmarks.runtimes.beside_frameworks", name, folder]
        env = os.environ | {"CREWAI_STORAGE_DIR": str(folder)}
        printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
        for load, times in json.loads(printed.splitlines()[-1]).items():
            yield from rows(name, load, times)
    yield _turns(folder)


def rows(name, load, times):
    work, added = f"{WORK[load]}: {name}", times["governed"]
    if load == "large":
        yield within(work, added, times["bare"], "bare call in a loop", 1.5)
    else:
        yield within(work, added, times["inside"], "bare call in its tool", 1.5)
        yield within("The same", added, times["bare"], "bare call in a loop")


def _turns(folder):
    with libos.Kernel(libos.Policy.permissive(), folder / "turns") as kernel:
        sessions = Sessions(kernel)

        def turn(id, calls=0):
            with sessions.turn(id, goal=os.urandom(8).hex()) as turn:
                for n in range(calls):
                    expect("the result", turn.call_sync("count", {"n": n}, dict), {"n": n})

        lengths = TURNS, 10 * TURNS
        for id in lengths:
            for _ in range(id):
                turn(id, CALLS)
        times = race({id: lambda id=id: timed(turn, id)[0] for id in lengths}, ROUNDS)
    work = f"To begin and end a turn, after {lengths[1]:,} of {CALLS} calls"
    return within(work, times[lengths[1]], times[TURNS], f"after {TURNS}", 1.5)
