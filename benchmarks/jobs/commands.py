"""A command that does nothing, in a large folder: through libos, bare bubblewrap and srt."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import libos
from benchmarks.jobs.code import bubblewrap_problem, confined
from benchmarks.jobs.workspaces import fill, name
from benchmarks.runtimes.on_libos import check_log
from benchmarks.table import Row, duration, faster, within
from benchmarks.timing import expect, only, race, timed

COUNTS, RUNS, ROUNDS = (10_000, 100_000), 10, 11
PAUSE_SECONDS = 0.05
LEAD_IN = 4  # untimed, to use up the sandboxes that were made ready while other sides ran
GRANTS = [{"op": ["exec", "fs.read", "fs.write"]}]
NETWORK = {"op": "net", "target": "https://example.com"}
SRT = Path(sys.prefix, "node_modules/@anthropic-ai/sandbox-runtime/dist/index.js")
AGENTCTL = Path(sys.executable).with_name("agentctl")


def run(folder):
    if problem := bubblewrap_problem():
        yield Row("A sandboxed `true`", peer=problem, result="not measured")
        return
    for count in COUNTS:
        files, home = folder / f"files-{count}", folder / f"store-{count}"
        fill(files, count)
        yield from in_process(files, home, f"Sandboxed `true` on {count:,} files")
        alone = race({"agentctl": partial(agentctl, files, home)}, 5)["agentctl"]
        yield Row("The same as `agentctl exec -- true`, from start to exit", duration(alone))


def in_process(files, home, work):
    lacks = [each for each in ("node", "rg", "socat", SRT) if not shutil.which(each, os.F_OK)]
    with ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner())
        kernel = stack.enter_context(libos.Kernel(home=home))
        proc, online = (
            stack.enter_context(kernel.attach("worker", grants=grants, workspace=files))
            for grants in (GRANTS, [*GRANTS, NETWORK])
        )
        ours = {
            "blocking": lambda line: proc.sync(proc.exec(line)),
            "async": lambda line: loop.run(proc.exec(line)),
            "network": lambda line: online.sync(online.exec(line)),
        }
        sides = {way: partial(through_libos, side) for way, side in ours.items()}
        sides["bubblewrap"] = partial(bare, files)
        if not lacks:
            sides["srt"] = partial(through_srt, stack.enter_context(start_srt(files)))
        for side in sides.values():
            expect("a file", side(f"ls {name(7)}"), f"{name(7)}\n")
        medians = race({way: partial(sample, side) for way, side in sides.items()}, ROUNDS)
        paused = race({way: partial(after_pauses, side) for way, side in sides.items()}, ROUNDS)
        check_log(kernel, len(ours) * (1 + (LEAD_IN + 2 * RUNS) * (1 + ROUNDS)))
    pauses = f"The same, each after a pause of {duration(PAUSE_SECONDS)}"
    for about, figures, target in ((work, medians, 2), (pauses, paused, 0.5)):
        offline = only(figures, ["blocking", "async"])
        yield within(about, max(offline.values()), figures["bubblewrap"], "bare bubblewrap", target)
        if lacks:
            yield Row("The same", peer=f"srt needs {Path(lacks[0]).name}", result="not compared")
        else:
            srt = only(figures, ["srt"])
            yield faster("The same", offline, srt, 3)
            yield faster("The same, with the proxy", only(figures, ["network"]), srt)


def after_pauses(side):
    """As an agent thinks between commands. The pauses are not in the time."""
    samples = []
    for _ in range(RUNS):
        time.sleep(PAUSE_SECONDS)
        seconds, printed = timed(side, "true")
        expect("output", printed, "")
        samples.append(seconds)
    return sum(samples) / RUNS


def sample(side):
    """Back to back, so that what one run leaves to be done, or makes ready, is in the time."""
    for _ in range(LEAD_IN):
        side("true")
    seconds, printed = timed(lambda: [side("true") for _ in range(RUNS)])
    expect("output", printed, [""] * RUNS)
    time.sleep(PAUSE_SECONDS)  # so that what it leaves to be done is not in the next side's time
    return seconds / RUNS


def through_libos(side, line):
    result = side(line)
    expect("status", result.exit_code, 0)
    return result.stdout


def bare(files, line):
    folder = ["--bind", files, files, "--chdir", files]
    system = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return confined(*system, *folder, os.path.realpath(shutil.which("bash")), "-c", line)


def start_srt(files):
    command = ["node", Path(__file__).with_name("commands_srt.mjs"), SRT]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, 1, cwd=files, stdin=pipe, stdout=pipe, text=True)


def through_srt(node, line):
    print(line, file=node.stdin)
    printed = ""
    while (answer := node.stdout.readline()) != "status 0\n":
        expect("srt's answer", answer.startswith("status") or not answer, False)
        printed += answer
    return printed


def agentctl(files, home):
    env = {**os.environ, "LIBOS_HOME": str(home), "PYTHONDONTWRITEBYTECODE": ""}
    command = [AGENTCTL, "exec", "--", "true"]
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True}
    seconds, done = timed(lambda: subprocess.run(command, cwd=files, env=env, text=True, **quiet))
    expect(f"status, after {done.stderr}", done.returncode, 0)
    return seconds
