import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import libos

pytestmark = pytest.mark.slow


def test_a_permit_is_for_one_action_and_one_executor_once(client, kernel):
    agent, bank, other = client("agent"), client("executor"), client("executor", name="other")
    first, second = agent.pay(key="k"), agent.pay(6)
    assert (first["verdict"], agent.pay(key="k")) == ("permit", first)
    agent.pay(7, 409, key="k")
    assert agent.pay(to="old-1")["rules"] == ["closed"]
    assert agent("actions", {"op": "tool", "target": "other"})["verdict"] == "deny"
    outcome = f"actions/{first['id']}/outcome"
    bank(outcome, {}, 409)
    assert bank(f"actions/{first['id']}")["permit"] is None
    assert bank.redeem(first, 403, digest="0" * 64)["kind"] == "WrongDigest"
    assert bank.redeem(first, 403, permit=second["permit"])["kind"] == "WrongPermit"
    with ThreadPoolExecutor(8) as pool:
        statuses = [*pool.map(lambda _: bank.redeem(first, None)[0], range(8))]
    assert sorted(statuses) == [200] + [409] * 7
    other(outcome, {"result": 0}, 409)
    bank(outcome, {"result": {"n": 1}})
    bank(outcome, {"result": 2}, 409)
    again = agent.pay(key="k")
    assert (again["verdict"], again["permit"], again["result"]) == ("spent", None, {"n": 1})
    seen = [step.outcome for step in kernel.log("agent/default")]
    assert seen == ["ok", "permitted", "denied", "denied"]
    kernel.verify()


def test_a_long_poll_ends_with_the_answer_in_the_approvers_name(client, kernel):
    agent, ann = client("agent"), client("approver", name="ann")
    request = agent.pay(500, key="k", wait=0.1)["request"]
    assert [each["id"] for each in ann("requests")] == [request]
    ann(f"requests/{request}", {"answer": "approve", "by": "bo"}, 400)
    ann(f"requests/{request[:6]}", {"answer": "approve"}, 404)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(agent.pay, 500, key="k", wait=25)
        time.sleep(0.15)
        records = kernel.verify().records
        time.sleep(0.15)
        assert kernel.verify().records == records
        assert ann(f"requests/{request}", {"answer": "approve"}) == {"open": False}
        assert waiting.result()["verdict"] == "permit"
    assert kernel.log("agent/default")[0].by == "ann"
    assert kernel.show("agent/default").context == {"user": "agent"}
    ann(f"requests/{agent.pay(500, key='no')['request']}", {"answer": "reject", "note": "Why?"})
    refused = agent.pay(500, key="no")
    assert (refused["verdict"], refused["reason"]) == ("deny", "ann rejected this: Why?")


def test_an_unreported_action_is_unknown_and_can_be_retried(client):
    agent, bank, ann = client("agent"), client("executor"), client("approver")
    first = agent.pay(key="k")
    bank.redeem(first, seconds=1)
    time.sleep(1)
    doubt = agent.pay(key="k")
    assert (doubt["verdict"], doubt["status"]) == ("defer", "unknown")
    ann(f"requests/{doubt['request']}", {"answer": "retry"})
    second = agent.pay(key="k")
    bank.redeem(first, 403)
    bank(f"actions/{first['id']}/outcome", {}, 409)
    assert bank.redeem(second)["status"] == "lent"


def test_each_route_needs_a_live_token_with_its_role(client, kernel, home):
    from libos.console.routing import ROUTES
    from libos.console.tokens import ROLES

    clients = {role: client(role) for role in ROLES}
    expired, revoked, paused = client("admin", lasts=1), client("admin"), client("admin")
    kernel.kill(revoked.holder.id)
    kernel.pause(paused.holder.id)
    fork, wrong = client("admin"), client("admin")
    fork.token = fork.token.replace(fork.holder.id, kernel.fork(fork.holder.id))
    wrong.token = wrong.token[:-64] + "0" * 64
    allowed = {role: set() for role in ROLES}
    for route in ROUTES:
        path = route.path.removeprefix("/v1/")
        for each in (expired, revoked, paused, fork, wrong):
            each(path, {}, 401, route.method)
        wrong(path, {}, 401, route.method, Authorization="")
        for role, each in clients.items():
            if each(path, {}, None, route.method)[0] != 403:
                allowed[role].add(route.function.__name__)
    assert allowed["agent"] == {"submit", "look", "close", "keys", "openapi"}
    assert allowed["executor"] == {"look", "redeem", "report", "keys", "openapi"}
    assert allowed["approver"] == {"requests", "answer", "keys", "openapi"}
    assert not allowed["auditor"] & {"submit", "redeem", "report", "answer", "order", "close"}
    with pytest.raises(libos.BadInput, match="can't approve"):
        client("agent", "approver")


def test_another_tenants_things_look_like_nothing(client):
    agent = client("agent", tenant="acme")
    permit, request = agent.pay(), agent.pay(500)["request"]
    pid = permit["id"][:12]

    def probe(who, pid, request):
        asks = [(f"actions/{pid}-1",), (f"actions/{pid}-1/outcome", {})]
        asks += [(f"actions/{pid}-1/redeem", {"permit": permit["permit"], "digest": "0" * 64})]
        asks += [(f"requests/{request}", {"answer": "done"}), (f"processes/{pid}/steps",)]
        asks += [(f"processes?after={pid}",), (f"processes/{pid}", {"order": "unpause"})]
        return [who(*ask, status=None) for ask in asks]

    for tenant in ("other", None):
        rival = client("admin", "executor", tenant=tenant)
        assert probe(rival, pid, request) == probe(rival, "0" * 12, "0" * 12)
        assert rival("requests") == []
        assert [each["pid"] for each in rival("processes")] == [rival.holder.id]
        namesake = client("agent", tenant=tenant)
        namesake("sessions/default", None, 404, "DELETE")
        namesake(f"actions/{pid}-1", status=404)
    client("agent", tenant="acme")(f"actions/{pid}-1", status=404)
    for options in ({"tenant": "acme"}, {"all_tenants": True}):
        own = client("admin", "executor", **options)
        assert 404 not in [status for status, _ in probe(own, pid, request)]


def test_a_new_session_refills_nothing_and_revoking_voids_permits(client, kernel):
    limited = client("agent", name="few", grants=[{"op": "tool", "target": "pay", "uses": 2}])
    poor, bank = client("agent", name="poor", budget={"calls": 2}), client("executor")
    for agent in (limited, poor):
        given = [agent.pay(session=name) for name in "abc"]
        assert [each["verdict"] for each in given] == ["permit", "permit", "deny"]
        agent.pay(status=400, grants=[{"op": "tool"}])
        agent("sessions/a", method="DELETE")
        agent.pay(status=409, session="a")
        bank.redeem(given[0], 409)
        kernel.kill(agent.holder.id) if agent is poor else kernel.revoke(agent.holder.id, "g1")
        bank.redeem(given[1], 409)
    kernel.verify()


PASTS = {
    "label": """labels: {untrusted: [{op: tool, target: read}]}
rules: [{id: r, effect: deny, op: tool, target: pay, labelled: untrusted}]""",
    "after": "rules: [{id: r, effect: deny, op: tool, after: {op: tool, target: read}}]",
    "count": "rules: [{id: r, effect: deny, op: tool, over: {max: 1, per: 1h, scope: process}}]",
}


@pytest.mark.parametrize("past", PASTS)
def test_another_session_sheds_no_past_unless_the_operator_says_so(client, kernel, tmp_path, past):
    (policy := tmp_path / "past.yaml").write_text("default: permit")
    kernel._policy, grants = policy, [{"op": "tool", "target": "*"}]
    plain, many = (client("agent", grants=grants, separate_sessions=it) for it in (False, True))
    for agent in (plain, many):
        agent("actions", {"op": "tool", "target": "read", "session": "first"})
        assert agent.pay(session="made-in-advance")["verdict"] == "permit"
    policy.write_text(f"default: permit\n{PASTS[past]}")
    for agent in (plain, many):
        assert agent.pay(session="first")["rules"] == ["r"]
    assert many.pay(session="new")["verdict"] == "permit"
    plain("sessions/first", method="DELETE")
    for name in ("new", "made-in-advance"):
        refused = plain.pay(session=name)
        assert refused["verdict"] == "deny" and "--separate-sessions" in refused["reason"]
    kernel.verify()


def test_a_submission_is_one_record_and_waits_for_a_session_s_owner(client, kernel):
    agent = client("agent")
    pid, size = agent.pay()["id"][:12], int(kernel.head().split()[1])
    agent.pay()
    assert int(kernel.head().split()[1]) == size + 1
    with ThreadPoolExecutor() as pool:
        with kernel.attach(pid, session=True):
            waiting = pool.submit(agent.pay)
            time.sleep(0.05)
            assert not waiting.done()
        assert waiting.result()["verdict"] == "permit"
    kernel.verify()


def test_a_paused_session_defers_until_it_goes_on(client):
    agent, admin = client("agent"), client("admin")
    path = f"processes/{agent.pay()['id'][:12]}"
    admin(path, {"order": "pause"})
    assert agent.pay(key="k")["status"] == "paused"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(agent.pay, key="k", wait=25)
        time.sleep(0.1)
        admin(path, {"order": "unpause"})
        assert waiting.result()["verdict"] == "permit"


def test_bad_requests_are_refused_and_record_nothing(client, kernel, url):
    agent = client("agent")
    agent.pay()
    for args, why in {
        '{"a": 1, "a": 2}': "twice",
        '{"a": NaN}': "float",
        '{"a": 1e999}': "float",
        '{"a": 9007199254740993}': "as text",
        '{"a": 1e20}': "as text",
        '{"a": "\\ud800"}': "surrogate",
        '{"a": ' + "[" * 31 + "]" * 31 + "}": "32 deep",
        "[" * 100_000: "32 deep",
        "[]": "args",
    }.items():
        body = f'{{"op": "tool", "target": "pay", "args": {args}}}'
        assert why in agent("actions", body, 400)["error"]
    agent("actions", "", 413, **{"Content-Length": str(2**22 + 1)})
    agent("actions", iter([b" " * (2**22 + 1)]), 413)
    agent("actions", {"op": "exec", "target": "ls", "args": {"argv": ["rm"]}}, 400)
    agent("keys", status=421, Host="rebound.example")
    for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
        agent("keys", status=403, Origin=origin)
    agent("keys", Origin=url)
    agent("keys", {}, 405)
    agent("nothing", status=404)
    assert len(kernel.log("agent/default")) == 1
    marked = '\ufeff{"op": "tool", "target": "pay", "args": {"to": "a", "amount": 1}}\r\n'
    assert agent("actions", marked.encode())["verdict"] == "permit"


def test_silent_clients_are_dropped_and_hold_up_nobody(client, url, monkeypatch):
    monkeypatch.setattr("libos.console.server.API_HEAD_SECONDS", 0.3)
    monkeypatch.setattr("libos.console.routing.API_BODY_SECONDS", 0.3)
    agent, address = client("agent"), ("127.0.0.1", int(url.rpartition(":")[2]))
    with socket.create_connection(address, 20) as silent:
        silent.sendall(b"POST /v1/act")
        agent("actions", "{", 408, **{"Content-Length": "9"})
        assert agent.pay(500, wait=0.8)["verdict"] == "defer"
        assert silent.recv(1) == b""


def test_a_broken_policy_gives_no_permit_and_no_path(url, tmp_path):
    from libos.console import tokens
    from tests.console.conftest import Client

    (policy := tmp_path / "policy.yaml").write_text("default: permit")
    with libos.Kernel(policy) as kernel:
        grants = [{"op": "tool", "target": "pay"}]
        agent = Client(url, *tokens.create(kernel, "a", ["agent"], 60_000, grants=grants))
    policy.write_text("rules: [")
    assert "policy.yaml" not in agent.pay(status=503)["error"]
