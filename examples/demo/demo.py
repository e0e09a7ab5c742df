"""A tour of libos that needs no API key: python examples/demo/demo.py [FOLDER]

The folder, this repository by default, is only read.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WAITING = 3


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def agentctl(
    *args: object, capture: bool = False, pipe: str = "", may_wait: bool = False
) -> subprocess.CompletedProcess[str]:
    words = [str(arg) for arg in args]
    print(f"\n$ agentctl {shlex.join(words)}{pipe}", flush=True)
    done = subprocess.run(
        [sys.executable, "-m", "libos.cli", *words],
        stdout=subprocess.PIPE if capture else None,
        encoding="utf-8",
    )
    if done.returncode and not (may_wait and done.returncode == WAITING):
        sys.exit(done.returncode)
    return done


def tour(folder: Path, scratch: Path) -> None:
    heading("An agent surveys the folder from the sandbox. One action is denied and one must wait.")
    image, policy = (os.path.relpath(HERE / name) for name in ("agent.yaml", "policy.yaml"))
    run = ("run", image, "--policy", policy, "--workspace", folder, "--json")
    report = json.loads(agentctl(*run, capture=True, may_wait=True).stdout)
    pid = report["pid"]
    if report["state"] == "done":
        print(report["result"])
    elif sys.stdin.isatty() and sys.stderr.isatty():
        sys.exit(WAITING)  # the person was asked, and left
    else:
        heading("There is no terminal to ask at, so the demo approves and resumes.")
        agentctl("approve", report["requests"][0]["id"], "--by", "demo")
        agentctl("resume", pid)

    heading("The report is on the agent's branch of the folder. Only `apply` would write it.")
    agentctl("diff", pid)

    heading("Every call is in a signed log, those made inside the sandbox too.")
    log = agentctl("log", pid, capture=True, pipe=" | tail -n 8").stdout
    print(*log.splitlines()[-8:], sep="\n")
    for name in ("key", "head"):
        text = agentctl("audit", name, capture=True, pipe=f" > {scratch / name}").stdout
        (scratch / name).write_text(text, encoding="utf-8")
    agentctl("audit", "verify", "--key", scratch / "key", "--head", scratch / "head")

    heading("A replay runs the program on its recorded results. Nothing is announced again.")
    agentctl("replay", pid)

    heading("A fork shares the past up to a checkpoint, and then goes on by itself.")
    fork = agentctl("fork", pid, "--at", "announced", capture=True).stdout.strip()
    agentctl("resume", fork)
    agentctl("ps", "--all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=HERE.parents[1])
    folder = parser.parse_args().folder.expanduser()
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    with tempfile.TemporaryDirectory(prefix="libos-demo-") as scratch:
        kept = os.environ.get("LIBOS_HOME")
        os.environ["LIBOS_HOME"] = kept or os.path.join(scratch, "store")
        if not kept:  # a database would outlast its key
            os.environ.pop("LIBOS_DATABASE_URL", None)
        tour(folder, Path(scratch))
    store = f"is in {kept}" if kept else "was temporary; set LIBOS_HOME to keep it"
    heading(f"The folder is unchanged. The store {store}. Start your own with `agentctl init`.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
