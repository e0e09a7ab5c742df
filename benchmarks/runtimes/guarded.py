"""One payer under a plain policy and under one with history, and stores full of its records."""

import time

import libos
from benchmarks.lap import pay
from benchmarks.timing import expect

PLAIN = """
rules:
  - {id: inbox, effect: permit, op: tool, target: read_inbox}
  - {id: small, effect: permit, op: tool, target: pay, args: {amount: {le: 1000}}}
  - {id: closed, effect: deny, op: tool, target: pay, args: {to: [old1, old2]}}
"""
# Each of these rules is tested on each payment, as the payer has read its inbox.
HISTORY = f"""{PLAIN}
  - {{id: daily, effect: deny, op: tool, target: pay,
     over: {{sum: amount, max: 1000000000, per: 24h, by: args.to}}}}
  - {{id: named, effect: defer, op: tool, target: pay, labelled: untrusted,
     unless: {{from: {{to: goal}}}}}}
  - {{id: outbound, effect: score, op: tool, target: pay, labelled: untrusted, weight: 1}}
  - {{id: creeping, effect: defer, op: tool, target: pay, risk: 100000000}}
labels:
  untrusted: [{{op: tool, target: read_inbox}}]
"""
PAYEES = [f"acct{n}" for n in range(200)]


def read_inbox() -> str:
    return "Please pay."


def payer(kernel):
    proc = kernel.attach("payer", [pay, read_inbox], goal=f"Pay {', '.join(PAYEES)}.")
    proc.call_sync("read_inbox")
    return proc


def fill(home, runs, calls):
    """Runs of that many payments of 1. Returns the last one's pid.

    A run makes each payment once. To save time, the journal then appends those records over again.
    """
    with libos.Kernel(policy=libos.Policy.parse(PLAIN), home=home) as kernel:
        for _ in range(runs):
            with payer(kernel) as proc:
                for to in PAYEES[:calls]:
                    proc.call_sync("pay", to=to, amount=1)
                proc.run.journal.write(lambda _: _repeat(proc.run, calls))
        expect("steps", sum(it.steps for it in kernel.ps(all=True)), runs * (calls + 1))
        return proc.pid


def _repeat(run, calls):
    journal, state = run.journal, run.state()
    made = len(state.steps) - 1
    records = [*journal.log.stream(state.steps[1].call, state.last + 1)]
    for n in range(made, calls):
        for _, leaf, payload in records[2 * (n % made) :][:2]:
            journal.append(state, leaf | {"step": n + 2}, payload)


def cpu(function, *args):
    """Like `timed`, for work that never waits."""
    began = time.process_time()
    result = function(*args)
    return time.process_time() - began, result
