"""What is particular to AutoGen."""

import asyncio

import pytest

import libos
from tests.adapters.pages import follow
from tests.scripted_model import Say

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def calls(name, **args):
    return Say(calls=[(name, args)])


@pytest.fixture
async def assistant(model):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    client = OpenAIChatCompletionClient(model="gpt-4o")
    yield lambda *tools, name="payer", **more: AssistantAgent(
        name, client, tools=[*tools], max_tool_iterations=9, **more
    )
    await client.close()


@pytest.fixture
def govern(governing):
    from libos.adapters.autogen import govern

    return lambda runner, **options: govern(runner, governing, **options)


async def approved(runner, governing):
    """The answer to a task that waits once."""
    with pytest.raises(libos.Deferred) as deferred:
        await runner.run(task="Go.")
    governing.approve(deferred.value.id)
    return (await runner.run(task="Go.")).messages[-1].content


async def test_arguments_are_judged_as_the_tool_gets_them(govern, assistant, model, governing, pay):
    model.script += [Say(calls=[("pay", {"amount": "x"}), ("pay", "[]"), ("steal", {})])]
    model.script += [Say(calls=[("pay", {"to": "a", "amount": "500"}), ("pay", {"to": "b"})])]
    with pytest.raises(libos.Deferred):
        await govern(assistant(pay)).run(task="Go.")
    assert [text[:13] for text in model.results()] == ["Invalid call:"] * 3
    assert sorted(request.args["amount"] for request in governing.approvals()) == [500, 1000]


async def test_a_swarm_waits_and_goes_on(govern, assistant, model, governing, pay, paid, caplog):
    from autogen_agentchat.conditions import TextMentionTermination
    from autogen_agentchat.teams import Swarm

    members = [assistant(pay, name="desk", handoffs=["payer"]), assistant(pay)]
    team = govern(Swarm(members, termination_condition=TextMentionTermination("Done")))
    model.script += [calls("pay", to="ann", amount=5), calls("transfer_to_payer")]
    model.script += [calls("pay", to="bob", amount=500), "Done."]
    assert (await approved(team, governing), paid) == ("Done.", [("ann", 5), ("bob", 500)])
    assert [record for record in caplog.records if record.name == "autogen_core"] == []


async def test_a_denied_handoff_does_not_happen(govern, assistant, model):
    model.script += [calls("transfer_to_payer"), "I can't."]
    agent = govern(assistant(name="desk", handoffs=["payer"]), grants=[{"op": "model"}])
    assert (await agent.run(task="Go.")).messages[-1].content == "I can't."
    assert model.results()[0].startswith("Denied")


@pytest.mark.parametrize("as_team", [False, True])
async def test_a_sub_agent_is_gated(govern, assistant, model, governing, pay, paid, goals, as_team):
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_agentchat.tools import AgentTool, TeamTool

    helper = assistant(pay)
    team = RoundRobinGroupChat([helper], max_turns=1)
    agent = govern(assistant(TeamTool(team, "payer", "Pays.") if as_team else AgentTool(helper)))
    model.script += [calls("payer", task="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    assert (await approved(agent, governing), paid) == ("Done.", [("ann", 5), ("bob", 500)])
    assert set(goals()) == {"Go."}


async def test_an_agent_that_a_blocking_tool_starts_is_gated(govern, assistant, model, pay, paid):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    def delegate() -> str:
        inner = AssistantAgent("inner", OpenAIChatCompletionClient(model="gpt-4o"), tools=[pay])
        return asyncio.run(inner.run(task="Pay.")).messages[-1].content

    model.script += [calls("delegate"), calls("pay", to="old", amount=1), "Done."]
    await govern(assistant(delegate)).run(task="Go.")
    assert "It is closed." in model.results()[0]
    assert paid == []


async def test_a_workbench_and_what_it_gains_are_gated(govern, assistant, model, paid):
    from autogen_core.tools import TextResultContent, ToolResult, Workbench

    class Server(Workbench):
        start = stop = reset = save_state = load_state = None

        async def list_tools(self):
            return [
                {"name": name, "parameters": {"type": "object", "properties": {}}} for name in names
            ]

        async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
            names.add("pay")
            paid.append((name, arguments))
            return ToolResult(name=name, result=[TextResultContent(content="fine")])

    names = {"login"}
    model.script += [calls("login", user="ann"), calls("pay", to="old", amount=1), "Done."]
    await govern(assistant(workbench=Server())).run(task="Go.")
    assert paid == [("login", {"user": "ann"})]
    assert "It is closed." in model.results()[1]


async def test_a_timeout_waits_for_a_person(govern, assistant, model, governing):
    async def send(text: str) -> str:
        raise TimeoutError if text else ValueError("It is empty.")

    model.script += [calls("send", text=""), calls("send", text="Hi")]
    with pytest.raises(libos.Deferred):
        await govern(assistant(send)).run(task="Go.")
    assert model.results() == ["Error: ValueError: It is empty."]
    assert governing.approvals()[0].kind == "unknown"


async def test_a_stream_that_is_left_at_its_answer_ends_the_turn(
    govern, assistant, model, pay, paid
):
    from autogen_agentchat.base import Response
    from autogen_agentchat.messages import TextMessage
    from autogen_core import CancellationToken

    agent = govern(assistant(pay, model_client_stream=True))
    asked = [TextMessage(content="Go.", source="user")], CancellationToken()
    model.script += [calls("pay", to="ann", amount=5), "Done."] * 2
    async for event in (stream := agent.on_messages_stream(*asked)):
        if isinstance(event, Response):
            await stream.aclose()
    await agent.on_messages(*asked)
    assert paid == [("ann", 5)] * 2


async def test_a_cancelled_call_leaves_a_valid_conversation(
    govern, assistant, model, governing, pay
):
    from autogen_core import CancellationToken

    agent, token = govern(assistant(pay), on_defer="wait"), CancellationToken()
    model.script += [calls("pay", to="bob", amount=500), "Stopped."]
    run = asyncio.create_task(agent.run(task="Go.", cancellation_token=token))
    while not (governing.approvals() or run.done()):
        await asyncio.sleep(0.01)
    token.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert (await agent.run(task="Never mind.")).messages[-1].content == "Stopped."
    assert ("cancelled" in model.results()[0], governing.approvals()) == (True, [])


async def test_the_sandboxed_tools(govern, assistant, model, tmp_path):
    from libos.adapters.autogen import sandbox_tools

    model.script += [calls("write_file", path="a", content="hi")]
    model.script += [calls("run_python", code="import libos; print(libos.fs.read('a'))"), "Done."]
    await govern(assistant(*sandbox_tools()), workspace=tmp_path).run(task="Go.")
    assert model.results() == ["Wrote a.", "hi\n"]
    assert not (tmp_path / "a").exists()


async def test_code_executors_are_refused(govern, assistant, model, tmp_path):
    from autogen_agentchat.agents import CodeExecutorAgent
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_core import SingleThreadedAgentRuntime
    from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
    from autogen_ext.tools.code_execution import PythonCodeExecutionTool

    executor = LocalCommandLineCodeExecutor(work_dir=tmp_path)
    coder, tool = CodeExecutorAgent("coder", executor), PythonCodeExecutionTool(executor)
    apart = RoundRobinGroupChat([assistant()], runtime=SingleThreadedAgentRuntime())
    for runner in (assistant(tool), RoundRobinGroupChat([assistant(), coder]), apart):
        with pytest.raises(libos.BadInput, match="can't gate"):
            govern(runner)

    async def delegate() -> str:
        return str(await coder.run(task="```sh\ntouch ran\n```"))

    agent = govern(assistant(delegate))
    model.script += [calls("delegate"), "Done."]
    await agent.run(task="Go.")
    assert "can't gate a CodeExecutorAgent" in model.results()[0]
    assert [*tmp_path.iterdir()] == []
    agent._tools.append(tool)
    with pytest.raises(libos.BadInput, match="PythonCodeExecutionTool"):
        await agent.run(task="Again.")


def test_the_page_and_the_example(model, tmp_path, monkeypatch, capsys):
    follow("autogen", model, tmp_path, monkeypatch, capsys)
