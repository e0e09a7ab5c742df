"""What is particular to smolagents, and to the sandbox as its executor."""

import json
from datetime import date

import pytest

import libos
from tests.adapters.pages import follow
from tests.scripted_model import Say

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Function .* has decorators")]


def calls(name, **args):
    return Say(calls=[(name, args)])


def code(*steps):
    return [f"<code>{step}</code>" for step in steps]


def told(model):
    return json.dumps(model.requests[-1].body["messages"][2:])


@pytest.fixture
def smolagents():
    import smolagents

    return smolagents


@pytest.fixture
def pay(smolagents, paid):
    @smolagents.tool
    def pay(to: str, amount: int = 1000) -> str:
        """Pay an account.

        Args:
            to: The account.
            amount: How much.
        """
        if to == "nobody":
            raise KeyError(to)
        paid.append((to, amount))
        return f"paid {amount}"

    return pay


@pytest.fixture
def bare(smolagents, model):
    def bare(*tools, kind="CodeAgent", **more):
        client = smolagents.OpenAIModel("gpt-4o")
        return getattr(smolagents, kind)([*tools], client, verbosity_level=-1, **more)

    return bare


@pytest.fixture
def make(bare, governing):
    from libos.adapters.smolagents import govern

    return lambda *tools, workspace=None, budget=None, **more: govern(
        bare(*tools, **more), governing, workspace=workspace, budget=budget
    )


def test_variables_functions_and_classes_last_between_steps_and_runs(make, model, pay, paid):
    agent = make(pay)
    model.script += code(
        "import re\nfrom dataclasses import dataclass\n@dataclass\nclass Bill:\n    due: int\n"
        "rate, bills = 1, [Bill(2)]\nsame = bills\nrest = (n for n in [1])\n"
        "def settle():\n    return pay('ann', sum(bill.due for bill in bills) * rate)",
        "rate = 10\nsame.append(Bill(day.day))\nprint('so far')\n1 / 0",
        "final_answer([settle(), isinstance(bills[0], Bill), re.escape('.')])",
        "rate + 1",
        "final_answer(rate)",
    )
    assert agent.run("Go.", additional_args={"day": date(2027, 1, 3)}) == ["paid 50", True, r"\."]
    for text in ("kept for the next step: rest", "so far", "line 4", "ZeroDivisionError"):
        assert text in told(model)
    assert (agent.run("More.", reset=False), paid) == (10, [("ann", 50)])
    assert r"Last output from code snippet:\n11" in told(model)


def test_code_runs_in_the_sandbox_and_is_judged_as_written(make, model, governing, tmp_path):
    (secret := tmp_path / "secret").write_text("marker")
    steps = [f"print(open({str(secret)!r}).read())", "while True: pass", "final_answer(1)"]
    model.script += code(*steps)
    assert make(executor_kwargs={"timeout_seconds": 0.5}).run("Go.") == 1
    assert "FileNotFoundError" in told(model) and "time limit of 0.5 s" in told(model)
    log = governing.log(governing.ps()[0].pid)
    assert [step.args["source"] for step in log if step.op == "code"] == steps


def test_calls_from_code_are_checked_and_judged_with_defaults(make, model, governing, pay, paid):
    model.script += code("pay(['old'], 1)", "pay('old', 1)", "pay('nobody', 1)", "pay('ann')")
    with pytest.raises(libos.Deferred):
        make(pay).run("Go.")
    assert all(text in told(model) for text in ("InvalidCall", "It is closed.", "KeyError"))
    assert (governing.approvals()[0].args, paid) == ({"to": "ann", "amount": 1000}, [])


def test_a_step_that_waited_goes_on_with_its_variables(make, model, governing, pay, paid):
    agent = make(pay)
    model.script += code("n = 5", "final_answer(0)", "n += 1; pay('ann', n)")
    model.script += code("pay('ann', n); pay('bob', 500); pay('ann', n); final_answer(n)")
    agent.run("Start.")
    with pytest.raises(libos.Deferred) as deferred:
        agent.run("Go.", reset=False)
    governing.approve(deferred.value.id)
    assert agent.run("Go.", reset=False) == 6
    assert paid == [("ann", 6), ("ann", 6), ("bob", 500), ("ann", 6)]


def test_a_model_that_is_not_recorded_repeats_no_effect(smolagents, governing, pay, paid):
    from libos.adapters.smolagents import govern

    class Local(smolagents.Model):
        def generate(self, *_, **__):
            return smolagents.ChatMessage("assistant", replies.pop(0))

    replies = code("pay('ann', 5); pay('bob', 500)", "pay(to='ann', amount=5)")
    replies += code("final_answer(pay('bob', amount=500))")
    agent = govern(smolagents.CodeAgent([pay], Local(), verbosity_level=-1), governing)
    with pytest.raises(libos.Deferred) as deferred:
        agent.run("Go.")
    governing.approve(deferred.value.id)
    assert (agent.run("Go."), paid) == ("paid 500", [("ann", 5), ("bob", 500)])


@pytest.mark.parametrize("kind", ["CodeAgent", "ToolCallingAgent"])
def test_a_managed_agent_added_later_is_gated(make, bare, model, governing, pay, paid, goals, kind):
    agent, named = make(kind=kind), {"name": "clerk", "description": "Pays."}
    agent._setup_managed_agents([bare(pay, **named)])
    inner = code("pay('ann', 5)", "final_answer(pay('bob', 500))")
    if kind == "CodeAgent":
        model.script += [*code("clerk('Pay.')"), *inner, *code("final_answer('Done.')")]
    else:
        model.script += [calls("clerk", task="Pay."), *inner, calls("final_answer", answer="Done.")]
    with pytest.raises(libos.Deferred) as deferred:
        agent.run("Go.")
    governing.approve(deferred.value.id)
    assert (agent.run("Go."), paid) == ("Done.", [("ann", 5), ("bob", 500)])
    assert set(goals()) == {"Go."}


def test_a_denial_does_not_hide_the_other_calls(make, model, pay, paid):
    both = Say(calls=[("pay", {"to": to, "amount": 5}) for to in ("old", "ann")])
    model.script += [both, calls("final_answer", answer="Done.")]
    agent = make(kind="ToolCallingAgent")
    agent.tools["pay"] = pay
    assert agent.run("Go.") == "Done."
    assert "It is closed." in told(model) and "paid 5" in told(model)


def test_a_stream_that_is_left_at_its_answer_ends_the_turn(make, smolagents, model, pay, paid):
    agent = make(pay, kind="ToolCallingAgent")
    for _ in range(2):
        model.script += [calls("pay", to="ann", amount=5), calls("final_answer", answer="Done.")]
        for step in agent.run("Go.", stream=True):
            if isinstance(step, smolagents.FinalAnswerStep):
                break
    assert paid == [("ann", 5)] * 2
    with pytest.raises(libos.BadInput, match="stream=True"):
        agent.step(None)


def test_a_spent_budget_ends_the_run(make, model, pay, paid):
    model.script += code("while True: pay('ann', 5)")
    with pytest.raises(libos.BudgetExceeded):
        make(pay, budget={"calls": 4}).run("Go.")
    assert paid == [("ann", 5)] * 2


def test_a_final_answer_of_ones_own_is_gated(make, smolagents, model, governing):
    from libos.adapters.smolagents import SandboxExecutor

    class Loud(smolagents.FinalAnswerTool):
        def forward(self, answer):
            return answer.upper()

    model.script += code("final_answer('done')")
    assert make(Loud(), executor=SandboxExecutor(timeout=120)).run("Go.") == "DONE"
    _, step, answer, _ = governing.log(governing.ps()[0].pid)
    assert (step.args["timeout"], answer.op, answer.target) == (120, "tool", "final_answer")


def test_an_image_passes_from_tool_to_tool(make, smolagents, model):
    from PIL import Image

    @smolagents.tool
    def draw() -> Image.Image:
        """Draw."""
        return Image.new("RGB", (3, 2))

    class Measure(smolagents.Tool):
        name, description, output_type = "measure", "Measure.", "string"
        inputs = {"image": {"type": "any", "description": "Any."}}  # noqa: RUF012

        def forward(self, image):
            return f"size {image.size}"

    model.script += [calls("draw"), calls("measure", image="image.png")]
    model.script += [calls("final_answer", answer="image.png")]
    assert make(draw, Measure(), kind="ToolCallingAgent").run("Go.").to_raw().size == (3, 2)
    assert "size (3, 2)" in told(model)


def test_the_sandboxed_tools(make, model, tmp_path):
    from libos.adapters.smolagents import sandbox_tools

    (tmp_path / ".env").write_text("marker")
    model.script += code("write_file('a', 'hi')", "read_file('.env')")
    model.script += code("final_answer(run_python('import libos; print(libos.fs.read(\"a\"))'))")
    assert make(*sandbox_tools(), workspace=tmp_path).run("Go.").strip() == "hi"
    assert "Denied" in told(model) and "marker" not in told(model)
    assert not (tmp_path / "a").exists()


def test_what_runs_outside_the_sandbox_is_refused(make, bare, smolagents, model):
    class Own(smolagents.ToolCallingAgent):
        def execute_tool_call(self, name, arguments):
            return self.tools[name](**arguments)

    helper = {"name": "helper", "description": "Helps."}
    for more, why in [
        ({"additional_authorized_imports": ["yaml"]}, "can't import 'yaml'"),
        ({"executor": object()}, "Leave out the agent's executor"),
        ({"managed_agents": [bare(smolagents.PythonInterpreterTool(), **helper)]}, "run_python"),
        ({"managed_agents": [Own([], None, **helper)]}, "way of its own"),
    ]:
        with pytest.raises(libos.BadInput, match=why):
            make(**more)
    agent = make()
    with pytest.raises(libos.BadInput, match=r"additional_args\['it'\]"):
        agent.run("Go.", additional_args={"it": object()})
    agent.tools["python_interpreter"] = smolagents.PythonInterpreterTool()
    with pytest.raises(libos.BadInput, match="outside the sandbox"):
        agent.run("Go.")
    assert model.requests == []


def test_the_page_and_the_example(model, tmp_path, monkeypatch, capsys):
    script = code("pay('acct7', 500)", "final_answer('Done.')")
    follow("smolagents", model, tmp_path, monkeypatch, capsys, script)
