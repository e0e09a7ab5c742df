"""The work that every runtime is given: agents that each make the same payments."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import expect

payments = []


def pay(to: str, amount: int) -> str:
    payments.append((to, amount))
    return f"paid {amount} to {to}"


async def pay_async(to: str, amount: int) -> str:
    return pay(to, amount)


class Lap:
    """Agents wait at a line before their first call and after their last.

    Only the time between the lines counts, so that starting and ending a process, a workflow or a
    graph is no part of the price of a call.
    """

    def __init__(self, agents, calls):
        self.agents = agents
        self.orders = [{"to": f"acct{n}", "amount": 1 + n} for n in range(calls)]
        self._threads, self._tasks = threading.Barrier(agents), asyncio.Barrier(agents)
        self._crossings = []

    def line(self):
        self._threads.wait()
        self._crossings.append(time.perf_counter())

    async def line_async(self):
        await self._tasks.wait()
        self._crossings.append(time.perf_counter())

    def on_threads(self, agent):
        def guarded():
            try:
                agent()
            except threading.BrokenBarrierError:
                pass  # the agent that broke it reports why
            except BaseException:
                self._threads.abort()
                raise

        with ThreadPoolExecutor(self.agents) as pool:
            for running in [pool.submit(guarded) for _ in range(self.agents)]:
                running.result()

    async def on_tasks(self, agent):
        async with asyncio.TaskGroup() as group:
            for _ in range(self.agents):
                group.create_task(agent())

    def run(self, side):
        """The seconds per call, over all agents, once each payment is seen to have been made."""
        payments.clear()
        side(self)
        wanted = {(order["to"], order["amount"]): self.agents for order in self.orders}
        expect("payments", Counter(payments), wanted)
        return (self._crossings[self.agents] - self._crossings[0]) / len(payments)


class Tally:
    """What a runtime was given to do, to hold against what its store recorded."""

    def __init__(self):
        self.calls, self.lap = 0, None

    def __call__(self, side):
        def counted(lap):
            self.calls, self.lap = self.calls + lap.agents * len(lap.orders), lap
            side(lap)

        return counted


def laps(sides, agents, calls):
    """These sides as `race` takes them."""
    return {name: lambda side=side: Lap(agents, calls).run(side) for name, side in sides.items()}
