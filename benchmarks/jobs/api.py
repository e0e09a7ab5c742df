"""A decision over loopback HTTP, beside OPA's server, which neither signs nor records it."""

import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from functools import partial

import libos
from benchmarks.runtimes import on_libos
from benchmarks.runtimes.client import Client, make_token
from benchmarks.runtimes.served import served
from benchmarks.table import Row, faster
from benchmarks.timing import expect, only, race, timed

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
            "permit": ours.permit,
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


def carry_out(client, action):
    client.carry_out(action, on_libos.pay(**action.args))


def ask(client, action):
    verdict = client.api("data/bench/allow", {"input": action._asdict()})["result"]
    expect("OPA's verdict", verdict, True)


def start_libos(stack, kernel):
    grants = [{"op": "tool", "target": "pay"}]
    token = make_token(kernel, "bench", "agent", "executor", grants=grants)
    _, server = stack.enter_context(served(kernel.home))
    return stack.enter_context(closing(Client(server.port, token)))


def start_opa(stack, folder):
    (folder / "bench.rego").write_text(REGO)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--addr", f"127.0.0.1:{port}", "--log-level", "error", "--skip-version-check"]
    server = stack.enter_context(
        subprocess.Popen(["opa", "run", "--server", *options, folder / "bench.rego"])
    )
    stack.callback(server.terminate)
    client = stack.enter_context(closing(Client(port)))
    while True:
        try:
            client.fetch("/health")
            return client
        except ConnectionRefusedError:
            client.close()
            expect("OPA's exit status", server.poll(), None)
            time.sleep(0.05)
