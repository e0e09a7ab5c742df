"""The agent and its tools. The agent plays the program that is its goal, and tells the world."""

import asyncio
import json
import time

import libos
from tests.simulation.scenario import EFFECTS

SECRET = "hush-0451-kept-out-of-the-log"
EXPECTED = (libos.Denied, libos.ToolError, libos.ProcessError, TimeoutError, FileNotFoundError)
world = None


async def main(proc, goal):
    trace = world.program_starts(proc)
    await Player(proc, trace).play(json.loads(goal))
    return trace


class Player:
    """`trace` gets each result or error, in the order in which the program sees them."""

    def __init__(self, proc, trace):
        self.proc, self.trace = proc, trace

    async def play(self, program):
        for it in program:
            if "branches" in it:
                await self.together(it["do"], [*map(self.play, it["branches"])])
            elif it["do"] == "spawn":
                await self.spawn(it)
            else:
                await self.note(it, self.call(it))

    async def note(self, it, call):
        value = None
        try:
            value = await call
            seen = repr(value)
        except EXPECTED as error:
            if it.get("strict"):
                raise
            seen = f"{type(error).__name__}: {error}"
        world.program_sees(self.proc, it, seen, self.trace)
        self.trace.append([it["tag"], seen])
        return value

    async def together(self, how, branches):
        if how == "group":
            async with asyncio.TaskGroup() as group:
                for branch in branches:
                    group.create_task(branch)
            return
        tasks = [*map(asyncio.create_task, branches)]
        try:
            if how == "gather":
                await asyncio.gather(*tasks)
            else:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
        for end in ends:
            if isinstance(end, Exception):
                raise end

    async def spawn(self, it):
        goal, limits = json.dumps(it["program"]), {"grants": it["grants"], "budget": it["budget"]}
        pid = await self.note(it, self.proc.spawn("child.yaml", goal, **limits))
        if pid:
            await self.note(it | {"do": "send"}, self.proc.send(pid, "from the parent"))
        await self.play(it["meanwhile"])
        if pid and it["waits"]:
            await self.note(it | {"do": "wait"}, self.proc.wait(pid))

    async def call(self, it):
        proc, tag = self.proc, it["tag"]
        number = tag.partition("-")[2]  # what others may read has none of the job's own word
        match it["do"]:
            case "tool":
                caller = proc.keyed(tag) if proc.run.spec["session"] else proc
                return await caller.call(it["name"], tag=tag, **it["args"])
            case "timeout":
                async with proc.timeout(it["s"]):
                    return await self.play(it["body"])
            case "put":
                return await proc.memory.put(it["key"], {"z": number, "a": 1})
            case "get":
                return await proc.memory.get(it["key"])
            case "send":
                return await proc.send(proc.parent or proc.name, number)
            case "recv":
                return await proc.recv(it["s"])
            case "sleep":
                return await proc.sleep(it["s"])
            case "ask":
                return await proc.ask(tag)
            case "restrict":
                return await proc.restrict(it["grants"])
            case "fs.read":
                return await proc.fs.read_bytes(it["path"])
            case "fs.write":
                return await proc.fs.write(it["path"], tag)
        return await getattr(proc, it["do"])()


def _end(effect, ends):
    world.effect_lands(effect)
    if ends == "lost":
        raise TimeoutError("The answer was lost.")
    if ends.endswith("error"):
        raise ValueError(f"It failed, with {SECRET if 'secret' in ends else 'no secret'}.")
    return {"z": effect.serial, "a": (1.5, b"\0", SECRET if ends == "secret" else None)}


def _blocking(name):
    def tool(proc: libos.Process, tag: str, amount: int, ms: int, ends: str):
        with world.effect(proc, name, tag=tag, amount=amount, ms=ms, ends=ends) as effect:
            time.sleep(ms / 1000)
            return _end(effect, ends)

    return libos.tool(effect=EFFECTS[name], name=name)(tool)


def _awaiting(name):
    async def tool(proc: libos.Process, tag: str, amount: int, ms: int, ends: str):
        with world.effect(proc, name, tag=tag, amount=amount, ms=ms, ends=ends) as effect:
            if name == "relay":
                await proc.call("post", tag=f"{tag}i", amount=amount, ms=0, ends="well")
            await asyncio.sleep(ms / 1000)
            return _end(effect, ends)

    return libos.tool(effect=EFFECTS[name], name=name)(tool)


pay, store, look = map(_blocking, ["pay", "store", "look"])
post, peek, relay = map(_awaiting, ["post", "peek", "relay"])
TOOLS = [pay, store, look, post, peek, relay]
