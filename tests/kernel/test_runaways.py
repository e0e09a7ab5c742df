"""A runaway ends at its limit while another process works. Each is bounded, and capped besides."""

import asyncio

import pytest

from tests.needs import needs_bubblewrap

pytestmark = [needs_bubblewrap, pytest.mark.slow]
GRANTS = [{"op": ["exec", "fs.read", "fs.write"]}]
# For each process: 20 s of CPU, 1 GiB of address space and 128 MiB a file.
CAP = "ulimit -t 20; ulimit -v 1048576; ulimit -f 131072 2>/dev/null"
HOG = "{ head -c 300M /dev/zero; sleep 10; } | tail"
BOMB = "f() { if (($1)); then f $(($1 - 1)) & f $(($1 - 1)) & fi; sleep 10; }; f 6"  # 254 at most
RUNAWAYS = {
    "time": ("trap '' TERM; while :; do :; done", {"timeout": 0.8}),
    "processes": (BOMB, {"processes": 20}),
    "memory": (HOG, {"memory": "64MiB"}),
    "disk": ("for n in {1..64}; do head -c 1M /dev/zero > $n; done; sleep 10", {"disk": "4MiB"}),
}


@pytest.mark.parametrize("limit", RUNAWAYS)
async def test_a_runaway_ends_at_its_limit_while_another_process_carries_on(kernel, folder, limit):
    script, asked = RUNAWAYS[limit]
    async with (
        kernel.attach("wild", grants=GRANTS, workspace=folder) as wild,
        kernel.attach("calm", grants=GRANTS, workspace=folder) as calm,
    ):
        line = f"{CAP}; touch work; sleep 0.2; {script}"
        runaway, turns = asyncio.ensure_future(wild.exec(line, **{"timeout": 20, **asked})), 0
        while not runaway.done():
            turns += 1
            assert (await calm.exec("echo >> turns; sleep 0.02")).exit_code == 0
        ended = runaway.result()
        assert (ended.limit, ended.exit_code != 0) == (limit, True)
        assert f"its {limit} limit" in ended.error and "ask for a higher limit" in ended.error
        assert len(await calm.fs.read("turns")) == turns > 1
        assert (await wild.exec("ls")).stdout == ""
    assert kernel.log("wild")[0].result["peak"]["ms" if limit == "time" else limit] > 0
    assert "work" in [change.path for change in kernel.diff_aside("wild")[1]]
