"""A decision over loopback HTTP, beside OPA's server, which neither signs nor records it."""

import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import libos
from benchmarks.runtimes import on_libos
from benchmarks.table import Row, faster
from benchmarks.timing import expect, only, race, timed
from libos.console import tokens
from libos.kernel.permits import digest

CALLS, ROUNDS = 100, 11
REGO = """package bench
default allow := false
allow if { input.op == "tool"; input.target == "pay"; input.args.amount <= 1000000 }
"""
ORDERS = [{"to": f"acct{n}", "amount": 1 + n} for n in range(CALLS)]
ACTIONS = [libos.Action("tool", "pay", order) for order in ORDERS]


def run(folder):
    with ExitStack() as stack:
        (folder / "policy.yaml").write_text(on_libos.POLICY)
        kernel = stack.enter_context(libos.Kernel(folder / "policy.yaml", folder / "libos"))
        proc = stack.enter_context(kernel.attach("payer", tools=[on_libos.pay]))
        ours = start_libos(stack, kernel)
        sides = {
            "permit": partial(submit, ours),
            "whole": partial(carry_out, ours),
            "a call in Python": lambda action: proc.call_sync("pay", **action.args),
        }
        if shutil.which("opa"):
            sides["OPA"] = partial(ask, start_opa(stack, folder))
        medians = race({name: partial(sample, side) for name, side in sides.items()}, ROUNDS)
        outcomes = [step.outcome for step in kernel.log("bench/default")]
        expect("steps", (len(outcomes), outcomes.count("ok")), (2 * (n := CALLS * (1 + ROUNDS)), n))
        kernel.verify()
    work = "A signed, durable permit over HTTP"
    if "OPA" in medians:
        yield faster(work, only(medians, ["permit"]), only(medians, ["OPA"]))
    else:
        yield Row(work, peer="OPA needs opa on the PATH", result="not compared")
    work = "Permit, redemption and report over HTTP"
    yield faster(work, only(medians, ["whole"]), only(medians, ["a call in Python"]))


def sample(side):
    return timed(lambda: [*map(side, ACTIONS)])[0] / CALLS


def submit(post, action):
    decision = post("/v1/actions", action._asdict())
    expect("the verdict", decision["verdict"], "permit")
    return decision


def carry_out(post, action):
    decision = submit(post, action)
    path = f"/v1/actions/{decision['id']}"
    post(f"{path}/redeem", {"permit": decision["permit"], "digest": digest(action)})
    post(f"{path}/outcome", {"result": on_libos.pay(**action.args)})


def ask(post, action):
    expect(
        "OPA's verdict", post("/v1/data/bench/allow", {"input": action._asdict()})["result"], True
    )


def start_libos(stack, kernel):
    grants = [{"op": "tool", "target": "pay"}]
    _, token = tokens.create(kernel, "bench", ["agent", "executor"], 3_600_000, grants=grants)
    command = [sys.executable, "-m", "libos.cli", "serve", "--port", "0"]
    server = start(stack, command, env={"LIBOS_HOME": kernel.home}, stderr=subprocess.PIPE)
    port = re.search(rb"127\.0\.0\.1:(\d+)", server.stderr.readline())[1]
    return connect(stack, int(port), {"Authorization": f"Bearer {token}"})


def start_opa(stack, folder):
    (folder / "bench.rego").write_text(REGO)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--addr", f"127.0.0.1:{port}", "--log-level", "error", "--skip-version-check"]
    server = start(stack, ["opa", "run", "--server", *options, folder / "bench.rego"])
    while True:
        try:
            return connect(stack, port, {})
        except ConnectionRefusedError:
            expect("OPA's exit status", server.poll(), None)
            time.sleep(0.05)


def start(stack, command, **options):
    server = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(server.terminate)
    return server


def connect(stack, port, headers):
    connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))
    connection.connect()

    def post(path, body):
        connection.request("POST", path, json.dumps(body).encode(), headers)
        response = connection.getresponse()
        expect(f"the status of {path}", response.status, 200)
        return json.loads(response.read())

    return post
