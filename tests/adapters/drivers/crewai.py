"""A crew of one, in an environment of its own: CrewAI needs an older OpenAI SDK than the others."""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

PAUSES = False
ROOT = Path(__file__).parents[3]
PINNED = ["crewai==1.15.56"]


def python():
    """Made once for each version of the project's dependencies, by whoever comes first."""
    folder = ROOT / ".venv-crewai"
    stamp, path = folder / "installed", folder / "bin" / "python"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(PINNED).encode())
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path.exists() and stamp.exists() and stamp.read_text() == wanted.hexdigest()):
            uv = [sys.executable, "-m", "uv", "--quiet"]
            make = ["venv", "--allow-existing", "--python", sys.executable, folder]
            install = ["pip", "install", "--python", path, "--editable", f"{ROOT}[crewai]"]
            for words in (
                make,
                [*install, *PINNED, "pytest", "pytest-asyncio", "pytest-timeout", "hypothesis"],
            ):
                subprocess.run([*uv, *words], check=True)
            stamp.write_text(wanted.hexdigest())
    return str(path)


def away_from_home():
    """Importing CrewAI writes to the home folder, and reads a login there."""
    (home := ROOT / ".venv-crewai" / "home").mkdir(exist_ok=True)
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {"HOME": str(home), "XDG_DATA_HOME": str(home), "XDG_CACHE_HOME": cache}


def load():
    os.environ.update(away_from_home())
    import crewai
    import genai_prices.data  # noqa: F401
    import openai.resources.chat  # noqa: F401

    import libos.adapters.crewai  # noqa: F401

    crewai.LLM("gpt-4o", api_key="unused")  # which imports much more


def run(job):
    os.environ["CREWAI_STORAGE_DIR"] = str(job.folder)
    from crewai import Agent, Crew, Task
    from crewai.tools import tool

    from libos.adapters.core import conversation
    from libos.adapters.crewai import govern

    tools = [*map(tool, job.tools)]
    agent = Agent(role="Payer", goal="Pay", backstory="Careful", llm="gpt-4o", tools=tools)
    task = Task(description="{request}", expected_output="A word", agent=agent)
    crew = govern(Crew(agents=[agent], tasks=[task], cache=True), job.policy)
    with conversation(job.conversation, job.context):
        return crew.kickoff({"request": job.prompt}).raw
