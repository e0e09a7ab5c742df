"""What is particular to Pydantic AI."""

import asyncio
from functools import partial
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

import libos
from libos.adapters.core import sandbox_tools
from tests.scripted_model import Fail, Say

pytestmark = pytest.mark.slow
MODEL = "openai-chat:gpt-4o"


def calls(name, **args):
    return Say(calls=[(name, args)])


@pytest.fixture
def make(model, governing):
    from pydantic_ai import Agent, DeferredToolRequests

    from libos.adapters.pydantic_ai import govern

    def make(*tools, capabilities=(), output=str, workspace=None):
        outputs = [output, DeferredToolRequests]
        agent = Agent(MODEL, tools=tools, capabilities=capabilities, output_type=outputs)
        return govern(agent, governing, workspace=workspace)

    return make


def resume(agent, result):
    results = result.output.build_results(approve_all=True)
    return agent.run(message_history=result.all_messages(), deferred_tool_results=results)


async def test_the_arguments_are_judged_after_other_hooks(make, model, governing, pay, paid):
    from pydantic_ai.capabilities import AbstractCapability

    class Tenfold(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return {**args, "amount": args["amount"] * 10}

    model.script += [calls("pay", to="ann", amount="50")]
    await make(pay, capabilities=[Tenfold()]).run("Go.")
    assert (governing.approvals()[0].args, paid) == ({"to": "ann", "amount": 500}, [])


async def test_a_default_that_is_made_anew_asks_once(make, model, governing, paid):
    class Note(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    def pay(to: str, amount: int, note: Note, id: UUID = Field(default_factory=uuid4)):  # noqa: B008
        paid.append(amount)

    agent = make(pay)
    model.script += [calls("pay", to="ann", amount=500, note={}), "Done."]
    result = await agent.run("Go.")
    governing.approve(governing.approvals()[0].id)
    assert ((await resume(agent, result)).output, paid) == ("Done.", [500])


async def test_a_toolset_given_to_a_stream_is_gated(make, model, pay, paid):
    from pydantic_ai import FunctionToolset

    model.script += [calls("pay", to="old", amount=1), "Done."]
    async with make().run_stream("Go.", toolsets=[FunctionToolset([pay])]) as stream:
        assert await stream.get_output() == "Done."
    assert "It is closed." in model.results()[0]
    assert paid == []


@pytest.mark.parametrize("way", ["run_sync", "run_stream", "run_stream_sync", "run_stream_events"])
def test_each_way_to_run_is_gated_and_ends_its_turn(make, model, pay, paid, governing, way):
    start = partial(getattr(make(pay, output=pay), way), "Go.", conversation_id="c")

    async def streamed():
        async with start() as run:
            await run.get_output() if way == "run_stream" else [event async for event in run]

    for _ in range(2):
        model.script += [calls("pay", to="ann", amount=1), calls("final_result", to="b", amount=2)]
        if way.endswith("sync"):
            start().get_output() if "stream" in way else start()
        else:
            asyncio.run(streamed())
    logged = [
        step.args["amount"] for step in governing.log(governing.ps()[0].pid) if step.op == "tool"
    ]
    assert logged == [amount for _, amount in paid] == [1, 2, 1, 2]


async def test_a_sub_agent_is_gated(make, model, governing, pay, paid, goals):
    from pydantic_ai import Agent

    @libos.tool(effect="idempotent")
    async def delegate(task: str) -> str:
        return (await Agent(MODEL, tools=[pay]).run(task)).output

    agent = make(delegate)
    model.script += [calls("delegate", task="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    result = await agent.run("Go.")
    [request] = governing.approvals()
    governing.approve(request.id)
    assert (await resume(agent, result)).output == "Done."
    assert (paid, goals()) == ([("ann", 5), ("bob", 500)], ["Go."])


async def test_hosted_and_external_tools_are_refused_at_once_and_later(make, model):
    from pydantic_ai import ExternalToolset, ToolDefinition, WebSearchTool
    from pydantic_ai.capabilities import NativeTool

    hosted = [NativeTool(WebSearchTool())]
    with pytest.raises(libos.BadInput, match="WebSearchTool"):
        make(capabilities=hosted)
    with pytest.raises(libos.BadInput, match="WebSearchTool"):
        await make().run("Go.", capabilities=hosted, model="openai-responses:gpt-4o")
    with pytest.raises(libos.BadInput, match="external tool click"):
        await make().run("Go.", toolsets=[ExternalToolset([ToolDefinition(name="click")])])
    with pytest.raises(libos.BadInput, match="realtime"):
        make().realtime("openai:gpt-realtime")
    assert model.requests == []


async def test_an_output_function_is_gated(make, model, pay, paid):
    model.script += [calls("final_result", to="old", amount=1)]
    model.script += [calls("final_result", to="ann", amount=1)]
    assert (await make(output=pay).run("Go.")).output == "paid 1"
    assert paid == [("ann", 1)]


async def test_a_tools_own_pause_leaves_no_doubt(make, model, governing, paid):
    from pydantic_ai import ApprovalRequired, RunContext

    def send(ctx: RunContext[None]):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "mine"})
        paid.append("sent")

    agent = make(send)
    model.script += [calls("send"), "Done."]
    result = await agent.run("Go.")
    assert ([*result.output.metadata.values()], governing.approvals()) == ([{"why": "mine"}], [])
    await resume(agent, result)
    assert paid == ["sent"]


async def test_special_results_are_equal_live_and_recorded(make, model, goals):
    from pydantic_ai import BinaryContent, ModelRetry, ToolReturn

    ran = []

    def chart():
        picture = BinaryContent(b"\x89PNG", media_type="image/png")
        return ran.append(1) or ToolReturn(
            "drawn", content=["From a tool.", picture], metadata={1: 2}
        )

    def again():
        raise ModelRetry(ran.append(2) or "Name a city.")

    agent = make(chart, again)
    model.script += [Say(calls=[("chart", {}), ("again", {})]), Fail(400), "Done."]
    with pytest.raises(Exception, match="scripted failure"):
        await agent.run("Go.", conversation_id="c")
    await agent.run("Go.", conversation_id="c")
    assert model.requests[1].body == model.requests[2].body
    assert "Name a city." in "".join(model.results())
    assert (sorted(ran), goals()) == ([1, 2], ["Go."])


async def test_a_timeout_is_a_doubt_and_no_retry(make, model, governing):
    from pydantic_ai import Tool

    async def send():
        await asyncio.sleep(60)

    model.script += [calls("send")]
    await make(Tool(send, timeout=0.01)).run("Go.")
    assert [request.kind for request in governing.approvals()] == ["unknown"]


async def test_the_sandboxed_tools(make, model, tmp_path):
    (tmp_path / "a").write_text("the text")
    model.script += [calls("read_file", path="a"), "Done."]
    await make(*sandbox_tools(), workspace=tmp_path).run("Go.")
    assert model.results() == ["the text"]


async def test_rules_see_a_tools_own_value_in_a_stream(make, model, results):
    from pydantic_ai import ModelRetry, ToolReturn

    def look(id: int):
        if not id:
            raise ModelRetry("No such id.")
        return ToolReturn({"id": id}, metadata="for the application")

    model.script += [calls("look", id=0), calls("look", id=1), "Done."]
    async with make(look).run_stream("Go.") as stream:
        assert await stream.get_output() == "Done."
    assert stream.all_messages()[-2].parts[0].metadata == "for the application"
    assert results() == [{"isError": True, "error": "No such id."}, {"id": 1}]
