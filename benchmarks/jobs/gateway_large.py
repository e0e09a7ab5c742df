"""The MCP gateway with a result of 10 MB and with 1,000 tools, against the same server direct."""

import json
import os
import sys
from functools import partial
from statistics import median

from benchmarks.jobs.gateway import client
from benchmarks.table import Row, duration, times
from benchmarks.timing import expect, race, timed

TOOLS, ROWS, ROUNDS, STARTS = 1000, 100_000, 5, 3
SERVER = f"""
import json, sys
fields = {{f"field{{n}}": {{"type": "string", "description": "Its use. " * 6}} for n in range(5)}}
schema = {{"type": "object", "properties": fields}}
tools = [{{"name": f"t{{n}}", "inputSchema": schema}} for n in range({TOOLS})]
rows = [{{"id": n, "price": n / 8, "note": "x" * 57}} for n in range({ROWS})]
results = {{
    "tools/list": {{"tools": tools}},
    "t0": {{"content": [{{"type": "text", "text": ("x" * 98 + "\\n") * {ROWS}}}]}},
    "t1": {{"content": [], "structuredContent": {{"rows": rows}}}},
}}
texts = {{name: json.dumps(result) for name, result in results.items()}}
for line in sys.stdin:
    message = json.loads(line)
    text = texts.get(message.get("params", {{}}).get("name", message["method"]), "{{}}")
    id = json.dumps(message["id"])
    print('{{"jsonrpc": "2.0", "id": %s, "result": %s}}' % (id, text), flush=True)
"""


def run(folder):
    server, config = [sys.executable, "-c", SERVER], folder / "mcp.json"
    rules = [
        {"id": f"r{n}", "effect": "permit", "op": "tool", "target": f"t{n}"} for n in range(TOOLS)
    ]
    (folder / "policy.yaml").write_text(json.dumps({"rules": rules}))
    settings = {"policy": "policy.yaml", "max_result": "16MiB"}
    config.write_text(json.dumps({"servers": {"big": {"command": server}}, **settings}))

    def gateway(store):
        words = [sys.executable, "-m", "libos.cli", "mcp", "--config", config]
        return client(words, os.environ | {"LIBOS_HOME": str(folder / f"store{store}")})

    firsts = []
    for store in range(STARTS):
        with gateway(store) as ask:
            firsts.append(listing(ask))
    yield Row(f"The first list of {TOOLS:,} tools, which pins them", duration(median(firsts)))
    with client(server) as direct, gateway(0) as through:
        for work, measure in (
            (f"A list of {TOOLS:,} tools under as many rules", listing),
            ("A result of 10 MB of text", text),
            (f"A result of 10 MB in {ROWS:,} rows", rows),
        ):
            sides = {"direct": partial(measure, direct), "gateway": partial(measure, through)}
            bare, ours = race(sides, ROUNDS).values()
            work += ", through the gateway"
            yield Row(work, duration(ours), f"{duration(bare)} (direct)", times(ours / bare))


def listing(ask):
    seconds, result = timed(ask, 1, "tools/list")
    expect("tools", len(result["tools"]), TOOLS)
    return seconds


def text(ask):
    seconds, result = timed(partial(ask, 1, "tools/call", name="t0"))
    expect("lines", result["content"][0]["text"].count("\n"), ROWS)
    return seconds


def rows(ask):
    seconds, result = timed(partial(ask, 1, "tools/call", name="t1"))
    expect("rows", len(result["structuredContent"]["rows"]), ROWS)
    return seconds
