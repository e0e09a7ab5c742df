"""Each runaway ends at its limit. Every one is bounded, and capped besides, in case it doesn't."""

import pytest

from libos.limits import MIB
from libos.sandbox.container.spec import Limits
from tests.needs import needs_program

# 20 s of CPU, 1 GiB of address space and 128 MiB a file, for each process.
CAP = "ulimit -t 20; ulimit -v 1048576; ulimit -f 131072 2>/dev/null;"


def ended_at(host, limit, script, expose=(), **limits):
    ended = host.run(CAP + script, limits=Limits(**{"seconds": 20, **limits}), expose=list(expose))
    assert ended.limit == limit, ended
    assert f"its {limit} limit" in ended.error
    assert ended.exit_code != 0
    return ended


@pytest.mark.slow
def test_a_loop(host):
    ended = ended_at(host, "time", "trap '' TERM; while :; do :; done", seconds=0.6)
    assert ended.peak["ms"] >= 600
    assert ended.peak["cpu_ms"] > 0


def test_a_fork_bomb(host):
    bomb = (
        "f() { if (($1)); then f $(($1 - 1)) & f $(($1 - 1)) & fi; sleep 10; }; f 6"  # 254 at most
    )
    assert 20 <= ended_at(host, "processes", bomb, processes=20).peak["processes"] < 60


@needs_program("gcc")
def test_memory_hogs_that_each_stay_under_the_limit(host, attempt):
    hogs = f"for i in 1 2 3 4; do {attempt} 50 & done; wait"
    assert ended_at(host, "memory", hogs, [attempt], memory=100 * MIB).peak["memory"] > 90 * MIB


@pytest.mark.parametrize(
    "filler",
    [
        "head -c 64M /dev/zero >big",
        "for to in . ~ /tmp; do head -c 3M /dev/zero >$to/part; done; sleep 10",
        "exec 3>a 4>b; rm a b; head -c 6M /dev/zero >&3; head -c 6M /dev/zero >&4; sleep 10",
    ],
    ids=["one-file", "spread", "unlinked"],
)
def test_a_disk_filler(host, filler):
    assert 8 * MIB < ended_at(host, "disk", filler, disk=8 * MIB).peak["disk"] < 16 * MIB


def test_a_flood_of_output(host):
    ended = ended_at(host, "output", "head -c 1M /dev/zero; sleep 10", output=1000)
    assert ended.stdout == bytes(1000)
