"""`python -m benchmarks.soak`: progress on stderr, a table on stdout, and 1 if anything grew."""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

from benchmarks import table
from benchmarks.runtimes.served import served
from benchmarks.soak import trends
from benchmarks.soak.load import SANDBOXED, Load
from benchmarks.timing import expect
from tests.quiet import QUIET
from tests.scripted_model import ScriptedModel

WARM_UP = 0.2  # of the time
COMPARISON = 0.1  # of the time, added at its end


def soak(folder, seconds, share, left_out=()):
    """The rows, and a line about the work that was done. It uses this `share` of a core.

    Times are set against a new server's, in turns, as the machine may be busier by the end.
    """
    with ScriptedModel(repeat("ok", 1_000_000)) as model:
        os.environ.update(model.env, OPENAI_API_KEY="none")
        with loaded(folder / "soaked", left_out) as soaked:
            keep_up([soaked], seconds * WARM_UP, share)
            keep_up([soaked], seconds * (1 - WARM_UP), share)
            sizes = soaked.samples.sizes
            with loaded(folder / "new", left_out) as new:
                keep_up([new], 0, share)
                keep_up([soaked, new], seconds * COMPARISON, share)
    rows = [*trends.growth(sizes), *trends.slowing(soaked.samples.times, new.samples.times)]
    rounds, records = len(sizes["Memory"]), soaked.kernel.verify().records
    return rows, f"{rounds:,} rounds after the warm-up. The log's {records:,} records verify."


@contextmanager
def loaded(folder, left_out):
    folder.mkdir()
    with served(folder / "store") as (kernel, server):
        load = Load(folder / "work", kernel, server.port)
        for name in left_out:
            del load.operations[name]
        try:
            yield SimpleNamespace(kernel=kernel, load=load, samples=trends.Samples(server))
        finally:
            lines = server.log.read_text().splitlines()
            trouble = [it for it in lines if re.search("Traceback|failed|Error|was lost", it)]
            expect(f"trouble in the server's log {trouble[:5]}", bool(trouble), False)


def keep_up(servers, seconds, share):
    """Take new samples, in one whole round or more."""
    for server in servers:
        server.samples.clear()
    began = said = time.monotonic()
    while not server.samples.sizes or time.monotonic() < began + seconds:
        for server in servers:
            one_round(server.load, server.samples, share)
        if time.monotonic() > said + 30:
            said, sizes = time.monotonic(), servers[0].samples.sizes
            now = ", ".join(f"{kind} {it[-1]:,}" for kind, it in sizes.items())
            print(f"  {said - began:.0f} of {seconds:.0f} s: {now}", file=sys.stderr)


def one_round(load, samples, share):
    began, used = time.monotonic(), samples.cpu_time() + time.process_time()
    for name, operation in load.operations.items():
        samples.measure(name, operation)
        load.hang_up()
    used = samples.cpu_time() + time.process_time() - used
    time.sleep(max(began + used / share - time.monotonic(), 0))
    samples.look()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--share", type=float, default=0.2, help="of a core (0.2)")
    parser.add_argument("--dir", type=Path, default="/var/tmp", help="where the store goes")
    parser.add_argument("--no-sandbox", action="store_true", help="leave out code and commands")
    given = parser.parse_args()
    if not (given.minutes > 0 and given.share > 0 and given.dir.is_dir()):
        parser.error("--minutes and --share must be above 0, and --dir a folder")
    for name in [name for name in os.environ if name.startswith("LIBOS_")]:
        del os.environ[name]
    os.environ.update(QUIET)
    with tempfile.TemporaryDirectory(prefix="libos-soak-", dir=given.dir) as folder:
        left_out = SANDBOXED if given.no_sandbox else ()
        rows, done = soak(Path(folder).resolve(), given.minutes * 60, given.share, left_out)
    print(f"{done}\n\n{table.markdown(rows)}")
    return int(any(row.result != table.verdict(True) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
