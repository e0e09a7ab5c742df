"""Starting and forking a process in a large folder, against copying and walking that folder."""

import os
import random
import shutil
import subprocess
from functools import partial

import libos
from benchmarks.table import faster, within
from benchmarks.timing import expect, only, race, timed

BYTES, PER_FOLDER = 200_000_000, 50
COPY_ROUNDS = {10_000: 5, 100_000: 2}
START_ROUNDS, FORK_ROUNDS = 11, 51
GRANTS = [{"op": ["fs.read", "fs.write"], "target": "**"}]


def run(folder):
    forks = {}
    for count, rounds in COPY_ROUNDS.items():
        files, spare = folder / f"files-{count}", folder / "spare"
        fill(files, count)
        sides = {"`cp -a`": partial(copy, files, spare), "first": partial(first, files, spare)}
        cold = race(sides, rounds)
        work = f"First snapshot of {count:,} files"
        yield within(work, cold["first"], cold["`cp -a`"], "`cp -a`", 3)

        home = folder / f"store-{count}"
        walks = {"`find`": partial(find, files, count), "`os.scandir`": partial(scan, files, count)}
        warm = race({"later": partial(start, files, home), **walks}, START_ROUNDS)
        for walk in walks:
            yield within("A later start there", warm["later"], warm[walk], f"stat walk, {walk}", 2)
        forks[count] = home, cold

    with libos.Kernel(home=forks[10_000][0]) as small, libos.Kernel(home=forks[100_000][0]) as big:
        kernels = zip(forks, (small, big), strict=True)
        times = race({n: partial(fork, k, k.ps(all=True)[0].pid) for n, k in kernels}, FORK_ROUNDS)
    for count, (_, cold) in forks.items():
        yield faster(f"Fork with {count:,} files", {"": times[count]}, only(cold, ["`cp -a`"]), 30)
    yield within("That fork, by size", times[100_000], times[10_000], "libos, 10,000 files", 1.2)


def name(number):
    folder = number // PER_FOLDER
    return f"src{folder // PER_FOLDER}/part{folder % PER_FOLDER}/file{number}.bin"


def fill(files, count, text=None):
    """Every file differs, so that the store saves nothing by sharing."""
    source = random.Random(0)
    for number in range(count):
        if number % PER_FOLDER == 0:
            (files / name(number)).parent.mkdir(parents=True)
        data = b"file %d\n%s" % (number, text) if text else source.randbytes(BYTES // count)
        (files / name(number)).write_bytes(data)
    (files / ".gitignore").write_text("*.o\n*.log\nbuild/\nnode_modules/\n")
    os.sync()


def copy(files, target):
    seconds, _ = timed(subprocess.check_call, ["cp", "-a", files, target])
    shutil.rmtree(target)
    os.sync()
    return seconds


def first(files, home):
    seconds = start(files, home)
    expect("all stored", (home / "log.db").stat().st_size > BYTES, True)
    shutil.rmtree(home)
    os.sync()
    return seconds


def start(files, home):
    def once():
        with (
            libos.Kernel(home=home) as kernel,
            kernel.attach("worker", grants=GRANTS, workspace=files) as proc,
        ):
            return proc.sync(proc.fs.read_bytes(name(7)))

    seconds, data = timed(once)
    expect("content", data, (files / name(7)).read_bytes())
    return seconds


def fork(kernel, source):
    seconds, pid = timed(kernel.fork, source)
    expect("changes from its source", kernel.diff(source, pid), [])
    return seconds


def find(files, count):
    """Only a stat tells a file's size."""
    command = ["find", files, "-size", f"{BYTES // count}c", "-type", "f", "-printf", "."]
    seconds, dots = timed(subprocess.check_output, command)
    expect("files", len(dots), count)
    return seconds


def scan(files, count):
    def size(folder):
        return sum(
            size(each.path) if each.is_dir() else each.stat(follow_symlinks=False).st_size
            for each in os.scandir(folder)
        )

    seconds, total = timed(size, files)
    expect("all walked", total > BYTES, True)
    return seconds
