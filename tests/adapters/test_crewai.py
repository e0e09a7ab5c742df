"""Runs `crewai_cases.py` in CrewAI's own environment."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.adapters.drivers import crewai


@pytest.mark.slow
def test_what_is_particular_to_crewai(tmp_path):
    cases = Path(__file__).with_name("crewai_cases.py")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    command = [crewai.python(), "-m", "pytest", *options, cases]
    env = {**os.environ, **crewai.away_from_home()}
    ran = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
