"""Exports, read by the other side's own libraries."""

import base64
import json
import os
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import libos
from libos import limits
from tests.cli.shell import AGENTCTL, agentctl, environment, until
from tests.scripted_model import Say, ScriptedModel
from tests.test_docs import blocks, shell

pytestmark = pytest.mark.slow
POLICY = """default: permit
rules:
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: closed, effect: deny, op: tool, target: pay, args: {amount: {eq: 2}}}
  - {id: trial, effect: deny, op: tool, target: pay, args: {amount: {eq: 3}}, mode: shadow}
"""


def pay(to: str, amount: int) -> str:
    return f"sent to {to}"


def run(kernel, *amounts):
    options = {"on_defer": "raise", "session": max(amounts) > 100, "goal": "a PRIVATE goal"}
    with kernel.attach("payer", tools=[pay], context={"user": "PRIVATE"}, **options) as proc:
        for amount in amounts:
            with suppress(libos.Denied, libos.Deferred):
                proc.call_sync("pay", to="PRIVATE", amount=amount)
    return proc.pid


@pytest.fixture
def kernel(folder):
    (folder / "policy.yaml").write_text(POLICY)
    with libos.Kernel(folder / "policy.yaml") as kernel:
        run(kernel, 1, 2, 3)
        yield kernel


@pytest.fixture
def receiver(monkeypatch):
    """Answers with each of its `statuses` in turn, and then with 200."""
    monkeypatch.setenv("no_proxy", "*")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            status = server.statuses.pop(0) if server.statuses else 200
            server.seen.append((self.path, dict(self.headers), body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def events(kernel, **options):
    return [event for batch in kernel.events(**options) for event in batch]


def test_events_have_verdicts_and_content_only_on_request(kernel):
    calls = [it for it in events(kernel) if it["kind"] == "call"]
    assert [(it["target"], it["verdict"]) for it in calls] == [
        ("pay", it) for it in ("permit", "deny", "permit")
    ]
    assert calls[2]["shadow"] == {"verdict": "deny", "rules": ["trial"]}
    assert "PRIVATE" not in json.dumps(events(kernel)) + json.dumps([*kernel.spans()])
    assert "sent to PRIVATE" in json.dumps(events(kernel, content=True))


def test_a_cursor_skips_nothing_and_passes_only_what_is_durable(kernel, folder, monkeypatch):
    monkeypatch.setattr(limits, "EXPORT_BATCH", 3)
    cursor, synced = folder / "cursor", []
    with libos.Kernel() as other:
        store = other._journal().store
        monkeypatch.setattr(store, "sync", lambda real=store.sync: synced.append(real()))
        batches = other.events(cursor=cursor)
        first = next(batches)
        assert synced
        next(batches)  # and dies before it has delivered that
        with pytest.raises(libos.BadInput, match="Another export"):
            events(kernel, cursor=cursor)
        batches.close()
    rest = events(kernel, cursor=cursor)
    run(kernel, 4)
    assert first + rest + events(kernel, cursor=cursor) == events(kernel)
    assert events(kernel, cursor=cursor) == []
    with libos.Kernel(home=folder / "other", database="") as other:
        run(other, *[1] * 20)
        with pytest.raises(libos.BadInput, match="another export or store"):
            events(other, cursor=cursor)


def test_following_resumes_after_a_kill(kernel, folder):
    out, command = folder / "out", ["export", "events", "-o", "out", "--cursor", "cursor"]
    with subprocess.Popen([AGENTCTL, *command, "--follow"], env=environment()) as follower:
        try:
            until((folder / "cursor").exists)
            pid = run(kernel, 5)
            until(lambda: pid in out.read_text())
        finally:
            follower.kill()
    out.write_text(out.read_text() + '{"torn')
    run(kernel, 6)
    agentctl(*command)
    lines = [json.loads(line) for line in out.read_text().splitlines() if '{"torn' not in line]
    assert [*{it["position"]: it for it in lines}.values()] == events(kernel)


def parsed(request):
    """By the real schema, whose JSON has ids in base64 where OTLP's has them in hex."""
    from google.protobuf.json_format import ParseDict
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in ("traceId", "spanId", "parentSpanId"):
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    return ParseDict(request, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans


async def test_spans_follow_the_conventions(kernel):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as names

    grants = [{"op": "model", "target": "openai:small"}, {"op": "tool", "target": "pay"}]
    with ScriptedModel([Say("Paying.", [("pay", {"amount": 2})])], key="test"):
        async with kernel.attach("talker", tools=[pay], grants=grants) as proc:
            await proc.model([{"role": "user", "content": "PRIVATE"}])
            with pytest.raises(libos.Denied):
                await proc.call("pay", to="ann", amount=2)
    assert "PRIVATE" not in json.dumps([*kernel.spans()])
    chat, tool, agent = spans = parsed(*kernel.spans("talker", content=True))
    assert [it.name for it in spans] == ["chat small", "execute_tool pay", "invoke_agent talker"]
    assert chat.parent_span_id == tool.parent_span_id == agent.span_id
    assert {(len(it.trace_id), len(it.span_id)) for it in spans} == {(16, 8)}
    assert (chat.kind, tool.status.code) == (chat.SPAN_KIND_CLIENT, tool.status.STATUS_CODE_ERROR)
    used = {each.key for it in spans for each in it.attributes if each.key.startswith("gen_ai")}
    assert used <= {it for it in vars(names).values() if isinstance(it, str)}
    known = {each.key: each.value for each in chat.attributes}
    assert known[names.GEN_AI_USAGE_INPUT_TOKENS].int_value == 10
    [reply] = json.loads(known[names.GEN_AI_OUTPUT_MESSAGES].string_value)
    assert [part["type"] for part in reply["parts"]] == ["text", "tool_call"]


def test_a_collector_that_fails_gets_the_same_spans_again(kernel, receiver):
    receiver.statuses.append(503)
    command = ["export", "spans", "--endpoint", receiver.url, "--cursor", "cursor"]
    assert "503" in agentctl(*command, status=1).stderr
    agentctl(*command, OTEL_EXPORTER_OTLP_HEADERS="x-team=a%20b")
    (_, _, refused), (path, headers, body) = receiver.seen
    assert (path, headers["x-team"], body) == ("/v1/traces", "a b", refused)
    assert len(parsed(json.loads(body))) == 4


def samples(text):
    from prometheus_client.parser import text_string_to_metric_families

    every = (it for family in text_string_to_metric_families(text) for it in family.samples)
    return {(it.name.removeprefix("libos_"), *it.labels.values()): it.value for it in every}


def test_metrics_are_kept_between_scrapes_and_never_believed(kernel, monkeypatch):
    from libos.kernel.exports.metrics import FILE, Totals

    first = samples(kernel.metrics())
    assert first["calls_total", "tool", "permit"] == 2
    assert (
        first["shadow_verdicts_total", "trial", "deny"]
        == first["errors_total", "tool", "Denied"]
        == 1
    )
    assert first["call_duration_seconds_count", "tool"] == 3
    run(kernel, 500)
    folded, fold = [], Totals.fold
    monkeypatch.setattr(Totals, "fold", lambda *given: folded.append(fold(*given)))
    second = samples(kernel.metrics())
    assert len(folded) == second["records_total",] - first["records_total",] > 0
    assert second["requests_waiting",] == 1
    path = kernel._journal().store.home / FILE
    path.write_bytes(path.read_bytes().replace(b'"":', b'"":9'))
    assert samples(kernel.metrics()) == second
    path.unlink()
    monkeypatch.setattr(limits, "METRIC_SERIES", 1)
    assert samples(kernel.metrics())["calls_total", "other", "other"] == 2


def test_the_metrics_route_needs_an_auditor_of_all_tenants(kernel, home):
    import httpx2

    from libos.console import server, tokens

    with server.serving(home, server.listen("127.0.0.1", 0)) as url:

        def scrape(name, role, **options):
            token = tokens.create(kernel, name, [role], 60_000, **options)[1]
            headers = {"Authorization": f"Bearer {token}"}
            return httpx2.get(f"{url}/v1/metrics", headers=headers, trust_env=False)

        assert scrape("one", "auditor", tenant="north").status_code == 403
        assert scrape("two", "approver", all_tenants=True).status_code == 403
        answer = scrape("three", "auditor", all_tenants=True)
    assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert samples(answer.text)["rule_hits_total", "closed", "deny"] == 1


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("LIBOS_WEBHOOK_SECRET", f"whsec_{base64.b64encode(os.urandom(32)).decode()}")
    return os.environ["LIBOS_WEBHOOK_SECRET"]


def test_the_webhook_is_signed_retried_and_sent_once_across_restarts(kernel, receiver, secret):
    from standardwebhooks import Webhook

    from libos.console.webhook import announcing

    run(kernel, 500)
    receiver.statuses.append(500)
    said = []
    with announcing(kernel, receiver.url, False, said.append):
        until(lambda: [*kernel._journal().store.home.glob("webhook-" + "?" * 16)])
    assert "500" in said[0]
    run(kernel, 600)
    with announcing(kernel, receiver.url, True, said.append):
        until(lambda: len(receiver.seen) == 3)
    told = [Webhook(secret).verify(body, headers)["data"] for _, headers, body in receiver.seen]
    first, second = (request.id for request in kernel.approvals())
    assert [it["id"] for it in told] == [first, first, second]
    assert "PRIVATE" not in json.dumps(told[0])
    assert told[2]["args"] == {"to": "PRIVATE", "amount": 600}


def test_a_silent_receiver_holds_up_no_process(kernel, agent, secret, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    run(kernel, 500)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        command = [
            "serve",
            "--port",
            "0",
            "--webhook",
            f"http://127.0.0.1:{silent.getsockname()[1]}",
        ]
        assert (
            "LIBOS_WEBHOOK_SECRET" in agentctl(*command, status=2, LIBOS_WEBHOOK_SECRET="").stderr
        )
        with subprocess.Popen(
            [AGENTCTL, *command], env=environment(), stderr=subprocess.PIPE
        ) as served:
            try:
                with silent.accept()[0]:
                    pid = kernel.start(agent("return 7"), detach=True)
                    assert kernel.wait(pid, 60).result == 7
                    served.terminate()
                    assert b"Nothing was delivered" not in served.communicate()[1]
            finally:
                served.kill()


@pytest.mark.parametrize("page", ["investigating", "exports"])
def test_the_pages_run_as_written(page, folder):
    printed = shell("".join(blocks(f"docs/{page}.md", "sh")), folder)
    for example in blocks(f"docs/{page}.md", "python"):
        exec(example, {})
    wanted = {"investigating": "as it was then", "exports": 'op="tool",verdict="deny"} 1'}
    assert wanted[page] in printed
