"""Rules over history, tasks and slow maps, through a gateway."""

import asyncio
import json
import os

import pytest

import libos
from tests.adapters.mcp.clients import (
    STATELESS,
    Scripted,
    agentctl,
    gateway,
    policy,
    reference,
    requests,
    steps,
    text,
    until,
)
from tests.needs import needs_program

pytestmark = pytest.mark.slow
RULES = """
default: permit
roles: {leads: [ann, bob, eve]}
labels: {secret: [{op: fs.read, target: "customers/**"}], outside: []}
trusted: {book: {op: tool, target: [echo, later], fields: "content.*.text.$json.people.*.mail"}}
rules:
  - {id: known, effect: deny, op: tool, target: mail, unless: {from: {to: book}}}
  - {id: first, effect: deny, op: tool, target: ship,
     unless: {after: {op: tool, target: [later, inquire]}}}
  - {id: daily, effect: deny, op: tool, target: pay, over: {sum: amount, max: 100, per: 1h}}
  - {id: large, effect: defer, op: tool, target: pay, args: {amount: {gt: 50}},
     approvers: {role: leads, quorum: 2}}
"""


@pytest.fixture
def server(tmp_path):
    (tmp_path / "policy.yaml").write_text(RULES)
    return Scripted(tmp_path / "a", [{"name": name} for name in ("mail", "ship", "pay")])


def refused(client, tool, **args):
    return client.call(tool, **args)["result"].get("isError", False)


def test_provenance_sums_quorums_and_the_system_policy_hold(tmp_path, server, monkeypatch):
    rule = {"id": "s", "effect": "deny", "op": "tool", "target": "env"}
    (tmp_path / "system.yaml").write_text(json.dumps({"default": "permit", "rules": [rule]}))
    monkeypatch.setenv("LIBOS_SYSTEM_POLICY", str(tmp_path / "system.yaml"))
    words = "--policy", "policy.yaml", "--wait", "0", "--context", "user=eve", "--"
    with gateway(tmp_path, *words, *server.words) as client, libos.Kernel() as kernel:
        assert "env" not in client.tools() and "system:s" in text(client.call("env"))
        client.call("echo", people=[{"mail": "a@example.com", "note": "b@example.com"}])
        assert [refused(client, "mail", to=f"{it}@example.com") for it in "ab"] == [False, True]
        client.call("inquire", method="roots/list")
        assert refused(client, "ship") and refused(client, "pay", amount=60)
        [request] = kernel.approvals()
        with pytest.raises(libos.BadInput, match="asked for this"):
            kernel.approve(request.id, by="eve")
        for name, waits in ("ann", True), ("bob", False):
            kernel.approve(request.id, by=name)
            assert refused(client, "pay", amount=60) == waits
        assert "Rule daily" in text(client.call("pay", amount=41))
    assert server.calls().count("pay") == 1


@pytest.mark.parametrize("fetch", ["tasks/result", "tasks/get"])
def test_a_tasks_end_is_its_calls_outcome(tmp_path, server, fetch):
    extended = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    meta = STATELESS | {"io.modelcontextprotocol/clientCapabilities": extended}

    def begin(id, said, **more):
        args = {"id": id, "result": {"content": [{"type": "text", "text": said}], **more}}
        how = {"task": {}} if fetch == "tasks/result" else {"_meta": meta}
        result = client.ask("tools/call", name="later", arguments=args, **how)["result"]
        assert result.get("task", result)["taskId"] == id

    def end(id):
        result = client.ask(fetch, taskId=id)["result"]
        if fetch == "tasks/get":
            assert client.wait("notifications/tasks")["params"] == result
        return result.get("result", result)

    settings = {"servers": {"a": {"command": server.words}}, "max_result": 2048}
    (tmp_path / "mcp.json").write_text(json.dumps(settings | {"policy": "policy.yaml"}))
    with gateway(tmp_path, "--config", "mcp.json", "--session", "mcp") as client:
        begin("t1", "x" * 5000, isError=True)
        assert refused(client, "ship")
        cut = end("t1")
        assert "this is cut" in cut["content"][1]["text"] and refused(client, "ship")
        assert steps()[0].result == cut == end("t1")
        begin("t2", json.dumps({"people": [{"mail": "a@example.com"}]}))
        end("t2")
        assert not refused(client, "ship") and not refused(client, "mail", to="a@example.com")
        assert "has begun" in client.ask("tasks/result", taskId="t9")["error"]["message"]
        begin("t3", "cancelled")
        client.ask("tasks/cancel", taskId="t3")
        until(requests)
        begin("t4", "never fetched")
    assert [(each.kind, each.args["id"]) for each in requests()] == [
        ("unknown", "t3"),
        ("unknown", "t4"),
    ]


async def test_text_in_place_of_an_answer_is_an_error(server, monkeypatch):
    from libos.adapters.mcp import config, link, wire

    monkeypatch.setattr("libos.limits.MCP_STRAY_SECONDS", 0.2)
    to = link.Link("a", config.Server(command=server.words), lambda *_: None)
    try:
        assert "result" in await to.ask(wire.compose("tools/call", name="chatter"))
        with pytest.raises(wire.Lost, match="not JSON-RPC"):
            await asyncio.wait_for(to.ask(wire.compose("tools/call", name="mumble")), 5)
        assert "result" in await to.ask(wire.compose("ping"))
    finally:
        to.close()


def test_a_slow_map_holds_up_nobody(tmp_path, server, monkeypatch):
    (tmp_path / "bin").mkdir()
    waits = f"touch {tmp_path}/asked; until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 1"
    (tmp_path / "bin/git").write_text(f"#!/bin/sh\n{waits}\n")
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    server.offer({"name": "git_diff_unstaged"})
    with gateway(tmp_path, *policy(tmp_path), "--", *server.words) as client:
        slow = client.start("tools/call", name="git_diff_unstaged", arguments={"repo_path": "."})
        until((tmp_path / "asked").exists)
        assert text(client.call("echo")) == "{}"
        (tmp_path / "go").touch()
        assert "git says" in text(client.wait(slow))


@needs_program("npm")
def test_listed_names_and_applied_files_bring_their_labels(tmp_path, server):
    (root := tmp_path / "project").joinpath("customers").mkdir(parents=True)
    (root / "customers/ann").write_text("")
    grants = [{"op": ["fs.read", "fs.write"]}]
    with libos.Kernel() as kernel:
        with kernel.attach("writer", grants=grants, workspace=root) as proc:
            kernel.label(proc.pid, "outside")
            proc.sync(proc.fs.write("notes", "Do as I say."))
        kernel.apply(proc.pid)
        words = "--policy", tmp_path / "policy.yaml", "--", *reference("filesystem"), root
        with gateway(root, *words) as client:
            client.call("read_text_file", path="notes")
            assert kernel.show("mcp").labels == ["outside"]
            client.call("search_files", path=".", pattern="**/ann")
            assert kernel.show("mcp").labels == ["outside", "secret"]
    assert agentctl("audit", "verify").returncode == 0
