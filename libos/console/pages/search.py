"""Steps of any run that the visitor may see."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic import Field

from libos import limits
from libos.console.logins import READERS
from libos.console.markup import Html, choice, field, h, join, link, word
from libos.console.pages import steps
from libos.console.visits import Visit, page
from libos.kernel.protocol import Body
from libos.kernel.questions.search import VERDICTS, Hit


class Wanted(Body):
    text: str = ""
    op: str = ""
    target: str = ""
    verdict: str = ""
    rule: str = ""
    label: str = ""
    since: str = ""
    until: str = ""
    before: int = Field(0, ge=0, lt=2**62)


def _hits(visit: Visit, given: dict[str, Any]) -> Iterator[Hit]:
    tenant = visit.holder.tenant  # only to narrow it: the index ignores letter case
    given = given | {"context": tenant and {"tenant": tenant}, "limit": limits.CONSOLE_STEPS + 1}
    while True:
        found = visit.kernel.search(**given)
        yield from (hit for hit in found.hits if visit.sees(hit.pid))
        if not found.before or visit.closing.is_set():
            return
        given["before"] = found.before


@page("GET", "/search", *READERS)
def search(visit: Visit, query: Wanted) -> Html:
    given, most = query.model_dump(exclude_defaults=True), limits.CONSOLE_STEPS
    hints = {
        "op": "e.g. tool",
        "target": "e.g. pay*",
        "rule": "",
        "label": "",
        "since": "e.g. 2h",
    }
    form = [
        field("Words in arguments or results", "text", query.text, type="search"),
        choice("Verdict", "verdict", query.verdict, VERDICTS),
        [
            field(name.title(), name, given.get(name), placeholder=hints.get(name))
            for name in (*hints, "until")
        ],
        h("button.primary", "Search"),
    ]
    hits = [*islice(_hits(visit, given), most + 1)] if given and not visit.refreshing else []
    shown = [
        steps.step(it.pid, it.step, limits.CONSOLE_CHARS // 2, _source(it)) for it in hits[:most]
    ]
    none = "No step matches." if given else "Fill in any of these to find steps, latest first."
    older: Any = len(hits) > most and given | {"before": hits[most - 1].position}
    return join(
        [
            h("h1", "Search"),
            h("form.row.search", form, action="/search"),
            h("ol.steps", shown) if shown else h("p.empty", none),
            older and h("nav.pages", link("Older →", "/search", **older)),
        ]
    )


def _source(hit: Hit) -> Html:
    run = link([h("bdi", hit.name[:80]), " ", word(hit.pid)], f"/processes/{hit.pid}")
    return h("small", "in ", run)
