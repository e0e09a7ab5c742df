"""A run's steps a page at a time, and one step in full."""

import re
from bisect import bisect_left
from typing import Any

from pydantic import Field

from libos import limits
from libos.console import patches
from libos.console.logins import READERS
from libos.console.markup import Html, field, h, link, patch, prose
from libos.console.pages import frame, steps
from libos.console.pages.causes import causes
from libos.console.visits import Visit, page
from libos.kernel.journal import Journal
from libos.kernel.protocol import Body, missing
from libos.kernel.state import NO_SPEC, OVER


class Start(Body):
    step: int = Field(1, ge=1)


class Detail(Body):
    traced: bool = False


@page("GET", "/processes/{pid}", *READERS)
def timeline(visit: Visit, pid: str, query: Start) -> Html:
    """It folds no long run, so there the changes to files are only on each step's own page."""
    row, size, most = visit.row(pid), limits.CONSOLE_STEPS, limits.CONSOLE_CHARS
    path, last = f"/processes/{pid}", max(row.steps - 1, 0) // size * size + 1
    first, short = min(query.step, max(row.steps, 1)), row.steps <= limits.TIMELINE_FOLD_STEPS
    shown = [
        steps.step(pid, it, most, short and _changes(visit, pid, it.step, limits.CONSOLE_DIFFS))
        for it in visit.kernel.timeline(pid, first - 1, size).steps
    ]
    pages = [
        first > 1 and [link("First", path), link("← Earlier", path, step=max(first - size, 1))],
        first + size <= row.steps
        and [link("Later →", path, step=first + size), link("Last", path, step=last)],
    ]
    content = [
        h("ol.steps", shown) if shown else h("p.empty", "It has made no call yet."),
        h("nav.pages", pages, aria_label="Pages"),
    ]
    spec = visit.read(lambda journal: journal.log.read_or(row.first, NO_SPEC)[1])
    goal = first == 1 and isinstance(spec, dict) and spec["goal"]
    jump = [field("Go to step", "step", type="number", min=1, required=True), h("button", "Go")]
    return frame.run(
        visit,
        row,
        "",
        (goal and h("div.said.goal", h("small", "goal"), prose(goal, most))) or None,
        h("div", content, id="steps", data_live=row.state not in OVER),
        row.steps > size and h("form.row.jump", jump, action=path),
    )


def _changes(visit: Visit, pid: str, number: int, most: int | None) -> list[Any]:
    def job(journal: Journal) -> list[Any]:
        state = journal.state(pid)
        outcome, title = state.steps[number - 1].outcome, None
        at = bisect_left(state.trees, (outcome or 0, ""))
        if number in state.asides:
            leaf = state.records.leaf(state.asides[number])
            trees, title = (leaf["before"], leaf["aside"]), "Set aside, and not on its branch:"
        elif 0 < at < len(state.trees) and state.trees[at][0] == outcome:
            trees = state.trees[at - 1][1], state.trees[at][1]
        else:
            return []
        found = patches.between(journal, state.spec["workspace"], *trees, most)
        return [
            title and h("p.note", title),
            [patch(it, most and limits.CONSOLE_ENTRIES) for it in found],
        ]

    return visit.read(job)


@page("GET", "/processes/{pid}/steps/{which}", *READERS)
def step(visit: Visit, pid: str, which: str, query: Detail) -> Html:
    """Its changes and causes take a reading of the whole run, so a long one's wait to be asked."""
    row, path = visit.row(pid), f"/processes/{pid}"
    if not (re.fullmatch("[0-9]{1,12}", which) and 0 < (number := int(which)) <= row.steps):
        raise missing()
    if visit.refreshing:
        return frame.run(visit, row, "")
    [report] = visit.kernel.timeline(pid, number - 1, 1).steps
    traced = query.traced or row.steps <= limits.TIMELINE_FOLD_STEPS
    whole = steps.step(pid, report, None, traced and _changes(visit, pid, number, None))
    pages = [
        number > 1 and link(f"← Step {number - 1}", f"{path}/steps/{number - 1}"),
        link("In the timeline", path, step=number),
        number < row.steps and link(f"Step {number + 1} →", f"{path}/steps/{number + 1}"),
    ]
    more = link("Show what led to it, and its changes to files", f"{path}/steps/{number}", traced=1)
    why = not report.erased and (causes(visit, pid, number) if traced else h("p.empty", more))
    return frame.run(visit, row, "", h("ol.steps", whole), h("nav.pages", pages), why)
