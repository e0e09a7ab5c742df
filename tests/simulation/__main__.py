"""`python -m tests.simulation --runs N`. See docs/simulation.md."""

import argparse
import gc
import json
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections import Counter
from hashlib import sha256
from importlib import import_module
from pathlib import Path

BATCH = 250  # runs in one OS process, which frees nothing: a dead node must run no finalizer
LATE_IMPORTS = [  # of libos, made once and not in each batch
    "tests.simulation.world",
    *(f"libos.kernel.{it}" for it in ("images", "verification", "erasure", "primitives.spawn")),
]


def arguments():
    parser = argparse.ArgumentParser("python -m tests.simulation")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--from", type=int, default=1, dest="first", help="the first seed")
    parser.add_argument("--seed", type=int, nargs="+", help="run just these, and show their logs")
    parser.add_argument("--break", dest="breaks", nargs="+", help="see breaks.py; or `all`")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def run_batch(seeds, show, sabotage):
    from tests.simulation import breaks, world

    outcome = {"counts": Counter(), "broken": {}, "prints": {}}
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="libos-simulation-", dir=memory) as folder:
        world.install(Path(folder).resolve())
        promise = sabotage and breaks.apply(sabotage)
        descriptor = os.dup(0)
        os.close(descriptor)
        for seed in seeds:
            kept.append(run := world.World(seed, Path(folder).resolve()).run())
            outcome["counts"] += run.counts + Counter(runs=1)
            outcome["prints"][seed] = fingerprint(run)
            if run.broken:
                outcome["broken"][seed] = run.broken
            if show:
                print_run(run)
            os.closerange(descriptor, descriptor + 1000)  # those of its dead nodes
            if any(name == promise for name, _ in run.broken):
                break
    return outcome


kept = []


def fingerprint(run):
    """Of all that happened. Payloads and trees have a temporary folder's name or times in them."""
    varying = ("payload", "tree")
    leaves = [{k: v for k, v in it.items() if k not in varying} for it, _ in run.model.records]
    seen = leaves, run.witness.traces, run.machine.switches, run.machine.now, run.counts
    return sha256(repr(seen).encode()).hexdigest()[:16]


def print_run(run):
    scenario = run.scenario
    print(*scenario.jobs, scenario.policies[0], scenario.faults, scenario.acts, sep="\n")
    for position, (leaf, said) in enumerate(run.model.records):
        hidden = ("payload", "policy", "seq", "root", "time", "pid", "kind")
        rest = " ".join(f"{key}={value}" for key, value in leaf.items() if key not in hidden)
        who = f"{leaf.get('time', 0) % 100_000:5} {run.writers[position].name[:8]:8}"
        said = "" if leaf["kind"] == "start" or not said else said
        print(f"{position:3} {who} {leaf.get('pid', '')[:4]} {leaf['kind']} {rest} {said!s:.110}")


def forked(*args):
    with tempfile.TemporaryFile() as file:
        sys.stdout.flush()
        if not (pid := os.fork()):
            try:
                pickle.dump(run_batch(*args), file)
                file.flush()
                sys.stdout.flush()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(pid, 0)[1]:
            sys.exit(f"The simulator itself failed, among seeds {args[0][0]} to {args[0][-1]}.")
        file.seek(0)
        return pickle.load(file)


def simulate(seeds, options, sabotage=None):
    total = {"counts": Counter(), "broken": {}, "prints": {}}
    for start in range(0, len(seeds), BATCH):
        outcome = forked(seeds[start : start + BATCH], options.seed and not options.json, sabotage)
        for key, value in outcome.items():
            total[key].update(value)
        if not options.json:
            for seed, broken in outcome["broken"].items():
                print(*(f"seed {seed}: {promise}: {what}" for promise, what in broken), sep="\n")
            print(f"{total['counts']['runs']:,} runs, {len(total['broken'])} failed", flush=True)
        if outcome["counts"]["runs"] < len(seeds[start : start + BATCH]):
            break
    return total


def main():
    options = arguments()
    if os.environ.get("PYTHONHASHSEED") != "0":  # which decides the order of a set of strings
        own = {name: it for name, it in os.environ.items() if not name.startswith("LIBOS_")}
        command = [sys.executable, "-m", "tests.simulation", *sys.argv[1:]]
        os.execve(sys.executable, command, own | {"PYTHONHASHSEED": "0"})
    from tests.simulation import machine

    machine.install()
    from tests.simulation import breaks

    for name in LATE_IMPORTS:
        import_module(name)
    gc.disable()
    seeds = options.seed or range(options.first, options.first + options.runs)
    if options.breaks:
        names = [*breaks.BREAKS] if options.breaks == ["all"] else options.breaks
        totals = {name: simulate(seeds, options, name) for name in names}
        print(json.dumps(totals) if options.json else "", end="")
        return 0
    total = simulate(seeds, options)
    if options.json:
        print(json.dumps(total))
    else:
        print(*(f"{count:12,} {name}" for name, count in sorted(total["counts"].items())), sep="\n")
        seconds = time.process_time() + sum(os.times()[2:4])
        print(f"{1000 * seconds / len(seeds):.1f} ms of CPU for each run")
    return bool(total["broken"])


if __name__ == "__main__":
    sys.exit(main())
