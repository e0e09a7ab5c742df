"""The server that the official conformance suite expects, on the official SDK.

It serves stdio or, given the descriptor of a listening socket, HTTP. With one more word, its
streams can be resumed.
"""

import asyncio
import base64
import socket
import sys
import warnings
from typing import Annotated

import uvicorn
from mcp import MCPError, types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import Field

warnings.simplefilter("ignore")
server = MCPServer("conforming", version="1", log_level="CRITICAL")
BYTES = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
TEXT = types.TextContent(type="text", text="Text.")
IMAGE = types.ImageContent(type="image", data=BYTES, mime_type="image/png")
AUDIO = types.AudioContent(type="audio", data=BYTES, mime_type="audio/wav")
ASKED = {"messages": [{"role": "user", "content": {"type": "text", "text": "Hi."}}], "maxTokens": 9}
SAMPLING = {"method": "sampling/createMessage", "params": ASKED}
ROOTS = {"method": "roots/list", "params": {}}


def embedded(uri="test://embedded-resource"):
    resource = types.TextResourceContents(uri=uri, mime_type="text/plain", text="Embedded.")
    return types.EmbeddedResource(type="resource", resource=resource)


def form(**properties):
    return {"type": "object", "properties": properties}


def elicitation(field="name", kind="string"):
    params = {"message": "Say.", "requestedSchema": form(**{field: {"type": kind}})}
    return {"method": "elicitation/create", "params": params}


def tool(function, name=None):
    server.add_tool(
        function, name or function.__name__, description="A test.", structured_output=False
    )


def fixed(name, *content):
    tool(lambda: [*content], f"test_{name}")


def needs(requests, state=None):
    wanted = {"inputRequests": requests, "requestState": state}
    return types.InputRequiredResult.model_validate(wanted)


def inquiring(name, state=None, **requests):
    def function(ctx: Context):
        answered = (ctx.input_responses or {}).keys() >= requests.keys()
        return f"Hello, state-ok {ctx.input_responses}" if answered else needs(requests, state)

    tool(function, f"test_input_required_result_{name}")


def eliciting(name, /, **properties):
    async def function(ctx: Context, message: str = "Say."):
        return str(await ctx.session.elicit_form(message, form(**properties), ctx.request_id))

    tool(function, name)


fixed("simple_text", TEXT)
fixed("image_content", IMAGE)
fixed("audio_content", AUDIO)
fixed("embedded_resource", embedded())
fixed("multiple_content_types", TEXT, IMAGE, embedded())
inquiring("elicitation", user_name=elicitation())
inquiring("sampling", capital_question=SAMPLING)
inquiring("list_roots", client_roots=ROOTS)
inquiring("request_state", "s", confirm=elicitation("ok", "boolean"))
inquiring("tampered_state", "s", confirm=elicitation("ok", "boolean"))
inquiring("multiple_inputs", "s", user_name=elicitation(), greeting=SAMPLING, client_roots=ROOTS)
inquiring("capabilities", greeting=SAMPLING)
tool(lambda: needs({"name": elicitation()}), "test_streaming_elicitation")
eliciting("test_elicitation", username={"type": "string"}, email={"type": "string"})
eliciting(
    "test_elicitation_sep1034_defaults",
    name={"type": "string", "default": "John Doe"},
    age={"type": "integer", "default": 30},
    score={"type": "number", "default": 95.5},
    status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
    verified={"type": "boolean", "default": True},
)
PLAIN = {"type": "string", "enum": ["option1", "option2"]}
TITLED = [{"const": "value1", "title": "One"}, {"const": "value2", "title": "Two"}]
eliciting(
    "test_elicitation_sep1330_enums",
    untitledSingle=PLAIN,
    titledSingle={"type": "string", "oneOf": TITLED},
    legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
    untitledMulti={"type": "array", "items": PLAIN},
    titledMulti={"type": "array", "items": {"anyOf": TITLED}},
)


@tool
def test_input_required_result_multi_round(ctx: Context):
    after = {None: "step1", "step1": "step2"}.get(ctx.request_state)
    return needs({after: elicitation()}, after) if after else "Done."


@tool
def test_error_handling():
    raise ToolError("On purpose.")


@tool
def test_missing_capability():
    raise MCPError(-32021, "Sampling is needed.", {"requiredCapabilities": {"sampling": {}}})


@tool
def test_headers(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    return region


async def logging(ctx: Context):
    for text in ("Started", "Working", "Done"):
        await ctx.info(text)
        await asyncio.sleep(0.02)
    return "Done."


tool(logging, "test_tool_with_logging")
tool(logging, "test_logging_tool")


@tool
async def test_tool_with_progress(ctx: Context):
    for progress in (0, 50, 100):
        await ctx.report_progress(progress, 100)
        await asyncio.sleep(0.02)
    return "Done."


@tool
async def test_sampling(prompt: str, ctx: Context):
    messages = [types.SamplingMessage(role="user", content=TEXT)]
    asked = ctx.session.create_message(messages, max_tokens=9, related_request_id=ctx.request_id)
    return str(await asked)


@tool
async def test_trigger_tool_change(ctx: Context):
    await ctx.notify_tools_changed()


@tool
async def test_trigger_prompt_change(ctx: Context):
    await ctx.notify_prompts_changed()


@tool
async def test_reconnection(ctx: Context):
    await ctx.close_sse_stream()
    await asyncio.sleep(0.05)
    return "Done."


fixed("schema", TEXT)
rich = server._tool_manager._tools["json_schema_2020_12_tool"] = server._tool_manager._tools.pop(
    "test_schema"
)
rich.name = "json_schema_2020_12_tool"
rich.parameters = form(address={"$ref": "#/$defs/address"}) | {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$defs": {"address": {"$anchor": "addressDef", **form(city={"type": "string"})}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


class Events(EventStore):
    def __init__(self):
        self.kept = []

    async def store_event(self, stream_id, message):
        self.kept.append((stream_id, message))
        return str(len(self.kept) - 1)

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.kept[int(last_event_id)][0]
        for at, (owner, message) in [*enumerate(self.kept)][int(last_event_id) + 1 :]:
            if owner == stream and message:
                await send_callback(EventMessage(message, str(at)))
        return stream


def prompt(name, function):
    server.prompt(name, description="A test.")(function)


def user(*content):
    return [{"role": "user", "content": each} for each in content]


def context_prompt(ctx: Context):
    return "Done." if ctx.input_responses else needs({"user_context": elicitation("context")})


prompt("test_simple_prompt", lambda: "Text.")
prompt("test_prompt_with_arguments", lambda arg1, arg2: f"arg1='{arg1}', arg2='{arg2}'")
prompt("test_prompt_with_embedded_resource", lambda resourceUri: user(embedded(resourceUri), TEXT))
prompt("test_prompt_with_image", lambda: user(IMAGE, TEXT))
prompt("test_input_required_result_prompt", context_prompt)
for uri, kind, read in (
    ("static-text", "text/plain", lambda: "Text."),
    ("static-binary", "image/png", lambda: b"\x89PNG"),
    ("template/{id}/data", "application/json", lambda id: {"id": id}),
):
    server.resource(f"test://{uri}", name=uri, description="A test.", mime_type=kind)(read)


@server.completion()
async def complete(ref, argument, context):
    return types.Completion(values=[])


async def agree(ctx, params):
    return types.EmptyResult()


for method, params in (
    ("logging/setLevel", types.SetLevelRequestParams),
    ("resources/subscribe", types.SubscribeRequestParams),
    ("resources/unsubscribe", types.UnsubscribeRequestParams),
):
    server._lowlevel_server.add_request_handler(method, params, agree)

if sys.argv[1:]:
    resumable = {"event_store": Events(), "retry_interval": 100} if sys.argv[2:] else {}
    config = uvicorn.Config(server.streamable_http_app(**resumable), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
