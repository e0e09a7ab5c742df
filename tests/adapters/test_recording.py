"""The SDKs' own requests through the gate, against a scripted server."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

import libos
from libos.adapters.recording import async_http_client, http_client, recording
from tests import stores
from tests.scripted_model import Fail, Raw, Say, ScriptedModel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
KEY = "sk-marker-4f9a01c2"
APIS = ["chat", "responses", "messages"]
every_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def server(no_certificates):
    with ScriptedModel(key=KEY) as scripted:
        yield scripted


@pytest.fixture
def kernel():
    with libos.Kernel() as opened:
        yield opened


def client_for(api, prefix="", **options):
    import anthropic
    import openai

    sdk, name = (anthropic, "Anthropic") if api == "messages" else (openai, "OpenAI")
    return getattr(sdk, prefix + name)(**options)


def create(client, api, said="Hi", **options):
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
    options = {"model": "m", **options}
    if api == "responses":
        return client.responses.create(input=messages, **options)
    if api == "chat":
        return client.chat.completions.create(messages=messages, **options)
    return client.messages.create(messages=messages, **{"max_tokens": 1000, **options})


def text_of(part):
    """Of a reply or an event, in any of the formats."""
    if hasattr(part, "choices"):
        choice = part.choices[0]
        return (getattr(choice, "message", None) or choice.delta).content or ""
    kind = getattr(part, "type", None)
    if kind == "response.output_text.delta":
        return part.delta
    if kind == "content_block_delta":
        return getattr(part.delta, "text", "")
    return part.content[0].text if kind == "message" else getattr(part, "output_text", "")


def ask(api, said="Hi", client=None, **options):
    reply = create(client or client_for(api), api, said, **options)
    return "".join(map(text_of, reply)) if options.get("stream") else text_of(reply)


async def ask_async(api, said="Hi", **options):
    async with client_for(api, "Async") as client:
        reply = await create(client, api, said, **options)
        if options.get("stream"):
            return "".join([text_of(event) async for event in reply])
        return text_of(reply)


def replayed(kernel, pid, function):
    results = []

    async def program(proc, goal):
        with recording(proc):
            results.append(function())

    kernel.replay(pid, program)
    return results[0]


def outcomes(kernel, proc):
    return [step.outcome for step in kernel.log(proc.pid)]


@every_api
@streamed_or_not
def test_a_reply_is_logged_charged_and_replayed_with_no_server_or_key(kernel, api, stream):
    gone = ScriptedModel(["Hello there."], key=KEY)
    with gone, kernel.attach("a") as proc, recording(proc):
        assert ask(api, stream=stream) == "Hello there."
    (step,) = kernel.log(proc.pid)
    assert (step.op, step.target) == ("model", "anthropic:m" if api == "messages" else "openai:m")
    assert step.args["new"] == [{"role": "user", "content": "Hi"}]
    assert step.result["message"]["content"] == "Hello there."
    assert kernel.show(proc.pid).spent["tokens"] == 15
    with mock.patch.dict(os.environ, {k: v for k, v in gone.env.items() if k.endswith("URL")}):
        assert replayed(kernel, proc.pid, lambda: ask(api, stream=stream)) == "Hello there."
    assert "OPENAI_API_KEY" not in os.environ


@every_api
async def test_async_calls_at_once_each_get_their_own_reply(server, kernel, api):
    def echo(request):
        return (request.body.get("messages") or request.body["input"])[0]["content"]

    async def program(proc, goal):
        with recording(proc):
            asked = (ask_async(api, f"number {n}", stream=bool(n % 2)) for n in range(4))
            assert await asyncio.gather(*asked) == [f"number {n}" for n in range(4)]

    server.script += [echo] * 4
    async with kernel.attach("a", budget={"tokens": 500}) as proc:
        await program(proc, "")
    assert (await kernel.replay_async(proc.pid, program)).steps == len(server.requests) == 4


@every_api
async def test_the_second_event_is_sent_only_once_the_first_was_seen(server, kernel, api):
    holds = [threading.Event(), threading.Event()]
    server.script += [Say("abcd", hold=hold) for hold in holds]

    def see(event, hold):
        if text_of(event) == "ab":
            assert outcomes(kernel, proc)[-1] == "running"
            hold.set()
        return text_of(event)

    with kernel.attach("a") as proc, recording(proc):
        events = create(client_for(api), api, stream=True)
        assert "".join(see(event, holds[0]) for event in events) == "abcd"
        async with client_for(api, "Async") as client:
            events = await create(client, api, stream=True)
            assert "".join([see(event, holds[1]) async for event in events]) == "abcd"
    assert all(hold.is_set() for hold in holds)


@every_api
def test_a_tool_call_is_complete_only_once_it_is_on_record(server, kernel, api):
    server.script.append(Say(calls=[("pay", {"to": "a"})]))
    ends = ("content_block_stop", "response.function_call_arguments.done")
    with kernel.attach("a") as proc, recording(proc):
        seen = [
            outcomes(kernel, proc)
            for event in create(client_for(api), api, stream=True)
            if (event.choices[0].finish_reason if api == "chat" else event.type in ends)
        ]
    assert seen == [["ok"]]
    assert kernel.log(proc.pid)[0].result["stop"] == "tool_calls"


@every_api
async def test_an_abandoned_stream_is_charged_at_once_and_replays(server, kernel, api):
    hold = threading.Event()
    server.script += [Say("x" * 800, hold=hold)] * 2

    async def program(proc, goal):
        with recording(proc):
            with create(client_for(api), api, stream=True) as events:
                assert next(filter(None, map(text_of, events))) == "x" * 400
            async with client_for(api, "Async") as client:
                async with await create(client, api, stream=True) as events:
                    async for event in events:
                        if text_of(event):
                            break

    async with kernel.attach("a") as proc:
        await program(proc, "")
        assert outcomes(kernel, proc) == ["error", "error"]
        assert kernel.show(proc.pid).spent["tokens"] > 200
    hold.set()
    await kernel.replay_async(proc.pid, program)


@streamed_or_not
async def test_a_cancelled_call_is_charged_and_frees_its_budget(server, kernel, stream, caplog):
    hold = threading.Event()
    server.script += [Say("abcd", hold=hold), "Next."]
    async with kernel.attach("a", budget={"tokens": 500}) as proc:
        with recording(proc):
            task = asyncio.create_task(ask_async("chat", stream=stream))
            while not server.requests:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            assert await ask_async("chat") == "Next."
    hold.set()
    assert kernel.show(proc.pid).spent["tokens"] > 15
    assert not caplog.records


def test_a_stream_that_is_left_unread_holds_up_no_other_call(server, kernel):
    server.script += ["one", "two"]
    with kernel.attach("a", budget={"tokens": 500}) as proc, recording(proc):
        unread = create(client_for("chat"), "chat", stream=True)
        assert ask("chat") == "two"
        assert "".join(map(text_of, unread)) == "one"
    assert kernel.show(proc.pid).spent["tokens"] == 30


@every_api
@pytest.mark.parametrize("how", ["drop", "end", "error"])
def test_a_broken_stream_is_charged_and_breaks_as_it_would_have(server, kernel, api, how):
    def read():
        pieces = []
        try:
            for event in create(client_for(api), api, stream=True):
                pieces.append(text_of(event))
        except Exception as error:
            return "".join(pieces), type(error)
        return "".join(pieces), None

    server.script += [Say("x" * 400, broken=how)] * 2
    unrecorded = read()
    with kernel.attach("a") as proc, recording(proc):
        assert read() == unrecorded
    assert outcomes(kernel, proc) == ["error"]
    assert kernel.show(proc.pid).spent["tokens"] > 100
    assert replayed(kernel, proc.pid, read) == unrecorded


@every_api
@streamed_or_not
def test_the_sdks_retries_work_and_replay(server, kernel, api, stream):
    server.script += [Fail(429), Fail(503), "At last."]
    with kernel.attach("a") as proc, recording(proc):
        assert ask(api, stream=stream) == "At last."
    assert outcomes(kernel, proc) == ["error", "error", "ok"]
    assert kernel.show(proc.pid).spent["tokens"] == 15
    assert replayed(kernel, proc.pid, lambda: ask(api, stream=stream)) == "At last."
    assert len(server.requests) == 3


def test_a_lost_connection_is_the_sdks_own_error(server, kernel):
    import openai

    server.script.append(Say(broken="drop"))
    with kernel.attach("a") as proc, recording(proc), pytest.raises(openai.APIConnectionError):
        ask("chat", client=client_for("chat", max_retries=0))
    assert outcomes(kernel, proc) == ["error"]
    assert kernel.show(proc.pid).spent["tokens"] > 0


def test_a_fault_in_the_http_client_is_left_to_the_sdk_to_retry(kernel):
    import httpx2

    def serve(request):
        if faults:
            raise faults.pop()
        return httpx2.Response(
            200, json={"type": "message", "content": [{"type": "text", "text": "a"}]}
        )

    faults, http = (
        [RuntimeError("Event loop is closed")],
        httpx2.Client(transport=httpx2.MockTransport(serve)),
    )
    client = client_for("messages", api_key=KEY, http_client=http)
    with kernel.attach("a") as proc, recording(proc):
        assert ask("messages", client=client) == "a"
    assert outcomes(kernel, proc) == ["error", "ok"]
    assert replayed(kernel, proc.pid, lambda: ask("messages", client=client)) == "a"


@every_api
@streamed_or_not
def test_a_refusal_is_the_error_of_libos_and_is_not_retried(server, kernel, api, stream):
    with kernel.attach("a", grants=[]) as proc, recording(proc):
        with pytest.raises(libos.Denied, match="grant"):
            ask(api, stream=stream)
        with pytest.raises(libos.Denied, match="grant"):
            asyncio.run(ask_async(api, stream=stream))
    assert outcomes(kernel, proc) == ["denied", "denied"]
    assert not server.requests


@every_api
@streamed_or_not
def test_a_budget_caps_the_reply_and_then_refuses(server, kernel, api, stream):
    server.script.append(Say("Hello.", tokens=(20, 75)))
    with kernel.attach("a", budget={"tokens": 100}) as proc, recording(proc):
        ask(api, stream=stream)
        with pytest.raises(libos.BudgetExceeded, match="tokens"):
            ask(api, stream=stream)
    (request,) = server.requests
    assert 50 < request.body["max_output_tokens" if api == "responses" else "max_tokens"] < 100


def test_money_is_counted_and_a_model_with_no_price_is_refused(server, kernel):
    server.script.append(Say("Hello.", tokens=(1000, 100)))
    prices = {"openai:m": {"input": 10, "output": 100}}
    with kernel.attach("a", budget={"usd": 0.05}, prices=prices) as proc, recording(proc):
        ask("chat", stream=True, n=2)
        with pytest.raises(libos.BudgetExceeded, match="no price"):
            ask("chat", model="unheard-of")
    assert kernel.show(proc.pid).spent["usd"] == 0.02
    assert 200 < server.requests[0].body["max_tokens"] < 250


def test_a_cap_that_only_the_budget_asked_for_is_lowered_for_a_small_model(server, kernel):
    server.script += [Fail(400, "max_tokens is too large"), "Hello."]
    with kernel.attach("a", budget={"tokens": 100_000}) as proc, recording(proc):
        assert ask("chat", stream=True) == "Hello."
    assert [request.body["max_tokens"] for request in server.requests] == [8192, 4096]


def test_a_time_budget_cuts_a_stream_short(server, kernel):
    hold = threading.Event()
    server.script.append(Say("abcd", hold=hold))
    client = client_for("chat")
    with kernel.attach("a", budget={"time": 1}) as proc, recording(proc):
        with pytest.raises(libos.BudgetExceeded, match="time"):
            ask("chat", client=client, stream=True)
    hold.set()


def test_usage_reaches_only_a_caller_that_asked_for_it(server, kernel):
    server.script += ["a", "b"]
    with kernel.attach("a") as proc, recording(proc):
        for options, count in (({}, 0), ({"stream_options": {"include_usage": True}}, 1)):
            events = create(client_for("chat"), "chat", stream=True, **options)
            assert len([event for event in events if event.usage]) == count


def test_grants_that_were_given_or_revoked_are_never_widened(server, kernel):
    server.script += ["a", "b"]
    with kernel.attach("a", grants=[{"op": "model", "target": "openai:m"}]) as proc:
        with recording(proc), pytest.raises(libos.Denied):
            ask("chat", model="other")
    with kernel.attach("b") as proc:
        with recording(proc):
            assert ask("chat") == "a"
            with pytest.raises(libos.Denied):
                ask("chat", model="*")
        (grant,) = kernel.show(proc.pid).grants
        assert grant.spec == {"op": "model", "target": "openai:m"}
        kernel.revoke(proc.pid, grant.id)
        with recording(proc), pytest.raises(libos.Denied):
            ask("chat")


@every_api
def test_no_key_or_cookie_is_stored_or_seen_though_the_server_echoes_them(server, home, api):
    cookie = "crumb-77d1e0b3"
    headers = {"Set-Cookie": f"id={cookie}; Path=/", "X-Request-Id": KEY, "X-Echo": KEY}
    echo = Say(f"{KEY} {cookie} {'.' * 40}", headers=headers)
    server.script += [echo, echo, Fail(400, f"bad {KEY}"), Fail(401, f"bad {KEY[:-2]}")]
    with libos.Kernel() as kernel:
        with kernel.attach("a") as proc, recording(proc):
            assert ask(api, KEY).startswith("*** *** .")
            assert ask(api, stream=True).startswith("*** *** .")
            for _ in range(2):
                with pytest.raises(Exception, match="40") as raised:
                    ask(api)
                assert "marker" not in str(raised.value)
        journal = kernel._journal()
        records = journal.read(lambda _: [journal.log.read(at) for at, _ in journal.log.scan()])
    bodies = [zlib.decompress(it[1]["body"]) for leaf, it in records if leaf["kind"] == "outcome"]
    stored = b"".join([*bodies, stores.stored(home)])
    assert len(bodies) == 4
    assert b"marker" not in stored
    assert cookie.encode() not in stored


@every_api
def test_twice_the_turns_take_twice_the_storage(server, kernel, api):
    def stored_after(turns):
        messages = []
        with kernel.attach("a") as proc, recording(proc):
            for _ in range(turns):
                server.script.append(os.urandom(200).hex())
                messages.append({"role": "user", "content": os.urandom(200).hex()})
                reply = ask(api, messages, client, **({name: "x" * 2000} if name else {}))
                messages.append({"role": "assistant", "content": reply})
        return kernel._journal().store.query("SELECT sum(length(payload)) FROM records")[0][0]

    client, name = client_for(api), {"responses": "instructions", "messages": "system"}.get(api)
    first = stored_after(10)
    assert stored_after(20) - first < 2.1 * first < 2.1 * 10 * 2500


def test_other_endpoints_are_recorded_and_those_that_cant_be_counted_are_refused(kernel):
    import httpx2

    def serve(request):
        sent.append(request.url.path)
        usage = {"prompt_tokens": 1000, "total_tokens": 1000}
        return httpx2.Response(
            200, json={"id": "f", "data": [{"embedding": [0.5]}], "usage": usage}
        )

    def work():
        http = httpx2.Client(transport=httpx2.MockTransport(serve))
        client = client_for("chat", api_key=KEY, http_client=http)
        vector = client.embeddings.create(model="text-embedding-3-small", input="a").data[0]
        file = client.files.create(file=b"data", purpose="batch")
        with pytest.raises(libos.BudgetExceeded, match="can't count what `POST /batches`"):
            client.batches.create(completion_window="24h", endpoint="/", input_file_id="f")
        return vector.embedding, file.id, client.files.retrieve("f").id

    sent = []
    with kernel.attach("a", budget={"usd": 1}) as proc, recording(proc):
        assert work() == ([0.5], "f", "f")
    assert [(step.target, step.effect) for step in kernel.log(proc.pid)] == [
        ("openai:text-embedding-3-small", "read"),
        ("openai:/files", "external"),
        ("openai:/batches", "external"),
        ("openai:/files", "read"),
    ]
    assert kernel.show(proc.pid).spent["usd"] == 0.00002
    assert replayed(kernel, proc.pid, work) == ([0.5], "f", "f")
    assert len(sent) == 3


def test_a_client_that_would_send_past_the_gate_is_refused(kernel):
    import httpx2

    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: pytest.fail("it was sent")))
    identity = {"type": "x509", "identity_provider_id": "a", "service_account_id": "b"}
    client = client_for("chat", workload_identity=identity, http_client=http)
    with kernel.attach("a") as proc, recording(proc), pytest.raises(libos.BadInput, match="X.509"):
        ask("chat", client=client)


def test_events_that_libos_doesnt_know_pass_through(server, kernel):
    stop = {"type": "message_stop"}
    block = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    delta = {"type": "input_json_delta", "partial_json": "{}"}
    events = [
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_delta", "index": 7, "delta": {"type": "new"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ]
    server.script.append(Raw([*events, stop]))
    with kernel.attach("a") as proc, recording(proc):
        assert len([*create(client_for("messages"), "messages", stream=True)]) == 5
    assert outcomes(kernel, proc) == ["ok"]


async def test_only_the_block_its_context_and_a_given_client_are_recorded(server, kernel):
    server.script += ["a"] * 6
    client = client_for("chat")
    async with kernel.attach("a") as proc:
        with recording(proc), ThreadPoolExecutor(1) as pool:
            pool.submit(ask, "chat", "1", client).result()
            await proc.model("2", model="openai:m")
        ask("chat", "outside", client, stream=True)
        assert "stream_options" not in server.requests[-1].body
        ask("messages", "3", client_for("messages", http_client=http_client(proc)))
        async with client_for("chat", "Async", http_client=async_http_client(proc)) as given:
            await create(given, "chat", "4")
    assert [step.args["new"][0]["content"] for step in kernel.log(proc.pid)] == [*"1234"]


def test_a_tools_own_model_call_is_nested_in_its_step(server, kernel):
    def summarize() -> str:
        return ask("chat", stream=True)

    server.script.append("Short.")
    with kernel.attach("a", [summarize], session=True) as proc, recording(proc):
        assert proc.call_sync("summarize") == "Short."
    assert [(it.op, it.parent) for it in kernel.log(proc.pid)] == [("tool", None), ("model", 1)]


@pytest.mark.parametrize(
    "failure", [Fail(503), Say("ab", broken="drop"), Say("ab", broken="error")]
)
def test_a_resume_asks_again_for_what_failed_and_repeats_nothing_else(server, kernel, failure):
    def pay() -> None:
        paid.append(1)

    def work():
        with kernel.attach("a", [pay], resume=True) as proc, recording(proc):
            ask("chat", "1")
            proc.call_sync("pay")
            return ask("chat", "2", client_for("chat", max_retries=0), stream=True), proc.pid

    paid = []
    server.script += ["Pay.", failure, "Paid."]
    with pytest.raises(Exception, match="503|Overloaded|onnection"):
        work()
    assert work()[0] == "Paid."
    assert (paid, len(server.requests)) == ([1], 3)


def turn(kernel, said="Pay", after=lambda: None):
    """Pays once for each call of the model's, by its id."""

    def pay(amount: int) -> None:
        with open(kernel.home.parent / "paid", "a") as file:
            file.write("x")

    with kernel.attach("chat", [pay], session=True, on_defer="raise") as proc, recording(proc):
        events = create(client_for("chat"), "chat", said, stream=True)
        calls = [call for event in events for call in event.choices[0].delta.tool_calls or ()]
        if calls:
            arguments = json.loads("".join(call.function.arguments for call in calls))
            with suppress(libos.Deferred):
                proc.keyed(calls[0].id).call_sync("pay", **arguments)
        after()


def paying():
    return Say(calls=[("pay", {"amount": 5})], ids=os.urandom(4).hex())


def payments(kernel):
    file = kernel.home.parent / "paid"
    return len(file.read_text()) if file.exists() else 0


@pytest.mark.parametrize("older", [False, pytest.param(True, marks=pytest.mark.sqlite)])
def test_a_turn_that_is_repeated_after_a_kill_pays_once_and_a_new_one_again(server, kernel, older):
    """The second environment has the older SDK, on httpx. Both import it inside the block."""
    from tests.adapters.drivers import crewai

    python = crewai.python() if older else sys.executable
    server.script += [paying(), paying()]
    program = """if True:
        import json, os, libos
        from libos.adapters.recording import recording
        kernel = libos.Kernel()
        def pay(amount: int) -> None:
            (kernel.home.parent / "paid").write_text("x")
        with kernel.attach("chat", [pay], session=True) as proc, recording(proc):
            import openai
            create = openai.OpenAI().chat.completions.create
            messages = [{"role": "user", "content": "Pay"}]
            events = [*create(model="m", messages=messages, stream=True)]
            proc.keyed(events[1].choices[0].delta.tool_calls[0].id).call_sync("pay", amount=5)
            try:
                create(model="*", messages=[])
            except libos.Denied:
                os.kill(os.getpid(), 9)
    """
    assert subprocess.run([python, "-c", program], cwd=ROOT).returncode == -9
    turn(kernel)
    assert (payments(kernel), len(server.requests)) == (1, 1)
    assert kernel.show(kernel.ps()[0].pid).spent["tokens"] == 15
    turn(kernel)
    assert (payments(kernel), len(server.requests)) == (2, 2)


def test_an_unfinished_turn_keeps_its_reply_while_others_come_and_go(server, kernel):
    server.script += [paying(), "Hello.", "Hello again.", paying()]
    with pytest.raises(ZeroDivisionError):
        turn(kernel, after=lambda: 1 / 0)
    turn(kernel, "Hi")
    turn(kernel, "Hi")
    turn(kernel)
    assert (payments(kernel), len(server.requests)) == (1, 3)
    turn(kernel)
    assert payments(kernel) == 2


def test_a_turn_that_ends_while_a_call_waits_for_a_person_keeps_its_reply(server):
    server.script += [paying(), paying()]
    policy = "{default: permit, rules: [{id: ask, effect: defer, op: tool}]}"
    with libos.Kernel(libos.Policy.parse(policy)) as kernel:
        turn(kernel)
        (request,) = kernel.approvals()
        kernel.approve(request.id)
        turn(kernel)
    assert (payments(kernel), len(server.requests)) == (1, 1)


def test_a_conversation_that_went_on_finishes_the_turn_that_it_came_from(server, kernel):
    server.script += [paying(), "Done.", paying()]
    with pytest.raises(ZeroDivisionError):
        turn(kernel, after=lambda: 1 / 0)
    turn(kernel, [{"role": "user", "content": "Pay"}, {"role": "user", "content": "Thanks"}])
    turn(kernel)
    assert payments(kernel) == 2


def test_equal_requests_in_a_session_are_each_asked(server, kernel):
    server.script += [*"abcde"]
    with kernel.attach("chat", session=True) as proc, recording(proc):
        assert [ask("chat"), ask("chat")] == ["a", "b"]
    for expected in "cd":
        with kernel.attach("chat", session=True) as proc:
            assert ask("chat", client=client_for("chat", http_client=http_client(proc))) == expected
    assert replayed(kernel, proc.pid, lambda: [ask("chat") for _ in range(4)]) == [*"abcd"]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_call_in_the_middle_of_a_stream_is_resumed_and_replayed(server, kernel, crashes):
    def note(text: str):
        noted.append(text)

    def program(proc, crashes=False):
        with recording(proc):
            for event in create(client_for("chat"), "chat", stream=True):
                if text_of(event) == "ab":
                    proc.call_sync("note", text="ab")
                    if crashes:
                        os._exit(0)
                    hold.set()
            proc.call_sync("note", text="end")

    async def again(proc, goal):
        program(proc)

    noted, hold = [], threading.Event()
    server.script += [Say("abcd", hold=hold)] * 2
    client_for("chat")
    if crashes:
        if not (child := os.fork()):
            try:
                program(libos.Kernel().attach("a", tools=[note]), crashes=True)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    with kernel.attach("a", tools=[note], resume=True) as proc:
        program(proc)
    assert kernel.replay(proc.pid, again, tools=[note]).steps == 3
    assert noted == ["ab", "end"][crashes:]


def test_leaving_a_block_ends_a_stream_that_is_unread(server, kernel):
    server.script += [Say("abcd", hold=(hold := threading.Event()))]
    with kernel.attach("a") as proc, recording(proc):
        unread = create(client_for("chat"), "chat", stream=True)
    assert outcomes(kernel, proc) == ["error"]
    hold.set()
    unread.close()
