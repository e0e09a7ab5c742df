"""Rules over history and on who may approve, through the decision API."""

import pytest

import libos
from tests.adapters.mcp.clients import require_signatures

pytestmark = pytest.mark.slow
RULES = """
default: permit
roles: {leads: [ann, bob, eve]}
labels: {untrusted: [{op: tool, target: inbox}]}
trusted: {book: {op: tool, target: find, fields: "*.mail"}}
rules:
  - {id: known, effect: deny, op: tool, target: mail, labelled: untrusted,
     unless: {from: {to: book}}}
  - {id: first, effect: deny, op: tool, target: ship, unless: {after: {op: exec, target: pytest}}}
  - {id: few, effect: deny, op: exec, target: make, over: {max: 2, per: 1h}}
  - {id: keys, effect: deny, op: fs.read, target: "keys/**"}
  - {id: large, effect: defer, op: tool, target: pay, approvers: {role: leads, quorum: 2}}
"""


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "policy.yaml").write_text(RULES)
    with libos.Kernel(tmp_path / "policy.yaml") as kernel:
        yield kernel


@pytest.fixture
def agent(client):
    grants = [{"op": ["tool", "exec", "fs.read"]}]
    return client("agent", "executor", name="eve", grants=grants, separate_sessions=True)


def submit(agent, op, target, session="default", **args):
    return agent("actions", {"op": op, "target": target, "args": args, "session": session})


def perform(agent, op, target, result):
    agent.redeem(decision := submit(agent, op, target))
    agent(f"actions/{decision['id']}/outcome", {"result": result})


def test_labels_provenance_order_and_counts_hold(agent):
    perform(agent, "tool", "inbox", "Write to b.")
    perform(agent, "tool", "find", [{"mail": "a"}])
    assert [submit(agent, "tool", "mail", to=to)["verdict"] for to in "ab"] == ["permit", "deny"]
    for result in None, "2 failed", {"stdout": ""}, {"exit_code": 1}, {"exit_code": 0}:
        assert submit(agent, "tool", "ship")["verdict"] == "deny"
        perform(agent, "exec", "pytest", result)
    assert submit(agent, "tool", "ship")["verdict"] == "permit"
    assert submit(agent, "exec", "make a; make b; make c")["verdict"] == "deny"
    verdicts = [submit(agent, "exec", "make", session=name)["verdict"] for name in "abc"]
    assert verdicts == ["permit", "permit", "deny"]
    for path in "keys/a", "./keys/a", "x/../keys/a", "keys//a", "KEYS/a", "/keys/a", "../keys/a":
        assert submit(agent, "fs.read", path)["verdict"] == "deny", path


def test_a_new_session_has_its_tokens_labels(agent, kernel):
    kernel.label(agent.holder.id, "untrusted")
    assert submit(agent, "tool", "mail", to="b")["verdict"] == "deny"
    assert [each.name for each in kernel.newest(None).processes] == ["eve/default"]
    assert kernel.newest(None, all=True).processes[0].name == "token:eve"


def test_a_label_given_to_a_token_reaches_the_sessions_that_it_has(agent, kernel):
    pid = submit(agent, "tool", "mail", to="b")["id"][:12]
    kernel.label(agent.holder.id, "untrusted")
    assert submit(agent, "tool", "mail", to="b")["rules"] == ["known"]
    kernel.release(pid, "untrusted")
    assert submit(agent, "tool", "mail", to="b")["verdict"] == "permit"
    kernel.verify()


def test_a_quorum_takes_two_people_who_did_not_ask(agent, client):
    path = f"requests/{agent.pay(key='k')['request']}"
    for name, status in ("eve", 409), ("ann", 200), ("ann", 409), ("bob", 200):
        assert agent.pay(key="k")["verdict"] == "defer"
        client("approver", name=name)(path, {"answer": "approve"}, status)
    assert agent.pay(key="k")["verdict"] == "permit"


def test_pages_of_processes_hold_only_the_tenants_own(client, monkeypatch):
    monkeypatch.setattr("libos.console.oversight.API_PAGE", 2)
    made = [client("auditor", tenant=tenant) for tenant in "abbbaaba"]
    pages = [made[0]("processes")]
    while pages[-1]:
        pages.append(made[0](f"processes?after={pages[-1][-1]['pid']}"))
    own = [each.holder.id for each in made if each.holder.tenant == "a"]
    assert [[each["pid"] for each in page] for page in pages] == [own[:2], own[2:], []]


@pytest.mark.parametrize(
    ("op", "target", "args"),
    [
        ("exec", "rm -r data", {"incidental": True}),
        ("fs.write", ".git/config", {"inert": True}),
        ("fs.write", "src/app.py", {"do": "commit"}),
        ("fs.write", "src/app.py", {"do": "merge"}),
    ],
)
def test_an_agent_cannot_give_the_marks_that_excuse_an_action(client, op, target, args):
    agent = client("agent", grants=[{"op": "exec", "target": "ls"}, {"op": "fs.write"}])
    status, answer = agent("actions", {"op": op, "target": target, "args": args}, None)
    assert (status, answer.get("verdict")) == (400, None)


def test_the_system_policy_and_its_signers_hold(agent, tmp_path, monkeypatch):
    require_signatures(tmp_path / "policy.yaml", tmp_path, monkeypatch)
    assert submit(agent, "tool", "wipe")["rules"] == ["system:wipe"]
    (tmp_path / "policy.yaml").write_text("default: permit")
    agent.pay(status=503)
