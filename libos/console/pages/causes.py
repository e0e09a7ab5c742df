"""A step's causal chain: what decided it, and where its labels and arguments came from."""

from itertools import takewhile
from typing import Any

from libos import limits
from libos.console.markup import Html, badge, facts, h, link, prose, value, when, word
from libos.console.visits import Visit
from libos.kernel.questions.causes import Granted, Traced
from libos.kernel.questions.tracing import Link


def causes(visit: Visit, pid: str, step: int) -> Html:
    chain = visit.kernel.explain(pid, step)
    policy = chain.policy  # whose details can have totals over every tenant
    said = policy and (str(policy) if visit.holder.all_tenants else policy.verdict)
    leaf = visit.read(lambda journal: journal.log.leaf(chain.hit.position))
    if not said and "policy" in leaf and leaf.get("by") != "call":
        said = f"On record as {chain.hit.step.verdict}. What is left on record can't say why."
    people = [
        h("div", h("bdi", it.by), f": {it.answer} ", it.note and value(it.note), " ", when(it.time))
        for it in chain.answers
    ]
    rows = {
        "Policy": prose(said or "None judged it."),
        "Rules, as they were": [h("div", value(text)) for text in chain.rule_texts.values()],
        "Grants": [*map(_grant, chain.grants)],
        "People": people,
        "Labels": [_traced(visit, it, badge(it.name, "label")) for it in chain.labels],
        "Arguments": [
            _traced(visit, it, [word(it.name, 80), " ", value(it.value, limits.CONSOLE_CHARS)])
            for it in chain.arguments
        ],
        "Gaps": [h("div", prose(note)) for note in chain.notes if visit.holder.all_tenants],
    }
    return h("div.card", h("h2", "What led to it"), facts(rows))


def _grant(it: Granted) -> Html:
    made = [f" from the {it.how} of ", word(it.pid), it.by and [", by ", h("bdi", it.by)]]
    return h("div", "within " * bool(it.depth), word(it.id), made, h("div.flat", value(it.spec)))


def _traced(visit: Visit, it: Traced, title: Any) -> Html:
    seen = [*takewhile(lambda each: visit.sees(each.pid), it.links)]
    hops = [h("li", _hop(each)) for each in seen]
    hops += [h("li", "from outside what you can see")] * (len(seen) < len(it.links))
    return h("div", title, h("ol.chain", hops or h("li.note", "from no earlier record")))


def _hop(it: Link) -> list[Any]:
    kind = badge("invented result", "invented") if it.kind == "replacement" else it.kind
    how = "passed on by " if it.kind == "wrote" else ["from the ", kind, " in "]
    step = f"/steps/{it.step}" if it.step else ""
    name = link(
        [h("bdi", it.name[:80]), f", step {it.step}" if it.step else ""],
        f"/processes/{it.pid}{step}",
    )
    action = it.op and [": ", h("b", it.op), " ", word(it.target or "", 200)]
    return [how, name, action, it.by and [", by ", h("bdi", it.by)]]
