import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from tests.cli.shell import AGENTCTL, agentctl, data, environment, strict_json, until
from tests.scripted_model import Say, ScriptedModel

slow = pytest.mark.slow
BIG = 'return await proc.call("pay", to="ann", amount=500)'


def background(*args):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([AGENTCTL, *args], env=environment(), text=True, **pipes)


def test_init_writes_an_agent_that_runs_at_once_even_in_a_home_folder(folder):
    agentctl("init")
    done = agentctl("run", "agent.yaml", HOME=str(folder))
    assert done.stdout.startswith("Refunded 20")
    assert done.stderr.startswith("Started process")
    assert "denied  tool refund: Rule huge-refund" in done.stderr
    assert not (folder / ".cache").exists()


def test_init_overwrites_nothing_and_writes_no_part(folder):
    Path("policy.yaml").write_text("mine")
    assert "policy.yaml" in agentctl("init", status=2).stderr
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("policy.yaml", "mine")]


@pytest.mark.slow
def test_without_a_terminal_a_run_exits_3_and_goes_on_once_approved(agent, ledger):
    waiting = agentctl("run", agent(BIG), "--json", status=3)
    pid = strict_json(waiting.stdout)["pid"]
    [request] = data("approvals")
    expected = {"pid": pid, "op": "tool", "target": "pay", "args": {"to": "ann", "amount": 500}}
    assert request.items() >= expected.items()
    assert f"agentctl approve {request['id']}" in waiting.stderr
    assert ledger() == []
    assert f"agentctl resume {pid}" in agentctl("approve", request["id"][:6]).stderr
    done = data("resume", pid[:6])
    assert (done["pid"], done["state"], done["result"]) == (pid, "done", "paid 500")
    assert ledger() == [500]


def test_with_json_a_programs_own_output_goes_to_stderr(agent):
    image = agent("print('one'); os.system('echo two'); return [goal, dict(proc.context)]")
    done = agentctl("--json", "run", image, "a goal", "--context", "tenant=a=b")
    assert strict_json(done.stdout)["result"] == ["a goal", {"tenant": "a=b"}]
    assert "one\ntwo\n" in done.stderr


def test_a_failed_program_names_its_line_and_can_be_mended(agent, ledger):
    body = "await proc.call('pay', to='a', amount=1)\nreturn 1 // 0"
    failed = agentctl("run", agent(body), status=1).stderr
    assert "ZeroDivisionError" in failed
    assert "agent.py:17: return 1 // 0" in failed
    assert "agentctl resume" in failed
    agent(body.replace("// 0", "// 1"))
    assert agentctl("resume", "payer").stdout == "1\n"
    assert ledger() == [1]


@slow
@pytest.mark.parametrize("how", [(["--verbose"], {}), ([], {"LIBOS_LOG": "debug"})])
def test_diagnostics_have_the_traceback_but_no_local_variables(agent, how):
    image = agent("secret = 'hunter' + '2'\nraise KeyError('\\x1b[2J')")
    said = agentctl("run", image, *how[0], status=1, **how[1]).stderr
    assert "program failed" in said
    assert 'agent.py", line 17, in main' in said
    assert "hunter2" not in said
    assert "\x1b" not in said


@slow
def test_arguments_that_dont_fit_a_tool_fail_the_run(agent, ledger):
    said = agentctl("run", agent("await proc.call('pay', to='a', amount=[])"), status=1).stderr
    assert "amount" in said
    assert "agent.py:16" in said
    assert ledger() == []


@slow
def test_a_question_is_answered_and_an_action_rejected(agent, kernel, ledger):
    image = agent("""
        name = await proc.ask("Who?")
        try:
            await proc.call("pay", to=name, amount=500)
        except libos.Denied as denied:
            return [name, denied.reason]
    """)
    id = data("run", image, status=3)["requests"][0]["id"]
    assert "agentctl answer" in agentctl("approve", id, status=2).stderr
    assert data("answer", id, "ann")[0]["id"] == id
    id = data("resume", "payer", status=3)["requests"][0]["id"]
    agentctl("reject", id, "--by", "bo", "--note", "too much")
    assert data("resume", "payer")["result"] == ["ann", "bo rejected this: too much"]
    assert ledger() == []


@slow
def test_several_ids_are_answered_in_order_up_to_a_wrong_one(agent, kernel):
    image = agent("await asyncio.gather(*(proc.call('pay', to=t, amount=500) for t in 'abc'))")
    a, b, c = (each["id"] for each in data("run", image, status=3)["requests"])
    said = agentctl("approve", a, b, "nope", c, status=2)
    assert said.stdout.count("Approved") == 2
    assert [each.id for each in kernel.approvals()] == [c]


@slow
@pytest.mark.parametrize(
    ("flags", "status", "result", "paid"),
    [
        (["--done", "--result", '"by hand"'], 0, "by hand", [5]),
        (["--retry"], 0, "paid 5", [5, 5]),
        (["--failed"], 1, None, [5]),
    ],
)
def test_an_unknown_outcome_is_resolved(agent, ledger, flags, status, result, paid):
    agentctl("run", agent("return await proc.call('pay', to='crash', amount=5)"), status=9)
    [request] = data("approvals", "payer")
    assert request["kind"] == "unknown"
    agentctl("resolve", request["id"], *flags)
    assert data("resume", "payer", status=status)["result"] == result
    assert ledger() == paid


@slow
def test_wait_mode_goes_on_when_answered_and_wait_exits_as_run_does(agent, kernel):
    with background("run", agent(BIG), "--wait") as run:
        [request] = until(kernel.approvals)
        with background("wait", request.pid, "--json") as waiter:
            agentctl("approve", request.id)
            assert strict_json(waiter.communicate()[0])["result"] == "paid 500"
        out, err = run.communicate()
    assert (run.returncode, waiter.returncode, out) == (0, 0, "paid 500\n")
    assert f"agentctl approve {request.id}" in err


@slow
def test_a_live_process_is_paused_resumed_interrupted_and_killed(agent, kernel):
    with background("run", agent("while True: await proc.sleep(0.05)")) as run:
        until(lambda: [each for each in kernel.ps() if each.steps])
        assert data("pause", "payer")["state"] == "paused"
        assert "is paused" in run.communicate()[1]
    assert run.returncode == 3
    agentctl("wait", "payer", status=3)

    with background("resume", "payer") as run:
        until(lambda: kernel.show("payer").state == "running")
        assert "already running" in agentctl("resume", "payer", status=2).stderr
        run.send_signal(signal.SIGINT)
        said = run.communicate()[1]
    assert run.returncode == 130
    assert "agentctl resume" in said
    assert "Traceback" not in said

    with background("resume", "payer") as run:
        until(lambda: kernel.show("payer").state == "running")
        assert data("kill", "payer", "--by", "bo")["state"] == "killed"
        assert "Killed by bo" in run.communicate()[1]
    assert run.returncode == 1
    agentctl("wait", "payer", status=1)


@slow
def test_a_policy_flag_replaces_the_images_on_run_and_on_resume(agent, ledger):
    Path("open.yaml").write_text("default: permit")
    Path("shut.yaml").write_text("default: deny")
    assert "No rule" in data("run", agent(BIG), "--policy", "shut.yaml", status=1)["error"]
    assert data("resume", "payer", "--policy", "open.yaml")["result"] == "paid 500"


@slow
def test_a_models_text_streams_before_its_reply_ends():
    Path("model.yaml").write_text("model: openai:test")
    hold = threading.Event()
    with (
        ScriptedModel([Say("Hello \x1b[2J[red] there", hold=hold)]),
        background("run", "model.yaml", "Greet", "--json") as run,
    ):
        try:
            assert run.stderr.readline().startswith("Started process")
            assert run.stderr.read(1) == "H"
        finally:
            hold.set()
        assert "ello \\x1b[2J[red] there" in run.stderr.read()
        assert strict_json(run.stdout.read())["result"] == "Hello \x1b[2J[red] there"


@slow
def test_a_model_server_that_is_down_fails_the_run_and_loses_nothing():
    Path("model.yaml").write_text("model: openai:test")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        said = agentctl("run", "model.yaml", "Greet", status=1, OPENAI_BASE_URL=url).stderr
    assert "127.0.0.1" in said
    assert "agentctl resume" in said
    with ScriptedModel(["Hello."]):
        assert agentctl("resume", "model").stdout == "Hello.\n"
