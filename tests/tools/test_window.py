import json
import re
from itertools import pairwise

import pytest

import libos
from libos.tools.window import Window
from tests.scripted_model import Fail, Say

HOST = {
    "host": """
        def rows(): return {"rows": [f"row {n}" for n in range(20_000)]}
        def page(n: int, size: int = 600):
            note(n)
            return f"page {n} ".ljust(size, ".")
    """,
    "tools": ["rows", "page"],
}
ROWS = json.dumps({"rows": [f"row {n}" for n in range(20_000)]})


def pages(count, **more):
    return [Say(calls=[("page", {"n": n, **more})]) for n in range(count)]


def length(request):
    return len(json.dumps([request.body["messages"], request.body["tools"]]))


def test_a_large_result_is_a_handle_to_read_search_and_save(agent, model):
    def look(request):
        handle = {"handle": re.search(r"handle=(\w+)", request.results[0])[1]}
        calls = [
            ("read_result", {"offset": 100_000, "length": 30}),
            ("read_result", {"length": 10**9}),
            ("search_result", {"text": 'ROW 12345"'}),
            ("search_result", {"text": "row"}),
            ("save_result", {"path": "rows.json"}),
            ("read_result", {"handle": "other"}),
        ]
        return Say(calls=[(name, handle | args) for name, args in calls])

    grants = [{"op": ["tool", "fs.write"]}]
    agent.run(Say(calls=[("rows", {})]), look, "Done.", grants=grants, **HOST)
    preview, part, most, one, many, _, unknown = model.results()
    assert len(preview) < 5000
    assert (preview[:100], preview[-100:]) == (ROWS[:100], ROWS[-100:])
    assert f"all {len(ROWS)} characters" in preview
    assert part.startswith(ROWS[100_000:100_030] + "\n[Cut at 100030 of ")
    assert most.endswith("Read on with offset=49800.]")
    offset, text = re.fullmatch(r"offset (\d+): (.*row 12345.*)", one).groups()
    assert ROWS[int(offset) :].startswith(text)
    assert "There are more" in many
    assert "no handle 'other'" in unknown
    added = model.requests[1].tools.keys() - model.requests[0].tools.keys()
    assert added == {"read_result", "search_result", "save_result"}
    assert agent.replays()
    with libos.Kernel() as kernel:
        kernel.apply(agent.pid)
    assert (agent.workspace / "rows.json").read_text() == ROWS


@pytest.mark.slow
def test_a_long_conversation_stays_in_its_window_across_a_resume(agent, model):
    recall = Say(calls=[("search_result", {"handle": "earlier", "text": "page 0 "})])
    script = pages(60)
    assert agent.run(*script[:40], Fail(404), window=4000, **HOST).state == "failed"
    assert agent.resume(*script[40:], recall, "Done.").result == "Done."
    assert agent.effects() == [*map(str, range(60))]
    assert max(map(length, model.requests)) < 4 * 4000
    sent = [request.body["messages"] for request in model.requests]
    breaks = sum(after[: len(before)] != before for before, after in pairwise(sent))
    assert 3 <= breaks <= 10
    assert all("Do it." in json.dumps(messages[:2]) for messages in sent)
    assert "page 0 ...." in model.results()[-1]
    assert agent.replays()


@pytest.mark.parametrize(("count", "kept"), [(10, 10), (100, 0)])
def test_one_turn_that_overflows_is_shortened_or_else_set_aside(count, kept, agent, model):
    turn = Say(calls=[("page", {"n": n, "size": 3000}) for n in range(count)])
    assert agent.run(turn, "Done.", window=4000, **HOST).result == "Done."
    assert length(model.requests[-1]) < 4 * 4000
    assert ["handle=r" in result for result in model.results()] == [True] * kept
    assert "read_result" in model.requests[-1].tools


@pytest.mark.slow
def test_a_smaller_context_than_expected_is_learned_from_the_server(agent, model):
    script, refusals = [*pages(50), "Done."], []

    def serve(request):
        if length(request) <= 12_000:
            return script.pop(0)
        refusals.append(request)
        return Fail(400, "the request exceeds the available context size")

    assert agent.run(*[serve] * 60, **HOST).result == "Done."
    assert 1 <= len(refusals) <= 2
    assert agent.replays()


def test_a_conversation_that_cannot_get_shorter_fails(agent, model):
    report = agent.run(*pages(3), *[Fail(400, "prompt is too long")] * 20, **HOST)
    assert "too long for the context" in report.error
    assert len(model.requests) < 12


def test_the_servers_count_corrects_the_estimate_and_the_latest_request_stays():
    said = [("user", "goal"), ("assistant", "ok"), ("user", "now this")]
    said += [("assistant", "x" * 300)] * 8
    messages = [{"role": role, "content": content} for role, content in said]
    window = Window(messages, 2000)
    window.fit([])
    assert window.view() == messages
    window.counted(1900)
    window.fit([])
    goal, latest, *rest = window.view()
    assert goal == messages[0]
    assert latest["content"].startswith("now this\n\n[Your earlier turns")
    assert 0 < len(rest) < 8
    assert len(messages) == len(said)
