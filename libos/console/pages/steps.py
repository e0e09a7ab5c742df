"""One step, as the timeline and a search show it."""

from typing import Any

from libos.console.markup import Html, badge, h, link, prose, value, when, word
from libos.kernel.reports import StepReport


def step(pid: str, it: StepReport, most: int | None, *more: Any) -> Html:
    """Its values are cut to about `most` characters."""
    outcome = "waiting" if it.outcome == "deferred" else it.outcome
    path = f"/processes/{pid}/steps/{it.step}"
    marks = [badge(it.verdict), outcome not in ("ok", "denied") and badge(outcome)]
    marks += [badge("invented result", "invented")] * it.replaced
    marks += [h("small", "rule ", word(rule)) for rule in it.rules]
    marks += [badge(label, "label") for label in it.labels]
    if it.shadow:
        marks.append(badge(" ".join(["shadow:", it.shadow["verdict"], *it.shadow["rules"]])))
    marks += [badge(f"risk {it.risk:.1f}", "risk")] if it.risk else []
    marks += [h("small", "answered by ", h("bdi", it.by))] if it.by else []
    marks += [h("small", f"within step {it.parent}")] if it.parent else []
    target = badge("erased") if it.erased else word(it.target, most)
    line = h("div.line", h("b", it.op), target, marks, when(it.time), most and link("Why", path))
    body = (
        h("p.note", "Its target, arguments and result are gone.") if it.erased else _body(it, most)
    )
    error = it.error and not it.erased and prose(it.error, most, "div.prose.why")
    number = h("span", it.step)
    tag = "li.step" + ".nested" * bool(it.parent) + ".invented" * it.replaced
    return h(tag, number, h("div", line, body, error, more))


def _body(it: StepReport, most: int | None) -> list[Any]:
    result = it.result
    if it.op == "model" and isinstance(result, dict | None):
        new = [each for each in it.args.get("new", ()) if isinstance(each, dict) and "role" in each]
        reply = (result or {}).get("message")
        said = [_message(each, most) for each in (*new, reply) if isinstance(each, dict)]
        return said if most else [said, h("details", h("summary", "As recorded"), _plain(it, most))]
    return _plain(it, most)


def _plain(it: StepReport, most: int | None) -> list[Any]:
    result = it.result
    if most and it.op == "exec" and isinstance(result, dict):
        result = {name: each for name, each in result.items() if each or name == "exit_code"}
        result = {name: _decoded(each) for name, each in result.items() if name != "peak"}
    shown = h("dl.result", h("dt", "result"), h("dd", value(_decoded(result), most)))
    return [bool(it.args) and value(it.args, most), result is not None and shown]


def _decoded(it: Any) -> Any:
    return it.decode(errors="surrogateescape") if isinstance(it, bytes) else it


def _message(message: dict[str, Any], most: int | None) -> Html:
    """In OpenAI's chat format, if the agent kept to it."""
    role, content, calls = (
        str(message.get("role")),
        message.get("content"),
        message.get("tool_calls"),
    )
    text = prose(content, most) if isinstance(content, str) else content and value(content, most)
    try:
        functions = [call["function"] for call in calls or ()]
        asked: Any = [
            h("div", "calls ", word(it["name"], most), " ", value(it["arguments"], most))
            for it in functions
        ]
    except (LookupError, TypeError):
        asked = value(calls, most)
    tag = "div.said.assistant" if role == "assistant" else "div.said"
    return h(tag, h("small", role[:40]), text or None, asked)
