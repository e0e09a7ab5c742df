"""Durable calls from many agents in one interpreter, as wall time per call."""

from benchmarks.lap import laps
from benchmarks.runtimes import on_dbos, on_langgraph, on_libos
from benchmarks.runtimes.on_libos import ASYNC, BLOCKING, PLAIN
from benchmarks.table import faster
from benchmarks.timing import only, race

AGENTS = 100


def run(folder):
    with (
        on_libos.sides(folder) as ours,
        on_langgraph.sides(folder) as langgraph,
        on_dbos.sides(folder) as dbos,
    ):
        medians = race(laps(ours | langgraph | dbos, AGENTS, calls=10), rounds=5)
    peers, work = only(medians, langgraph | dbos), f"The same from {AGENTS} processes"
    yield faster(f"{work}, async", only(medians, [PLAIN, ASYNC]), peers, 20)
    yield faster(f"{work}, a thread each", only(medians, [BLOCKING]), peers)
