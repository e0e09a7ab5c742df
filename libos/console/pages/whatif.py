"""Recorded runs under a policy that is typed in. It can include no file of the server."""

import threading
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from libos import limits
from libos.console.logins import READERS
from libos.console.markup import Html, badge, editor, h, join, link, table, word
from libos.console.pages import frame
from libos.console.phrases import some
from libos.console.visits import Visit, page
from libos.errors import BadInput
from libos.kernel import policies, review
from libos.kernel.journal import Journal
from libos.kernel.protocol import Body
from libos.kernel.review import Changed
from libos.policy.includes import PACK
from libos.policy.policy import Policy

_one_at_a_time = threading.Lock()


class Draft(Body):
    policy: str
    scope: str = "all"


def _recorded(visit: Visit, pid: str) -> Policy:
    digest = visit.read(lambda journal: journal.state(pid).policy_digest)
    return visit.read(lambda journal: Policy.restore(journal.store.blob(digest).decode()))


def _form(visit: Visit, pid: str, text: str, result: Html | None = None) -> Html:
    buttons = [h("button.primary", "Try on this run", name="scope", value="run")] if pid else []
    buttons.append(h("button" if pid else "button.primary", "Try on all runs"))
    form = [
        editor("Policy", "policy", text, rows=20, spellcheck="false", wrap="off"),
        h("div.buttons", buttons),
    ]
    about = "Edit the policy, and see which recorded verdicts it would change. Nothing runs, "
    about += "nothing is saved, and rules in shadow mode count as in force."
    path = f"/processes/{pid}/what-if" if pid else "/what-if"
    result = h("div", result or h("p.empty", about), role="status")
    content = h("div.halves", h("form", form, method="post", action=path), result)
    if not pid:
        return join([h("h1", "What if"), content])
    return frame.run(visit, visit.row(pid), "/what-if", content)


@page("GET", "/what-if", *READERS)
def blank(visit: Visit) -> Html:
    return _form(visit, "", "default: permit\nrules:\n  - {id: no-net, effect: deny, op: net}\n")


@page("GET", "/processes/{pid}/what-if", *READERS)
def of_run(visit: Visit, pid: str) -> Html:
    return _form(visit, pid, _recorded(visit, visit.row(pid).pid).sources[0].text)


@page("POST", "/what-if", *READERS)
@page("POST", "/processes/{pid}/what-if", *READERS)
def attempt(visit: Visit, body: Draft, pid: str = "") -> Html:
    sources = _recorded(visit, visit.row(pid).pid).sources[1:] if pid else ()
    files = {it.key: it.text for it in sources if not it.key.startswith(PACK)}

    def include(key: str) -> str:
        if key not in files:
            raise BadInput("here a policy can include only packs, and files on the run's record")
        return files[key]

    if not _one_at_a_time.acquire(blocking=False):
        raise BadInput("Another what-if is running. Try again when it has finished.")
    try:
        policy = policies.load(Policy.assemble(body.policy, "(edited)", include), draft=True)
        found = _changes(visit, policy, pid if body.scope == "run" else "")
        changed = [*islice(found, limits.CONSOLE_CHANGES + 1)]
    finally:
        _one_at_a_time.release()
    return _form(visit, pid, body.policy, _result(changed))


def _changes(visit: Visit, policy: Policy, pid: str) -> Iterator[Changed]:
    """A rule over history is given none of another tenant's, which it could be made to tell."""
    journal, policy = visit.kernel._existing(), policy.shadow or policy
    if pid and (visit.holder.all_tenants or not policy.historic):
        yield from review.what_if(journal, policy, pid)
        return
    judge = review.Review(journal, policy)

    def records(first: int, journal: Journal) -> list[Any]:
        return [*journal.log.stream(first, min(first + review.PAGE, size))]

    size = visit.read(lambda j: j.log.tree.size)
    for first in visit.read(lambda j: j.log.pages(1, size, review.PAGE)):
        if visit.closing.is_set():
            raise BadInput("The server is stopping.")
        read = visit.read(partial(records, first))
        own = [it for it in read if "pid" in it[1] and visit.sees(it[1].get("root", it[1]["pid"]))]
        found = journal.read(lambda own: [judge.fold(*it) for it in own], own)
        yield from (it for it in found if it and pid in ("", it.pid))


def _result(changed: list[Changed]) -> Html:
    most, count = limits.CONSOLE_CHANGES, len(changed)
    title = some(count, "verdict") if count <= most else f"Over {most} verdicts"
    rows = [
        (
            link([word(it.pid), f" step {it.step}"], f"/processes/{it.pid}/steps/{it.step}"),
            h("span.change", badge(it.was), " → ", badge(it.now)),
            [h("b", it.op), " ", word(it.target, 200), h("p.note", it.reason)],
        )
        for it in changed[:most]
    ]
    heading = h(
        "h2", title if rows else "No verdict", " would change", tabindex=-1, data_focus=True
    )
    return join([heading, bool(rows) and table(("Step", "Verdict", "Action"), rows)])
