"""One agent's durable calls, one after another."""

from benchmarks.lap import laps
from benchmarks.runtimes import on_dbos, on_langgraph, on_libos
from benchmarks.runtimes.on_libos import ASYNC, BLOCKING, PLAIN
from benchmarks.table import faster
from benchmarks.timing import only, race


def run(folder):
    with (
        on_libos.sides(folder) as ours,
        on_langgraph.sides(folder) as langgraph,
        on_dbos.sides(folder) as dbos,
    ):
        medians = race(laps(ours | langgraph | dbos, agents=1, calls=200), rounds=11)
    peers = only(medians, langgraph | dbos)
    yield faster("Durable `external` call, blocking caller", only(medians, [BLOCKING]), peers, 3)
    yield faster("Durable `external` call, async caller", only(medians, [PLAIN, ASYNC]), peers, 2)
