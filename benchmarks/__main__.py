"""`python -m benchmarks [JOB...]`: progress on stderr, and a Markdown table on stdout."""

import argparse
import compileall
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks import machine, table
from benchmarks.jobs import find_jobs, run_apart
from tests.quiet import QUIET

JOBS = find_jobs()


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="jobs:\n" + "\n".join(f"  {name:14}{about}" for name, about in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="all of them if left out")
    parser.add_argument("--dir", type=Path, default="/var/tmp", help="where stores go (/var/tmp)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.jobs if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    if not arguments.dir.is_dir():
        parser.error(f"{arguments.dir} is not a folder")
    if machine.filesystem(arguments.dir) in ("tmpfs", "ramfs"):
        parser.error(f"{arguments.dir} is in memory, where a sync is free; name a disk with --dir")
    return arguments


def main():
    arguments = parse_arguments()
    for name in [name for name in os.environ if name.startswith(("LIBOS_", "DBOS_"))]:
        del os.environ[name]
    # An installed package has its bytecode, so no program that is timed should have to compile.
    compileall.compile_dir(Path(__file__).parents[1] / "libos", quiet=1)
    os.environ.update(QUIET)
    heading, rows = machine.describe(arguments.dir), []
    for name in arguments.jobs or JOBS:
        print(f"{name}: {JOBS[name]}", file=sys.stderr)
        began = time.monotonic()
        try:
            rows += run_apart(name, arguments.dir.resolve())
        except Exception:
            traceback.print_exc()
            rows.append(table.Row(f"The job `{name}`", result=table.FAILED))
        print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"{heading}\n\n{table.markdown(rows)}")
    return int(any(row.result == table.FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
