"""A run and its forks: a lane for each, from the step where it was cut to its last."""

from bisect import bisect_right
from typing import Any

from pydantic import Field

from libos import limits
from libos.console.logins import READERS
from libos.console.markup import Html, badge, h, link, word
from libos.console.pages import frame
from libos.console.visits import Visit, page
from libos.kernel.index import FAMILY, Row
from libos.kernel.journal import Journal
from libos.kernel.protocol import Body

_LANE, _WIDTH, _MARGIN = 48, 480, 30  # pixels


class Skip(Body):
    skip: int = Field(0, ge=0)


def _lineage(journal: Journal, row: Row) -> list[Row]:
    """The run that it is at last a fork of, and all forks of that, each after its source."""
    origin = journal.state(row.pid).origin
    found: dict[str, Row] = {}
    for it in journal.rows(FAMILY, row.root):
        if it.pid == origin or journal.log.leaf(it.first).get("source") in found:
            found[it.pid] = it
    return [*found.values()]


def _cut(journal: Journal, row: Row) -> tuple[str | None, int, bool]:
    """Its source, how many steps it inherited, and whether its past is invented."""
    state = journal.state(row.pid)
    cut = bisect_right(state.steps, row.first, key=lambda step: step.first)
    return state.source, cut, bool(state.invented)


@page("GET", "/processes/{pid}/forks", *READERS)
def forks(visit: Visit, pid: str, query: Skip) -> Html:
    own, most = visit.row(pid), limits.CONSOLE_PROCESSES
    every = visit.read(lambda journal: _lineage(journal, own))
    rows = every[:1] + every[1 + query.skip :][:most]
    cuts = visit.read(lambda journal: [_cut(journal, row) for row in rows])
    lanes = {row.pid: _LANE * at + _LANE * 0.6 for at, row in enumerate(rows)}
    scale = (_WIDTH - 2 * _MARGIN) / max(1, *(row.steps for row in rows))
    drawn: list[Any] = []
    legend = []
    for row, (source, cut, invented) in zip(rows, cuts, strict=True):
        start, end, y = _MARGIN + cut * scale, _MARGIN + row.steps * scale, lanes[row.pid]
        top = lanes.get(source or "", y)
        dots = [h("circle", cx=x, cy=at, r=r) for x, at, r in ((start, top, 4), (end, y, 6))]
        line = [
            h("path.past", d=f"M{_MARGIN} {y}H{start}"),
            h("path", d=f"M{start} {top}V{y}H{end}"),
        ]
        marks = [
            h("text", n, x=x + 9, y=at - 8) for n, x, at in {(cut, start, top), (row.steps, end, y)}
        ]
        drawn.append(h("g.own" if row.pid == pid else "g", line, dots, sorted(marks)))
        name = link(word(row.pid), f"/processes/{row.pid}", current=row.pid == pid)
        origin = ["from ", word(source), f" after step {cut}"] if source else "the original"
        states = [badge(frame.state_of(visit, row)), invented and badge("invented")]
        legend.append(h("li", name, states, h("small", origin)))
    label = "The steps of each run. The list beside it says where each was cut."
    size = {"width": _WIDTH + _MARGIN, "height": _LANE * len(rows)}
    graph = h(
        "div.card.graph", h("svg", drawn, role="img", aria_label=label, **size), h("ol", legend)
    )
    if len(every) == 1:
        graph = h("p.empty", "It has no forks. ", word(f"agentctl fork {pid}"), " makes one.")
    skip = query.skip + most
    more = len(every) > skip + 1 and link("More →", f"/processes/{pid}/forks", skip=skip)
    content = h("div", graph, h("nav.pages", more), id="forks", data_live=True)
    return frame.run(visit, own, "/forks", content)
