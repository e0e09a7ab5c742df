"""What a model's server is sent by a fork, down to the bytes."""

import json

import pytest

import libos
from tests.scripted_model import Say

pytestmark = pytest.mark.slow

HOST = """
    @libos.tool(effect="read")
    def weather(city: str, units: str = "C") -> str:
        "Today’s weather."
        return f"Rain in {city} ☂"
"""  # noqa: RUF001
GRANTS = [{"op": ["tool", "fs.read", "fs.write", "spawn", "send", "memory.read"], "expires": "1h"}]


def asks(city):
    return Say(calls=[("weather", {"units": "F", "city": city})], thinking=f"Try {city}.")


@pytest.fixture
def source(agent):
    """Its steps: the catalog; model, Oslo; model, Bern; model."""
    script = asks("Oslo"), asks("Bern"), "Wet."
    assert agent.run(*script, host=HOST, tools=["weather"], grants=GRANTS).result == "Wet."
    return agent.pid


def carry_on(agent, pid, at, *script, **otherwise):
    with libos.Kernel() as kernel:
        agent.pid = kernel.fork(pid, at, **otherwise)
    before = len(agent.model.requests)
    report = agent.resume(*script)
    assert (report.state, report.error) == ("done", None)
    assert agent.replays()
    return agent.model.requests[before:]


def raw(request, key):
    """The value of a key of the body, as it came."""
    text = request.data.decode()
    start = text.index(f'"{key}":') + len(key) + 3
    return text[start : json.JSONDecoder().raw_decode(text, start)[1]]


def extends(request, earlier):
    """All else is the same, and its messages go on from those."""
    ours, theirs = raw(request, "messages"), raw(earlier, "messages")
    rest = request.data.replace(ours.encode(), b"") == earlier.data.replace(theirs.encode(), b"")
    return rest and ours.startswith(theirs.rstrip("]}"))


def test_a_plain_fork_sends_the_very_bytes(agent, source):
    sent = agent.model.requests[:]
    assert len(sent[0].tools) > 5
    for at in (0, 3):
        again = carry_on(agent, source, at, *[asks("Oslo"), asks("Bern"), "Wet."][at // 3 :])
        assert [it.data for it in again] == [it.data for it in sent[at // 3 :]]


def test_anthropics_cache_marker_stays(agent, monkeypatch):
    from libos.models.anthropic_format import AnthropicDraft

    request = AnthropicDraft.request
    monkeypatch.setattr(AnthropicDraft, "request", lambda it, *args: request(it, *args[:2], True))
    agent.run(asks("Oslo"), "Wet.", host=HOST, tools=["weather"])
    first = agent.model.requests[0]
    [asked] = carry_on(agent, agent.pid, 3, "Dry.", result="Sun", goal="Be brief.")
    assert asked.data.count(b"cache_control") == (agent.format == "anthropic")
    assert extends(asked, first)


def test_a_replaced_result_changes_only_itself(agent, source):
    last = agent.model.requests[-1]
    [asked] = carry_on(agent, source, 5, "Mixed.", result="Sun in Bern ☂")
    assert asked.data == last.data.replace(b"Rain in Bern", b"Sun in Bern") != last.data


def test_a_replaced_reply_is_acted_on(agent, source):
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    [asked] = carry_on(agent, source, 4, "Warm.", result={"tool_calls": [call]})
    assert asked.results == ["Rain in Oslo ☂", "Rain in Rome ☂"]
    assert extends(asked, agent.model.requests[1])
    assert carry_on(agent, source, 2, result="No idea.") == []


def test_a_new_goal_is_the_first_message_or_a_further_one(agent, source):
    first, second, last = agent.model.requests
    [asked] = carry_on(agent, source, 1, "Fine.", goal="Rest.")
    assert asked.data == first.data.replace(b"Do it.", b"Rest.")
    for at, earlier in ((2, second), (3, second), (None, last)):
        asked, later = carry_on(agent, source, at, asks("Rome"), "Fine.", goal="And Rome?")
        assert extends(asked, earlier)
        assert extends(later, asked)
        assert "And Rome?" in str(asked.body["messages"][-1])
        assert later.data.count(b"And Rome?") == 1
    [further] = carry_on(agent, agent.pid, None, "Bye.", goal="Thanks.")
    assert extends(further, later)


def test_a_goal_is_heard_before_a_retry(agent):
    assert agent.run(Say("Do", broken="error"), "Done.").result == "Done."
    [asked] = carry_on(agent, agent.pid, 2, "Fine.", goal="Rest.")
    assert b"Rest." in asked.data


def test_another_model_gets_the_same_conversation_under_the_same_grant(agent, source):
    last, other = agent.model.requests[-1], f"{agent.format}:other"
    [asked] = carry_on(agent, source, 5, "Wet too.", model=other)
    assert asked.data == last.data.replace(b'"scripted"', b'"other"')
    assert [it.target[-5:] for it in agent.steps("model")] == ["ipted", "ipted", "other"]
    across = "anthropic:far" if agent.format == "openai" else "openai:far"
    [asked] = carry_on(agent, source, 5, "Wet too.", model=across)
    assert (asked.body["model"], asked.results) == ("far", last.results)
    [asked] = carry_on(agent, agent.pid, 3, "Still.")  # a fork of it keeps its model
    assert asked.body["model"] == "far"
    (policy := agent.folder / "strict.yaml").write_text(
        "default: permit\nrules: [{id: approved, effect: deny, op: model, target: '*:other'}]"
    )
    with libos.Kernel() as kernel:
        assert "approved" in kernel.resume(kernel.fork(source, 5, model=other, policy=policy)).error
        fork = kernel.fork(source, 5, model=other)
        assert kernel.show(fork).replaced == [{"what": "model", "value": other, "fork": fork}]
        kernel.revoke(source, "g2")
        assert "revoked" in kernel.resume(fork).error
        kernel.verify()
