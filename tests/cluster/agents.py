"""The programs and tools that the nodes run. Their effects are lines in files beside this one."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import libos

HERE, CALLS = Path(__file__).parent, 4


def node():
    return Path(os.environ["LIBOS_HOME"]).name


def note(file, *words):
    with open(HERE / file, "a") as lines:
        print(*words, file=lines)


async def pay(pid: str, n: int, slow: bool):
    while slow and not (HERE / "struck").exists():
        await asyncio.sleep(0.05)
    note("effects", pid, n, receipt := os.urandom(6).hex(), node())
    return receipt


async def payer(proc, goal):
    await proc.recv()
    for n in range(CALLS):
        with suppress(libos.Denied):
            receipt = await proc.call("pay", pid=proc.pid, n=n, slow=(goal, n) == ("slow", 0))
            note("receipts", proc.pid, n, receipt)


async def family(proc, goal):
    for n in range(int(goal)):
        await proc.spawn("payer.yaml", "slow" if n % 6 == 0 else "", grants=[{"op": "tool"}])


async def where():
    return node()


async def locate(proc, goal):
    return await proc.call("where")


async def occupy():
    note("held", "+")
    await asyncio.sleep(0.3)
    note("held", "-")


async def occupant(proc, goal):
    await proc.call("occupy")


async def parent(proc, goal):
    child = await proc.spawn("child.yaml")
    return [await proc.call("where"), await proc.wait(child)]


async def writer(proc, goal):
    await proc.fs.write("notes", before := await proc.call("where"))
    word = await proc.recv()
    ran = await proc.exec("cat given notes; ls; echo made > made")
    return [before, await proc.call("where"), word, ran.stdout, await proc.fs.read("made")]
