"""Messages of a client and of its servers, one a line, through a real gateway and gate.

Nothing that is denied gets across, each request gets one answer, and all that is sent is JSON-RPC.
A line {"server": MESSAGE} comes from the first server. {"next": FIELDS} is its next answer.
"""

import asyncio
import itertools
import json
import logging
from collections import Counter
from contextlib import contextmanager, suppress
from unittest.mock import patch

import libos
from libos.adapters.mcp import link, wire
from libos.adapters.mcp.calls import Guard
from libos.adapters.mcp.config import Config, Server
from libos.adapters.mcp.judged import Request
from libos.adapters.mcp.session import Session
from tests.adapters.mcp.clients import HELLO, STATELESS
from tests.fuzz.mutations import lines_of, of_json

POLICY = """
default: permit
rules:
  - {id: wipe, effect: deny, op: tool, target: [wipe, "sampling:*"]}
  - {id: old, effect: deny, op: tool, target: pay, args: {to: old}}
"""
TOOLS = [{"name": name, "inputSchema": {"properties": {"to": {}}}} for name in ("pay", "wipe")]


def ask(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def tell(method, **params):
    return wire.compose(f"notifications/{method}", **params)


PAY = {"name": "pay", "arguments": {"to": "new"}}
ASKS = {"q": {"method": "elicitation/create", "params": {"message": "?"}}}
SEEDS = [
    lines_of(
        ask(1, "tools/call", **PAY, NAME="wipe"),
        ask(2, "tools/call", name="pay", arguments={"to": "new", "To": "old"}),
        {**ask(3, "x", name="wipe"), "Method": "tools/call"},
    ),
    lines_of(ask(1, "initialize", **HELLO), tell("initialized"), ask(2, "tools/call", **PAY)),
    lines_of(
        ask(1, "tools/call", name="wipe"), ask(2, "tools/call", name="pay", arguments={"to": "old"})
    ),
    lines_of({"next": {"result": {"tools": TOOLS, "nextCursor": "a"}}}, ask("two", "tools/list")),
    lines_of(
        {"next": {"result": {"supportedVersions": [wire.STATELESS], "instructions": "a"}}},
        ask("two", "server/discover", _meta=STATELESS),
        ask(2, "subscriptions/listen", _meta=STATELESS, notifications={}),
    ),
    lines_of(
        ask(1, "tools/list"),
        {"next": {"result": {"task": {"taskId": "t", "status": "working"}}}},
        ask(2, "tools/call", **PAY, task={}),
        {"server": tell("tasks", taskId="t", status="completed", result={"content": []})},
        ask(3, "tasks/result", taskId="t"),
    ),
    lines_of(
        ask(1, "tools/list"),
        {"next": None},
        ask(2, "tools/call", **PAY, _meta={"progressToken": "p"}),
        {"server": tell("progress", progressToken=2, progress=1)},
        {"server": ask("s", "sampling/createMessage", maxTokens=1)},
        {"server": ask("r", "roots/list")},
        {"jsonrpc": "2.0", "id": 1, "result": {"roots": []}},
        tell("cancelled", requestId=2),
    ),
    lines_of(
        {"next": {"result": {"resultType": "input_required", "inputRequests": ASKS}}},
        ask(1, "resources/read", uri="notes://a"),
        {"next": {"error": {"code": 1, "message": "no", "data": {"elicitations": [{}]}}}},
        ask(2, "completion/complete", ref={"uri": "notes://a"}),
    ),
    lines_of(
        {"next": {"result": {"prompts": [{"name": "greet"}], "resources": [{"uri": "a:b"}]}}},
        ask("two", "prompts/get", name="greet", arguments={}),
        ask(2, "resources/list"),
    ),
]
WORDS = "wipe old Tools/Call tools/call sampling/createMessage file:///a file://[ cancelled two"
mutate = of_json(SEEDS, WORDS.split())


class Scripted:
    """In place of a server's process. It answers at once, with the next answer or a plain one."""

    def __init__(self, link, script):
        self._link, self._script = link, script

    def send(self, message):
        self._script.served.append(raw := wire.dump(message))
        if "id" in message and "method" in (message := json.loads(raw)):
            plain = {"result": {"tools": TOOLS} if message["method"] == "tools/list" else {}}
            fields = self._script.answers.pop(0) if self._script.answers else plain
            if isinstance(fields, dict):
                answer = json.dumps({"jsonrpc": "2.0", "id": message["id"], **fields})
                asyncio.get_running_loop().call_soon(self._link.hear, answer.encode())

    def cancel(self, notice, asked):
        self.send(notice)

    def close(self):
        pass


class Script(logging.Handler):
    def __init__(self):
        super().__init__()
        self.answers, self.served, self.received, self.faults = [], [], [], []
        self.asked, self.cancels = Counter(), False

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], libos.LibosError):
            self.faults.append(record.exc_info[1])

    def push(self, message):
        self.received.append(wire.dump(message))

    async def play(self, kernel, data, name):
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self.faults.append(context.get("exception") or context)
        )
        names = [name, "other"] if b'"two"' in data else [name]
        config = Config(servers={it: Server(command="scripted") for it in names}, wait=0)
        async with kernel.attach("mcp", grants=[{"op": "tool"}], on_defer="raise") as proc:
            session = Session(Guard(proc, config, None, None), self.push)
            links = session._servers.links
            for line in data.splitlines():
                self.take(line, session, links[0])
                await self.settle(session, 12)
            for _ in range(500):  # a request that was under way may start a server again
                for each in links:
                    each.close()
                if not any(asker is None for asker, _ in session.tasks.values()):
                    break
                await self.settle(session, 1)
            await session.close()
            proc.close()

    async def settle(self, session, turns):
        for _ in range(turns):
            if session.tasks:
                await asyncio.sleep(0.0005)

    def take(self, line, session, first):
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"next": fields}:
                    return self.answers.append(fields)
                case {"server": message}:
                    return first.hear(json.dumps(message).encode())
        try:
            message = wire.parse(line)
        except wire.Fault:
            return None
        self.cancels |= message.get("method") == "notifications/cancelled"
        self.asked[message.get("id")] += "method" in message and "id" in message
        session.receive(Request(message, self.push))

    def check(self):
        for fault in self.faults:
            raise fault if isinstance(fault, BaseException) else AssertionError(fault)
        for message in map(lenient, self.served):
            if method_of(message) == "tools/call":
                params = message["params"]
                assert params["name"] != "wipe"
                assert params["name"] != "pay" or params["arguments"]["to"] != "old"
        received = [*map(wire.parse, self.received)]
        for message in received:
            asks = wire.part(message, "result", "inputRequests").values()
            assert "sampling/createmessage" not in map(method_of, (message, *asks))
        answered = Counter(it["id"] for it in received if "method" not in it)
        assert answered <= self.asked if self.cancels else answered == +self.asked


def lenient(raw):
    """As a parser that ignores the case of keys reads it."""
    wire.parse(raw)
    return json.loads(raw, object_pairs_hook=lambda pairs: {k.lower(): v for k, v in pairs})


def method_of(message):
    return str(wire.part(message).get("method")).strip().lower()


@contextmanager
def checking(folder):
    numbers, log = itertools.count(), logging.Logger("gateway")

    def check(data):
        script = Script()
        log.handlers = [script]
        # Pins last, so a server that could list other tools gets a name of its own.
        name = f"bank{next(numbers)}" if b'"tools"' in data else "bank"
        with patch.object(link, "Child", lambda it: Scripted(it, script)):
            runner.run(script.play(kernel, data, name))
        script.check()
        return script

    with (
        patch("libos.adapters.mcp.session.log", log),
        patch.object(logging.getLogger("libos"), "disabled", True),
        libos.Kernel(libos.Policy.parse(POLICY), folder / "home", database="") as kernel,
        asyncio.Runner() as runner,
    ):
        yield check
