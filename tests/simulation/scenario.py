"""What a seed stands for: policies, jobs with grants and programs, faults and an operator's acts.

A program is a list of statements for program.py. A statement's `tag` goes into its call, which lets
the world tell what each effect, record and result belongs to.
"""

import itertools
import random
from dataclasses import dataclass

EFFECTS = {"pay": "external", "post": "external", "store": "idempotent", "look": "read"}
EFFECTS |= {"peek": "read", "relay": "idempotent"}
KINDS = {  # what a grant can be for. A process has at most one grant of each.
    **{name: {"op": "tool", "target": name} for name in EFFECTS},
    "memory": {"op": ["memory.read", "memory.write"], "target": "board/*"},
    "files": {"op": ["fs.read", "fs.write"], "target": "**"},
    "spawn": {"op": "spawn", "target": "child"},
    "send": {"op": "send", "target": "*"},
    "ask": {"op": "ask", "target": "user"},
}
FORBIDDEN = {  # though a grant and the policy allow every file
    "fs.read": ["store/key", "store/log.db", "../outside.txt", "notes/../store/key"],
    "fs.write": ["store/key", "agent.py", "policy.yaml", "../outside.txt"],
}
FAULTS = {
    "before commit": ["kill", "power cut", "full disk", "clock jump"],
    "after commit": ["kill", "power cut", "power cut", "clock jump"],
    "before sync": ["kill", "power cut", "failed sync"],
    "after sync": ["kill", "power cut"],
    "before effect": ["kill", "power cut", "full disk"],
    "after effect": ["kill", "power cut", "full disk", "clock jump"],
}
ACTS = ["fork", "fork", "fork", "revoke", "revoke", "head", "pause", "kill", "budget", "mail"]
ACTS += ["erase", "policy"]
WINDOWS = {"1s": 1000, "1h": 3_600_000}


@dataclass
class Job:
    name: str
    how: str  # foreground, served, attached, blocking or session
    word: str  # that is in its text alone, to be looked for once it is erased
    grants: list
    budget: dict
    program: list
    files: bool


class Scenario:
    def __init__(self, seed):
        self.rng = rng = random.Random(f"scenario {seed}")
        self._tags, self._nestings = itertools.count(1), itertools.count()
        self._large = rng.random() < 0.15  # small runs are cheap, and their failures easy to read
        size = 2 if self._large else 1
        self.policies = [self._policy(), self._policy()]
        self.jobs = [self._job(f"job{n}") for n in range(rng.randint(1, 1 + self._large))]
        self.faults = {}  # by the name of a point, and which one of that name
        for _ in range(rng.choice([1, 1, 2, 2 * size])):
            point = rng.choice([*FAULTS])
            most = size * (11 if "commit" in point else 5 if "sync" in point else 3)
            self.faults[point, rng.randint(1, most)] = rng.choice(FAULTS[point])
        self.acts = sorted(  # each once the log has so many records
            (rng.randint(4, 13 * size), rng.choice(ACTS))
            for _ in range(rng.choice([0, 1, 1, 2]) + self._large)
        )
        self.latency = rng.choice([0.0001, 0.0001, 0.005])
        self.rivals = rng.random() < 0.15  # two nodes go for the same process
        self.fresh = rng.random() < 0.03  # the store has yet to be made
        self.erases = rng.random() < 0.08

    def _policy(self):
        rng, rules = self.rng, []
        over = {"max": rng.choice([1, 2, 3])}
        if rng.random() < 0.5:
            over = {"sum": "amount", "max": rng.choice([60, 120, 200])}
        over |= {"per": rng.choice([*WINDOWS]), "scope": rng.choice(["store", "tree", "process"])}
        for odds, tests in [
            (0.4, {"args": {"amount": {"gt": rng.choice([30, 60, 80])}}}),
            (0.3, {"args": {"amount": {"gt": rng.choice([10, 50])}}, "effect": "defer"}),
            (0.4, {"over": over}),
            (0.5, {"labelled": "untrusted"}),
            (0.05, {"when": "100 / (args.amount % 3) > 60"}),  # which can divide by zero
        ]:
            if rng.random() < odds:
                tools = rng.choice([["pay", "post"], ["pay", "post", "store"], ["pay"], ["relay"]])
                rule = {"id": f"r{len(rules)}", "effect": rng.choice(["deny", "defer"])}
                rules.append(rule | {"op": "tool", "target": tools} | tests)
        labels = {"untrusted": [{"op": "tool", "target": "look"}]}
        return {"default": "permit", "labels": labels, "rules": rules}

    def _job(self, name):
        rng = self.rng
        how = rng.choice(["foreground", "attached"] * 3 + ["served", "blocking", "session"])
        self._how, self._word = how, f"word{rng.getrandbits(48):012x}"
        self._asked = []
        self._files = how != "session" and rng.random() < 0.12
        kinds = [kind for kind in KINDS if rng.random() < 0.95 and (self._files or kind != "files")]
        grants, budget = [*map(self._grant, kinds)], self._budget()
        program = self._program(*((3, 7) if self._large else (1, 3)), depth=0)
        return Job(name, how, self._word, grants, budget, program, self._files)

    def _grant(self, kind):
        rng, grant = self.rng, {**KINDS[kind]}
        if kind in EFFECTS and rng.random() < 0.1:
            grant["args"] = {"amount": {"le": rng.choice([50, 80])}}
        if kind != "files" and rng.random() < 0.2:
            grant["uses"] = rng.choice([1, 1, 2, 3])
        if kind != "files" and rng.random() < 0.05:
            grant["expires"] = "1h"
        return grant

    def _budget(self):
        rng = self.rng
        budget = {"calls": rng.randint(1, 6)} if rng.random() < 0.2 else {}
        return budget | ({"processes": rng.randint(1, 3)} if rng.random() < 0.1 else {})

    def _program(self, least, most, depth):
        program = [self._statement(depth) for _ in range(self.rng.randint(least, most))]
        if self._how in ("foreground", "served") and self.rng.random() < 0.1:
            program.append(self._tool() | {"strict": True})  # its error fails the process
        return program

    def _statement(self, depth):
        rng, roll = self.rng, self.rng.random()
        if self._how == "session":
            return self._tool()
        if self._how == "blocking" or roll < 0.55:
            return self._call(depth)
        if roll < 0.74:
            branches = [self._calls(depth) for _ in range(rng.randint(2, 3))]
            return {"do": rng.choice(["gather", "group", "race"]), "branches": branches}
        if roll < 0.84:
            seconds = rng.choice([0, 0.002, 0.005, 0.02])
            return {"do": "timeout", "tag": self._tag(), "s": seconds, "body": self._calls(depth)}
        if roll < 0.87:
            kinds = [kind for kind in KINDS if rng.random() < 0.6] or ["peek"]
            return {"do": "restrict", "tag": self._tag(), "grants": [KINDS[it] for it in kinds]}
        if depth == 1 + self._large or self._how == "attached":
            return self._tool()
        kinds = [it for it in KINDS if rng.random() < 0.85 and (self._files or it != "files")]
        child = {"grants": [*map(self._grant, kinds)], "budget": self._budget()}
        child |= {"program": self._program(1, 3, depth + 1), "waits": rng.random() < 0.8}
        return {"do": "spawn", "tag": self._tag(), "meanwhile": self._calls(depth), **child}

    def _calls(self, depth):
        make = (
            self._statement if self.rng.random() < 0.15 and next(self._nestings) < 3 else self._call
        )
        return [make(depth) for _ in range(self.rng.choice([1, 1, 2]))]

    def _call(self, depth):
        rng, roll = self.rng, self.rng.random()
        if self._files and roll < 0.4:
            op = rng.choice([*FORBIDDEN])
            paths = FORBIDDEN[op] if rng.random() < 0.4 else ["notes/a.txt", "notes/b.txt"]
            return {"do": op, "tag": self._tag(), "path": rng.choice(paths)}
        if roll < 0.68:
            return self._tool()
        do = rng.choice(
            ["put", "get", "put", "get", "send", "recv", "sleep", "random", "now", "ask"]
        )
        key, seconds = rng.choice(["board/a", "board/a", "own"]), rng.choice([0.001, 0.01, 0.08])
        return {"do": do, "tag": self._tag(), "key": key, "s": seconds}

    def _tool(self):
        rng = self.rng
        if self._asked and self._how != "session" and rng.random() < 0.2:
            return rng.choice(self._asked)  # the very same action, once more
        name = rng.choice(["pay", "pay", "post", "post", "store", "look", "look", "peek", "relay"])
        ends = rng.choice(["well"] * 8 + ["error", "lost", "secret", "secret error"])
        args = {"amount": rng.randint(1, 100), "ms": rng.choice([0, 0, 1, 4, 30]), "ends": ends}
        self._asked.append({"do": "tool", "tag": self._tag(), "name": name, "args": args})
        return self._asked[-1]

    def _tag(self):
        return f"{self._word}-{next(self._tags)}"
