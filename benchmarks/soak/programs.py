"""The soak's agents, and their tool. They run in the server."""

import asyncio


def pay(to: str, amount: int) -> str:
    return f"paid {amount} to {to}"


async def worker(proc, goal):
    await proc.memory.put("goal", goal)
    await proc.fs.write("out.txt", await proc.fs.read("notes.txt") + goal)
    return await proc.call("pay", to=await proc.memory.get("goal"), amount=5)


async def parent(proc, goal):
    children = await asyncio.gather(*(proc.spawn("listener.yaml") for _ in range(3)))
    await asyncio.gather(*(proc.send(child, goal) for child in children))
    return await asyncio.gather(*map(proc.wait, children))


async def listener(proc, goal):
    return await proc.recv()


async def spender(proc, goal):
    return await proc.call("pay", to=goal, amount=500)


async def talker(proc, goal):
    return (await proc.model(goal, model="openai:scripted")).text


async def coder(proc, goal):
    return (await proc.code(f"print({goal!r})")).stdout


async def commander(proc, goal):
    return (await proc.exec(f"echo {goal} | tee out.txt")).stdout
