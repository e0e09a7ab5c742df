"""A scripted stand-in for a model server, on loopback. No model runs here.

It speaks OpenAI's chat completions and Responses and Anthropic's messages, streamed or not, refuses
the malformed conversations that their APIs refuse, and otherwise plays the next step of its script:

    with ScriptedModel([Say(calls=[("read_file", {"path": "a"})]), "Done."]) as model:
        ...  # the SDKs' variables point here until the block ends, for subprocesses too
        assert model.results() == ["the text of a"]

A step is a string, a `Say`, a `Fail`, a `Raw`, or a function from the `Request` to one of these.
"""

import itertools
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from libos import limits

FORMATS = ["openai", "anthropic"]
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as a dict or as raw text)
    thinking: str = ""
    stop: str = ""  # "length" or "refusal"; left out, it follows from `calls`
    tokens: tuple | None = (10, 5)  # input and output; None for a server that doesn't count
    broken: str = ""  # before the finish marker: "drop" the socket, "end" the body, send an "error"
    hold: threading.Event | None = None  # waited for after the first piece of text
    headers: dict = field(default_factory=dict)
    ids: str = ""  # goes into the ids of its calls, which otherwise follow from the request


@dataclass
class Fail:
    status: int
    message: str = "scripted failure"
    retry_after: float = 0.001


@dataclass
class Raw:
    events: list  # sent as they are


def outage(status=503):
    """Enough failures to outlast the SDKs' own retries: `[..., *outage(), ...]`."""
    return [Fail(status)] * (limits.MODEL_RETRIES + 1)


@dataclass
class Request:
    format: str  # "openai", "responses" or "anthropic"
    headers: dict
    body: dict
    data: bytes = b""  # as it came

    @property
    def tools(self):
        """The tools offered, by name."""
        tools = [tool.get("function", tool) for tool in self.body.get("tools", [])]
        return {tool.get("name") or tool["type"]: tool for tool in tools}

    @property
    def results(self):
        """The text of every tool result in the conversation, oldest first."""
        if self.format == "responses":
            outputs = [it for it in items(self.body) if it.get("type") == "function_call_output"]
            return ["".join(part["text"] for part in blocks(it["output"])) for it in outputs]
        messages = self.body["messages"]
        if self.format == "openai":
            return [message["content"] for message in messages if message["role"] == "tool"]
        return [
            "".join(part["text"] for part in blocks(block.get("content", [])))
            for message in messages
            for block in blocks(message["content"])
            if block["type"] == "tool_result"
        ]


class Listening(ThreadingHTTPServer):
    request_queue_size = 256  # past the default of 5, a burst of connections stalls for a second


class ScriptedModel:
    def __init__(self, script=(), key=None):
        self.script = list(script)  # steps may be added while it runs
        self.key = key  # None takes any key
        self.requests = []
        self.refused = []  # why each malformed request got a 400
        self.lock = threading.Lock()
        self.server = Listening(("127.0.0.1", 0), Handler)
        self.server.model = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.env = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url}
        if key:
            self.env |= {"OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}

    def __enter__(self):
        self.patch = mock.patch.dict(os.environ, self.env)
        self.patch.start()
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, kind, *_):
        self.server.shutdown()
        self.server.server_close()
        self.patch.stop()
        if self.refused and kind is None:
            raise AssertionError(f"the real API would have refused: {self.refused}")

    def results(self):
        """The tool results in the latest request."""
        return self.requests[-1].results

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            sent = request.headers.get("x-api-key") or request.headers.get("authorization", "")
            if self.key and sent.removeprefix("Bearer ") != self.key:
                return Fail(401, f"Incorrect API key provided: {sent}")
            check = WIRES[request.format][0]
            if problem := next(check(request.body), None):
                self.refused.append(problem)
                return Fail(400, problem)
            step = self.script.pop(0) if self.script else Fail(400, "the script has run out")
        step = step(request) if callable(step) else step
        return Say(step) if isinstance(step, str) else step


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # the client gave up, as some tests make it
            self.close_connection = True

    def do_POST(self):
        length = int(self.headers.get("Content-Length", 1))
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionError
        body = json.loads(data)
        if not (format := PATHS.get(self.path.partition("?")[0])):
            return self.fail(Fail(404, "no such path"))
        headers = {name.lower(): value for name, value in self.headers.items()}
        step = self.server.model.answer(Request(format, headers, body, data))
        if isinstance(step, Fail):
            return self.fail(step)
        _, play, gather = WIRES[format]
        events = step.events if isinstance(step, Raw) else play(step, body)
        self.send_response(200)
        kind = "text/event-stream" if body.get("stream") else "application/json"
        for header in {"Content-Type": kind, **getattr(step, "headers", {})}.items():
            self.send_header(*header)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if not body.get("stream"):
            self.chunk('{"id":' if step.broken else json.dumps(gather([*events])))
        for event in events if body.get("stream") else ():
            named = format != "openai" and isinstance(event, dict)
            name = f"event: {event['type']}\n" if named else ""
            self.chunk(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
        self.close_connection = isinstance(step, Say) and step.broken == "drop"
        return None if self.close_connection else self.chunk("")

    def chunk(self, text):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text.encode()), text.encode()))

    def fail(self, step):
        data = json.dumps(error(step.message)).encode()
        self.send_response(step.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", str(step.retry_after))
        self.end_headers()
        self.wfile.write(data)


def error(message):
    return {"type": "error", "error": {"type": "api_error", "message": message}}


def halves(value, hold=None):
    text = value if isinstance(value, str) else json.dumps(value)
    middle = (len(text) + 1) // 2
    if text:
        yield text[:middle]
    if hold:
        hold.wait(30)
    if text[middle:]:
        yield text[middle:]


def openai_events(say, body):
    head = {"id": f"chatcmpl-{len(body['messages'])}{say.ids}", "model": body["model"]}
    head |= {"object": "chat.completion.chunk", "created": 1}

    def chunk(finish=None, **delta):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", content="")
    yield from (chunk(reasoning_content=piece) for piece in halves(say.thinking))
    yield from (chunk(content=piece) for piece in halves(say.text, say.hold))
    for index, (name, arguments) in enumerate(say.calls):
        id = f"call-{len(body['messages'])}-{index}{say.ids}"
        function = {"name": name, "arguments": ""}
        yield chunk(
            tool_calls=[{"index": index, "id": id, "type": "function", "function": function}]
        )
        for piece in halves(arguments):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    if say.broken:
        yield from [error("Overloaded")] if say.broken == "error" else []
        return
    stops = {"length": "length", "refusal": "content_filter"}
    yield chunk(stops.get(say.stop, "tool_calls" if say.calls else "stop"))
    asked = not body.get("stream") or (body.get("stream_options") or {}).get("include_usage")
    if say.tokens and asked:
        read, wrote = say.tokens
        usage = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
        yield {**head, "choices": [], "usage": usage}
    yield "[DONE]"


def openai_whole(events):
    choices = [choice for event in events[:-1] for choice in event["choices"]]
    message = {"role": "assistant", "content": None}
    for delta in (choice["delta"] for choice in choices):
        for key in ("content", "reasoning_content"):
            if delta.get(key):
                message[key] = (message.get(key) or "") + delta[key]
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                del call["index"]
                message.setdefault("tool_calls", []).append(call)
            else:
                message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
    choice = {"index": 0, "message": message, "finish_reason": choices[-1]["finish_reason"]}
    return {**events[-2], "object": "chat.completion", "choices": [choice]}


def responses_events(say, body):
    numbers, turn, output = itertools.count(), len(items(body)), []
    response = {"id": f"resp-{turn}{say.ids}", "object": "response", "created_at": 1}
    response |= {"model": body["model"], "status": "in_progress", "output": [], "tools": []}
    response |= {"tool_choice": "auto", "parallel_tool_calls": True}

    def event(kind, **fields):
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

    def item(start, end, inner):
        at = {"output_index": len(output)}
        yield event("output_item.added", item={**start, "status": "in_progress"}, **at)
        for kind, fields in inner:
            yield event(kind, item_id=start["id"], **at, **fields)
        output.append({**start, **end, "status": "completed"})
        yield event("output_item.done", item=output[-1], **at)

    def text(part):
        at = {"content_index": 0}
        yield "content_part.added", {"part": {**part, "text": ""}, **at}
        for piece in halves(say.text, say.hold):
            yield "output_text.delta", {"delta": piece, "logprobs": [], **at}
        yield "output_text.done", {"text": say.text, "logprobs": [], **at}
        yield "content_part.done", {"part": part, **at}

    yield event("created", response=response)
    if say.text:
        part = {"type": "output_text", "text": say.text, "annotations": []}
        start = {"type": "message", "id": f"msg-{turn}{say.ids}", "role": "assistant"}
        yield from item({**start, "content": []}, {"content": [part]}, text(part))
    for index, (name, arguments) in enumerate(say.calls):
        id, end = f"{turn}-{index}{say.ids}", {"arguments": "".join(halves(arguments))}
        start = {"type": "function_call", "id": f"fc-{id}", "call_id": f"call-{id}", "name": name}
        inner = [("function_call_arguments.delta", {"delta": it}) for it in halves(arguments)]
        inner.append(("function_call_arguments.done", {"name": name, **end}))
        yield from item({**start, "arguments": ""}, end, inner)
    if say.broken:
        yield from [error("Overloaded")] if say.broken == "error" else []
        return
    ending = {"status": "incomplete" if say.stop else "completed", "output": output}
    if say.stop:
        reasons = {"length": "max_output_tokens", "refusal": "content_filter"}
        ending["incomplete_details"] = {"reason": reasons[say.stop]}
    if say.tokens:
        read, wrote = say.tokens
        ending["usage"] = {
            "input_tokens": read,
            "output_tokens": wrote,
            "total_tokens": read + wrote,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
    yield event(ending["status"], response=response | ending)


def responses_whole(events):
    return events[-1]["response"]


def anthropic_events(say, body):
    def block(index, start, deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    parts = []
    if say.thinking:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in halves(say.thinking)]
        deltas.append({"type": "signature_delta", "signature": f"signed:{say.thinking}"})
        parts.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if say.text:
        deltas = ({"type": "text_delta", "text": piece} for piece in halves(say.text, say.hold))
        parts.append(({"type": "text", "text": ""}, deltas))
    for index, (name, arguments) in enumerate(say.calls):
        id = f"toolu-{len(body['messages'])}-{index}{say.ids}"
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(arguments)]
        parts.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))

    usage = {"input_tokens": say.tokens[0], "output_tokens": 1} if say.tokens else {}
    message = {"id": f"msg-{len(body['messages'])}{say.ids}", "type": "message", "usage": usage}
    message |= {"role": "assistant", "model": body["model"], "content": []}
    yield {"type": "message_start", "message": message}
    yield {"type": "ping"}
    for index, (start, deltas) in enumerate(parts):
        yield from block(index, start, deltas)
    if say.broken:
        yield from [error("Overloaded")] if say.broken == "error" else []
        return
    stops = {"length": "max_tokens", "refusal": "refusal"}
    reason = stops.get(say.stop, "tool_use" if say.calls else "end_turn")
    usage = {"output_tokens": say.tokens[1]} if say.tokens else {}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def anthropic_whole(events):
    message = events[0]["message"]
    for event in events:
        if "content_block" in event:
            message["content"].append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = message["content"][-1]
            (key,) = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        elif event["type"] == "message_delta":
            message |= {**event["delta"], "usage": message["usage"] | event["usage"]}
    for block in message["content"]:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return message


def check_request(body, tools, schema_key, messages="messages"):
    if not body.get("model") or not body.get(messages):
        yield f"model and {messages} are required"
    if body.get("tools") == [] and messages == "messages":
        yield "tools may not be empty"
    if len({tool["name"] for tool in tools}) != len(tools):
        yield "tool names must be unique"
    for tool in tools:
        if not NAME.fullmatch(tool["name"]):
            yield f"tool name {tool['name']!r} does not match the pattern"
        if tool.get(schema_key, {}).get("type") != "object":
            yield f"the {schema_key} of {tool['name']} must be of type object"


def check_openai(body):
    yield from check_request(body, [t["function"] for t in body.get("tools", [])], "parameters")
    fields = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}
    fields |= {"refusal", "annotations", "audio", "function_call"}
    unanswered = []
    for message in body["messages"]:
        if unknown := set(message) - fields:
            yield f"unknown fields {unknown}"
        if message.get("content") is None and not message.get("tool_calls"):
            yield "content is required without tool_calls"
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                yield f"{message['tool_call_id']} answers no tool call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        if message.get("tool_calls") == []:
            yield "tool_calls may not be empty"
        for call in message.get("tool_calls") or []:
            if not call["id"] or call["id"] in unanswered:
                yield "each tool call needs an id of its own"
            if not NAME.fullmatch(call["function"]["name"]):
                yield f"function name {call['function']['name']!r} does not match the pattern"
            try:  # local servers parse the arguments to fill their chat template
                json.loads(call["function"]["arguments"])
            except ValueError:
                yield "tool call arguments must be JSON"
            unanswered.append(call["id"])
    if unanswered:
        yield f"tool calls without a result: {unanswered}"


def items(body):
    given = body.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def check_responses(body):
    tools = [tool for tool in body.get("tools", []) if tool["type"] == "function"]
    yield from check_request(body, tools, "parameters", "input")
    if 0 < (body.get("max_output_tokens") or 0) < 16:
        yield "max_output_tokens must be at least 16"
    asked, answered = (
        sorted(item["call_id"] for item in items(body) if item.get("type") == kind)
        for kind in ("function_call", "function_call_output")
    )
    if asked != answered and not body.get("previous_response_id"):
        yield f"function calls {asked} must each have one output, not {answered}"


def blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_anthropic(body):
    yield from check_request(body, body.get("tools", []), "input_schema")
    if "max_tokens" not in body:
        yield "max_tokens is required"
    if any(not block["text"].strip() for block in blocks(body.get("system", []))):
        yield "system text may not be blank"
    asked, used = [], set()
    for message in body["messages"]:
        content = blocks(message["content"])
        if set(message) != {"role", "content"} or message["role"] not in ("user", "assistant"):
            yield "a message is a user's or an assistant's role and content"
        if not content:
            yield "messages must have content"
        answers = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        if sorted(answers) != sorted(asked):
            yield f"tool_use ids {asked} must be answered in the next message, not {answers}"
        if any(block["type"] != "tool_result" for block in content[: len(answers)]):
            yield "tool results must come first"
        asked = []
        for block in content:
            for part in blocks(block.get("content", [block])):
                if part["type"] == "text" and not part["text"].strip():
                    yield "text blocks may not be blank"
            if block["type"] == "thinking" and block["signature"] != f"signed:{block['thinking']}":
                yield "invalid signature in a thinking block"
            if block["type"] == "tool_use":
                if block["id"] in used or not NAME.fullmatch(block["id"]):
                    yield f"tool_use id {block['id']!r} is repeated or malformed"
                if not isinstance(block["input"], dict):
                    yield "tool_use input must be an object"
                asked.append(block["id"])
                used.add(block["id"])
    if asked:
        yield f"tool calls without a result: {asked}"


PATHS = {
    "/v1/chat/completions": "openai",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
}
WIRES = {
    "openai": (check_openai, openai_events, openai_whole),
    "responses": (check_responses, responses_events, responses_whole),
    "anthropic": (check_anthropic, anthropic_events, anthropic_whole),
}
