"""The policy alone against Cedar, on the same rules and the same random requests."""

import json
import random
from collections import defaultdict
from typing import NamedTuple

import cedarpy

from benchmarks.table import faster
from benchmarks.timing import expect, only, race, timed
from libos import Action, Policy

ROUNDS = 7


class Payee(NamedTuple):
    """Two rules: a permit up to `most`, and a deny below `least` that overrides it."""

    tool: str
    account: str
    least: int
    most: int


def run(folder):
    for layout in ("two to a tool", "on three tools"):
        for rules in (10, 100, 1000, 10_000):
            medians = compare(rules, tools=3 if layout == "on three tools" else rules // 2)
            ours, peers = only(medians, ["libos"]), only(medians, ["cedarpy", "cedarpy, batched"])
            yield faster(f"Decision, {rules:,} rules, {layout}", ours, peers, 5)


def compare(rules, tools):
    dice = random.Random(rules)
    payees = [
        Payee(f"tool{n % tools}", f"acct{n}", dice.randrange(50, 200), dice.randrange(600, 900))
        for n in range(rules // 2)
    ]
    policy, sets = our_policy(payees), cedar_sets(payees)
    entities = cedarpy.Entities.from_json_str("[]")
    # Cedar's time grows with the rules on a tool, so there both sides get fewer requests.
    count = max(200, min(2000, 200_000 * tools // rules))
    rounds = [[request(dice, payees) for _ in range(count)] for _ in range(1 + ROUNDS)]

    def ours(requests):
        actions = [Action("tool", tool, {"to": to, "amount": n}) for tool, to, n, _ in requests]
        return timed(lambda: [policy.decide(action).verdict == "permit" for action in actions])

    def singly(requests):
        asked = [(cedar_request(*each), sets[each[0]], entities) for each in requests]
        return timed(lambda: [cedarpy.is_authorized(*each).allowed for each in asked])

    def batched(requests):
        batches = defaultdict(list)
        for each in requests:
            batches[each[0]].append(cedar_request(*each))
        asked = [(batch, sets[tool], entities) for tool, batch in batches.items()]
        decide = cedarpy.is_authorized_batch
        return timed(lambda: [result.allowed for each in asked for result in decide(*each)])

    def side(decide, order=list):
        remaining = map(order, rounds)

        def sample():
            requests = next(remaining)
            seconds, verdicts = decide(requests)
            expect("verdicts", verdicts, [allowed for *_, allowed in requests])
            return seconds / count

        return sample

    sides = {"libos": side(ours), "cedarpy": side(singly)}
    return race(sides | {"cedarpy, batched": side(batched, sorted)}, ROUNDS)


def request(dice, payees):
    """A tool, an account, an amount, and whether the rules allow that."""
    payee, amount = dice.choice(payees), dice.randrange(1000)
    if dice.random() < 0.2:
        return payee.tool, f"stranger{dice.randrange(10**6)}", amount, False
    return payee.tool, payee.account, amount, payee.least <= amount <= payee.most


def our_policy(payees):
    rules = [
        {
            "id": f"{effect}-{account}",
            "effect": effect,
            "op": "tool",
            "target": tool,
            "args": {"to": account, "amount": bound},
        }
        for tool, account, least, most in payees
        for effect, bound in (("permit", {"le": most}), ("deny", {"lt": least}))
    ]
    return Policy.parse(json.dumps({"default": "deny", "rules": rules}))


def cedar_sets(payees):
    """A parsed set for each tool, which leaves only the account to test, in the rule's scope."""
    texts = defaultdict(list)
    for tool, account, least, most in payees:
        scope = f'(principal, action, resource == Account::"{account}")'
        texts[tool].append(f"permit {scope} when {{ context.amount <= {most} }};")
        texts[tool].append(f"forbid {scope} when {{ context.amount < {least} }};")
    return {tool: cedarpy.PolicySet.from_str("\n".join(lines)) for tool, lines in texts.items()}


def cedar_request(tool, account, amount, _):
    """Structured ids and a context that is already JSON spare cedarpy the most parsing."""
    return {
        "principal": {"type": "Agent", "id": "payer"},
        "action": {"type": "Action", "id": tool},
        "resource": {"type": "Account", "id": account},
        "context": json.dumps({"amount": amount}),
    }
