"""Random policies over history, random sequences, and the real kernel playing them."""

import asyncio
from contextlib import suppress
from pathlib import Path

import libos
from libos.capabilities.durations import parse_duration
from libos.policy.tools.spelling import flow

START = "2030-01-01T12:00:00Z"
PAY, MAIL, LOOK = ({"op": "tool", "target": name} for name in ("pay", "mail", "look"))
TESTS = {"op": "exec", "target": "pytest"}
CHILD = """
import sys
async def main(proc, goal):
    arrived, leave = sys.modules["tests.policy.tools.sequences"].MEETING[goal]
    arrived.set_result(proc)
    await leave.wait()
"""
MEETING = {}


def random_policy(random):
    pick = random.choice

    def stop():
        return pick(["deny", "defer"])

    scope = {"per": pick(["1m", "1h"]), "scope": pick(["store", "tree", "process"])}
    after = pick(
        [
            {**TESTS, "since": {"op": "fs.write"}},
            {**LOOK, "same": ["to"], "within": "10m"},
            {**LOOK, "result": {"ok": True}},
        ]
    )
    rules = [
        {"effect": stop(), **PAY, "over": {"sum": "amount", "max": pick([40, 150]), **scope}},
        {"effect": stop(), **MAIL, "over": {"max": 2, "by": "args.to", **scope}},
        {"effect": stop(), "op": "exec", "over": {"max": 3, **scope}},
        {"effect": stop(), **PAY, "unless": {"after": after}},
        {"effect": stop(), **MAIL, "after": {**PAY, "within": "5m"}},
        {"effect": stop(), **pick([PAY, MAIL]), "stage": pick(["early", "late"])},
        {"effect": stop(), **MAIL, "labelled": pick(["untrusted", "secret"])},
        {"effect": stop(), **pick([PAY, MAIL]), "unless": {"from": {"to": ["goal", "known"]}}},
        {"effect": stop(), "op": "tool", "risk": pick([3, 6])},
        {"effect": stop(), **PAY, "args": {"amount": {"gt": 50}}},
        {"effect": stop(), **LOOK, "image": "worker"},
        {"effect": stop(), **PAY, "context": {"plan": "free"}},
        {"effect": "deny", "op": "exec", "target": "rm"},
        {"effect": "deny", "op": "exec", "target": "ls", "labelled": "secret"},
    ]
    permits = [
        {"effect": "permit", "op": ["exec", "fs.read", "fs.write"]},
        {"effect": "permit", "op": "tool", "target": ["look", "mail"]},
        {"effect": "permit", **PAY, "args": {"amount": {"le": 60}}},
    ]
    rules = [
        *random.sample(rules, 5),
        *random.sample(permits, pick([2, 3])),
        {"effect": "permit", "op": "spawn"},
        {"effect": "score", **pick([MAIL, PAY]), "weight": 2},
    ]
    return {
        "default": pick(["permit", "permit", "defer", "deny"]),
        "labels": {"untrusted": [LOOK], "secret": [{"op": "fs.read", "target": "hr/**"}]},
        "trusted": {"known": {**LOOK, "fields": "owner"}},
        "stages": {"early": None, "late": pick([TESTS, LOOK])},
        "risk": {"half_life": "10m", "denied": 1},
        "rules": [{"id": f"r{at}", **rule} for at, rule in enumerate(rules)],
    }


def random_steps(random, length):
    pick, steps, parents = random.choice, [], {"main": None}
    for number in range(length):
        by, to, name = pick([*parents]), pick(["ann", "bob", "eve"]), f"p{number}"
        kind = pick(["act"] * 12 + ["wait", "wait", "start", "child", "child", "end", "say"])
        if kind == "wait":
            steps.append({"wait": pick(["30s", "1m", "10m", "2h"])})
        elif kind == "start":
            steps.append({"start": name, "goal": f"Pay {to}.", "context": {"plan": "free"}})
            parents[name] = None
        elif kind == "child":
            steps.append({"op": "spawn", "target": "worker", "child": name, "by": by})
            steps[-1] |= pick([{}, {"args": {"quarantine": {"type": "boolean"}}}])
            parents[name] = by
        elif kind == "end" and parents[by] and by not in parents.values():
            steps.append({"waits_for": by, "by": parents.pop(by)})
        elif kind == "say" and not parents[by]:
            steps.append(pick([{"goal": f"And {to}."}, {"label": "untrusted"}]) | {"by": by})
        else:
            action = pick(
                [
                    *[{**PAY, "args": {"to": to, "amount": pick([10, 30, 80])}}] * 3,
                    *[{**MAIL, "args": {"to": to}}] * 2,
                    {**LOOK, "args": {"to": to}, "result": {"ok": to != "eve", "owner": "bob"}},
                    {**TESTS, "result": {"exit_code": pick([0, 0, 1])}},
                    {"op": "exec", "target": pick(["pytest || true", "rm a; ls | wc"])},
                    {"op": "fs.read", "target": "hr/pay.csv", "args": {"do": "read"}},
                    {"op": "fs.write", "target": "src/a.py", "args": {"do": "write"}},
                ]
            )
            failing = {"fails": True} if "result" not in action and random.random() < 0.2 else {}
            more = {"by": by, "approved": pick([True, False]), "repeat": pick([1, 1, 1, 3])}
            steps.append(action | failing | more)
    return steps


def case_text(steps):
    """The reader wants something to be expected."""
    last = {"op": "spawn", "target": "worker", "expect": "permit"}
    case = {"at": START, "goal": "Pay ann.", "steps": [*steps, last]}
    return flow({"cases": [case]})


class Real:
    def __init__(self, policy, home):
        self.now, self.processes, self.steps = 1893499200.0, {}, []
        self.kernel = libos.Kernel(policy, home, clock=lambda: self.now)
        Path("worker.py").write_text(CHILD)
        Path("worker.yaml").write_text("program: worker.py:main")

    async def play(self, steps):
        """Gives the pid and number of each action's step."""
        for step in [{"start": "main", "goal": "Pay ann."}, *steps]:
            await self._take(step, self.processes.get(step.get("by")))
        return self.steps

    async def _take(self, step, proc):
        grants = [{"op": ["tool", "exec", "spawn", "fs.read", "fs.write"]}]
        if "wait" in step:
            self.now += parse_duration(step["wait"]) / 1000
        elif "start" in step:
            given = {"goal": step["goal"], "context": step.get("context"), "grants": grants}
            self.processes[step["start"]] = self.kernel.attach("agent", **given)
        elif "child" in step:
            name = step["child"]
            MEETING[name] = asyncio.get_running_loop().create_future(), asyncio.Event()
            await proc.spawn("worker.yaml", name, grants=grants, **step.get("args", {}))
            self._note(proc)
            self.processes[name] = await MEETING[name][0]
        elif "waits_for" in step:
            MEETING[step["waits_for"]][1].set()
            with suppress(libos.ProcessError):
                await proc.wait(self.processes[step["waits_for"]].pid)
        elif "goal" in step:
            proc.add_goal(step["goal"])
        elif "label" in step:
            self.kernel.label(proc.pid, step["label"])
        else:
            for _ in range(step["repeat"]):
                await self._act(step, proc)

    async def _act(self, step, proc):
        async def work(_):
            if step.get("fails"):
                raise ValueError("it failed")
            return step.get("result")

        action = libos.Action(step["op"], step["target"], step.get("args", {}))
        call = asyncio.ensure_future(proc.perform(action, work))
        while not (await asyncio.wait([call], timeout=0.002))[0]:
            for request in self.kernel.approvals(proc.pid):
                (self.kernel.approve if step["approved"] else self.kernel.reject)(request.id)
        with suppress(libos.Denied, libos.ToolError):
            call.result()
        self._note(proc)

    def _note(self, proc):
        self.steps.append((proc.pid, self.kernel.show(proc.pid).steps))
