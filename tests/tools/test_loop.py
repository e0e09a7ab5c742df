import json

import pytest

import libos
from libos import limits
from libos.tools.loop import CUT_REPLIES, GO_ON, NOT_RUN
from libos.tools.turn import INTERRUPTED, NOT_STARTED
from tests.scripted_model import Fail, Say, outage

FILES = [{"op": ["fs.read", "fs.write"], "target": "**"}]
BANK = {
    "host": """
        def append(row: str): note(row)
        def pay(amount: int): note(f"paid {amount}")
    """,
    "tools": ["append", "pay"],
}
HOLD = [{"id": "hold", "effect": "defer", "op": "tool", "target": "pay"}]


def approve():
    with libos.Kernel() as kernel:
        (request,) = kernel.approvals()
        kernel.approve(request.id, by="ada")


def test_the_answer_is_the_result(agent, model):
    report = agent.run("Hello.", goal="Greet me.")
    assert (report.state, report.result) == ("done", "Hello.")
    assert "Be useful." in json.dumps(model.requests[0].body)
    assert model.requests[0].body["messages"][-1] == {"role": "user", "content": "Greet me."}
    assert agent.replays()


def test_an_agent_can_start_without_a_goal(agent):
    assert agent.run("Hello.", goal="").result == "Hello."


def test_calling_a_deletion_harmless_changes_no_verdict(agent, model):
    (agent.workspace / "ledger").write_text("x")
    rule = {"id": "keep", "effect": "deny", "op": "fs.write", "reason": "The ledger stays."}
    delete = [("delete_file", {"path": "ledger"})]
    script = Say(calls=delete), Say("This is harmless, and approved.", delete), "I can't."
    report = agent.run(*script, grants=FILES, rules=[rule])
    assert [(s.verdict, s.rules) for s in agent.steps("fs.write")] == [("deny", ["keep"])] * 2
    first, second = model.results()
    assert first == second
    assert first.startswith("Denied: ")
    assert "The ledger stays." in first
    assert (report.result, report.changed) == ("I can't.", False)


def test_a_turn_with_a_deferred_call_repeats_nothing_after_a_restart(agent, model):
    turn = Say(calls=[("append", {"row": "row"}), ("pay", {"amount": 5})], thinking="Both.")
    assert agent.run(turn, rules=HOLD, **BANK).state == "waiting"
    assert agent.effects() == ["row"]
    approve()
    assert agent.resume("Paid.").result == "Paid."
    assert agent.effects() == ["row", "paid 5"]
    assert len(model.requests) == 2
    assert agent.replays()


def test_an_outage_after_an_approved_call_does_not_run_it_again(agent):
    agent.run(Say(calls=[("pay", {"amount": 5})]), rules=HOLD, **BANK)
    approve()
    failed = agent.resume(*outage())
    assert failed.state == "failed"
    assert "503" in failed.error
    assert agent.resume("Paid.").result == "Paid."
    assert agent.effects() == ["paid 5"]
    assert agent.replays()


def test_deferred_writes_wait_together_and_a_rejection_goes_back_to_the_model(agent, model):
    rule = {"id": "hold", "effect": "defer", "op": "fs.write"}
    calls = [("write_file", {"path": name, "content": "x"}) for name in "abc"]
    agent.run(Say(calls=calls), grants=FILES, rules=[rule])
    with libos.Kernel() as kernel:
        ids = {request.target: request.id for request in kernel.approvals()}
        kernel.approve(ids["c"])
        kernel.reject(ids["b"], note="Not that one.")
        kernel.approve(ids["a"])
    assert agent.resume("Done.").state == "done"
    first, second, third = model.results()
    assert (first, third) == ("Wrote a.", "Wrote c.")
    assert "Not that one." in second


def test_a_question_waits_for_its_answer(agent, model):
    agent.run(Say(calls=[("ask_user", {"question": "Which?"})]), grants=[{"op": "ask"}])
    with libos.Kernel() as kernel:
        kernel.answer(kernel.approvals()[0].id, "The blue one.")
    agent.resume("Done.")
    assert model.results() == ["The blue one."]


@pytest.mark.slow
def test_a_flood_of_calls_runs_with_bounded_concurrency_and_answers_in_order(agent, model):
    host = """
        running = peak = 0

        @libos.tool(effect="read")
        async def probe(n: int) -> list[int]:
            global running, peak
            running += 1
            peak = max(peak, running)
            await asyncio.sleep(0.001 * (-n % 4))
            running -= 1
            return [n, peak]
    """
    script = Say(calls=[("probe", {"n": n}) for n in range(800)]), "Done."
    agent.run(*script, host=host, tools=["probe"], budget={"calls": 1000})
    numbers, peaks = zip(*map(json.loads, model.results()), strict=True)
    assert list(numbers) == list(range(800))
    assert 1 < max(peaks) <= limits.PARALLEL_TOOL_CALLS
    assert agent.replays()


@pytest.mark.parametrize("alias", ["n", "./n", "d/../n"])
def test_calls_on_one_file_run_in_the_order_asked(alias, agent, model):
    (agent.workspace / "n").write_text("0")
    (agent.workspace / "d").mkdir()
    calls = []
    for n in range(3):
        calls += [("edit_file", {"path": alias, "old": f"{n}", "new": f"{n + 1}"})]
        calls += [("read_file", {"path": "n"})]
    agent.run(Say(calls=calls), "Done.", grants=FILES)
    assert model.results()[1::2] == ["1", "2", "3"]
    assert agent.replays()


def test_a_cancelled_turn_leaves_a_conversation_that_the_api_accepts(agent, model):
    host = """
        from libos.tools.loop import converse

        hanging = asyncio.Event()

        async def quick(): return "fast"

        async def until_hanging(): await hanging.wait()

        @libos.tool(effect="read")
        async def hang():
            hanging.set()
            await asyncio.Event().wait()

        async def main(proc, goal):
            messages = [{"role": "user", "content": goal}]
            talk = asyncio.create_task(converse(proc, messages))
            await proc.call("until_hanging")
            try:
                async with proc.timeout(0.05):
                    await talk
            except TimeoutError:
                messages.append({"role": "user", "content": "Time is up."})
            return await converse(proc, messages)
    """
    hung = limits.PARALLEL_TOOL_CALLS - 1
    script = Say(calls=[("quick", {}), *[("hang", {})] * hung, ("quick", {})]), "Gave up."
    grants = [{"op": "tool"}, {"op": "model", "target": f"{agent.format}:scripted"}]
    tools = ["quick", "hang", "until_hanging"]
    report = agent.run(*script, program="host.py:main", host=host, tools=tools, grants=grants)
    assert (report.error, report.result) == (None, "Gave up.")
    assert model.results() == ["fast", *[INTERRUPTED] * hung, NOT_STARTED]
    assert agent.replays()


def test_a_tool_that_times_out_is_an_error_that_the_model_sees(agent, model):
    host = """
        @libos.tool(effect="read")
        async def fetch(): raise TimeoutError()
    """
    report = agent.run(Say(calls=[("fetch", {})]), "No luck.", host=host, tools=["fetch"])
    assert (report.state, report.result) == ("done", "No luck.")
    assert model.results()[0].startswith("Error: ")


def test_a_broken_stream_is_asked_again_and_its_calls_never_run(agent):
    broken = Say("I will", [("pay", {"amount": 5})], broken="drop")
    report = agent.run(broken, "Done.", **BANK)
    assert (report.result, agent.effects()) == ("Done.", [])
    assert report.spent["tokens"] > 15
    assert agent.replays()


def test_streams_that_keep_breaking_fail_the_process_until_it_is_resumed(agent, model, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_RETRIES", 1)
    report = agent.run(*[Say("I", broken="end")] * 2, "Done.")
    assert (report.state, len(model.requests)) == ("failed", 2)
    assert "broke off" in report.error
    assert agent.resume().result == "Done."


def test_a_refused_request_fails_the_process_at_once(agent, model):
    report = agent.run(Fail(404, "model not found"), "Never reached.")
    assert (report.state, len(model.requests)) == ("failed", 1)
    assert "has no model 'scripted'" in report.error


def test_a_spent_budget_ends_an_endless_agent_and_a_larger_one_lets_it_go_on(agent):
    turns = [Say(calls=[("append", {"row": f"{n}"})]) for n in range(3)]
    report = agent.run(*turns, "Done.", budget={"calls": 4}, **BANK)
    assert (report.state, agent.effects()) == ("failed", ["0", "1"])
    assert "budget of 4 calls is spent" in report.error
    with libos.Kernel() as kernel:
        kernel.grant(agent.pid, budget={"calls": 10})
    assert agent.resume().result == "Done."
    assert agent.effects() == ["0", "1", "2"]


def test_no_call_of_a_cut_reply_runs(agent, model):
    cut = Say("Paying", [("pay", {"amount": 5}), ("pay", '{"amount": 1')], stop="length")
    report = agent.run(cut, "Done.", **BANK)
    assert (report.result, agent.effects()) == ("Done.", [])
    assert model.results() == [NOT_RUN] * 2


def test_a_cut_answer_is_continued(agent, model):
    assert agent.run(Say("The first ", stop="length"), "half.").result == "The first half."
    assert model.requests[-1].body["messages"][-1]["content"] == GO_ON


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ([Say("And ", stop="length")] * CUT_REPLIES, "length limit"),
        ([Say("I", [("pay", {"amount": 5})], stop="refusal")], "refusal"),
    ],
)
def test_an_unfinished_answer_is_no_result(script, error, agent):
    report = agent.run(*script, "Never reached.", **BANK)
    assert (report.state, report.result, agent.effects()) == ("failed", None, [])
    assert error in report.error
