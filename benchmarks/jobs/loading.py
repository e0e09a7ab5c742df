"""Loading a large policy, against only parsing its YAML."""

import gc
import random

import yaml

from benchmarks.runtimes.guarded import cpu
from benchmarks.table import within
from benchmarks.timing import expect, race
from libos import Action, Policy

RULES, ROUNDS = 10_000, 5


def run(folder):
    dice = random.Random(0)
    rules = [{"id": f"rule-{n}", **rule(dice, n)} for n in range(RULES - 1)]
    rules.append({"id": "last", "effect": "permit", "op": "tool", "target": "last"})
    data = {"default": "deny", "labels": {"untrusted": [{"op": "net"}]}, "rules": rules}
    text = yaml.dump(data, Dumper=yaml.CSafeDumper, sort_keys=False)
    (path := folder / "policy.yaml").write_text(text)

    def parse():
        gc.collect()
        seconds, parsed = cpu(lambda: yaml.load(path.read_bytes(), yaml.CSafeLoader))
        expect("the parsed file", parsed, data)
        return seconds

    def load():
        gc.collect()
        seconds, decision = cpu(lambda: Policy.load(path).decide(Action("tool", "last", {})))
        expect("the deciding rules", decision.rules, ["last"])
        return seconds

    medians = race({"libos": load, "PyYAML": parse}, ROUNDS)
    work = f"Loading {RULES:,} rules, to the first decision"
    yield within(work, medians["libos"], medians["PyYAML"], "PyYAML's C loader", 2)


def rule(dice, n):
    """No two have the same patterns, so that nothing is compiled once for many."""
    tool = {"op": "tool", "target": f"server{n % 40}/tool{dice.randrange(2000)}"}
    kinds = [
        (25, tool | {"args": {"to": f"acct{n}", "amount": {"gt": 0, "le": dice.randint(1, 999)}}}),
        (10, tool | {"args": {"region": [f"eu-{n}", f"us-{n}"]}, "reason": f"See ticket {n}."}),
        (10, tool | {"args": {"to.*": {"glob": f"*@team{n}.example.com"}}}),
        (15, {"op": ["fs.read", "fs.write"], "target": f"src/app{n}/**", "except": f"**/*.k{n}"}),
        (15, {"op": "net", "target": f"https://api{n}.example.com/v1/**"}),
        (10, {"op": "exec", "target": [f"make target{n}", f"tool{n} run --fast"]}),
        (5, tool | {"context": {"tenant": f"tenant{n}"}, "image": f"agent{n}"}),
        (4, tool | {"labelled": "untrusted", "unless": {"args": {"to": f"acct{n}"}}}),
        (3, tool | {"args": {"sql": {"regex": rf"drop\s+table\s+t{n}"}}}),
        (3, tool | {"when": f"args.owner != context.user && args.size > {n}"}),
    ]
    (_, chosen), *_ = dice.choices(kinds, [share for share, _ in kinds])
    return {"effect": dice.choice(["permit", "permit", "defer", "deny"]), **chosen}
