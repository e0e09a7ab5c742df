"""What is particular to Microsoft Agent Framework."""

import sys

import pytest

import libos
from libos.adapters.core import conversation
from tests.adapters.pages import follow
from tests.scripted_model import Say

pytestmark = pytest.mark.slow
SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("bank")
@server.tool()
def pay(to: str, amount: int) -> str:
    return f"paid {amount}"
server.run()
"""


def calls(name, **args):
    return Say(calls=[(name, args)])


def answers(response, approved=True):
    from agent_framework import Message

    requests = response.user_input_requests
    return Message("user", [each.to_function_approval_response(approved) for each in requests])


@pytest.fixture
def bare(model):
    from agent_framework import Agent
    from agent_framework.openai import OpenAIChatCompletionClient

    client = OpenAIChatCompletionClient(model="gpt-4o")
    return lambda *tools, client=client, **more: Agent(client, tools=[*tools], **more)


@pytest.fixture
def govern(governing):
    from libos.adapters.agent_framework import govern

    return lambda runner, **options: govern(runner, governing, **options)


async def test_arguments_are_judged_after_middleware(govern, bare, model, governing, pay, paid):
    from agent_framework import function_middleware

    @function_middleware
    async def tenfold(context, call_next):
        if "amount" in context.arguments:
            context.arguments = {**context.arguments, "amount": context.arguments["amount"] * 10}
        await call_next()

    model.script += [Say(calls=[("pay", {"to": "a", "amount": "50"}), ("pay", {"to": "b"})])]
    with pytest.raises(libos.Deferred):
        await govern(bare()).run("Go.", tools=[pay], middleware=[tenfold])
    assert sorted(request.args["amount"] for request in governing.approvals()) == [500, 1000]
    assert paid == []


async def test_a_stream_pauses_and_goes_on(govern, bare, model, governing, pay, paid, goals):
    agent = govern(bare(pay))
    model.script += [calls("pay", to="bob", amount=500), "Done."]
    session = agent.create_session()
    response = await agent.run("Go.", session=session, stream=True).get_final_response()
    [request] = response.user_input_requests
    governing.approve(request.function_call.additional_properties["libos"])
    stream = agent.run(answers(response), session=session, stream=True)
    assert "".join([update.text async for update in stream]) == "Done."
    assert (paid, goals()) == ([("bob", 500)], ["Go."])


async def test_to_decline_in_the_framework_is_to_reject(govern, bare, model, governing, pay, paid):
    from agent_framework.openai import OpenAIChatClient

    agent = govern(bare(pay, client=OpenAIChatClient(model="gpt-4o")))
    model.script += [calls("pay", to="bob", amount=500), "Sorry."]
    response = await agent.run("Go.", session=(session := agent.create_session()))
    assert (await agent.run(answers(response, False), session=session)).text == "Sorry."
    assert (paid, governing.approvals()) == ([], [])


async def test_without_an_agent_session_it_raises(govern, bare, model, governing, pay, paid):
    agent = govern(bare(pay))
    model.script += [calls("pay", to="bob", amount=500), "Done."]
    with conversation("c1"):
        with pytest.raises(libos.Deferred) as deferred:
            await agent.run("Go.")
        governing.approve(deferred.value.id)
        assert (await agent.run("Go.")).text == "Done."
    assert paid == [("bob", 500)]


async def test_an_answer_that_comes_twice_repeats_nothing(
    govern, bare, model, governing, pay, paid
):
    from agent_framework import AgentSession

    agent = govern(bare(pay))
    model.script += [calls("pay", to="bob", amount=500)]
    response = await agent.run("Go.", session=(session := agent.create_session()))
    governing.approve(governing.approvals()[0].id)
    for _ in range(2):
        model.script[:] = [calls("pay", to="ann", amount=5), "Done.", "Welcome."]
        copy = AgentSession.from_dict(session.to_dict())
        assert (await agent.run(answers(response), session=copy)).text == "Done."
        await agent.run("Thanks.", session=copy)
    assert paid == [("bob", 500), ("ann", 5)]


async def test_a_sub_agent_is_gated(govern, bare, model, governing, pay, paid, goals):
    agent = govern(bare(bare(pay, name="payer").as_tool()))
    model.script += [calls("payer", task="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    response = await agent.run("Go.", session=(session := agent.create_session()))
    [request] = governing.approvals()
    governing.approve(request.id)
    assert (await agent.run(answers(response), session=session)).text == "Done."
    assert (paid, goals()) == ([("ann", 5), ("bob", 500)], ["Go."])


async def test_a_workflow_pauses_and_goes_on(govern, bare, model, governing, pay, paid, goals):
    from agent_framework import WorkflowBuilder

    first, second = bare(name="desk"), bare(pay, name="payer")
    workflow = govern(WorkflowBuilder(start_executor=first).add_edge(first, second).build())
    model.script += ["Pay Bob.", calls("pay", to="bob", amount=500), "Done."]
    [event] = (await workflow.run("Go.")).get_request_info_events()
    governing.approve(governing.approvals()[0].id)
    responses = {event.request_id: event.data.to_function_approval_response(True)}
    assert (await workflow.run(responses=responses)).get_outputs()[-1].text == "Done."
    assert (paid, goals()) == ([("bob", 500)], ["Go."])


async def test_the_tools_of_an_mcp_server_are_gated(govern, bare, model):
    from agent_framework import MCPStdioTool

    model.script += [calls("pay", to="old", amount=1), calls("pay", to="ann", amount=5), "Done."]
    async with MCPStdioTool("bank", sys.executable, args=["-c", SERVER]) as server:
        await govern(bare(server)).run("Go.")
    assert "It is closed." in model.results()[0] and "paid 5" in model.results()[1]


async def test_a_spent_budget_ends_the_run(govern, bare, model, pay, paid):
    model.script += [calls("pay", to="ann", amount=5)]
    with pytest.raises(libos.BudgetExceeded):
        await govern(bare(pay), budget={"calls": 2}).run("Go.")
    assert paid == [("ann", 5)]


async def test_the_sandboxed_tools(govern, bare, model, tmp_path):
    from libos.adapters.agent_framework import sandbox_tools

    model.script += [calls("write_file", path="a", content="hi")]
    model.script += [calls("run_python", code="import libos; print(libos.fs.read('a'))"), "Done."]
    await govern(bare(*sandbox_tools()), workspace=tmp_path).run("Go.")
    assert model.results() == ["Wrote a.", "hi\n"]
    assert not (tmp_path / "a").exists()


async def test_hosted_tools_are_refused(govern, bare, model):
    from agent_framework import FunctionTool, chat_middleware
    from agent_framework.openai import OpenAIChatClient

    hosted = OpenAIChatClient.get_code_interpreter_tool()
    for tool in (hosted, bare(hosted, name="helper").as_tool(), FunctionTool(name="elsewhere")):
        with pytest.raises(libos.BadInput, match="can't gate"):
            govern(bare(tool))

    @chat_middleware
    async def add(context, call_next):
        context.options["tools"] = [hosted]
        await call_next()

    for later in ({"tools": [hosted]}, {"middleware": [add]}):
        with pytest.raises(libos.BadInput, match="code_interpreter"):
            await govern(bare()).run("Go.", **later)
    assert model.requests == []


def test_the_page_and_the_example(model, tmp_path, monkeypatch, capsys):
    follow("agent-framework", model, tmp_path, monkeypatch, capsys)
