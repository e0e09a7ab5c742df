"""Steps and processes as OpenTelemetry spans, in OTLP's JSON form, with the GenAI conventions."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from libos.audit.records import Leaf
from libos.kernel.exports.events import NAMED
from libos.kernel.protocol import dump
from libos.kernel.questions.catalog import Catalog
from libos.kernel.questions.search import report
from libos.kernel.questions.terms import Record, is_ending, step_of
from libos.kernel.reports import StepReport

_INTERNAL, _CLIENT, _ERROR = 1, 3, 2
_FINISH = {"end": "stop", "tool_calls": "tool_call", "refusal": "content_filter"}


def request(spans: list[Leaf]) -> Leaf:
    """An ExportTraceServiceRequest, which is also a line of an OTLP file."""
    resource = {"attributes": _attributes({"service.name": "libos"})}
    scopes = [{"scope": {"name": "libos"}, "spans": spans}]
    return {"resourceSpans": [{"resource": resource, "scopeSpans": scopes}]}


def ended(
    catalog: Catalog, between: tuple[int, int], root: str | None, content: bool
) -> Iterator[Leaf]:
    """A span for each record there that ends something. It runs inside a job."""
    for position, leaf, _ in catalog.journal.log.stream(*between):
        if not (_ends(leaf) and root in (None, family := leaf.get("root", leaf["pid"]))):
            continue
        pid, step = leaf["pid"], step_of(leaf) or 0
        records = catalog.records(pid, step, position)
        before = [it for it in records[:-1] if it[1]["pid"] == pid and _ends(it[1])]
        start = catalog.reader.opening(pid)
        if step:
            began = next(it for it in records if it[1]["kind"] == "call")[1]
            retries = [it for at, it in records if before and at > before[-1][0] and "op" in it]
            parent = _id(16, pid, began.get("parent", 0))
            began, span = next(iter(retries), began), _step(catalog, records, content)
        else:
            began, span = start, _process(catalog, leaf)
            above = start.get("parent", start.get("source"))
            parent = _id(16, above, start.get("spawned", 0)) if above else ""
        known = {"libos.pid": pid, "libos.position": position, "gen_ai.conversation.id": pid}
        known |= {"libos.invented": 1} if catalog.reader.is_invented(pid) else {}
        failure = span["attributes"].get("error.type")
        yield span | {
            "traceId": _id(32, family),
            "spanId": _id(16, pid, step, *[position] * bool(before)),  # a retry has its own
            "parentSpanId": parent,
            "startTimeUnixNano": str(min(began["time"], leaf["time"]) * 10**6),
            "endTimeUnixNano": str(leaf["time"] * 10**6),
            "attributes": _attributes(span["attributes"] | known),
            "status": {"code": _ERROR} if failure else {},
        }


def _ends(leaf: Leaf) -> bool:
    """A result that was made up for a fork never happened."""
    return (leaf["kind"] in ("outcome", "cancel") and "replaced" not in leaf) or is_ending(leaf)


def _id(digits: int, *parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:digits]


def _process(catalog: Catalog, leaf: Leaf) -> Leaf:
    name, how = catalog.reader.name(leaf["pid"]), leaf.get("as", "killed")
    known = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    known |= {"error.type": how} if how != "done" else {}
    return {"name": f"invoke_agent {name}", "kind": _INTERNAL, "attributes": known}


def _step(catalog: Catalog, records: list[Record], content: bool) -> Leaf:
    last = records[-1][1]
    step = report(catalog.journal, last["pid"], last["step"], records)
    shadow, shown = step.shadow or {}, content and not step.erased
    known: Leaf = {
        "libos.step": step.step,
        "libos.op": step.op,
        "libos.target": step.target if content or step.op in NAMED else None,
        "libos.verdict": step.verdict,
        "libos.rules": step.rules,
        "libos.labels": step.labels,
        "libos.answered_by": step.by,
        "libos.shadow.verdict": shadow.get("verdict"),
        "libos.shadow.rules": shadow.get("rules"),
        "error.type": "cancelled" if last["kind"] == "cancel" else last.get("error"),
    }
    if step.op == "model":
        model = step.target.partition(":")[2]
        known |= _chat(step, shown)
        return {"name": f"chat {model}".strip(), "kind": _CLIENT, "attributes": known}
    name, prefix = step.op, "libos"
    if step.op == "tool":
        name, prefix = f"execute_tool {step.target}", "gen_ai.tool.call"
        known |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": step.target}
    if shown:
        known[f"{prefix}.arguments"] = dump(step.args).decode()
        known[f"{prefix}.result"] = dump(step.result).decode() if step.outcome == "ok" else None
    return {"name": name, "kind": _CLIENT if step.op == "net" else _INTERNAL, "attributes": known}


def _chat(step: StepReport, content: bool) -> Leaf:
    provider, _, model = step.target.partition(":")
    known: Leaf = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    known["gen_ai.provider.name"] = "openai" if provider.startswith("openai") else provider
    if content:
        new = (it for it in step.args.get("new", ()) if isinstance(it, dict) and "role" in it)
        known["gen_ai.input.messages"] = dump([*map(_message, new)]).decode()
    if step.outcome == "ok" and isinstance(reply := step.result, dict) and "stop" in reply:
        finish = _FINISH.get(reply["stop"], reply["stop"])
        known["gen_ai.response.finish_reasons"] = [finish]
        known["gen_ai.usage.input_tokens"] = reply["tokens"].get("input")
        known["gen_ai.usage.output_tokens"] = reply["tokens"].get("output")
        if content:
            said = _message(reply["message"]) | {"finish_reason": finish}
            known["gen_ai.output.messages"] = dump([said]).decode()
    return known


def _message(message: Leaf) -> Leaf:
    content = message.get("content")
    if message.get("role") == "tool":
        part = {
            "type": "tool_call_response",
            "id": message.get("tool_call_id"),
            "response": content,
        }
        return {"role": "tool", "parts": [part]}
    text = content if isinstance(content, str) else dump(content).decode()
    parts: list[Any] = [{"type": "text", "content": text}] if content else []
    for call in message.get("tool_calls") or ():
        parts.append({"type": "tool_call", "id": call.get("id"), **call.get("function", {})})
    return {"role": message["role"], "parts": parts}


def _attributes(known: Leaf) -> list[Leaf]:
    return [{"key": key, "value": _value(it)} for key, it in known.items() if it not in (None, [])]


def _value(value: Any) -> Leaf:
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(_value, value)]}}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}
