"""libos as a user gets it: installed with its declared dependencies, far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "test"]):
        run(*git, *words, env=env)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_a_fresh_install_runs_the_starter_agent_at_once(package, tmp_path):
    source, venv, user = tmp_path / "source", tmp_path / "venv", tmp_path / "user"
    shutil.copytree(ROOT / "libos", source / "libos", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv)
    run(*pip, "install", "--no-compile", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    user.mkdir()
    there = {"cwd": user, "env": {"HOME": str(user), "PATH": str(venv / "bin")}}
    run("agentctl", "init", **there)
    assert run("agentctl", "run", "agent.yaml", **there).startswith("Refunded 20")
    assert run("agentctl", "audit", "verify", **there).startswith("The log verifies")
    diagnosis = run("agentctl", "doctor", **there)  # with no bubblewrap on this PATH
    assert "not built" in diagnosis
    assert re.search(r"^missing +bubblewrap .*[Ii]nstall", diagnosis, re.M)
    assert next(venv.glob("lib/*/site-packages/libos/sandbox/guest/world.wit")).stat().st_size
    shutil.rmtree(venv)  # hundreds of megabytes, which pytest would keep
