"""A `command:` agent's socket, with curl in the real sandbox."""

import json
import subprocess
import textwrap

import pytest

import libos
from tests.cli.shell import AGENTCTL, until
from tests.needs import needs_bubblewrap, needs_program
from tests.scripted_model import ScriptedModel
from tests.test_docs import blocks

pytestmark = [pytest.mark.slow, needs_bubblewrap, needs_program("curl")]
POST = 'post() { curl -sS --unix-socket "$LIBOS_SOCKET" "http://libos/v1/$1" -d "$2" "${@:3}"; }\n'
BANK = """
def pay(to: str, amount: int) -> str:
    with open("ledger", "a") as ledger:
        print(amount, file=ledger)
    return f"paid {amount}"
"""


@pytest.fixture
def run(kernel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bank.py").write_text(BANK)

    def run(script, *grants, kernel=kernel):
        image = {"command": POST + textwrap.dedent(script), "tools": ["bank.py:pay"]}
        image["grants"] = [{"op": "tool", "target": "pay"}, *grants]
        (tmp_path / "agent.yaml").write_text(json.dumps(image))
        return kernel.run("agent.yaml")

    return run


@pytest.fixture
def kernel():
    rules = [{"id": "big", "effect": "defer", "op": "tool", "args": {"amount": {"gt": 100}}}]
    with libos.Kernel(libos.Policy.parse(json.dumps({"default": "permit", "rules": rules}))) as it:
        yield it


def pay(amount):
    body = json.dumps({"name": "pay", "args": {"to": "a", "amount": amount}})
    return f"post calls/tool '{body}'"


def replies(report):
    assert report.state == "done", report.error
    return [*map(json.loads, report.result["stdout"].splitlines())]


def test_its_calls_are_its_processs_own_and_replay(run, kernel, tmp_path):
    script = f"""
        {pay(5)} -H 'Idempotency-Key: k'
        {pay(5)} -H 'Idempotency-Key: k'
        post calls/model '{{"messages": "Hello"}}'
        id=$(post calls/spawn '{{"image": {{"name": "k", "command": "echo hi"}}}}' | cut -d'"' -f4)
        post calls/wait '{{"pid": "'$id'"}}'
        post calls/recv '{{"timeout": 0.1}}'
        post calls/memory.get '{{"key": "shared/x"}}'
        post calls/tool '{{"name": 5}}'
        post requests/0 '{{"answer": "approve"}}'
        post calls/kill '{{}}'
        printf '%4194305s' | post calls/now @-
    """
    with ScriptedModel(["Hi."]):
        report = run(script, {"op": "model", "target": "openai:m"}, {"op": "spawn"})
    paid, again, said, child, *errors = replies(report)
    assert paid == again == {"result": "paid 5"}
    assert (said["result"]["message"]["content"], child["result"]["stdout"]) == ("Hi.", "hi\n")
    kinds = ["TimeoutError", "Denied", "BadInput", "NotFound", "NotFound", "TooLarge"]
    assert [each["kind"] for each in errors] == kinds
    assert [step.parent for step in kernel.log(report.pid)] == [None] + [1] * 6
    assert kernel.replay(report.pid).result == report.result
    assert (tmp_path / "ledger").read_text() == "5\n"


def test_it_is_resumed_after_an_answer_and_an_approval(run, kernel, tmp_path):
    script = f"""post calls/random ''; post calls/ask '{{"question": "How much?"}}'; {pay(500)}"""
    pid = run(script, {"op": "ask"}).pid
    kernel.answer(kernel.approvals()[0].id, "500")
    kernel.approve(kernel.resume(pid).requests[0].id)
    results = [each["result"] for each in replies(kernel.resume(pid))]
    assert results == [step.result for step in kernel.log(pid)[1:]]
    assert (tmp_path / "ledger").read_text() == "500\n"


def test_a_crash_repeats_no_effect(run, kernel, tmp_path):
    script = f"{POST}{pay(5)}; post calls/recv ''"
    (tmp_path / "crash.yaml").write_text(json.dumps({"command": script, "tools": ["bank.py:pay"]}))
    pid = kernel.start("crash.yaml")
    with subprocess.Popen([AGENTCTL, "resume", pid], stdin=subprocess.DEVNULL) as first:
        try:
            until(lambda: len(kernel.log(pid)) == 3)
        finally:
            first.kill()
    [doubt] = kernel.approvals()
    assert (doubt.kind, doubt.op) == ("unknown", "exec")
    kernel.resolve(doubt.id, "retry")
    kernel.send(pid, "go")
    assert replies(kernel.resume(pid)) == [{"result": "paid 5"}, {"result": "go"}]
    assert (tmp_path / "ledger").read_text() == "5\n"


def test_it_gets_permits_which_end_with_it(run, kernel, client):
    report = run("""post actions '{"op": "tool", "target": "pay", "args": {"amount": 1}}'""")
    [decision] = replies(report)
    assert (decision["verdict"], kernel.log(report.pid)[1].parent) == ("permit", 1)
    assert "cancelled" in client("executor").redeem(decision, 409)["error"]


def test_the_page_and_that_other_commands_have_no_socket(kernel, tmp_path):
    (tmp_path / "agent.yaml").write_text(blocks("docs/api.md", "yaml")[0])
    report = kernel.run(tmp_path / "agent.yaml", workspace=tmp_path)
    assert replies(report) == [{"result": 1}, {"result": ["tea"]}]
    look = 'test -z "$LIBOS_SOCKET" -a ! -e /run/libos-api'
    assert kernel.run({"command": look}, workspace=tmp_path).state == "done"
    with kernel.attach("host", grants=[{"op": "exec", "target": "*"}]) as proc:
        assert proc.sync(proc.exec(look)).exit_code == 0
