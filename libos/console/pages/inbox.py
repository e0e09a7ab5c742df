"""Approvals, questions and unknown outcomes."""

import json
from dataclasses import replace
from hashlib import sha256
from itertools import islice
from typing import Any, Literal

from pydantic import Field

from libos import limits
from libos.console import patches, waiting
from libos.console.logins import ANSWERERS, EVERYONE, READERS
from libos.console.markup import (
    Html,
    badge,
    editor,
    facts,
    field,
    fits,
    h,
    join,
    link,
    patch,
    table,
    value,
    when,
    word,
)
from libos.console.phrases import TITLES, length, quorums
from libos.console.visits import Visit, page
from libos.errors import BadInput
from libos.kernel import approvals
from libos.kernel.approvals import Request
from libos.kernel.journal import Journal
from libos.kernel.listing import open_requests
from libos.kernel.protocol import Body
from libos.kernel.recorded import Recorded, implied

_DONE = {"approve": "Approved", "remember": "Approved and remembered", "reject": "Rejected"}
_GONE = "That request no longer waits: it was answered, withdrawn or asked afresh."
_CUT = "This is too large to show whole, so it can't be approved here. Use `agentctl approvals`."


class Place(Body):
    first: int = 0
    step: int = 0
    pid: str = ""
    id: str = ""


class Reply(Body):
    pid: str
    id: str
    shown: str
    answer: Literal["approve", "remember", "reject", "reply", "done", "failed", "retry"]
    note: str = Field("", max_length=4096)
    text: str = ""


@page("GET", "/inbox", *EVERYONE)
def inbox(visit: Visit, query: Place) -> Html:
    return _inbox(visit, query)


def _inbox(visit: Visit, place: Place, instead: Html | None = None) -> Html:
    """The list is live. The request is not, so that nothing changes under a button."""
    most = limits.CONSOLE_REQUESTS
    found = [*islice(waiting.waiting(visit, (place.first, place.step)), most + 1)]
    listed = visit.read(lambda _: [approvals.describe(*it) for it in found[:most]])
    pid, id = place.pid, place.id
    if listed and not id and not instead:
        instead = h("div", _item(listed[0], place, False), data_go=True, hidden=True)
    items = [h("li", _item(it, place, it.id == id)) for it in listed]
    if len(found) > most:
        state, step = found[most - 1]
        items.append(h("li", link("More →", "/inbox", first=state.first, step=step.number)))
    queue = h("ul", items) if items else h("p.empty", "Nothing waits for a person.")
    shown = _shown(visit, pid, id) if id and not visit.refreshing else None
    detail = instead or (_card(visit, *shown) if shown else id and h("p.problem", _GONE))
    queue = h("nav.queue", queue, id="queue", data_live=True, aria_label="Requests")
    return join([h("h1", "Inbox"), h("div.inbox", queue, detail)])


def _item(request: Request, place: Place, current: bool) -> Html:
    text = [
        h("span", badge(TITLES[request.kind].lower(), request.kind), when(request.time)),
        h("span", h("b", request.op), " ", word(request.target, 60)),
        h("small", h("bdi", request.name[:60]), f", step {request.step}"),
    ]
    at: dict[str, Any] = {"first": place.first, "step": place.step}
    return link(text, "/inbox", current=current, pid=request.pid, id=request.id, **at)


def _shown(visit: Visit, pid: str, id: str) -> tuple[Request, Html, bool] | None:
    """A request, all that its answer is an answer to, and whether that is whole."""

    def job(journal: Journal) -> tuple[Request, list[str], list[Any]] | None:
        for state, step in open_requests(pid, journal):
            if step.request_id(pid) == id:
                request = approvals.describe(state, step)
                diff = patches.of_request(journal, state, step, request)
                return request, diff, implied(Recorded(state, step).notes)
        return None

    visit.row(pid)
    if not (found := visit.read(job)):
        return None
    request, diff, also = found
    if fits((request.target, request.args, diff, also)):
        return request, _action(request, diff, also), True
    return request, _action(request, [], [], limits.CONSOLE_CHARS * 10), False


def _action(request: Request, diff: list[str], also: list[Any], most: int | None = None) -> Html:
    others = table(("Op", "Target", "Arguments"), [(a, word(b), value(c)) for a, b, c in also])
    return join(
        [
            h("p.action", h("b", request.op), " ", word(request.target, most)),
            bool(request.args) and value(request.args, most),
            bool(diff) and [h("h3", "What it changes"), map(patch, diff)],
            bool(also) and [h("h3", "Judged with it"), others],
        ]
    )


def _seal(action: Html) -> str:
    return sha256(action.encode(errors="backslashreplace")).hexdigest()


def _card(visit: Visit, request: Request, action: Html, whole: bool) -> Html:
    name: Any = [h("bdi", request.name), f", step {request.step}"]
    if visit.may(READERS):
        name = link(name, f"/processes/{request.pid}/steps/{request.step}")
    why = {
        "Asked by": name,
        "Why it waits": request.reason and h("bdi", request.reason),
        "Rules": [[word(rule), " "] for rule in request.rules],
        "Labels": [badge(label, "label") for label in request.labels],
        "It takes": request.needs and f"{quorums(request.needs)}, other than whoever asked",
        "Approved by": ", ".join(request.approvers),
    }
    known = {"pid": request.pid, "id": request.id, "shown": _seal(action)}
    hidden = [h("input", type="hidden", name=key, value=it) for key, it in known.items()]
    form = h("form.answer", hidden, _controls(request, whole), method="post", action="/inbox")
    if not visit.may(ANSWERERS):
        form = h("p.note", "You can read this, but only an approver can answer it.")
    title = h("h2", TITLES[request.kind], " ", h("small", word(request.id)))
    return h("article.card", title, facts(why), action, form)


def _controls(request: Request, whole: bool) -> list[Any]:
    def buttons(*pairs: tuple[str, str, str]) -> Html:
        return h("div.buttons", [h(tag, text, name="answer", value=it) for tag, text, it in pairs])

    # Enter in a field presses the first button, so that is one which can't be pressed.
    label = "Or why you reject it" if request.kind == "question" else "Note, for the record"
    note = [h("button", disabled=True, hidden=True), field(label, "note")]
    reject = "button.danger", "Reject", "reject"
    if request.kind == "question":
        reply = "button.primary", "Reply", "reply"
        return [editor("Your reply", "text", "", rows=3), note, buttons(reply, reject)]
    if request.kind == "unknown":
        result = editor("If it happened: its result as JSON, or nothing", "text", "", rows=2)
        outcomes = buttons(
            ("button", "It happened", "done"),
            ("button", "It didn't: try again", "retry"),
            ("button", "It didn't: fail it", "failed"),
        )
        return [result, note, outcomes]
    if not whole:
        return [h("p.problem", _CUT), note, buttons(reject)]
    controls = [note, buttons(("button.primary", "Approve once", "approve"), reject)]
    if rule := request.remember:
        others = "any" if rule["others"] == "any" else "no"
        which = f" with {'the arguments below and ' * bool(rule['args'])}{others}"
        which += " others" if rule["args"] else " arguments"
        text = ["Or also allow ", h("b", rule["op"]), " ", word(rule["target"]), which]
        text.append(f", in this process, for {length(rule['seconds'])}.")
        button = buttons(("button", "Approve and remember", "remember"))
        fixed = bool(rule["args"]) and value(rule["args"])
        controls.append(h("div.remember", h("p", text), fixed, button))
    return controls


@page("POST", "/inbox", *ANSWERERS)
def answer(visit: Visit, body: Reply) -> Html:
    """An id stands for one recorded action. The seal covers its diff too, which can change."""
    kernel, by, id = visit.kernel, visit.holder.name, body.id
    if not (shown := _shown(visit, body.pid, id)):
        raise BadInput(_GONE)
    if _seal(shown[1]) != body.shown:
        raise BadInput("What this would do has changed since it was shown. Reload, and look again.")
    request = replace(shown[0], needs=[])
    if body.answer == "approve" or body.answer == "remember":
        if not shown[2]:
            raise BadInput(_CUT)
        request = kernel.approve(id, by, body.note, remember=body.answer == "remember")
    elif body.answer == "reject":
        kernel.reject(id, by, body.note)
    elif body.answer == "reply":
        kernel.answer(id, body.text, by)
    else:
        result = _json(body.text) if body.answer == "done" else None
        kernel.resolve(id, body.answer, result, by, body.note)
    done = [
        h("h2", _DONE.get(body.answer, "Answered"), f" by {by}", tabindex=-1, data_focus=True),
        h("p.action", h("b", request.op), " ", word(request.target, 200)),
        bool(request.needs) and h("p", f"It still waits: it takes {quorums(request.needs)}."),
        not request.needs and _stranded(visit, request.pid),
    ]
    return _inbox(visit, Place(), h("article.card", done, role="status"))


def _stranded(visit: Visit, pid: str) -> Html | None:
    if top := visit.kernel.stranded(pid):
        return h("p", "Nothing is running it. ", word(f"agentctl resume {top}"), " carries it on.")
    return None


def _json(text: str) -> Any:
    try:
        return json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise BadInput(f'The result is not JSON: {error}. Text goes in quotes: "sent".') from None
