import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak import trends

RUN = """import pathlib, sys
from benchmarks.soak.__main__ import SANDBOXED, soak
samples, records = soak(pathlib.Path(sys.argv[1]), 0, 100, SANDBOXED)
print(len(samples["Latency", "approval"]), records)"""


@pytest.mark.slow
@pytest.mark.sqlite
def test_a_server_does_every_operation_of_the_soak_and_its_log_verifies(tmp_path):
    said = subprocess.check_output(
        [sys.executable, "-c", RUN, tmp_path], cwd=Path(__file__).parents[1]
    )
    rounds, records = map(int, said.split())
    assert rounds == 1 and records > 200


@pytest.mark.parametrize("kind", trends.KINDS)
def test_growth_fails_the_soak_and_a_passing_spike_does_not(kind):
    [growing] = trends.rows({(kind, ""): [*range(100, 400)]})
    [spiked] = trends.rows({(kind, ""): [100] * 270 + [900] * 30})
    assert (growing.result, spiked.result) == ("**missed**", "met")
