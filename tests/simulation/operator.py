"""The person, who answers requests, is truthful about what has happened, and meddles."""

import json
import time
from contextlib import suppress

import libos

OVER = ("done", "killed")


class Operator:
    def __init__(self, world):
        self.world, self.rng = world, world.rng
        self.acts = [*world.scenario.acts]
        self.heads, self.erased = [], []

    def is_needed(self):
        return self._is_due() or any(map(self._waits, self.world.model.processes.values()))

    def _is_due(self):
        return self.acts and self.acts[0][0] <= len(self.world.disk.rows)

    def _waits(self, process):
        steps = () if process.ended in OVER else process.steps.values()
        asks = any(step.status in ("asking", "unknown") for step in steps)
        return asks or (process.paused == "operator" and not process.ended)

    def work(self, kernel):
        while True:
            for process in [*self.world.model.processes.values()]:
                if process.paused == "operator" and not process.ended:
                    self._do(kernel.unpause, process.pid)
            if self._is_due():
                self._act(kernel, self.acts.pop(0)[1])
            if self.is_needed():
                for request in kernel.approvals():
                    self._answer(kernel, request)
            time.sleep(self.rng.choice([0.001, 0.005, 0.015, 0.015, 0.07]))
            while not self.is_needed():
                self.world.await_news()

    def _do(self, act, *args, **options):
        """Whatever an operator is told is done must outlast a power cut."""
        world, before = self.world, len(self.world.disk.rows)
        with suppress(libos.BadInput, libos.Denied, libos.ProcessError):  # it came too late
            result = act(*args, **options)
            if (last := world.last_written.get(world.node, 0)) > max(before, world.disk.durable):
                world.complain("Write-ahead", f"{act.__name__} returned before {last} was synced")
            return result

    def _answer(self, kernel, request):
        rng, world = self.rng, self.world
        if request.kind == "approval":
            self._do(kernel.approve if rng.random() < 0.8 else kernel.reject, request.id)
        elif request.kind == "question":
            self._do(kernel.answer, request.id, "yes")
        else:
            step = world.model.processes[request.pid].steps[request.step]
            if fate := world.witness.fate(step.intent):
                self._do(kernel.resolve, request.id, "done", "so a person says")
            elif fate is False and not world.may_yet_run(step.intent):
                self._do(kernel.resolve, request.id, rng.choice(["retry", "retry", "failed"]))

    def _act(self, kernel, act):
        rng, world = self.rng, self.world
        process = rng.choice([*world.model.processes.values()])
        pid = process.pid
        if act == "fork" and not process.spec["session"]:
            at = rng.choice([None, *range(len(process.steps) + 1)])
            self._do(kernel.fork, pid, at, live=rng.random() < 0.5)
        elif act == "revoke" and process.grants:
            ids = [chain[0].id for chain in process.grants.values()]
            self._do(kernel.revoke, pid, *rng.sample(ids, min(3, len(ids))))
        elif act == "head":
            self.heads.append(head := kernel.head())
            if (size := int(head.split("\n")[1])) > world.disk.durable:
                world.complain("Evident", f"a head of {size} was handed out before it was durable")
        elif act in ("pause", "kill"):
            self._do(getattr(kernel, act), pid)
        elif act == "budget":
            self._do(kernel.grant, pid, budget={"calls": rng.randint(1, 12)})
        elif act == "mail":
            self._do(kernel.send, pid, "from outside")
        elif act == "policy":
            world.write_policy(1)
        elif act == "erase":
            self.erase(kernel, process.root)

    def erase(self, kernel, root):
        family = [it for it in self.world.model.processes.values() if it.root == root]
        with suppress(libos.BadInput):  # something still needs it
            kernel.erase(*[it.pid for it in family], kill_failed=True, yes=True)
            self.erased += [json.loads(family[0].spec["goal"])]
