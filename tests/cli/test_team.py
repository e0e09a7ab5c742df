"""The team example, whole and with its server killed on the way."""

import signal
from pathlib import Path

import pytest

from tests.cli.server import Server
from tests.cli.shell import agentctl, data, until

pytestmark = pytest.mark.slow
PLANNER = Path(__file__).parents[2] / "examples/team/planner.yaml"
RESULT = {
    "totals": {"north": 245, "south": 325},
    "stopped": {"west": "It tried memory.read on team/sales-north."},
}


def published():
    path = Path("published.txt")
    return sorted(path.read_text().splitlines()) if path.exists() else []


def check(kernel, pid):
    assert data("wait", pid)["result"] == RESULT
    assert published() == ["north 245", "south 325"]
    team = kernel.ps(all=True)
    assert [each.state for each in team] == ["done", "done", "done", "killed", "done"]
    for each in team:
        assert kernel.replay(each.pid).steps == each.steps
    assert published() == ["north 245", "south 325"]
    assert data("audit", "verify")["ok"]


def test_the_team_runs_in_the_foreground(kernel):
    assert "(worker) was killed" in agentctl("run", PLANNER).stderr
    check(kernel, "planner")


def test_the_team_survives_its_server_being_killed(kernel):
    def has(op):
        return any(step.op == op for each in kernel.ps(all=True) for step in kernel.log(each.pid))

    def resolve():
        """As an operator would: by looking at what the service has."""
        for request in kernel.approvals():
            assert request.kind == "unknown"
            happened = "{region} {total}".format(**request.args) in published()
            kernel.resolve(request.id, "done" if happened else "retry")

    pid = data("run", PLANNER, "--detach")["pid"]
    moments = [
        lambda: has("memory.write"),
        lambda: has("register"),
        lambda: has("send"),
        lambda: has("tool"),
        published,
    ]
    for moment in moments:
        with Server() as server:
            until(moment)
            assert server.stop(signal.SIGKILL) == -signal.SIGKILL
    assert kernel.show(pid).state != "done"
    with Server():
        until(lambda: resolve() or kernel.show(pid).state in ("done", "failed", "paused"))
        check(kernel, pid)
