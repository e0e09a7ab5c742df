"""`python -m benchmarks.soak`: progress on stderr, a table on stdout, and 1 if anything grew."""

import argparse
import os
import sys
import tempfile
import time
from itertools import repeat
from pathlib import Path

from benchmarks import table
from benchmarks.runtimes.served import served
from benchmarks.soak import trends
from benchmarks.soak.load import SANDBOXED, Load
from benchmarks.timing import expect
from tests.quiet import QUIET
from tests.scripted_model import ScriptedModel

WARM_UP = 0.2  # of the time


def soak(folder, seconds, share, left_out=()):
    """The samples after the warm-up, and the log's length. It uses this `share` of a core."""
    with ScriptedModel(repeat("ok", 1_000_000)) as model:
        os.environ.update(model.env, OPENAI_API_KEY="none")
        with served(folder / "store") as (kernel, server):
            load, seen = Load(folder / "work", kernel, server.port), trends.Trends(server)
            for name in left_out:
                del load.operations[name]
            for part in (WARM_UP, 1 - WARM_UP):
                seen.samples.clear()
                keep_up(load, seen, seconds * part, share)
    failures = server.log.read_text().partition("Traceback")[2]
    expect(f"a traceback in the server's log {failures[:3000]}", bool(failures), False)
    return seen.samples, kernel.verify().records


def keep_up(load, seen, seconds, share):
    """Whole rounds, so that every operation has as many samples."""
    began = said = time.monotonic()
    while not seen.samples or time.monotonic() < began + seconds:
        start, used = time.monotonic(), seen.cpu_time() + time.process_time()
        for name, operation in load.operations.items():
            seen.measure(name, operation)
            load.hang_up()
        used = seen.cpu_time() + time.process_time() - used
        time.sleep(max(start + used / share - time.monotonic(), 0))
        seen.look()
        if time.monotonic() > said + 30:
            said = time.monotonic()
            now = [f"{kind} {it[-1]:,}" for (kind, name), it in seen.samples.items() if not name]
            print(f"  {said - began:.0f} of {seconds:.0f} s: {', '.join(now)}", file=sys.stderr)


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
        samples, records = soak(Path(folder).resolve(), given.minutes * 60, given.share, left_out)
    rows, rounds = [*trends.rows(samples)], len(samples["Memory", ""])
    print(f"{rounds:,} rounds after the warm-up. The log's {records:,} records verify.\n")
    print(table.markdown(rows))
    return int(any(row.result != table.verdict(True) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
