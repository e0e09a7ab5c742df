"""The SDK's adapter with the real Claude Code: relayed model calls, and sandboxed tools."""

import asyncio
import dataclasses
import json
import os
import re
import threading
from unittest import mock

import pytest

import libos
from libos.adapters import core
from libos.adapters.claude import govern, sandbox_tools
from tests.adapters.claude import program
from tests.scripted_model import Say, ScriptedModel

pytestmark = pytest.mark.slow
KEY = "sk-test-0123456789abcdef"
TOUCH = Say(calls=[("Bash", {"command": "touch ran"})])


@pytest.fixture
def model(project, home):
    with ScriptedModel(key=KEY) as model:
        env = program.environment(project.parent) | {"ANTHROPIC_API_KEY": KEY}
        with mock.patch.dict(os.environ, env, clear=True):
            yield model


def options(project, **more):
    from claude_agent_sdk import ClaudeAgentOptions

    given = {"tools": ["Bash"], "allowed_tools": ["Bash"], **more}
    return ClaudeAgentOptions(model=program.MODEL, cwd=project, **given)


async def run(governed, each=lambda _: None):
    from claude_agent_sdk import ClaudeSDKClient

    with core.conversation("talk"):
        async with ClaudeSDKClient(governed) as client:
            await client.query("Go.")
            async for message in client.receive_response():
                each(message)
    return message


async def test_model_calls_are_recorded_without_the_key_and_stream_live(model, project, kernel):
    hold, early = threading.Event(), []

    def each(message):
        if getattr(message, "event", {}).get("delta", {}).get("text") == "Don":
            early.append(kernel.log(kernel.ps()[0].pid)[-1].outcome)
            hold.set()

    model.script += [TOUCH, Say("Done.", hold=hold)]
    end = await run(govern(options(project, include_partial_messages=True), kernel), each)
    steps = [it for it in kernel.log(kernel.ps()[0].pid) if it.op != "checkpoint"]
    assert end.result == "Done." and early and early != ["ok"]
    assert [(it.op, it.outcome) for it in steps] == [
        (op, "ok") for op in ("model", "exec", "model")
    ]
    assert steps[0].target == f"anthropic:{program.MODEL}" and "Done." in str(steps[2].result)
    assert KEY not in str(steps)
    assert not any(KEY.encode() in it.read_bytes() for it in kernel.home.rglob("*") if it.is_file())
    kernel.verify()


@pytest.mark.parametrize("budget", [{"tokens": 100_000}, {"usd": 0.3}])
async def test_a_budget_ends_the_run(model, project, kernel, budget):
    model.script += [Say(calls=TOUCH.calls, tokens=(99_990, 5)), "Done."]
    end = await run(govern(options(project, thinking={"type": "disabled"}), kernel, budget=budget))
    assert end.is_error and "budget" in end.result and len(model.requests) == 1


async def test_a_run_that_goes_past_the_relay_is_stopped(model, project, kernel, caplog):
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": model.url}})
    model.script += [TOUCH, "Done."]
    governed = govern(options(project), kernel)
    model.script[:0] = ["Hello."]
    later = {"settings": settings, "resume": (await run(governed)).session_id}
    await run(dataclasses.replace(governed, **later))
    assert "go past libos" in caplog.text and len(model.requests) == 2
    assert not (project / "ran").exists()


async def test_nothing_runs_within_a_live_process(model, project, kernel, caplog):
    model.script += [TOUCH, "Done."]
    with kernel.attach("other") as proc, core.within(proc):
        await run(govern(options(project), kernel))
    assert "only a replay's process" in caplog.text and not model.requests


def test_the_relay_serves_only_its_own_runs(model, project, kernel):
    import httpx2

    governed = govern(options(project), kernel)
    url = governed.env["ANTHROPIC_BASE_URL"]
    statuses = [httpx2.post(f"{base}/v1/messages").status_code for base in (url, url[:-1])]
    assert statuses == [400, 404] and not model.requests


def test_options_that_are_governed_before_a_fork_work_after_it(model, project, kernel):
    governed, model.script[:] = govern(options(project), kernel), ["Done."]
    if not (pid := os.fork()):
        try:
            (project / "said").write_text(asyncio.run(run(governed)).result)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert (project / "said").read_text() == "Done."


def test_a_cloud_provider_is_refused_unless_it_may_go_unrecorded(project, kernel):
    cloud = options(project, env={"CLAUDE_CODE_USE_BEDROCK": "1"})
    with pytest.raises(libos.BadInput, match="record=False"):
        govern(cloud, kernel)
    with pytest.raises(libos.BadInput, match="must begin with http"):
        govern(options(project, env={"ANTHROPIC_BASE_URL": "gateway:8080"}), kernel)
    assert "ANTHROPIC_BASE_URL" not in govern(cloud, kernel, record=False).env


async def test_a_run_that_never_says_stop_lets_go_of_its_session(project, kernel):
    [hook] = govern(options(project), kernel).hooks["PreToolUse"][0].hooks
    event = {"session_id": "talk", "cwd": ".", "hook_event_name": "UserPromptSubmit"}
    assert await hook(event | {"prompt": "Go."}) == {}
    with core.Sessions(kernel).turn("talk") as turn:
        assert [it.pid for it in kernel.ps()] == [turn.proc.pid]


async def test_sandboxed_tools_are_judged_as_their_ops_and_can_wait(model, project, kernel):
    def call(name, **args):
        return Say(calls=[(f"mcp__box__{name}", args)])

    rule = "  - {id: news, effect: defer, op: fs.write, target: news}\n"
    (policy := project / "policy.yaml").write_text(policy.read_text() + rule)
    given = {"mcp_servers": {"box": sandbox_tools()}, "allowed_tools": ["mcp__box"]}
    with pytest.raises(libos.BadInput, match=r"tools=\[\]"):
        govern(options(project, **given), policy, workspace=project)
    with pytest.raises(libos.BadInput, match="needs a workspace"):
        govern(options(project, **given), policy)
    governed = govern(options(project, tools=[], **given), policy, workspace=project)
    write = call("write_file", path="news", content="fresh")
    model.script += [call("read_file", path="private/notes"), write]
    assert (await run(governed)).terminal_reason == "hook_stopped"
    assert "Denied" in model.results()[0]
    kernel.approve(kernel.approvals()[0].id)
    model.script += [write, call("read_file", path="news"), "Done."]
    assert (await run(governed)).result == "Done."
    assert "fresh" in model.results()[1] and not (project / "news").exists()
    steps = [it for it in kernel.log(kernel.ps()[0].pid) if it.op not in ("model", "checkpoint")]
    assert [f"{it.op} {it.outcome}" for it in steps] == [
        "fs.read denied",
        "fs.write ok",
        "fs.read ok",
    ]


@pytest.fixture
def attempt(model, project, tmp_path):
    """A run under `libos_replay`, each in a new folder: what came of it, and whether Bash ran."""
    from libos.adapters.regression import Regression

    async def attempt(name, terms=(), each=lambda _: None, runs=1, **given):
        (folder := tmp_path / name).mkdir()
        file = tmp_path / "run.yaml"
        regression = Regression(file, tmp_path / f"{name}-store", file.exists())
        with pytest.MonkeyPatch.context() as patches:
            regression.begin(patches.setattr)
            governed = govern(options(folder, **given), project / "policy.yaml", **dict(terms))
            end = await run(governed, each)
            while end.terminal_reason == "hook_stopped" and (runs := runs - 1):
                if runs == 1:  # so the one before finds it waiting still
                    with libos.Kernel() as kernel:
                        for request in kernel.approvals():
                            kernel.approve(request.id)
                end = await run(governed, each)
            problem = regression.end()
            regression.close()
        return problem or end.result, (folder / "ran").exists()

    return attempt


async def test_a_replay_runs_no_tool_and_notices_a_change(model, attempt):
    model.script += [Say(calls=[*TOUCH.calls, ("Bash", {"command": "git push -f"})]), "Done."]
    assert await attempt("first") == ("Done.", True)
    assert await attempt("again") == ("Done.", False)
    problem, ran = await attempt("changed", system_prompt="Be terse.")
    assert "diverged" in problem and "Be terse." in problem
    assert not ran and len(model.requests) == 2


async def test_a_replay_gives_a_sandboxed_tool_its_recorded_result(model, attempt, project):
    rule = "  - {id: app, effect: defer, op: fs.read, target: src/app.py}\n"
    (policy := project / "policy.yaml").write_text(policy.read_text() + rule)
    read = [("mcp__box__read_file", {"path": "src/app.py"})]
    model.script += [Say(calls=read), Say(calls=read, ids="b"), "Done."]
    given = {"mcp_servers": {"box": sandbox_tools()}, "allowed_tools": ["mcp__box"], "tools": []}
    for name in ("first", "again"):
        seen = []
        assert (await attempt(name, {"workspace": project}, seen.append, 2, **given))[0] == "Done."
        assert "hello app" in str(seen) and len(model.requests) == 3
        (project / "src/app.py").write_text("other")


@pytest.fixture
def shop():
    """An in-process server, and the amounts that its tool was run with."""
    from claude_agent_sdk import create_sdk_mcp_server, tool

    @tool("pay", "Pay.", {"amount": int})
    async def pay(args):
        paid.append(amount := args["amount"])
        return {"content": [{"type": "text", "text": f"paid {amount}"}], "is_error": amount < 0}

    paid, servers = [], {"shop": create_sdk_mcp_server("shop", tools=[pay])}
    return paid, {"mcp_servers": servers, "allowed_tools": ["mcp__shop"], "tools": ["Agent"]}


def pay(*amounts, **more):
    return Say(calls=[("mcp__shop__pay", {"amount": amount}) for amount in amounts], **more)


def results(messages):
    """What the application was shown of the shop's tool."""
    blocks = (it for each in messages for it in getattr(each, "content", ()))
    shown = ((str(it.content), bool(it.is_error)) for it in blocks if hasattr(it, "is_error"))
    return [(re.search(r"paid -?\d+", text)[0], bad) for text, bad in shown if "paid " in text]


async def test_a_replay_has_sub_agents_and_the_results_of_in_process_tools(model, attempt, shop):
    paid, given = shop
    task = {"description": "Pay", "prompt": "Pay 2.", "run_in_background": False}
    model.script += [pay(1, -1), Say(calls=[("Agent", task)]), pay(2), "It is done.", "Done."]
    for name in ("first", "again"):
        seen = []
        assert (await attempt(name, each=seen.append, **given))[0] == "Done."
        assert results(seen) == [("paid 1", False), ("paid -1", True), ("paid 2", False)]
        assert paid == [1, -1, 2] and len(model.requests) == 5


async def test_a_replay_stops_where_its_record_waited(model, attempt, shop, project):
    paid, given = shop
    rule = "  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 9}}}\n"
    (policy := project / "policy.yaml").write_text(policy.read_text() + rule)
    model.script += [*(pay(1, 10, ids=ids) for ids in "abc"), "Done."]
    for name in ("first", "again"):
        seen = []
        assert (await attempt(name, each=seen.append, runs=3, **given))[0] == "Done."
        assert results(seen) == [("paid 1", False)] * 3 + [("paid 10", False)]
        assert paid == [1, 10] and len(model.requests) == 4
