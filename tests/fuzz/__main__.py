"""python -m tests.fuzz [TARGET...] [--seconds N] [--corpus FOLDER], or TARGET --replay FILE"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from hashlib import sha256
from pathlib import Path

from tests.fuzz.running import TARGETS, load, prepared

INPUT_SECONDS = 2  # of CPU for one input, instrumented
INPUT_BYTES = 4096


def fuzz(name, seconds, corpus, scratch):
    """In an OS process of its own, as libFuzzer never returns."""
    import atheris

    with atheris.instrument_imports(include=["libos", "h11"], enable_loader_override=False):
        target = load(name)
    (folder := corpus / name).mkdir(parents=True, exist_ok=True)
    for at, seed in enumerate(target.SEEDS):
        (folder / f"seed{at}").write_bytes(seed)

    def mutate(data, most, seed):
        dice = random.Random(seed)
        return (
            target.mutate(data, dice)[:most] if dice.random() < 0.7 else atheris.Mutate(data, most)
        )

    def one(data):
        nonlocal count
        if (began := time.process_time()) > end:
            print(f"{name}: {count:,} inputs, no fault", flush=True)
            os._exit(0)
        try:
            check(data)
            assert time.process_time() - began < INPUT_SECONDS, "this input is slow"
        except Exception:
            (saved := corpus / f"{name}-{sha256(data).hexdigest()[:12]}").write_bytes(data)
            print(f"{traceback.format_exc()}{name}: this input is in {saved}", flush=True)
            os._exit(1)
        count += 1

    with prepared(target, scratch) as check:
        count, end = 0, time.process_time() + seconds
        options = [f"-max_len={INPUT_BYTES}", "-timeout=60", "-rss_limit_mb=2048", "-verbosity=0"]
        options.append(f"-artifact_prefix={folder}-")
        atheris.Setup([name, str(folder), *options], one, custom_mutator=mutate)
        atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=90, help="of CPU, for each target")
    parser.add_argument("--corpus", type=Path, default=Path(".fuzz"), help="kept between runs")
    parser.add_argument("--replay", type=Path, help="check one saved input, without atheris")
    given = parser.parse_args()
    if odd := {*given.targets} - {*TARGETS}:
        parser.error(f"there is no target {min(odd)}; use {', '.join(TARGETS)}")
    failed = []
    for name in given.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            if given.replay:
                with prepared(load(name), Path(scratch)) as check:
                    check(given.replay.read_bytes())
                continue
            args = name, given.seconds, given.corpus, Path(scratch)
            (process := multiprocessing.get_context("fork").Process(target=fuzz, args=args)).start()
            process.join()
            failed += [name] * bool(process.exitcode)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
