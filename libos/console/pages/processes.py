"""The tree of processes, and the details of one."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic import Field

from libos import limits
from libos.console.logins import READERS
from libos.console.markup import (
    Html,
    badge,
    choice,
    facts,
    field,
    h,
    join,
    link,
    prose,
    table,
    when,
    word,
)
from libos.console.markup import value as shown
from libos.console.pages import frame
from libos.console.phrases import SPENT
from libos.console.visits import Visit, page
from libos.kernel import inspector, listing, reports
from libos.kernel.index import Row
from libos.kernel.journal import Journal
from libos.kernel.protocol import Body
from libos.kernel.state import STATES

_BATCH = (
    "first IN (SELECT first FROM processes WHERE first < ? AND {} ORDER BY first DESC LIMIT {})"
)
_LAST = 2**62


class Filter(Body):
    name: str = Field("", pattern="^[^\\x00]*$")
    state: str = ""
    under: str = ""
    before: int = Field(0, ge=0, lt=_LAST)


def newest(visit: Visit, before: int, most: int, where: str, *values: str) -> list[Row]:
    """Of those that the visitor may see."""

    def every(before: int, size: int) -> Iterator[Row]:
        while rows := visit.read(lambda j: j.rows(_BATCH.format(where, size), before, *values)):  # noqa: B023
            yield from (row for row in reversed(rows) if visit.sees(row.root))
            if len(rows) < size:
                return
            before, size = rows[0].first, limits.PAGE_ENTRIES

    return [*islice(every(before or _LAST, most), most)]


@page("GET", "/processes", *READERS)
def processes(visit: Visit, query: Filter) -> Html:
    where, values, most = [], [], limits.CONSOLE_PROCESSES
    if query.under:
        where.append("parent IS NOT NULL AND root = ? AND parent = ?")
        values += [visit.row(query.under).root, query.under]
    if name := query.name.strip():
        where.append("(lower(name) LIKE ? ESCAPE '!' OR pid LIKE ? ESCAPE '!')")
        start = name.lower().replace("!", "!!").replace("%", "!%").replace("_", "!_")
        values += [f"%{start}%", f"{start}%"]
    if query.state:
        where.append(visit.read(lambda journal: listing.shown_as(journal, query.state)))
    tops = newest(visit, query.before, most + 1, " AND ".join(where) or "parent IS NULL", *values)
    rows: list[list[Any]] = []
    for top in tops[:most]:
        rows += _branch(visit, top, 0, [0 if name or query.state else limits.CONSOLE_CHILDREN])
    kept = query.model_dump(exclude={"before"})
    pages = [
        query.before > 0 and link("← Newest", "/processes", **kept),
        len(tops) > most and link("Older →", "/processes", **kept, before=tops[most - 1].first),
    ]
    none = "No process fits." if where else "Nothing has run yet. Try `agentctl run agent.yaml`."
    header = ("Process", "State", "Steps", "Spent, of its budget", "Started", "Pid")
    content = [table(header, rows) if rows else h("p.empty", none), h("nav.pages", pages)]
    form = [
        field("Name or pid", "name", query.name, type="search"),
        choice("State", "state", query.state, STATES),
        h("input", type="hidden", name="under", value=query.under),
        h("button", "Filter"),
    ]
    above = query.under and [" from ", link(word(query.under), f"/processes/{query.under}")]
    return join(
        [
            h("div.heading", h("h1", "Processes", above), h("form.row", form, action="/processes")),
            h("div", content, id="tree", data_live=True),
        ]
    )


def _branch(visit: Visit, row: Row, depth: int, room: list[int]) -> list[list[Any]]:
    """A process, and as many below it as there is `room` for."""

    def indent(depth: int) -> list[Html]:
        return [h("span.indent")] * (depth - 1) + [h("span.indent.twig")] * bool(depth)

    def job(journal: Journal) -> list[Any]:
        state = journal.state(row.pid)
        account = journal.account(state)
        name = link(h("bdi", row.name[:80]), f"/processes/{row.pid}")
        marks = [badge("fork", "other")] * bool(state.source)
        marks += [badge("invented past", "invented")] * bool(state.invented)
        marks += [badge(label, "label") for label in sorted(state.labels)]
        spent = _spent(*map(reports._unscaled, (account.spent, account.budget)))
        now = badge(inspector.summary(journal, row).state)
        return [h("div.name", indent(depth), h("div", name, marks)), now, f"{row.steps:,}", spent]

    rows = [[*visit.read(job), when(row.started), word(row.pid)]]
    where = "parent IS NOT NULL AND root = ? AND parent = ?"
    for child in newest(visit, 0, room[0] + 1, where, row.root, row.pid):
        if not room[0]:
            more = link("All that came from it…", "/processes", "a.note", under=row.pid)
            return [*rows, [h("div.name", indent(depth + 1), more), *[""] * 5]]
        room[0] -= 1
        rows += _branch(visit, child, depth + 1, room)
    return rows


def _spent(spent: dict[str, float], budget: dict[str, float]) -> list[Html]:
    def one(name: str) -> Html:
        used, most = spent.get(name, 0), budget.get(name)
        text = f"{_amount(used)}{'' if most is None else f' of {_amount(most)}'} {name}"
        if most is None:
            return h("span.spent", text.removesuffix("s") if used == 1 else text)
        meter = h("meter", value=used, max=most, high=most * 0.8, optimum=0, aria_label=name)
        return h("span.spent", meter, text)

    return [one(it) for it in SPENT if it in budget or (spent.get(it) and it != "processes")]


def _amount(number: float) -> str:
    return f"{number:,.4f}".rstrip("0").rstrip(".")


def _replaced(it: dict[str, Any]) -> Html:
    path = f"/processes/{it['fork']}"
    if "step" in it:
        new = ["of ", link(f"step {it['step']}", f"{path}/steps/{it['step']}"), " is invented"]
    else:
        new = ["is ", shown(it["value"], limits.CONSOLE_CHARS)]
    return h("div", f"The {it['what']} ", new, ", by fork ", link(word(it["fork"]), path))


@page("GET", "/processes/{pid}/about", *READERS)
def about(visit: Visit, pid: str) -> Html:
    row = visit.row(pid)
    it, most = visit.kernel.show(pid), limits.CONSOLE_CHARS * 10
    bounds = {name: n for name, n in it.budget.items() if name not in SPENT}
    known = {
        "Goal": it.goal and prose(it.goal, most),
        "Result": it.result is not None and shown(it.result, most),
        "Error": it.error and prose(it.error, most),
        "Replaced": [*map(_replaced, it.replaced)],
        "Erased": it.erased and when(it.erased),
        "Paused by": it.paused,
        "Waits for": ", ".join(reports.awaited(it.waits_for)),
        "Requests": [
            [link(f"step {each.step}", "/inbox", pid=pid, id=each.id), " "]
            for each in it.requests[: limits.CONSOLE_REQUESTS]
        ],
        "Children": it.children and link(f"{len(it.children):,}", "/processes", under=pid),
        "Labels": [badge(label, "label") for label in it.labels],
        "Spent": _spent(it.spent, it.budget),
        "Other limits": bounds and shown(bounds),
        "Context": it.context and shown(it.context, most),
        "Remembers": it.remembered and shown(it.remembered, most),
        "Image": it.image and word(it.image),
        "Policy": it.policy and word(it.policy),
        "Workspace": it.workspace and [word(it.workspace), it.changed and " has changes to apply"],
    }
    grants = [
        (
            word(each.id),
            h("div.flat", shown(each.spec)),
            "revoked" * each.revoked or (each.expires and when(each.expires)),
        )
        for each in it.grants
    ]
    listed = [h("h2", "Grants"), table(("Id", "Allows", "Ends"), grants)] if grants else None
    content = h("div", h("div.card", facts(known)), listed, id="about", data_live=True)
    return frame.run(visit, row, "/about", content)
