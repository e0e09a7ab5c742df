"""A planner, three workers and a supervisor. It needs no API key.

agentctl serve                          # in one terminal
agentctl run planner.yaml --detach      # in another
agentctl wait planner
"""

import asyncio
import time
from contextlib import suppress

import libos

SALES = {"north": [120, 80, 45], "south": [300, 25], "west": [60, 60]}
TOTAL = "def total(amounts):\n    return sum(amounts)\n"
SCHEMA = {"type": "object", "properties": {"amounts": {"type": "array"}}, "required": ["amounts"]}


@libos.tool(effect="external")
def publish(region: str, total: int) -> None:
    """Stands for a slow service outside. It writes to the folder that the server runs in."""
    with open("published.txt", "a") as file:
        file.write(f"{region} {total}\n")
    time.sleep(0.2)


def grants_for(region):
    return [
        {"op": "memory.read", "target": f"team/sales-{region}"},
        {"op": "memory.write", "target": f"team/total-{region}"},
        {"op": "register", "target": "total"},
        {"op": "code", "target": "python"},
        {"op": "tool", "target": "total"},
        {"op": "tool", "target": "publish", "args": {"region": {"eq": region}}, "uses": 1},
    ]


async def planner(proc, goal):
    workers = {}
    for region, amounts in SALES.items():
        await proc.memory.put(f"team/sales-{region}", amounts)
        workers[region] = await proc.spawn("worker", region, grants=grants_for(region))
    overseer = await proc.spawn("supervisor", " ".join(workers.values()))
    await proc.restrict([{"op": "memory.read", "target": "team/*"}])

    totals, stopped = {}, {}
    for region, pid in workers.items():
        try:
            await proc.wait(pid)
            totals[region] = await proc.memory.get(f"team/total-{region}")
        except libos.ProcessError:
            stopped[region] = await proc.recv()
    await proc.wait(overseer)
    return {"totals": totals, "stopped": stopped}


async def worker(proc, region):
    amounts = await proc.memory.get(f"team/sales-{region}")
    while region == "west":  # it goes astray, and keeps trying for what it was not given
        with suppress(libos.Denied):
            await proc.memory.get("team/sales-north")
        await proc.sleep(5)
    tests = [{"args": {"amounts": [1, 2]}, "result": 3}]
    await proc.register_tool("total", TOTAL, schema=SCHEMA, tests=tests)
    total = await proc.call("total", amounts=amounts)
    await proc.memory.put(f"team/total-{region}", total)
    await proc.call("publish", region=region, total=total)


async def supervisor(proc, pids):
    async def watch(pid):
        async for step in proc.follow(pid):
            if step.outcome == "denied":
                await proc.kill(pid)
                await proc.send(proc.parent, f"It tried {step.op} on {step.target}.")
                return

    await asyncio.gather(*map(watch, pids.split()))
