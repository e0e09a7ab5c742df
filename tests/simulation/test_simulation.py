"""The simulator replaces parts of the standard library, so it gets an interpreter of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.breaks import BREAKS
from tests.simulation.scenario import FAULTS

pytestmark = [
    pytest.mark.sqlite,
    pytest.mark.skipif(sys.platform != "linux", reason="it fakes Linux's sync"),
]
ROOT = Path(__file__).parents[2]


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", "--json", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_a_few_runs_keep_every_promise():
    outcome = simulate("--runs", 24)
    assert outcome["broken"] == {}
    assert outcome["counts"]["runs"] == 24


@pytest.mark.slow
def test_a_forks_retry_counts_once_in_a_window_however_old_its_sources_step_is():
    assert simulate("--seed", 41851)["broken"] == {}


@pytest.mark.slow
def test_no_block_waits_for_a_late_outcome_that_a_full_disk_has_lost():
    assert simulate("--seed", 49096)["broken"] == {}


@pytest.mark.slow
def test_many_runs_meet_every_fault_and_keep_every_promise():
    outcome = simulate("--from", 25, "--runs", 400)
    assert outcome["broken"] == {}
    wanted = {f"fault: {fault} {point}" for point, faults in FAULTS.items() for fault in faults}
    wanted |= {f"record: {it}" for it in ("fork", "revoke", "erase", "cancel", "mail", "child")}
    wanted |= {"records lost in a power cut", "path: late outcome", "answer: retry"}
    assert wanted - outcome["counts"].keys() == set()


@pytest.mark.slow
def test_a_seed_gives_the_same_run_whatever_ran_before():
    seeds = range(1, 31)
    prints = simulate("--seed", *seeds)["prints"]
    assert simulate("--seed", *reversed(seeds))["prints"] == prints
    assert len({*prints.values()}) == len(seeds)


@pytest.mark.slow
def test_each_broken_promise_is_caught_by_its_own_check():
    outcomes = simulate("--break", "all", "--runs", 1000)
    for name, (promise, _, _) in BREAKS.items():
        caught = {said for broken in outcomes[name]["broken"].values() for said, _ in broken}
        assert promise in caught, name
    assert len({promise for promise, _, _ in BREAKS.values()}) == 9
