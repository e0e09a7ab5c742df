"""What the MCP gateway adds to a tool call, against a bare durable call.

One client, which only writes and reads lines, calls one server, which only echoes: directly, and
through `agentctl mcp`. The less that those two do, the less noise there is in the difference.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

from benchmarks.lap import laps
from benchmarks.runtimes import on_libos
from benchmarks.table import within
from benchmarks.timing import expect, race

CALLS, ROUNDS = 200, 15
SERVER = """
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    result = {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]}
    if message["method"] == "tools/call":
        text = "paid {amount} to {to}".format(**message["params"]["arguments"])
        result = {"content": [{"type": "text", "text": text}]}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


@contextmanager
def client(words, env=None):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=env, **pipes) as server:

        def ask(id, method, **params):
            message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            server.stdin.write(json.dumps(message).encode() + b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline())["result"]

        ask("hello", "initialize")
        yield ask


def lap(ask):
    began = time.perf_counter()
    for n in range(CALLS):
        result = ask(n, "tools/call", name="pay", arguments={"to": "acct", "amount": n})
        expect("the result", result["content"][0]["text"], f"paid {n} to acct")
    return (time.perf_counter() - began) / CALLS


def run(folder):
    home, policy, server = (
        folder / "gateway",
        folder / "policy.yaml",
        [sys.executable, "-c", SERVER],
    )
    policy.write_text(on_libos.POLICY)
    gateway = [sys.executable, "-m", "libos.cli", "mcp", "--policy", policy, "--name", "bank", "--"]
    with (
        on_libos.sides(folder) as ours,
        client(server) as direct,
        client(gateway + server, os.environ | {"LIBOS_HOME": str(home)}) as through,
    ):
        bare = laps({"bare": ours[on_libos.ASYNC]}, 1, CALLS)
        sides = {"direct": partial(lap, direct), "through the gateway": partial(lap, through)}
        medians = race(bare | sides, ROUNDS)
    with on_libos.kernel_at(home) as kernel:
        on_libos.check_log(kernel, CALLS * (ROUNDS + 1) + 1)  # and the tool's pin
    added = medians["through the gateway"] - medians["direct"]
    yield within("Added by the MCP gateway", added, medians["bare"], "a bare durable call", 2)
