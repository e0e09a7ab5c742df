"""`python -m benchmarks [JOB...]`: progress on stderr, and a Markdown table on stdout."""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks import machine, table
from benchmarks.jobs import run_apart
from tests.quiet import QUIET

# A job is the module of this name in benchmarks/jobs.
JOBS = {
    "calls": "durable calls, one after another",
    "crowd": "durable calls from 100 agents at once",
    "governed": "calls under a policy of 100 rules",
    "decisions": "the policy alone, at 10 to 10,000 rules",
    "windows": "decisions with history, labels and risk, up to 1,000,000 records",
    "whatif": "recorded runs under another policy",
    "loading": "loading 10,000 rules",
    "agentdojo": "AgentDojo's tasks and attacks, with scripted agents",
    "code": "fresh sandboxed Python",
    "commands": "a sandboxed command on 10,000 and 100,000 files",
    "workspaces": "snapshots and forks of 10,000 and 100,000 files",
    "conversation": "disk used by 1,000 turns",
    "recording": "the OpenAI SDK's calls, recorded and replayed",
    "growth": "call 100,000 against call 100",
    "opening": "opening, verifying and searching a store of 1,000,000 records",
    "history": "resume and replay",
    "large": "a result of 10 MB",
    "spawn": "spawning and finishing a process",
    "population": "10,000 live processes, and 100,000 waiting ones",
    "waking": "from an approval to its action",
    "fairness": "trees that share one model server",
    "api": "a permit over HTTP",
    "adapters": "what each framework adapter adds to a tool call",
    "gateway": "a tool call through the MCP gateway",
    "hook": "a call of Claude Code's hook",
    "postgres": "durable calls on PostgreSQL, from 1 and 8 kernels, and a takeover",
    "imports": "import time",
}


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
    os.environ.update(QUIET)
    heading, rows = machine.describe(arguments.dir), []
    for name in arguments.jobs or JOBS:
        print(f"{name}: {JOBS[name]}", file=sys.stderr)
        began = time.monotonic()
        try:
            rows += run_apart(name, arguments.dir.resolve())
        except Exception:
            traceback.print_exc()
            rows.append(table.Row(JOBS[name].capitalize(), result=table.FAILED))
        print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"{heading}\n\n{table.markdown(rows)}")
    return int(any(row.result == table.FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
