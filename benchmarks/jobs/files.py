"""Every call on files, commands and code: on small inputs, and on ten times the usual."""

import asyncio
import os
import random
import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from itertools import count

import libos
from benchmarks.jobs.code import bubblewrap_problem
from benchmarks.jobs.workspaces import PER_FOLDER, fill, name
from benchmarks.table import Row, duration, durations, verdict
from benchmarks.timing import expect, timed

FEW, MANY, CHANGED, IN_A_ROW, LARGE = 100, 100_000, 10_000, 200, 10_000_000
LINE = "a line of text, as source code has\n"
READS = "import libos; print(len(libos.fs.read('a')))"
TICK_SECONDS, STALL_SECONDS = 0.001, 0.05
GRANTS = [{"op": ["exec", "code", "fs.read", "fs.write"]}]


def run(folder):
    if problem := bubblewrap_problem():
        yield Row("Calls on files", peer=problem, result="not measured")
        return
    for cases, number in (
        *((partial(by_folder, number=number), number) for number in (FEW, MANY)),
        *((cases, FEW) for cases in (by_size, by_changes, in_a_row)),
    ):
        fill(files := folder / "files", number, LINE.encode() * 57)
        with attached(folder / "store", files) as bench:
            yield from cases(bench)
        shutil.rmtree(files, ignore_errors=True)


def by_folder(bench, number):
    fs, among, slow = bench.proc.fs, f"among {number:,} files", 1 if number == MANY else 11
    text = (bench.files / name(7)).read_text()
    yield bench.call(f"`fs.read` {among}", lambda n: fs.read(name(7)), text)
    yield bench.call(f"`fs.write` {among}", lambda n: fs.write(name(8), f"<{n + 1}>"), None)
    bench.proc.sync(fs.write(name(8), "<0>"))
    yield bench.call(f"`fs.edit` {among}", lambda n: fs.edit(name(8), f"<{n}>", f"<{n + 1}>"), None)
    yield bench.call(f"`fs.list` {among}", lambda n: fs.list("src0/part0"), PER_FOLDER, len)
    last = f"^file {number - 1}$"
    yield bench.call(f"`fs.search` of {number:,} files", lambda n: fs.search(last), 1, len, slow)
    seconds, found = timed(subprocess.check_output, ["grep", "-r", last, bench.files])
    expect("lines", found.count(b"\n"), 1)
    yield Row("The same by `grep -r`, which judges and records nothing", peer=duration(seconds))
    seconds, ran = timed(bench.proc.sync, bench.proc.exec("find . -type f | wc -l"))
    expect("files", int(ran.stdout), number + 1)
    yield Row(f"The first command {among}, which lays them out and counts them", duration(seconds))
    yield from bench.accept(f"one change {among}", 1, 11)
    os.sync()  # as the workspace is: a file that is still only in memory is quicker to remove
    seconds, freed = timed(bench.kernel.gc)
    expect("layers freed", freed.bytes > number * len(text), True)
    bare, _ = timed(subprocess.check_call, ["rm", "-r", bench.files])
    yield Row(
        f"`gc` with {number:,} files laid out", duration(seconds), f"{duration(bare)} (`rm -r`)"
    )


def by_size(bench):
    proc, fs = bench.proc, bench.proc.fs
    for size, about, rounds in ((1000, "1 kB", 11), (LARGE, "10 MB", 3)):
        text = random.Random(0).randbytes(size // 2).hex("\n", 40)[: size - 3] + "<0>"
        yield bench.call(
            f"`fs.write` of {about}",
            lambda n, it=text: fs.write("a", f"{n}{it}"),
            None,
            None,
            rounds,
        )
        proc.sync(fs.write("a", text))
        cases = [
            ("`fs.read` of", lambda n: fs.read("a"), size, len),
            ("`fs.search` of", lambda n: fs.search("<0>", "a"), 1, len),
            ("`code` that reads", lambda n: proc.code(READS), size, printed),
            ("A command that prints", lambda n: proc.exec("cat a", output="16MiB"), size, output),
            ("`fs.edit` of", lambda n: fs.edit("a", f"<{n}>", f"<{n + 1}>"), None, None),
        ]
        for work, *case in cases:
            yield bench.call(f"{work} {about}", *case, rounds)


def by_changes(bench):
    proc = bench.proc
    write = "mkdir -p d{{0..99}}; for f in d{{0..99}}/f{{0..99}}; do echo $f {0} > $f; done; echo 1"
    work = f"A command that changes {CHANGED:,} files"
    yield bench.call(work, lambda n: proc.exec(write.format(n)), 1, printed, 1)
    seconds, ran = timed(proc.sync, proc.exec("cat d*/* | wc -l"))
    expect("files", printed(ran), CHANGED)
    yield Row("The next command, which reads them", duration(seconds))
    yield from bench.accept(f"{CHANGED:,} new files", CHANGED, 1)
    proc.sync(proc.exec("mkdir 0; mv d* 0"))
    move = f"`fs.move` of {CHANGED:,} files"
    yield bench.call(move, lambda n: proc.fs.move(f"{n}", f"{n + 1}"), None, None, 1)


def in_a_row(bench):
    proc = bench.proc
    lines = (proc.exec(f"echo {n} > new{n}; ls new* | wc -l") for n in range(IN_A_ROW))
    samples, results = zip(*(timed(proc.sync, line) for line in lines), strict=True)
    expect("files", [*map(printed, results)], [*range(1, IN_A_ROW + 1)])
    ends = {
        "first 20": statistics.median(samples[:20]),
        "last 20": statistics.median(samples[-20:]),
    }
    yield Row(f"{IN_A_ROW} commands in a row that each add a file", durations(ends))


def printed(result):
    return int(result.stdout)


def output(result):
    return len(result.stdout_bytes)


@contextmanager
def attached(home, files):
    with (
        libos.Kernel(home=home) as kernel,
        kernel.attach("worker", grants=GRANTS, workspace=files) as proc,
    ):
        yield Bench(kernel, proc, files)
        kernel.verify()
    shutil.rmtree(home)


class Bench:
    def __init__(self, kernel, proc, files):
        self.kernel, self.proc, self.files = kernel, proc, files

    def call(self, work, make, wanted, figure=None, rounds=11):
        """`make(n)` is the nth such call. The loop's stall is the longest in any round."""
        numbers, blocking, awaited, stalls = count(), [], [], []
        for _ in range(1 + rounds):
            seconds, first = timed(self.proc.sync, make(next(numbers)))
            blocking.append(seconds)
            seconds, stall, second = asyncio.run(beside_a_ticker(make(next(numbers))))
            awaited.append(seconds)
            stalls.append(stall)
            expect(work, [figure(it) if figure else it for it in (first, second)], [wanted] * 2)
        ours = {
            "blocking": statistics.median(blocking[1:]),
            "async": statistics.median(awaited[1:]),
        }
        stall, most = max(stalls[1:]), f"≤ {duration(STALL_SECONDS)}"
        about = f"{duration(stall)} (longest stall of the loop)"
        return Row(work, durations(ours), about, "", most, verdict(stall <= STALL_SECONDS))

    def accept(self, about, changes, rounds):
        """These have only a blocking form."""
        samples = {"diff": [], "apply": [], "undo": []}
        for _ in range(rounds):
            for method, times in samples.items():
                seconds, paths = timed(getattr(self.kernel, method), self.proc.pid)
                expect(method, sum("/" in getattr(it, "path", it) for it in paths), changes)
                times.append(seconds)
        for method, times in samples.items():
            yield Row(f"`{method}` of {about}", duration(statistics.median(times)))


async def beside_a_ticker(call):
    """The seconds that it takes, the longest that the loop is kept from a timer, and its result."""
    ticks = [time.perf_counter()]

    async def tick():
        while True:
            await asyncio.sleep(TICK_SECONDS)
            ticks.append(time.perf_counter())

    ticker = asyncio.create_task(tick())
    result = await call
    ticks.append(time.perf_counter())
    ticker.cancel()
    return ticks[-1] - ticks[0], max(map(float.__sub__, ticks[1:], ticks)), result
