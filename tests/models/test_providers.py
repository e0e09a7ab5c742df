import asyncio
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from libos import limits
from libos.errors import BadInput, ModelError
from libos.models.anthropic_format import AnthropicDraft
from libos.models.openai_format import OpenAIDraft
from libos.models.providers import PROVIDERS, Providers, check_name
from libos.models.reply import Reply, ToolCall
from libos.models.server import Server
from tests.scripted_model import FORMATS, Fail, Raw, Say, ScriptedModel, outage

pytestmark = pytest.mark.slow  # the SDKs take seconds to import

HELLO = [{"role": "user", "content": "Hello"}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
KEY = "sk-invented-marker-1234"

both = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_: None)  # 25 ms a client
    with ScriptedModel() as model:
        yield model


@pytest.fixture
async def ask(model):
    providers = Providers()

    async def ask(format, *script, messages=HELLO, tools=(), on_text=len, **options):
        model.script += script
        name = f"{format}:org/small:7b"
        return Reply(await providers.complete(name, messages, list(tools), options, on_text))

    yield ask
    await providers.aclose()


def answered(reply, content="3"):
    results = [{"role": "tool", "tool_call_id": c.id, "content": content} for c in reply.tool_calls]
    return [*HELLO, reply.message, *results]


def deltas(*pieces, finish="tool_calls"):
    events = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    return Raw([{"choices": []}, *events, {"choices": [{"finish_reason": finish}]}])


@pytest.mark.parametrize("name", ["gpt", "openai:", "openai", "ollama:x", ":x", "openai: x", ""])
def test_a_name_needs_a_known_provider_and_a_model(name):
    with pytest.raises(BadInput, match="openai:NAME or anthropic:NAME"):
        check_name(name)


def test_no_sdk_is_imported_before_a_call():
    code = (
        "import sys, libos.models.providers, libos.models.reply\n"
        "print({'openai', 'anthropic', 'httpx2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@both
async def test_a_reply_is_plain_data_and_needs_no_key_on_a_local_server(format, ask, model):
    reply = await ask(format, "Hi there", temperature=0, max_tokens=7)
    message = {"role": "assistant", "content": "Hi there"}
    assert reply == Reply({"message": message, "stop": "end", "tokens": {"input": 10, "output": 5}})
    body = model.requests[0].body
    assert body["messages"] == HELLO
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("org/small:7b", 0, 7)


@both
async def test_text_is_passed_on_before_the_reply_ends(format, ask):
    seen, pieces = threading.Event(), []

    def on_text(text):
        pieces.append((text, seen.is_set()))
        seen.set()

    await asyncio.wait_for(ask(format, Say("abcd", hold=seen), on_text=on_text), 20)
    assert pieces == [("ab", False), ("cd", True)]


@both
@pytest.mark.parametrize("tool", [ADD, {"type": "function", "function": ADD}])
async def test_tool_calls_and_their_results_go_round(format, tool, ask, model):
    reply = await ask(format, Say(calls=[("add", {"a": 1}), ("add", "")]), tools=[tool])
    assert (reply.stop, reply.text) == ("tool_calls", "")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("add", '{"a": 1}'), ("add", "{}")]
    await ask(format, "3", messages=answered(reply), tools=[tool])
    assert model.results() == ["3", "3"]
    assert model.requests[-1].tools["add"]["description"] == "Adds."


@both
@pytest.mark.parametrize("then", FORMATS)
async def test_whatever_a_model_wrote_can_be_sent_back_to_either_api(format, then, ask, model):
    calls = [("multi.use", '{"a": '), ("add", "[1]"), ("add", '{"a": NaN}')]
    reply = await ask(format, Say("\n", calls, thinking="Hm."))
    assert reply.tool_calls[0].arguments == '{"a": '
    silence = await ask(format, "")
    messages = [{"role": "system", "content": ""}, *answered(reply, ""), silence.message, *HELLO]
    assert (await ask(then, "Fine.", messages=messages)).text == "Fine."


async def test_thinking_goes_back_unchanged_and_in_place_without_a_second_copy_of_text(ask, model):
    content = [
        {"type": "thinking", "thinking": "First.", "signature": "signed:First."},
        {"type": "text", "text": "One"},
        {"type": "tool_use", "id": "a", "name": "add", "input": {"n": 1}},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Two"},
        {"type": "tool_use", "id": "b", "name": "add", "input": {}},
    ]
    events = [
        {"type": "content_block_start", "index": index, "content_block": block}
        for index, block in enumerate(content)
    ]
    usage = {"input_tokens": 1, "cache_read_input_tokens": 90, "output_tokens": 4}
    events += [
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
        {"type": "message_stop"},
    ]
    reply = await ask("anthropic", Raw(events))
    assert (reply.text, reply.tokens) == ("OneTwo", {"input": 91, "output": 4})
    assert json.dumps(reply.data).count("One") == 1
    await ask("anthropic", "Done.", messages=answered(reply))
    assert model.requests[-1].body["messages"][1]["content"] == content


@both
async def test_streamed_reasoning_is_handed_back_but_not_shown(format, ask, model):
    shown = []
    reply = await ask(format, Say("Sum", [("add", {})], thinking="Secret"), on_text=shown.append)
    await ask(format, "Done.", messages=answered(reply))
    assert "".join(shown) == "Sum"
    assert '"Secret"' in json.dumps(model.requests[-1].body)


async def test_system_text_and_images_are_translated_for_anthropic(ask, model):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [picture]}]
    await ask("anthropic", "A dot.", messages=messages)
    body = model.requests[0].body
    assert body["system"] == "Be brief."
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert body["messages"] == [{"role": "user", "content": [{"type": "image", "source": source}]}]


def piece(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


A, B = '{"n": 1}', '{"n": 2}'


@pytest.mark.parametrize(
    "pieces",
    [
        [piece(A, "f"), piece(B, "f")],
        [piece(A, "f", index=0, id="a"), piece(B, "f", index=0, id="b")],
        [piece(A, "f", index=0, id="a"), piece(B, "f", index=1, id="a")],
        [piece(A[:3], "f", id="a"), piece(A[3:]), piece(B[:3], "f", id="b"), piece(B[3:])],
        [piece(A[:3], "f", index=0), piece(B, "f", index=1), piece(A[3:], "f", index=0)],
        [piece(A[:3], "f", index=0, id="a"), piece(A[3:], index=0, id="x"), piece(B, "f", index=1)],
        [piece({"n": 1}, "f", index=0), piece({"n": 2}, "f", index=1)],
    ],
    ids=["bare", "one index", "one id", "no index", "interleaved", "id per piece", "objects"],
)
async def test_sloppy_tool_call_deltas_make_distinct_whole_calls(pieces, ask):
    reply = await ask("openai", deltas(*pieces, finish="stop"))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", A), ("f", B)]
    assert len({call.id for call in reply.tool_calls} - {""}) == 2
    assert reply.stop == "tool_calls"


async def test_a_signature_on_a_tool_call_is_handed_back(ask, model):
    reply = await ask("openai", deltas(piece(A, "f", id="a", extra_content={"signature": "s"})))
    assert reply.tool_calls == [ToolCall("a", "f", A)]
    await ask("openai", "Done.", messages=answered(reply))
    (call,) = model.requests[-1].body["messages"][1]["tool_calls"]
    assert call["extra_content"] == {"signature": "s"}


async def test_halves_of_characters_are_joined_or_replaced(ask):
    events = [{"choices": [{"delta": {"content": c}}]} for c in ("\ud83d", "\ude00", "\ud83d")]
    finish = {"choices": [{"finish_reason": "stop"}]}
    reply = await ask("openai", Raw([*events, finish]), on_text=str.encode)
    assert reply.text == "\U0001f600\ufffd"


@both
@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_an_unfinished_reply_says_why_it_stopped(format, stop, ask):
    assert (await ask(format, Say("Well", [("add", '{"a')], stop=stop))).stop == stop


@both
async def test_tokens_are_estimated_when_the_server_counts_none(format, ask):
    messages = [{"role": "user", "content": "x" * 4000}]
    reply = await ask(format, Say("y" * 400, tokens=None), messages=messages)
    assert 1000 <= reply.tokens["input"] < 1050
    assert reply.tokens["output"] == 100


def test_the_makers_own_apis_get_their_own_options():
    body = OpenAIDraft(HELLO, []).request("m", {"max_tokens": 5}, official=True)
    assert (body["max_completion_tokens"], body.get("max_tokens")) == (5, None)
    assert "cache_control" in AnthropicDraft(HELLO, [ADD]).request("m", {}, official=True)
    assert "cache_control" not in AnthropicDraft(HELLO, [ADD]).request("m", {}, official=False)


@both
async def test_a_busy_server_is_asked_again(format, ask, model):
    assert (await ask(format, Fail(429), Fail(503), "At last.")).text == "At last."
    assert len(model.requests) == 3


@both
async def test_an_outage_is_one_error_after_bounded_retries(format, ask, model):
    with pytest.raises(ModelError, match=r"answered 503 .*Try again later") as caught:
        await ask(format, *outage(), "Never reached.")
    assert len(model.requests) == limits.MODEL_RETRIES + 1
    assert (caught.value.retryable, caught.value.tokens) == (False, 0)


@both
@pytest.mark.parametrize("how", ["drop", "end", "error"])
async def test_a_broken_stream_is_retryable_partial_and_charged(format, how, ask):
    with pytest.raises(ModelError, match="broke off") as caught:
        await ask(format, Say("x" * 400, broken=how))
    assert (caught.value.retryable, caught.value.partial) == (True, "x" * 400)
    assert caught.value.tokens >= 110


@pytest.mark.parametrize("event", ["not json", "[]", {"choices": [{"delta": {"content": 5}}]}])
async def test_a_malformed_event_is_a_model_error(event, ask):
    with pytest.raises(ModelError, match="broke off"):
        await ask("openai", Raw([event]))


@both
async def test_an_endless_reply_is_given_up(format, ask, monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", 100)
    with pytest.raises(ModelError, match="too long to record"):
        await ask(format, "x" * 1000)


@both
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (Fail(404, "model not found"), r"has no model 'org/small:7b'.*_BASE_URL"),
        (Fail(400, "This model's maximum context length is 8192 tokens"), "too long for the"),
        (Fail(400, "prompt is too long: 300000 tokens"), "too long for the"),
        (Fail(400, "bad\x1b[2J\ntemperature"), r"answered 400 \(bad \[2J temperature\)\.$"),
    ],
)
async def test_a_refused_request_gets_one_clear_message(format, failure, message, ask, model):
    with pytest.raises(ModelError, match=message) as caught:
        await ask(format, failure)
    assert (caught.value.retryable, len(model.requests)) == (False, 1)


@both
async def test_the_key_is_sent_and_appears_in_no_error(format, ask, model):
    variable = f"{format.upper()}_API_KEY"
    os.environ[variable] = model.key = KEY
    with pytest.raises(ModelError, match=r"403 \(\*\*\* is blocked\)"):
        await ask(format, Fail(403, f"{KEY} is blocked"))
    model.key = "another"
    with pytest.raises(ModelError, match=rf"refused the key \(401\)\. Check {variable}") as caught:
        await ask(format)
    assert KEY not in str(caught.value)
    assert caught.value.__cause__ is None


@both
@pytest.mark.parametrize("tail", ["\n", "\u00e9"])
async def test_a_badly_pasted_key_appears_in_no_error(format, tail, ask, model, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_RETRIES", 0)
    os.environ[f"{format.upper()}_API_KEY"] = KEY + tail
    with pytest.raises(ModelError) as caught:
        await ask(format, Fail(401))
    assert KEY not in str(caught.value)


@both
async def test_a_server_that_is_down_is_named_without_its_password(format, ask, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_RETRIES", 0)
    variable = f"{format.upper()}_BASE_URL"
    with socket.socket() as ours:  # bound but not listening, so the port stays ours and refuses
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        os.environ[variable] = f"http://me:hunter22@{address}/v1"
        with pytest.raises(ModelError, match=f"http://{address}/v1 doesn't .*{variable}") as caught:
            await ask(format)
    assert "hunter22" not in str(caught.value)


# Making a Server connects to nothing, so these two can leave the base URL unset or broken.
@both
def test_a_missing_key_names_its_variable(format):
    with pytest.raises(ModelError, match=f"set {format.upper()}_API_KEY"):
        Server(PROVIDERS[format])


@both
@pytest.mark.parametrize("url", ["localhost:11434", "http://me:hunter22/v1"])
def test_a_malformed_base_url_names_its_variable(format, url, monkeypatch):
    monkeypatch.setenv(f"{format.upper()}_BASE_URL", url)
    with pytest.raises(ModelError, match=f"{format.upper()}_BASE_URL") as caught:
        Server(PROVIDERS[format])
    assert "hunter22" not in str(caught.value)


@both
async def test_an_option_cannot_replace_what_the_gate_judged(format, ask, model):
    with pytest.raises(ModelError, match="can't set model"):
        await ask(format, model="a-dearer-one")
    assert model.requests == []


@both
@pytest.mark.parametrize("message", ["Hello", {"content": "x"}, {"role": "user", "content": b"x"}])
async def test_a_malformed_message_is_not_sent(format, message, ask, model):
    with pytest.raises(ModelError, match=r"chat format|can't be sent"):
        await ask(format, messages=[message])
    assert model.requests == []


@both
async def test_a_cancelled_call_leaves_the_client_usable(format, ask):
    started, release = asyncio.Event(), threading.Event()
    call = asyncio.create_task(
        ask(format, Say("ab", hold=release), on_text=lambda _: started.set())
    )
    await started.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    release.set()
    assert (await ask(format, "Again.")).text == "Again."


@both
async def test_the_scripted_server_refuses_an_unanswered_tool_call(format, ask, model):
    reply = await ask(format, Say(calls=[("add", {})]))
    with pytest.raises(ModelError, match="400"):
        await ask(format, "Never reached.", messages=[*HELLO, reply.message, *HELLO])
    assert model.refused.pop()
