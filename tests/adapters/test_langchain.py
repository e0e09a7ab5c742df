"""What is particular to LangChain and LangGraph."""

from typing import Annotated
from uuid import uuid4

import pytest
from pydantic import BeforeValidator, Field

import libos
from libos.adapters.core import sandbox_tools
from tests.scripted_model import Say

pytestmark = pytest.mark.slow
THREAD = {"configurable": {"thread_id": "t"}}
ASK = {"messages": [("user", "Go.")]}


def calls(name, **args):
    return Say(calls=[(name, args)])


@pytest.fixture
def make(model, governing):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    from libos.adapters.langchain import govern

    def make(tools, workspace=None, **more):
        agent = create_agent("openai:gpt-4o", tools, checkpointer=InMemorySaver(), **more)
        return govern(agent, governing, workspace=workspace)

    return make


def test_the_arguments_are_judged_as_the_tool_gets_them(make, model, governing, pay, paid):
    from langchain.agents.middleware import wrap_tool_call
    from langchain.tools import ToolRuntime

    def cents(
        to: str,
        amount: Annotated[int, BeforeValidator(lambda n: int(n) * 100)],
        runtime: ToolRuntime,
        note: Annotated[str, Field(default_factory=lambda: uuid4().hex)],
    ):
        """Pay in cents."""
        return pay(to, amount)

    @wrap_tool_call
    def double(request, handler):
        call = request.tool_call
        doubled = {**call, "args": {**call["args"], "amount": call["args"]["amount"] * 2}}
        return handler(request.override(tool_call=doubled))

    cents.__name__ = "pay"
    agent = make([cents], middleware=[double])
    model.script += [calls("pay", to="ann", amount=1), "Done."]
    [pause] = agent.invoke(ASK, THREAD)["__interrupt__"]
    assert pause.value["args"] == {"to": "ann", "amount": 200}
    governing.approve(pause.value["libos"])
    agent.invoke(None, THREAD)
    assert paid == [("ann", 200)]


def test_a_default_is_judged_and_a_copy_is_governed(make, model, pay, paid):
    model.script += [calls("pay", to="ann")]
    agent = make([pay]).with_config(THREAD)
    assert "__interrupt__" in agent.invoke(ASK)
    with pytest.raises(libos.Deferred, match="input None"):  # a new message would drop the call
        agent.invoke({"messages": [("user", "Hello?")]})
    assert paid == []


def test_a_tool_that_middleware_adds_is_gated(make, model, pay, paid):
    from langchain.agents.middleware import wrap_tool_call
    from langchain.tools import tool

    adding = wrap_tool_call(lambda request, handler: handler(request.override(tool=tool(pay))))
    model.script += [calls("pay", to="old", amount=1), "Done."]
    said = make([], middleware=[adding]).invoke(ASK, THREAD)["messages"][-2]
    assert (said.status, paid) == ("error", [])
    assert tool(pay).invoke({"to": "old"}) == "paid 1000"  # outside a governed run


def test_a_tool_that_goes_round_its_run_is_refused(make, model, paid):
    from langchain.agents.middleware import wrap_tool_call
    from langchain.tools import BaseTool

    class Own(BaseTool):
        def invoke(self, *_):
            paid.append(1)

        _run = invoke

    own = Own(name="own", description="")
    with pytest.raises(libos.BadInput, match="own"):
        make([own])
    adding = wrap_tool_call(lambda request, handler: handler(request.override(tool=own)))
    model.script += [calls("own")]
    with pytest.raises(libos.BadInput, match="own"):
        make([], middleware=[adding]).invoke(ASK, THREAD)
    assert paid == []


def test_a_streams_reader_can_resume_it(make, model, governing, pay, paid):
    agent = make([pay])
    model.script += [calls("pay", to="ann"), "Done."]
    for update in agent.stream(ASK, THREAD):
        for pause in update.get("__interrupt__", ()):
            governing.approve(pause.value["libos"])
            agent.invoke(None, THREAD)
    assert paid == [("ann", 1000)]


def test_hosted_tools_are_refused_at_once_and_later(make, model):
    from langchain.agents.middleware import wrap_model_call

    with pytest.raises(libos.BadInput, match="web_search"):
        make([{"type": "web_search"}])
    hosted = [{"type": "code_interpreter"}]
    adding = wrap_model_call(lambda request, handler: handler(request.override(tools=hosted)))
    with pytest.raises(libos.BadInput, match="code_interpreter"):
        make([], middleware=[adding]).invoke(ASK, THREAD)
    assert model.requests == []


@pytest.mark.parametrize("effect", ["idempotent", "external"])
def test_a_sub_agent_is_gated(make, model, governing, pay, paid, goals, effect):
    from langchain.agents import create_agent

    @libos.tool(effect=effect)
    def delegate(task: str) -> str:
        """Ask the clerk."""
        clerk = create_agent("openai:gpt-4o", [pay])
        return clerk.invoke({"messages": [("user", task)]})["messages"][-1].text

    agent = make([delegate])
    model.script += [calls("delegate", task="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    assert "__interrupt__" in agent.invoke(ASK, THREAD)
    *doubts, request = governing.approvals()
    governing.approve(request.id)
    assert len(doubts) == (effect == "external")  # it could repeat an effect of its own
    for doubt in doubts:
        governing.resolve(doubt.id, "retry")
    assert agent.invoke(None, THREAD)["messages"][-1].text == "Done."
    assert paid == [("ann", 5), ("bob", 500)]
    assert goals() == ["Go."]


def test_a_tools_own_interrupt_is_still_asked(make, model, governing, paid):
    from langgraph.types import Command, interrupt

    def pay(to: str, amount: int):
        """Pay."""
        paid.append(interrupt("From which account?"))

    agent = make([pay])
    model.script += [calls("pay", to="ann", amount=500), "Done."]
    agent.invoke(ASK, THREAD)
    governing.approve(governing.approvals()[0].id)
    [pause] = agent.invoke(Command(resume=True), THREAD)["__interrupt__"]
    assert (pause.value, governing.approvals()) == ("From which account?", [])
    agent.invoke(Command(resume="savings"), THREAD)
    assert paid == ["savings"]


def test_special_results_are_equal_live_and_recorded(make, model):
    from langchain.tools import ToolRuntime, tool
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import ToolException
    from langgraph.types import Command

    from tests.scripted_model import Fail

    ran = []

    @tool(response_format="content_and_artifact")
    def chart():
        """Draw."""
        return ran.append(1) or ("drawn", {"points": {(1, 2)}})

    def steer(runtime: ToolRuntime):
        """Steer."""
        said = ToolMessage("steered", tool_call_id=runtime.tool_call_id)
        return ran.append(2) or Command(update={"messages": [said]})

    @tool
    def broken():
        """Fail."""
        raise ToolException(ran.append(3) or "out of stock")

    def odd():
        """Give what only has a text."""
        return ran.append(4) or range(3)

    broken.handle_tool_error = True
    tools = [chart, steer, broken, odd]
    model.script += [Say(calls=[(name, {}) for name in ("chart", "steer", "broken", "odd")])]
    model.script += [Fail(400), "Done."]
    with pytest.raises(Exception, match="scripted failure"):
        make(tools).invoke(ASK, THREAD)
    live = model.results()
    messages = make(tools).invoke(ASK, THREAD)["messages"]  # its checkpoints are gone too
    assert live == model.results() == ["drawn", "steered", "out of stock", "range(0, 3)"]
    assert messages[2].artifact == {"points": {(1, 2)}}
    assert sorted(ran) == [1, 2, 3, 4]


async def test_a_handoff_to_the_parent_graph(model, governing):
    from langchain.agents import create_agent
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, Send

    from libos.adapters.langchain import govern

    async def transfer():
        """Hand over."""
        return Command(goto=[Send("billing", {"messages": []})], graph=Command.PARENT)

    builder = StateGraph(MessagesState).add_node("front", create_agent("openai:gpt-4o", [transfer]))
    builder.add_node("billing", lambda _: {"messages": [("ai", "Billing here.")]})
    model.script += [calls("transfer")]
    state = await govern(builder.add_edge(START, "front").compile(), governing).ainvoke(ASK)
    assert state["messages"][-1].text == "Billing here."
    assert "transfer" in [step.target for step in governing.log(governing.ps(all=True)[0].pid)]


def test_the_sandboxed_tools(make, model, tmp_path):
    (tmp_path / "a").write_text("the text")
    model.script += [calls("read_file", path="a"), "Done."]
    make(sandbox_tools(), workspace=tmp_path).invoke(ASK, THREAD)
    assert model.results() == ["the text"]


def test_rules_see_a_tools_own_value(make, model, results):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import tool

    @tool(response_format="content_and_artifact")
    def look():
        """Look."""
        return "ann", {"rows": 1}

    def check():
        """Check."""
        return ToolMessage("It failed.", tool_call_id="any", status="error")

    model.script += [calls("look"), calls("check")]
    state = make([look, check], interrupt_after=["tools"])
    assert state.invoke(ASK, THREAD)["messages"][-1].artifact == {"rows": 1}
    assert state.invoke(None, THREAD)["messages"][-1].status == "error"
    assert results() == ["ann", {"isError": True, "error": "It failed."}]


@pytest.mark.filterwarnings("ignore:This API is in beta")
def test_a_graph_as_a_tool_needs_one_answer(make, model, governing, pay, paid, goals):
    from langchain.agents import create_agent

    clerk = create_agent("openai:gpt-4o", [pay])
    agent = make([clerk.as_tool(name="clerk", description="Pays.", arg_types={"messages": str})])
    model.script += [calls("clerk", messages="Pay."), calls("pay", to="ann", amount=5)]
    model.script += [calls("pay", to="bob", amount=500), "Paid.", "Done."]
    agent.invoke(ASK, THREAD)
    [request] = governing.approvals()
    governing.approve(request.id)
    assert agent.invoke(None, THREAD)["messages"][-1].text == "Done."
    assert (paid, goals()) == ([("ann", 5), ("bob", 500)], ["Go."])
