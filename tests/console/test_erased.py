import pytest

pytestmark = pytest.mark.slow


def test_an_erased_session_keeps_its_name_taken_and_its_tenant_apart(kernel, client):
    agent = client("agent", tenant="acme", budget={"calls": 2})
    auditors = client("auditor", tenant="acme"), client("auditor", all_tenants=True)
    agent.pay(session="zqxchat", key="once")
    pid = kernel.find("agent/zqxchat")
    kernel.kill(pid)
    for request in kernel.approvals():
        kernel.resolve(request.id, "done")
    kernel.erase(pid, yes=True)

    assert "has ended" in agent.pay(session="zqxchat", key="once", status=409)["error"]
    assert [agent.pay(session="next")["verdict"] for _ in range(2)] == ["permit", "deny"]
    for auditor in auditors:
        assert [it["target"] for it in auditor(f"processes/{pid}/steps")] == ["(erased)"]
    assert "zqxchat" not in str(auditors[1]("processes"))

    kernel.kill(agent.holder.id)
    for request in kernel.approvals():
        kernel.resolve(request.id, "done")
    kernel.erase(agent.holder.id, yes=True)
    agent.pay(status=401)
    client("auditor")(f"processes/{pid}/steps", status=404)
    auditors[1](f"processes/{pid}/steps")
    kernel.verify()
