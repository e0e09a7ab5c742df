"""What waits for a person, of all that a visitor may see."""

from collections.abc import Iterator
from functools import partial

from libos.console.visits import Visit
from libos.kernel import index
from libos.kernel.history import Step
from libos.kernel.inspector import asking
from libos.kernel.listing import among, json_list, open_requests
from libos.kernel.state import State

Found = tuple[State, Step]


def waiting(visit: Visit, after: tuple[int, int] = (0, 0)) -> Iterator[Found]:
    """By the start of the process, then by step. Only those that are taken are folded."""
    for row in visit.read(lambda j: index.listed(j.store, among("pid"), json_list(asking(j)))):
        if row.first >= after[0] and visit.sees(row.root):
            for state, step in visit.read(partial(open_requests, row.pid)):
                if (row.first, step.number) > after:
                    yield state, step
