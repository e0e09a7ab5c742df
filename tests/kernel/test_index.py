"""A process's row lags behind its calls, and no reader may ever see that."""

import random

import pytest

import libos
from libos.kernel import index


@pytest.mark.parametrize("seed", range(4))
def test_every_writer_finds_the_last_record_wherever_a_stride_falls(open_kernel, monkeypatch, seed):
    monkeypatch.setattr(index, "STRIDE", 8)
    rng, owners = random.Random(seed), [open_kernel(), open_kernel()]
    for _ in range(6):
        procs = [rng.choice(owners).attach("p") for _ in range(6)]
        steps = dict.fromkeys((proc.pid for proc in procs), 0)
        for proc in rng.choices(procs, k=rng.randrange(20)):
            proc.sync(proc.now())
            steps[proc.pid] += 1
        other = open_kernel()
        assert {each.pid: each.steps for each in other.ps()} == steps

        def pause_each(journal, pids=(*steps,)):
            """One transaction that reads a process for the first time after it has appended."""
            for pid in pids:
                journal.append(journal.state(pid), {"kind": "pause", "as": "operator"})

        other._journal().write(pause_each, other._journal())
        assert len(other.kill_all()) == 6
        other.verify()


def test_a_name_that_two_processes_have_is_refused_with_the_latest_pid(kernel):
    for _ in range(2):
        with kernel.attach("twin") as proc:
            pass
    with pytest.raises(libos.BadInput, match=f"2 processes are named 'twin'.*latest is {proc.pid}"):
        kernel.show("twin")
