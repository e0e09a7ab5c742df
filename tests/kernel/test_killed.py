import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_run_killed_at_200_random_moments_repeats_nothing_and_loses_nothing(folder):
    script = Path(__file__).with_name("killed_run.py")
    done = subprocess.run([sys.executable, script, "200"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kills, unknown = map(int, done.stdout.split())
    assert kills >= 200
    assert unknown > 0, "no kill landed inside an external call"
