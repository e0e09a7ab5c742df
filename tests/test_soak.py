import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak import trends

RUN = """import pathlib, sys
from benchmarks.soak.__main__ import SANDBOXED, soak
rows, done = soak(pathlib.Path(sys.argv[1]), 0, 100, SANDBOXED)
print(done, *(row.work for row in rows), sep="\\n")"""


@pytest.mark.slow
@pytest.mark.sqlite
def test_a_server_does_every_operation_of_the_soak_and_its_log_verifies(tmp_path):
    said = subprocess.check_output(
        [sys.executable, "-c", RUN, tmp_path], cwd=Path(__file__).parents[1]
    )
    done, *rows = said.decode().splitlines()
    assert re.fullmatch(r"1 rounds after the warm-up. The log's \d{3} records verify.", done)
    assert {"Memory", "Latency: approval", "Server's CPU time: console"} <= {*rows}


def test_growth_fails_the_soak_and_a_passing_spike_does_not():
    flat, growing, spiked = [100] * 300, [*range(100, 400)], [100] * 270 + [900] * 30
    for values, result in ((growing, "**missed**"), (spiked, "met")):
        rows = [*trends.growth(dict.fromkeys(trends.SIZES, values))]
        for kind in trends.TIMES:
            rows += trends.slowing({(kind, "run"): values}, {(kind, "run"): flat})
        assert [row.result for row in rows] == [result] * 5
