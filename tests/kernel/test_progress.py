import pytest

from libos.limits import MODEL_REPEATS, PROGRAM_REPEATS
from tests.needs import needs_bubblewrap
from tests.scripted_model import Say, ScriptedModel

TOOLS = """
def look(at: str):
    return "nothing"
def poll():
    with open("ledger.txt", "a+") as polls:
        polls.write("poll\\n")
        return polls.tell()
"""
CYCLE = """
for _ in range({rounds}):
    for at in "abc":
        await proc.call("look", at=at)
        await proc.sleep(0)
        await proc.now()
return "out"
"""
CYCLING = [Say(f"Try {n}.", [("look", {"at": "abc"[n % 3]})]) for n in range(45)]
slow = pytest.mark.slow


@pytest.fixture
def agent(image, write):
    image("pass", tools=TOOLS)
    return write("model.yaml", "model: openai:scripted\ntools: [bank.py:look, bank.py:poll]")


def looks(kernel, pid):
    return sum(step.target == "look" for step in kernel.log(pid))


@slow
def test_twenty_identical_polls_with_advancing_results_finish(kernel, agent):
    with ScriptedModel([*[Say(calls=[("poll", {}), ("look", {"at": "a"})])] * 20, "Done."]):
        assert kernel.run(agent).result == "Done."


@slow
def test_a_models_cycle_is_paused_with_its_reason_and_resumes(kernel, agent):
    with ScriptedModel([*CYCLING, "Done."]):
        paused = kernel.run(agent)
        assert paused.state == "paused" and looks(kernel, paused.pid) == 3 * MODEL_REPEATS + 1
        assert "no progress" in paused.error and "tool 'look'" in kernel.show(paused.pid).error
        done = kernel.resume(paused.pid)
    assert (done.result, done.error) == ("Done.", None)


@slow
def test_identical_calls_of_one_reply_are_one_round(kernel, agent):
    with ScriptedModel([Say(calls=[("look", {"at": "a"})] * 50), "Done."]):
        assert kernel.run(agent).result == "Done."


@slow
def test_a_programs_cycle_is_paused_and_each_resume_gets_a_fresh_count(kernel, image):
    pid = kernel.run(image(CYCLE.format(rounds=100), tools=TOOLS)).pid
    assert looks(kernel, pid) == 3 * PROGRAM_REPEATS + 1
    assert kernel.resume(pid).state == "paused"
    assert looks(kernel, pid) == 6 * PROGRAM_REPEATS - 1
    kernel.grant(pid, budget={"repeats": 0})
    assert kernel.resume(pid).result == "out"
    kernel.replay(pid)


def test_the_count_outlasts_being_taken_up_again(kernel, image):
    body = CYCLE.format(rounds=3).replace('return "out"', "assert not os.path.exists(goal)")
    path = image(f"import os{body}{CYCLE.format(rounds=3)}", "budget: {repeats: 4}", TOOLS)
    (stop := path.with_name("stop")).touch()
    failed = kernel.run(path, str(stop))
    stop.unlink()
    assert (failed.state, kernel.resume(failed.pid).state) == ("failed", "paused")
    assert looks(kernel, failed.pid) == 13


def test_one_external_call_over_and_over_is_a_programs_own_business(kernel, image):
    body = f"for _ in range({2 * PROGRAM_REPEATS}): await proc.call('pay', to='a', amount=1)"
    assert kernel.run(image(body)).state == "done"


def test_messages_and_changing_results_inside_a_call_are_progress(kernel, image):
    tools = f"{TOOLS}def quiet(proc: libos.Process):\n    proc.call_sync('poll')\n"
    body = """
    for _ in range(5):
        await proc.call("quiet")
    for _ in range(5):
        await proc.send(proc.pid, "tick")
        await proc.recv()
    """
    extra = "budget: {repeats: 2}\ngrants: [{op: [tool, send]}]"
    assert kernel.run(image(body, extra, tools)).state == "done"


@pytest.mark.parametrize(("budget", "state"), [({}, "running"), ({"repeats": 30}, "paused")])
def test_an_attached_process_is_watched_only_if_it_asks(kernel, pay, budget, state):
    with kernel.attach("solo", tools=[pay], budget=budget) as proc:
        for n in range(61):
            proc.call_sync("pay", to="ab"[n % 2], amount=1)
        assert kernel.show("solo").state == state


@slow
@needs_bubblewrap
def test_a_silent_command_is_progress_while_it_changes_files(kernel, image):
    body = """
    for line in ["echo >> count"] * 4 + ["true"] * 4:
        await proc.exec(line)
    """
    extra = "budget: {repeats: 2}\ngrants: [{op: [exec, fs.read, fs.write]}]"
    report = kernel.run(image(body, extra))
    assert (report.state, report.steps) == ("paused", 7)


@slow
@pytest.mark.parametrize("call", [("missing", {}), ("memory_put", {"key": "a/k", "value": "v"})])
def test_a_model_that_repeats_a_useless_call_is_paused(kernel, folder, call):
    with ScriptedModel([Say(calls=[call])] * 20):
        report = kernel.run({"model": "openai:scripted", "grants": [{"op": "memory.write"}]})
    assert (report.state, report.spent["calls"] < 30) == ("paused", True)


@slow
def test_a_program_that_asks_one_question_of_many_documents_is_not(kernel, image):
    body = """
        for number in range(8):
            document = {"role": "system", "content": str(number)}
            await proc.model([document, {"role": "user", "content": "Spam?"}])
    """
    grants = "grants: [{op: model, target: 'openai:scripted'}]\nbudget: {repeats: 3}"
    with ScriptedModel(["No."] * 8):
        assert kernel.run(image(body, grants)).state == "done"
