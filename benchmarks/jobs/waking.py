"""From an approval's record to its action, when another OS process runs the agent."""

import time
from functools import partial

from benchmarks.runtimes.served import served, until
from benchmarks.table import Row, duration, verdict
from benchmarks.timing import expect, race

STEPS, ROUNDS, TARGET = 100, 15, 0.05
PROGRAM = f"""
import time

def note(n: int) -> int:
    return n

def act() -> float:
    return time.time()

async def main(proc, goal):
    for n in range({STEPS}):
        await proc.call("note", n=n)
    return await proc.call("act")
"""
IMAGE = "{program: 'a.py:main', tools: ['a.py:note', 'a.py:act'], policy: policy.yaml}"
POLICY = "{default: permit, rules: [{id: ask, effect: defer, op: tool, target: act}]}"


def run(folder):
    (work := folder / "work").mkdir()
    for name, text in {"a.py": PROGRAM, "a.yaml": IMAGE, "policy.yaml": POLICY}.items():
        (work / name).write_text(text)
    with served(folder / "store") as (kernel, _):
        sides = {"in memory": True, "evicted": False}
        medians = race(
            {name: partial(delay, kernel, work, it) for name, it in sides.items()}, ROUNDS
        )
        kernel.verify()
    for name, seconds in medians.items():
        about, limit = (
            f"From `approve` to the action, after {STEPS} steps, {name}",
            duration(TARGET),
        )
        yield Row(about, duration(seconds), target=f"≤ {limit}", result=verdict(seconds <= TARGET))


def delay(kernel, work, owned):
    pid = kernel.start(work / "a.yaml", workspace=work, detach=True)
    (request,) = until(lambda: kernel.approvals(pid))
    until(lambda: owned or not kernel.show(pid).owned)
    expect("in memory", kernel.show(pid).owned, owned)
    began = time.time()  # before the record, so its sync counts too
    kernel.approve(request.id)
    return kernel.wait(pid).result - began
