"""Whether the log verifies. It is checked when someone first looks, and again on request."""

from typing import Any

from libos.console.logins import READERS
from libos.console.markup import Html, badge, facts, h, join, when, word
from libos.console.visits import Visit, page


@page("GET", "/log", *READERS)
def log(visit: Visit) -> Html:
    if not visit.checker.status:
        visit.checker.start()
    state = h("div", _state(visit), id="check", data_live=True, role="status")
    again = h("form.answer", h("button", "Verify again"), method="post", action="/log")
    return join([h("h1", "The signed log"), h("div.card", state, again)])


@page("POST", "/log", *READERS)
def verify(visit: Visit) -> Html:
    visit.checker.start()
    return log(visit)


def _state(visit: Visit) -> list[Any]:
    """Counts and faults can tell of any tenant."""
    status, wide = visit.checker.status, visit.holder.all_tenants
    if "done" in status:
        part = status["done"]
        bar = h("progress", value=part, max=100, aria_label="Records checked")
        title = f"Verifying: {part}%" if part < 100 else "Verifying the indexes"
        return [h("h2", title), bar, h("p.note", "Agents go on meanwhile.")]
    known: dict[str, Any] = {"Checked": when(status["time"])}
    if not (verified := status.get("verified")):
        title = "The log does not verify" if "tampered" in status else "It could not be checked"
        why = status.get("tampered") or status["failed"]
        why = why if wide else "Whoever runs this server can see why."
        return [h("h2", title, " ", badge("failed")), h("p.problem", why), facts(known)]
    known |= {"Records": wide and f"{verified['records']:,}", "Key": word(verified["key"])}
    known["Scope"] = verified["holds"]
    caveats = [*verified["caveats"], *verified["left_out"]]
    return [
        h("h2", "The log verifies ", badge("ok")),
        facts(known),
        h("h3", "What this can't prove"),
        h("ul", [h("li", _quoted(it)) for it in caveats]),
        h("p.note", "To give a key or head, run ", word("agentctl audit verify"), "."),
    ]


def _quoted(text: str) -> list[str]:
    return [word(part) if at % 2 else part for at, part in enumerate(text.split("`"))]
