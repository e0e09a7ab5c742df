"""Kills a run at random moments and resumes it, then checks it against what really happened.

Run as a script, in a folder of its own. Each life is a fork of this warm interpreter, so that
the kills land in the run and not in its imports.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import libos

AGENT = """
import asyncio, os, libos

def append(file, line):
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\\n".encode())
    os.close(descriptor)

def send(name: str) -> str:
    receipt = os.urandom(4).hex()
    append("effects", f"{name} {receipt}")
    return receipt

@libos.tool(effect="read")
async def look(name: str) -> str:
    await asyncio.sleep(0)
    return os.urandom(4).hex()

async def main(proc, goal):
    async def call(tool, name):
        append("seen", f"{name} {await proc.call(tool, name=name)}")

    for turn in range(int(goal)):
        await call("send", f"alone-{turn}-{await proc.random()}")
        await asyncio.gather(*(call(t, f"{t}-{turn}-{n}") for t in ("send", "look") for n in "ab"))
        await proc.fs.write(f"out/{turn}", "x")
    return len(await proc.fs.list("out"))
"""
IMAGE = """
program: agent.py:main
tools: [agent.py:send, agent.py:look]
grants: [{op: tool}, {op: [fs.read, fs.write], target: "out/**"}]
"""
TURNS = 12


def pairs(name):
    return (
        [line.split() for line in Path(name).read_text().splitlines()]
        if os.path.exists(name)
        else []
    )


def live(kernel, pid, delay, from_the_start):
    """True if the kill came before the run ended."""
    reached, writer = os.pipe()
    if not (child := os.fork()):
        try:
            tell = libos.Watch(step=lambda _: os.write(writer, b"."))
            if from_the_start:
                os.write(writer, b".")
            kernel.resume(pid, watch=tell)
        finally:
            os._exit(0)
    os.close(writer)
    os.read(reached, 1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    os.close(reached)
    return os.WIFSIGNALED(status)


def one_run(kernel, chance, tally):
    for name in ("effects", "seen"):
        Path(name).unlink(missing_ok=True)
    pid = kernel.start("agent.yaml", str(TURNS))
    while (report := kernel.show(pid)).state != "done":
        assert report.state in ("ready", "waiting"), report
        for request in report.requests:
            receipt = dict(pairs("effects")).get(request.args["name"])
            kernel.resolve(request.id, "done" if receipt else "retry", receipt)
            tally["unknown"] += 1
        tally["kills"] += live(kernel, pid, chance.uniform(0, 0.006), chance.random() < 0.2)
    assert report.result == TURNS
    effects = pairs("effects")
    assert len(effects) == len(dict(effects)) == 3 * TURNS, "an effect was repeated or lost"
    recorded = {step.args["name"]: step.result for step in kernel.log(pid) if step.op == "tool"}
    assert all(recorded[name] == value for name, value in pairs("seen") + effects), (
        "a result changed"
    )
    assert kernel.replay(pid).result == TURNS
    kernel.verify()


def main(kills):
    Path("agent.py").write_text(AGENT)
    Path("agent.yaml").write_text(IMAGE)
    chance, tally = random.Random(1), Counter()
    with libos.Kernel() as kernel:
        kernel.run("agent.yaml", "1")
        while tally["kills"] < kills:
            one_run(kernel, chance, tally)
    print(tally["kills"], tally["unknown"])


if __name__ == "__main__":
    main(int(sys.argv[1]))
