"""What an adapter adds to each tool call of its framework, against a bare durable call.

The frameworks are in the environments of the tests, so each is timed there, with the bare call.
"""

import json
import os
import subprocess
from pathlib import Path

from benchmarks.runtimes.on_frameworks import FRAMEWORKS
from benchmarks.table import within

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = {"CrewAI": ".venv-crewai"}


def run(folder):
    for name in FRAMEWORKS:
        python = ROOT / ENVIRONMENTS.get(name, ".venv") / "bin" / "python"
        if not python.exists():
            raise FileNotFoundError(f"{python} is missing: `make test` installs {name}")
        command = [python, "-m", "benchmarks.runtimes.on_frameworks", name, folder]
        env = os.environ | {"CREWAI_STORAGE_DIR": str(folder)}
        printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
        times = json.loads(printed.splitlines()[-1])
        added = times["governed"] - times["plain"]
        yield within(f"Added to a tool call: {name}", added, times["bare"], "bare call", 1.5)
