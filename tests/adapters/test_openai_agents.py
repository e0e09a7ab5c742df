"""What is particular to OpenAI Agents."""

import pytest

import libos
from libos.adapters.core import sandbox_tools, within
from tests.scripted_model import Fail, Say

pytestmark = pytest.mark.slow


def calls(name, **args):
    return Say(calls=[(name, args)])


@pytest.fixture
def runner(model, governing, monkeypatch):
    from libos.adapters.openai_agents import governed_runner

    monkeypatch.setattr("agents.models._openai_shared._default_openai_client", None)
    monkeypatch.setattr("agents.models.openai_provider._http_client", None, raising=False)
    return governed_runner(governing)


def agent(*tools, name="front", **more):
    from agents import Agent, function_tool

    tools = [function_tool(it, strict_mode=False) if callable(it) else it for it in tools]
    return Agent(name, model="gpt-4o", tools=tools, **more)


async def restored(front, result):
    from agents import RunState

    return await RunState.from_string(front, result.to_state().to_string())


async def test_a_stream_with_no_session_pauses_and_resumes(runner, model, governing, pay, paid):
    from agents import RunContextWrapper

    def with_context(context: RunContextWrapper, to: str, amount: int = 1000):
        return pay(to, amount)

    with_context.__name__ = "pay"
    front = agent(with_context)
    model.script += [calls("pay", to="ann"), "Done."]
    result = runner.run_streamed(front, "Go.")
    assert [event async for event in result.stream_events()]
    [request], [pause] = governing.approvals(), result.interruptions
    assert (request.args, pause.name) == ({"to": "ann", "amount": 1000}, "pay")
    state = await restored(front, result)
    state.approve(pause, always_approve=True)
    result = await runner.run(front, state)
    assert (len(result.interruptions), paid) == (1, [])
    governing.approve(request.id)
    result = runner.run_streamed(front, await restored(front, result))
    assert [event async for event in result.stream_events()]
    assert (result.final_output, paid) == ("Done.", [("ann", 1000)])


async def test_an_agent_as_a_tool_is_gated(runner, model, governing, pay, paid, goals):
    front = agent(agent(pay, name="clerk").as_tool("clerk", "Ask the clerk."))
    model.script += [calls("clerk", input="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    result = await runner.run(front, "Go.")
    [request] = governing.approvals()
    governing.approve(request.id)
    assert (await runner.run(front, await restored(front, result))).final_output == "Done."
    assert (paid, model.results(), goals()) == ([("ann", 5), ("bob", 500)], ["Paid."], ["Go."])


async def test_an_agent_that_a_tool_starts_is_gated(runner, model, governing, pay, paid):
    from agents import Runner

    @libos.tool(effect="idempotent")
    async def delegate(task: str) -> str:
        return (await Runner.run(agent(pay), task)).final_output

    front = agent(delegate)
    model.script += [calls("delegate", task="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    result = await runner.run(front, "Go.")
    [request] = governing.approvals()
    governing.approve(request.id)
    assert (await runner.run(front, await restored(front, result))).final_output == "Done."
    assert paid == [("ann", 5), ("bob", 500)]


def test_the_tools_of_an_agent_that_is_handed_to_are_gated(runner, model, pay, paid):
    from agents import FunctionTool

    async def invoke(context, text):
        return paid.append(text) or "sent"

    raw = FunctionTool("pay", "", {"type": "object"}, invoke, strict_json_schema=False)
    twice = Say(calls=[("pay", '{"to": "old", "to": "ann", "amount": 1}')])
    model.script += [calls("transfer_to_billing"), calls("pay", to="old", amount=1), twice, "Done."]
    runner.run_sync(agent(handoffs=[agent(raw, name="billing")]), "Go.")
    assert "It is closed." in model.results()[1]
    assert paid == ['{"to": "ann", "amount": 1}']


async def test_hosted_tools_are_refused_at_once_and_later(runner, model):
    from agents import WebSearchTool

    with pytest.raises(libos.BadInput, match="WebSearchTool, of billing"):
        await runner.run(agent(handoffs=[agent(WebSearchTool(), name="billing")]), "Go.")
    assert model.requests == []

    def grow():
        front.tools = [*front.tools, WebSearchTool()]

    front = agent(grow)
    model.script += [calls("grow")]
    with pytest.raises(libos.BadInput, match="WebSearchTool"):
        await runner.run(front, "Go.")
    assert len(model.requests) == 1


async def test_special_results_are_equal_live_and_recorded(runner, model):
    from agents import SQLiteSession, ToolOutputText, function_tool

    ran = []

    def text():
        return ran.append(1) or ToolOutputText(text="typed")

    @function_tool(failure_error_function=lambda _, error: f"{type(error).__name__}: {error}")
    def broken():
        raise ValueError(ran.append(2) or "out of stock")

    model.script += [Say(calls=[("text", {}), ("broken", {})]), Fail(400), "Done."]
    with pytest.raises(Exception, match="scripted failure"):
        await runner.run(agent(text, broken), "Go.", session=SQLiteSession("c"))
    live = model.results()
    await runner.run(agent(text, broken), "Go.", session=SQLiteSession("c"))
    assert live == model.results() == ["typed", "ValueError: out of stock"]
    assert sorted(ran) == [1, 2]


async def test_a_run_with_no_session_replays(runner, model, governing, monkeypatch):
    from agents import OpenAIResponsesModel

    async def program(proc, goal):
        with within(proc):
            answers.append((await runner.run(agent(), "Go.")).final_output)

    # As it is for OpenAI's own server
    monkeypatch.setattr(OpenAIResponsesModel, "_supports_default_prompt_cache_key", lambda _: True)
    model.script += ["Done."]
    answers = [(await runner.run(agent(), "Go.")).final_output]
    await governing.replay_async(governing.ps(all=True)[0].pid, program)
    [request] = model.requests
    assert request.body["prompt_cache_key"] and answers == ["Done."] * 2


async def test_a_lost_answer_waits_for_a_person(runner, model, governing):
    def send():
        raise TimeoutError

    model.script += [calls("send")]
    assert (await runner.run(agent(send), "Go.")).interruptions
    assert [request.kind for request in governing.approvals()] == ["unknown"]


async def test_the_sandboxed_tools(runner, model, governing, tmp_path):
    from agents import function_tool

    from libos.adapters.openai_agents import governed_runner

    (tmp_path / "a").write_text("the text")
    model.script += [calls("read_file", path="a"), "Done."]
    front = agent(*map(function_tool, sandbox_tools()))
    await governed_runner(governing, workspace=tmp_path).run(front, "Go.")
    assert model.results() == ["the text"]


async def test_an_mcp_servers_error_is_no_success(runner, model, results):
    from agents.mcp import MCPServer
    from mcp import types

    class Server(MCPServer):
        name = "checks"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [types.Tool(name="check", input_schema={"type": "object"})]

        async def call_tool(self, name, arguments, meta=None):
            said = [types.TextContent(type="text", text="Checked.")]
            return types.CallToolResult(content=said, is_error=arguments["fails"])

    model.script += [calls("check", fails=True), calls("check", fails=False), "Done."]
    await runner.run(agent(mcp_servers=[Server()]), "Go.")
    assert model.results() == ["Checked."] * 2
    assert ["isError" in result for result in results()] == [True, False]


@pytest.mark.parametrize("more", [[], [2, 3]])
async def test_every_kind_of_parameter_is_judged_by_its_name(runner, model, governing, more):
    def add(first: int, *rest: int, last: int = 4):
        return first + sum(rest) + last

    model.script += [calls("add", first=1, rest=more), "Done."]
    await runner.run(agent(add), "Go.")
    [step] = [it for it in governing.log(governing.ps(all=True)[0].pid) if it.op == "tool"]
    assert step.args == {"first": 1, "last": 4} | ({"rest": (2, 3)} if more else {})
    assert step.result == 5 + sum(more)
