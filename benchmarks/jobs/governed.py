"""Calls under a policy, against a peer that decides and audits, but only in memory."""

import json
import warnings

from benchmarks.lap import laps, pay
from benchmarks.runtimes import on_libos
from benchmarks.table import faster
from benchmarks.timing import expect, only, race
from libos import Action, Policy

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from agentmesh.governance import GovernanceDenied, govern

PEER = "agent-governance-toolkit"
CALLS, ROUNDS = 100, 21


def run(folder):
    for rules, target in ((100, 2), (10, None)):
        ours, theirs = compare(folder / str(rules), rules)
        yield faster(f"Durable call under {rules} rules", ours, theirs, target)


def compare(folder, rules):
    # Each rule lets some accounts be paid up to a limit. Together they cover all that a lap pays.
    payees = [[f"acct{n}" for n in range(first, CALLS, rules)] for first in range(rules)]
    policy, guarded = our_policy(payees), govern(pay, policy=their_policy(payees))

    def peer(lap):
        def agent():
            lap.line()
            for order in lap.orders:
                guarded(**order)
            lap.line()

        lap.on_threads(agent)

    with on_libos.sides(folder, policy) as ours:
        sides = {"libos": ours[on_libos.BLOCKING], PEER: peer}
        medians = race(laps(sides, 1, CALLS), ROUNDS)
    audited = guarded.audit_log.query(limit=CALLS * (ROUNDS + 2))
    expect("the peer's audit entries", len(audited), CALLS * (ROUNDS + 1))
    expect("the peer's audit chain", guarded.audit_log.verify_integrity(), (True, None))
    check_refusals(Policy.parse(policy), guarded)
    return only(medians, ["libos"]), only(medians, [PEER])


def our_policy(payees):
    permit = {"effect": "permit", "op": "tool", "target": "pay"}
    rules = [
        {"id": f"r{n}", **permit, "args": {"to": accounts, "amount": {"le": 500 + n}}}
        for n, accounts in enumerate(payees)
    ]
    return json.dumps({"default": "deny", "rules": rules})


def their_policy(payees):
    """The test that fails most comes first, and `==` is the form that its parser tries first."""
    tests = [f"== {names[0]!r}" if len(names) == 1 else f"in {names}" for names in payees]
    rules = [
        {
            "name": f"r{n}",
            "action": "allow",
            "condition": f"to.value {test} and amount.value <= {500 + n}",
        }
        for n, test in enumerate(tests)
    ]
    head = {"apiVersion": "governance.toolkit/v1", "name": "bench", "default_action": "deny"}
    return json.dumps({**head, "rules": rules})


def check_refusals(policy, guarded):
    for order in ({"to": "stranger", "amount": 1}, {"to": "acct0", "amount": 501}):
        expect(f"libos on {order}", policy.decide(Action("tool", "pay", order)).verdict, "deny")
        try:
            guarded(**order)
        except GovernanceDenied:
            continue
        raise AssertionError(f"{PEER} allowed {order}")
