"""Detached processes and trees, as an operator meets them."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cli.server import Server
from tests.cli.shell import AGENTCTL, Terminal, agentctl, data, strict_json, until

pytestmark = pytest.mark.slow
FAMILY = """
    if goal == "child":
        return await proc.call("pay", to="a", amount=500)
    return await proc.wait(await proc.spawn("agent.yaml", "child"))
"""


@pytest.fixture
def parent(agent):
    def write(body):
        image = Path(agent(body))
        image.write_text(image.read_text() + "  - {op: [spawn, send, supervise], target: payer}\n")
        return image

    return write


def test_a_detached_process_waits_for_a_server_and_then_for_mail(agent, kernel):
    started = agentctl("run", agent("return [await proc.recv(), await proc.recv()]"), "--detach")
    pid = started.stdout.strip()
    assert "nothing is serving" in started.stderr
    assert "agentctl serve" in agentctl("wait", pid, status=3).stderr
    with Server() as server:
        assert "waits for a message" in agentctl("wait", pid, status=3).stderr
        assert "resume" not in agentctl("send", pid, "5").stderr
        agentctl("send", pid, '{"n": 5}', "--parse")
        assert data("wait", pid)["result"] == ["5", {"n": 5}]
        assert server.stop(signal.SIGTERM) == 0
    for line in ("started.", "waits for a message.", "goes on.", "is done."):
        assert f"{pid} (payer) {line}" in server.text
    assert "takes no messages" in agentctl("send", pid, "late", status=1).stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_server_that_is_stopped_records_the_call_in_flight(agent, kernel, ledger, how):
    image = agent("await proc.call('pay', to='a', amount=1); await proc.recv()")
    source = Path("agent.py")
    slow = "    while not os.path.exists('go'):\n        time.sleep(0.01)\n    if to =="
    source.write_text(source.read_text().replace("    if to ==", slow))
    pid = kernel.start(image, detach=True)
    with Server() as server:
        until(ledger)
        server.process.send_signal(how)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.3)
        Path("go").touch()
        assert server.process.wait(30) == 0
    report = kernel.show(pid)
    assert (report.state, report.requests, kernel.log(pid)[0].outcome) == ("ready", [], "ok")


def test_two_servers_run_each_process_once(agent, kernel, ledger):
    image = agent("await proc.call('pay', to='a', amount=int(goal)); await proc.sleep(0.01)")
    with Server() as one, Server() as other:
        pids = [kernel.start(image, str(n), detach=True) for n in range(40)]
        assert {kernel.wait(pid, 60).state for pid in pids} == {"done"}
        assert (one.stop(signal.SIGTERM), other.stop(signal.SIGTERM)) == (0, 0)
    assert sorted(ledger()) == [*range(40)]
    assert (one.text + other.text).count("is done.") == 40
    kernel.verify()


def test_a_server_says_what_came_of_a_changed_policy(agent, kernel):
    pid = kernel.start(agent("await proc.recv(); await proc.call('echo', value=1)"), detach=True)
    Path("elsewhere").mkdir()
    with Server(cwd="elsewhere") as server:
        server.expect("waits for a message")
        Path("policy.yaml").write_text("default: deny\n")
        server.expect("Reloaded the policy")
        Path("policy.yaml").write_text("default: permit\nrulez: []\n")
        server.expect("Keeping the last valid policy")
        kernel.send(pid, 1)
        server.expect(f"{pid} (payer) failed: ")
        Path("policy.yaml").write_text("default: permit\n")
        assert data("resume", pid, "--detach")["served"]
        assert data("wait", pid)["state"] == "done"


def test_an_agent_never_runs_with_the_module_of_another_folder(kernel):
    def start(name, module):
        Path(name).mkdir()
        Path(name, f"{module}.py").write_text(f"WHO = {name!r}")
        body = f"from {module} import WHO; return WHO"
        Path(name, "agent.py").write_text(f"async def main(proc, goal):\n    {body}")
        Path(name, "agent.yaml").write_text("program: agent.py:main")
        return data("run", f"{name}/agent.yaml", "--detach")["pid"]

    with Server():
        assert kernel.wait(start("one", "helper")).result == "one"
        assert "Rename one" in kernel.wait(start("two", "helper")).error
        assert kernel.wait(start("three", "other")).result == "three"


def test_a_fork_is_detached_under_another_policy(agent, kernel):
    fork = kernel.fork(kernel.run(agent("await proc.call('echo', value=1)")).pid, at=0)
    Path("strict.yaml").write_text("default: deny\n")
    assert data("resume", fork, "--detach", "--policy", "strict.yaml")["state"] == "ready"
    with Server():
        assert "permits" in data("wait", fork, status=1)["error"]
    kernel.verify()


def test_a_childs_request_stops_the_run_and_is_shown_with_its_parent(parent, kernel, ledger):
    run = agentctl("run", parent(FAMILY), status=3)
    top, child = (each.pid for each in kernel.ps())
    (request,) = data("show", top)["requests_below"]
    assert f"{child} (payer) started." in run.stderr
    assert f"agentctl approve {request['id']}" in run.stderr
    assert f"waits for its child {child}, and a process below it" in run.stderr
    assert data("approvals", top) == [request]
    assert f"agentctl resume {top}" in agentctl("approve", request["id"]).stderr
    resumed = agentctl("resume", top)
    assert (resumed.stdout, ledger()) == ("paid 500\n", [500])
    assert f"{child} (payer) is done." in resumed.stderr


def test_the_request_of_an_evicted_child_is_asked_in_place(parent, kernel, ledger):
    pid = kernel.run(parent(FAMILY)).pid
    with Terminal(AGENTCTL, "resume", pid) as terminal:
        terminal.reply("Approve tool pay?", "y\n")
        assert terminal.status() == 0
    assert ledger() == [500]


SUPERVISED = """
    if goal == "child":
        return await proc.call("pay", to="a", amount=500)
    if goal:
        return len([step async for step in proc.follow(goal)])
    child = await proc.spawn("agent.yaml", "child")
    return await proc.wait(await proc.spawn("agent.yaml", child))
"""


def test_a_supervisor_that_only_follows_keeps_nobody_waiting(parent, kernel):
    report = data("run", parent(SUPERVISED), status=3)
    with Server():
        (request,) = data("wait", report["pid"], status=3)["requests_below"]
        kernel.approve(request["id"])
        assert data("wait", report["pid"])["result"] >= 2


def test_wait_outlasts_an_eviction_while_a_child_can_still_send(parent, kernel):
    body = """
        if goal:
            await proc.sleep(2)
            return await proc.send(proc.parent, "late")
        await proc.spawn("agent.yaml", "child")
        return await proc.recv()
    """
    with Server():
        assert kernel.wait(kernel.start(parent(body), detach=True), 60).result == "late"


def test_trees_are_listed_within_a_limit_and_killed(parent, kernel):
    body = """
        for _ in range({"": 2, "x": 60, "xx": 0}[goal]):
            await proc.spawn("agent.yaml", goal + "x")
        await proc.recv()
    """
    pid = kernel.run(parent(body)).pid
    flat = agentctl("ps")
    assert (flat.stdout.count("\n"), flat.stderr[:9]) == (101, "23 more, ")
    assert (len(data("ps")), agentctl("ps", "--limit", 0).stdout.count("\n")) == (123, 124)
    lines = agentctl("ps", "--tree", "--limit", 1).stdout.splitlines()[1:]
    assert lines[0].startswith(pid)
    column = lines[0].index("payer")
    assert [line[column:] for line in lines] == ["payer", "└─ payer", "   └─ payer"]
    assert "and 60 below it" in agentctl("kill", kernel.show(pid).children[0]).stdout
    assert len(data("ps", "--state", "killed")) == 61
    assert "Processes: 61 killed, 62 waiting\n" in agentctl("top").stdout
    kernel.pause(pid)
    assert re.search("paused +with one of its", agentctl("show", data("ps")[1]["pid"]).stdout)
    assert len(data("kill", "--all")["killed"]) == 62
    assert data("ps") == []


def test_ps_finds_a_crashed_process_by_the_state_that_it_shows(agent):
    agentctl("run", agent("os._exit(9)"), status=9)
    assert [len(data("ps", "--state", state)) for state in ("running", "ready")] == [0, 1]


def test_a_loop_is_paused_with_the_reason_and_a_budget_takes_a_time(agent, kernel):
    pid = kernel.start(agent("while True: await proc.call('echo', value=1)"))
    given = data("grant", pid, "--budget", "repeats=3", "--budget", "time=2h")
    assert given["budget"] == {"repeats": 3, "time": 7200}
    assert "is paused. It makes no progress" in agentctl("resume", pid, status=3).stderr


def test_log_follows_until_the_end(agent, kernel):
    pid = kernel.start(agent("await proc.call('echo', value=await proc.recv())"), detach=True)
    command = [AGENTCTL, "log", pid, "--follow", "--json"]
    with Server(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
        assert strict_json(following.stdout.readline())["outcome"] == "waiting"
        kernel.send(pid, "hi")
        assert strict_json(following.stdout.readlines()[-1])["result"] == "hi"
    assert following.returncode == 0
    assert "tool echo value='hi'" in agentctl("log", pid, "-f").stdout


def test_top_is_live_at_a_terminal_and_keeps_names_as_text(kernel):
    kernel.attach("first")
    with Terminal(AGENTCTL, "top") as terminal:
        terminal.expect("1 running")
        kernel.attach("\x1b[31msecond")
        terminal.expect(r"\x1b[31msecond")
        terminal.type("\x03")
        assert terminal.status() == 0
    assert terminal.text.endswith("\x1b[?1049l")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kill", "either a PID or --all"),
        ("kill idle --all", "either a PID or --all"),
        ("send idle { --parse", "takes JSON"),
        ("ps --state asleep", "A state is one of"),
        ("run agent.yaml --detach --apply", "can't go with"),
        ("resume idle --detach", "attached from Python"),
        ("grant idle --budget calls=many", "budget.calls"),
    ],
)
def test_bad_input_is_refused_with_the_fix(kernel, line, message):
    kernel.attach("idle", session=True).detach()
    assert message in agentctl(*line.split(), status=2).stderr
    assert kernel.show("idle").state == "ready"
