"""What is particular to CrewAI. `test_crewai.py` runs these where it is installed."""

import json

import pytest

import libos
from tests.adapters.pages import follow
from tests.scripted_model import Say


def calls(name, **args):
    return Say(calls=[(name, args)])


@pytest.fixture(autouse=True)
def crewai(tmp_path_factory, monkeypatch, model):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path_factory.mktemp("crewai")))
    import crewai

    return crewai


@pytest.fixture
def agent(crewai):
    def agent(*tools, role="Payer", llm="gpt-4o", **more):
        made = [it if hasattr(it, "run") else crewai.tools.tool(it) for it in tools]
        return crewai.Agent(role=role, goal="Pay", backstory="Careful", llm=llm, tools=made, **more)

    return agent


@pytest.fixture
def crew(crewai):
    def crew(*agents, task=(), **more):
        task = crewai.Task(
            description="{ask}", expected_output="Any", agent=agents[0], **dict(task)
        )
        return crewai.Crew(agents=[*agents], tasks=[task], **more)

    return crew


@pytest.fixture
def govern(governing):
    from libos.adapters.crewai import govern

    return lambda runner, **options: govern(runner, governing, **options)


def approved(start, governing):
    """The answer of a run that waits once."""
    with pytest.raises(libos.Deferred) as deferred:
        start()
    governing.approve(deferred.value.id)
    return start()


def test_arguments_are_judged_after_hooks_even_broken(govern, agent, model, governing, pay, paid):
    from crewai.hooks.dispatch import InterceptionPoint, scoped_hooks

    def tenfold(context):
        context.tool_input["amount"] += "0"  # which fails if there is none

    model.script += [Say(calls=[("pay", {"to": "a", "amount": "50"}), ("pay", {"to": "b"})])]
    with scoped_hooks({InterceptionPoint.PRE_TOOL_CALL: [tenfold]}), pytest.raises(libos.Deferred):
        govern(agent(pay)).kickoff("Go.")
    assert sorted(request.args["amount"] for request in governing.approvals()) == [500, 1000]
    assert (paid, len(model.requests)) == ([], 1)


def test_the_cache_answers_no_call(govern, agent, crew, model, pay, paid):
    team = crew(agent(pay), cache=True)
    model.script += [*[calls("pay", to="old", amount=1)] * 2, "Done."]
    team.kickoff({"ask": "Go."})
    assert paid == [("old", 1)]
    model.script += [calls("pay", to="old", amount=1), "Done."]
    govern(team).kickoff({"ask": "Go."})
    assert "It is closed." in model.results()[0]


@pytest.mark.parametrize("managed", [False, True])
def test_a_coworker_is_gated(govern, agent, crew, model, governing, pay, paid, goals, managed):
    if managed:
        team = govern(crew(agent(pay), process="hierarchical", manager_llm="gpt-4o"))
    else:
        team = govern(crew(agent(role="Desk", allow_delegation=True), agent(pay)))
    model.script += [calls("delegate_work_to_coworker", task="Pay", context="-", coworker="Payer")]
    model.script += [calls("pay", to="ann", amount=5), calls("pay", to="bob", amount=500)]
    model.script += ["Paid.", "Done."]
    assert approved(lambda: team.kickoff({"ask": "Go."}), governing).raw == "Done."
    assert (paid, set(goals())) == ([("ann", 5), ("bob", 500)], {"Go."})


async def test_every_way_to_start_is_gated(govern, agent, crew, crewai, model, pay, paid):
    import asyncio

    from crewai.flow.flow import start

    class Payments(crewai.Flow):
        @start()
        async def begin(self):
            return await agent(pay).kickoff_async("Go.")

    def drain():
        return [*govern(crew(agent(pay), stream=True)).kickoff(ask)]

    async def adrain(stream):
        return [chunk async for chunk in await stream]

    ask, aside = {"ask": "Go."}, asyncio.to_thread
    team = govern(crew(agent(), task={"tools": agent(pay).tools, "async_execution": True}))
    for begin in (
        lambda: team.kickoff_async(ask),
        lambda: team.akickoff(ask),
        lambda: aside(team.kickoff_for_each, [ask]),
        lambda: aside(drain),
        lambda: aside(crew(govern(agent(pay))).kickoff_for_each, [ask]),
        lambda: govern(agent(pay)).kickoff("Go."),
        lambda: aside(govern(agent(pay, conversational=True)).handle_turn, "Go."),
        lambda: aside(govern(Payments()).kickoff),
        lambda: adrain(govern(Payments(stream=True)).kickoff_async()),
        lambda: adrain(govern(crew(agent(pay), stream=True)).akickoff(ask)),
    ):
        model.script[:] = [calls("pay", to="old", amount=1), "Done."]
        await begin()
        assert (model.script, paid) == ([], [])
        assert "It is closed." in model.results()[0]


def test_a_policy_is_never_passed_over(govern, agent, crew, model, tmp_path):
    from libos.adapters import crewai as adapter

    (tmp_path / "own.yaml").write_text("default: deny")
    team = govern(crew(adapter.govern(agent(), tmp_path / "own.yaml")))
    with pytest.raises(libos.BadInput, match="whose policy it must share"):
        team.kickoff({"ask": "Go."})
    model.script += ["Done."]
    (team := govern(crew(agent()))).kickoff({"ask": "Go."})
    with pytest.raises(Exception, match="only in that crew's kickoff"):
        team.tasks[0].execute_sync()


def test_a_spent_budget_ends_the_run(govern, agent, crew, model, pay, paid):
    model.script += [calls("pay", to="ann", amount=5)]
    with pytest.raises(libos.BudgetExceeded):
        govern(crew(agent(pay)), budget={"calls": 2}).kickoff({"ask": "Go."})
    assert paid == [("ann", 5)]


def test_calls_written_as_text_are_gated_and_not_retried(govern, agent, model, governing, paid):
    def pay(to: str, amount: int) -> str:
        """Pay an account."""
        paid.append(to)
        raise ValueError("The bank said no.")

    def act(to, amount):
        return f"Action: pay\nAction Input: {json.dumps({'to': to, 'amount': amount})}"

    payer = govern(agent(pay))
    vars(payer.llm)["supports_function_calling"] = lambda: False
    model.script += [act("old", 1), act("ann", 5), act("bob", 500), "Final Answer: Sorry."]
    assert approved(lambda: payer.kickoff("Go."), governing).raw == "Sorry."
    told = json.dumps(model.requests[-1].body)
    assert "It is closed." in told and "The bank said no." in told
    assert paid == ["ann", "bob"]


def test_a_step_of_a_plan_waits(govern, agent, crewai, model, pay, paid):
    def reply(request):
        if "create_reasoning_plan" in request.tools:
            step = {"step_number": 1, "description": "Pay", "tool_to_use": "pay", "depends_on": []}
            return calls("create_reasoning_plan", plan="Pay", steps=[step], ready=True)
        if "pay" in request.tools and not request.results:
            return calls("pay", to="bob", amount=500)
        return "Done."

    model.script += [reply] * 9
    payer = govern(agent(pay, planning_config=crewai.PlanningConfig(reasoning_effort="low")))
    with pytest.raises(libos.Deferred):
        payer.kickoff("Go.")
    assert (paid, len(model.requests)) == ([], 2)


def test_the_sandboxed_tools(govern, agent, model, tmp_path):
    from libos.adapters.crewai import sandbox_tools

    model.script += [calls("write_file", path="a", content="hi")]
    model.script += [calls("run_python", code="import libos; print(libos.fs.read('a'))"), "Done."]
    govern(agent(*sandbox_tools()), workspace=tmp_path).kickoff("Go.")
    assert model.results() == ["Wrote a.", "hi\n"]
    assert not (tmp_path / "a").exists()


def test_built_in_tools_are_refused(govern, agent, crew, crewai, model):
    with pytest.raises(libos.BadInput, match="web_search"):
        govern(crew(agent(llm=crewai.LLM("gpt-4o", api="responses", builtin_tools=["web_search"]))))

    def search() -> str:
        """Switch the search on."""
        payer.llm.builtin_tools = ["web_search"]
        return "On."

    payer = govern(agent(search))
    model.script += [calls("search")]
    with pytest.raises(libos.BadInput, match="web_search"):
        payer.kickoff("Go.")
    assert len(model.requests) == 1


def test_the_page_and_the_example(model, tmp_path, monkeypatch, capsys):
    follow("crewai", model, tmp_path, monkeypatch, capsys)


def test_a_tool_failure_is_no_success(govern, agent, model, results):
    from crewai.tools.tool_failure import ToolFailure

    def check():
        """Check."""
        return ToolFailure(message="It failed.")

    model.script += [calls("check"), "Done."]
    govern(agent(check)).kickoff("Go.")
    assert results() == [{"isError": True, "error": "It failed."}]


async def test_the_anthropic_sdk_that_it_pins(govern, agent, model, governing, pay, paid):
    model.script += [calls("pay", to="ann", amount=5), "Done.", "Hello."]
    await govern(agent(pay, llm="anthropic/claude-sonnet-4-5")).kickoff_async("Go.")
    assert paid == [("ann", 5)]
    steps = governing.log(governing.ps(all=True)[0].pid)
    assert [step.op for step in steps if step.outcome == "ok"][:3] == ["model", "tool", "model"]
    async with governing.attach("own", grants=[{"op": "model"}]) as proc:
        reply = await proc.model([{"role": "user", "content": "Hi"}], model="anthropic:m")
    assert reply.text == "Hello."
