"""What is around every page, and what is shown in place of one."""

from contextlib import suppress
from itertools import islice
from typing import Any

from libos import limits
from libos.console.logins import EVERYONE, READERS
from libos.console.markup import Html, badge, field, h, join, link, when, word
from libos.console.phrases import some
from libos.console.visits import Visit, page
from libos.console.waiting import waiting
from libos.errors import LibosError
from libos.kernel import inspector
from libos.kernel.index import Row
from libos.kernel.questions.terms import Reader

_SECTIONS = {
    "/processes": "Processes",
    "/inbox": "Inbox",
    "/search": "Search",
    "/what-if": "What if",
    "/log": "Log",
}
_TABS = {"": "Timeline", "/about": "Details", "/forks": "Forks", "/what-if": "What if"}


@page("GET", "/", *EVERYONE)
def home(visit: Visit) -> Html:
    return h("div", link("", "/processes" if visit.may(READERS) else "/inbox"), data_go=True)


def header(visit: Visit, path: str) -> Html:
    count, holder = 0, visit.holder
    with suppress(LibosError):  # the page that says what is wrong with the log has to open
        count = len([*islice(waiting(visit), limits.CONSOLE_REQUESTS + 1)])
    shown = f"{count - 1}+" if count > limits.CONSOLE_REQUESTS else str(count)
    marks = {"/inbox": h("span", count > 0 and badge(shown, "defer"), id="count", data_live=True)}
    sections = _SECTIONS if visit.may(READERS) else {"/inbox": "Inbox"}
    links = [
        link([name, marks.get(to)], to, current=path.startswith(to))
        for to, name in sections.items()
    ]
    tenant = holder.tenant and f" of {holder.tenant}"
    return h(
        "header",
        h("strong", "libos"),
        h("nav", links, aria_label="Sections"),
        visit.kernel.evidence and badge("evidence, read-only", "label"),
        h("span.who", holder.name, h("small", " ", ", ".join(holder.roles), tenant)),
        h("form", h("button", "Log out"), method="post", action="/logout"),
    )


def login(why: str, evidence: bool) -> Html:
    command = "agentctl --evidence PATH console" if evidence else "agentctl console"
    token = field("Or paste a token", "token", type="password", required=True, autocomplete="off")
    how = word("agentctl token create NAME --role approver")
    form = [token, h("button.primary", "Log in"), h("div.note.hint", "To make one:", h("div", how))]
    return h(
        "main.login",
        h("h1", "Log in to libos"),
        why and h("p.problem", why, role="alert"),
        h("p", "Open the link that ", word(command), " prints."),
        not evidence and h("form", form, method="post", action="/login"),
    )


def problem(text: str) -> Html:
    return h("p.problem", text, role="alert")


def state_of(visit: Visit, row: Row) -> str:
    return visit.read(lambda journal: inspector.summary(journal, row).state)


def run(visit: Visit, row: Row, tab: str, *content: Any) -> Html:
    """The top of each page about one process."""
    state = state_of(visit, row)
    invented = visit.read(lambda journal: Reader(journal).is_invented(row.pid))
    warning = "This is no record of what happened: its past has a result that was made up."
    tabs = [
        link(name, f"/processes/{row.pid}{to}", current=to == tab) for to, name in _TABS.items()
    ]
    parent = row.parent and [" · from ", link(word(row.parent), f"/processes/{row.parent}")]
    about = [
        word(row.pid),
        f" · {some(row.steps, 'step')} · started ",
        when(row.started),
        parent,
    ]
    title = [h("h1", h("bdi", row.name[:200]), " ", badge(state)), h("p.note", about)]
    return join(
        [
            h("div", title, id="title", data_live=True),
            invented and h("p.problem", warning),
            h("nav.tabs", tabs, aria_label="Run"),
            content,
        ]
    )
