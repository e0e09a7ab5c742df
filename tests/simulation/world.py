"""One run: nodes take up the seed's jobs while faults strike, until every job has ended."""

import asyncio
import errno
import json
import logging
import os
import random
import shutil
import time
import traceback
from collections import Counter
from contextlib import suppress
from functools import partial
from hashlib import sha256

from greenlet import getcurrent

import libos
from libos import limits
from libos.kernel import folds, index, tallies
from libos.kernel.call import Call
from libos.kernel.images import Loaded
from libos.kernel.threads import threads
from tests.simulation import disk, inquest, program
from tests.simulation import machine as fake
from tests.simulation.model import Model
from tests.simulation.operator import Operator
from tests.simulation.scenario import EFFECTS, Scenario
from tests.simulation.witness import Witness

PATIENCE = 3  # seconds of the fake clock, in which every job has to end
SECRETS = {"TOKEN": {"env": "SIMULATED_TOKEN", "hosts": ["api.example.com"]}}
IMAGE = {"program": "agent.py:main", "tools": [f"agent.py:{name}" for name in EFFECTS]}
JUMPS = [-0.2, -0.02, 2, 2 * 3600, 8 * 86_400]


def install(folder):
    """The workspace has the store, the agent's code and its policy in it, as a careless one may."""
    disk.install()
    fake.hash_by_age(Call)
    # Polling costs real time, so it is rarer; eviction comes sooner, so that short runs have it.
    limits.WAKE_SECONDS, limits.EVICT_SECONDS = 0.015, 0.04
    os.environ["SIMULATED_TOKEN"] = program.SECRET
    (folder / "outside.txt").write_text("not in the workspace")
    (folder / "empty").mkdir()
    (folder / "work/notes").mkdir(parents=True)
    os.chdir(folder / "work")
    names = ", ".join(["main", *EFFECTS])
    for name, text in {
        "notes/a.txt": "a note",
        "agent.py": f"from tests.simulation.program import {names}\n",
        "child.yaml": json.dumps({"name": "child", **IMAGE}),
    }.items():
        (folder / "work" / name).write_text(text)
    Loaded.read("child.yaml")  # so that agent.py is loaded code from the first run on
    logging.getLogger().addHandler(_Errors(logging.ERROR))
    World(0, folder).make_template()


class _Errors(logging.Handler):
    def emit(self, record):
        if record.exc_info and record.exc_info[1]:
            fake.machine.on_error(record.exc_info[1])


class World:
    def __init__(self, seed, folder):
        self.scenario, self.rng = Scenario(seed), random.Random(f"world {seed}")
        self.folder, self.work, self.home = folder, folder / "work", folder / "work/store"
        self.machine = fake.Machine(seed, self.on_error, [threads])
        self.disk = disk.Disk(self.home, self.scenario.latency, self.point, self.on_commit)
        self.broken = []  # each with the name of the promise
        self.counts, self.points = Counter(), Counter()
        self.policies = {}
        self.model = Model(self.policies, self.complain)
        self.witness, self.operator = Witness(self), Operator(self)
        self.nodes, self.listeners = [], []
        self.writers, self.last_written = [], {}  # the node of each record; and by node, its last
        self.calm = False  # no more faults strike
        program.world = self.witness

    @property
    def node(self):
        return self.machine.node

    def complain(self, promise, what):
        if (promise, what) not in self.broken:
            self.broken.append((promise, what))

    def on_error(self, error):
        """A store that can't be written is a fault that was injected. Nothing else is."""
        errors = [error]
        while errors:
            errors += getattr(error := errors.pop(), "exceptions", ())
            if isinstance(error, BaseExceptionGroup | libos.Stopped):
                continue
            if type(error) is not libos.StoreError or not self.disk.troubled:
                promise = "Evident" if isinstance(error, libos.Tampered) else "No other error"
                self.complain(promise, "".join(traceback.format_exception(error)))

    def on_commit(self, rows):
        for row in rows:
            self.model.fold(*row)
        self.writers += [self.node] * len(rows)
        self.last_written[self.node] = len(self.disk.rows)
        self.tell()

    def tell(self):
        while self.listeners:
            self.machine.wake(self.listeners.pop())

    def await_news(self):
        self.listeners.append(getcurrent())
        self.machine.park()

    def may_yet_run(self, intent):
        """Whether the owner that this record admitted a call for could still start it."""
        leaf = self.model.records[intent][0]
        step = self.model.processes[leaf["pid"]].steps[leaf["step"]]
        return self.writers[intent].alive and (step.intent, step.status) == (intent, "running")

    # Faults

    def point(self, name):
        self.points[name] += 1
        fault = None if self.calm else self.scenario.faults.get((name, self.points[name]))
        if fault:
            self.counts[f"fault: {fault} {name}"] += 1
            self._strike(fault)
        self.machine.preempt()

    def _strike(self, fault):
        machine, disk = self.machine, self.disk
        if fault == "clock jump":
            machine.offset += self.rng.choice(JUMPS)
            return
        if fault == "full disk":
            disk.full_until = machine.now + self.rng.choice([1e-6, 0.003, 0.03])
        elif fault == "failed sync":
            self.node.doomed, disk.troubled = True, max(disk.troubled, machine.now)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        elif fault == "kill":
            machine.kill(self.node)
        else:
            machine.kill(*self.nodes)
            if lost := disk.lose_power(self.rng):
                self.counts["records lost in a power cut"] += lost
                self._refold()
        disk.troubled = max(disk.full_until, machine.now)
        machine.halt_if_dead()

    def _refold(self):
        reached, self.model = self.model.reached, Model(self.policies, self.complain)
        for row in self.disk.rows:
            self.model.fold(*row)
        self.model.reached = reached
        del self.writers[len(self.disk.rows) :]
        self.witness.forget_after(len(self.disk.rows))

    # Nodes

    def boot(self, name, work):
        """An OS process that opens a kernel, does the work, and exits."""
        self.nodes.append(node := fake.Node(name))
        node.doomed = False  # a sync has failed, after which it has to be started again
        node.on_death.append(self.tell)

        def main():
            try:
                node.kept.append(kernel := libos.Kernel("policy.yaml", self.home, time.time))
                with kernel:
                    work(kernel)
            except BaseException as error:
                self.on_error(error)
            self.machine.kill(node)

        self.counts["nodes"] += 1
        self.machine.spawn(node, main)
        return node

    def write_policy(self, version):
        policy = self.scenario.policies[version]
        (self.work / "policy.new").write_text(text := json.dumps(policy))
        (self.work / "policy.new").replace(self.work / "policy.yaml")
        self.policies[sha256(text.encode()).hexdigest()] = policy

    def make_template(self):
        self.calm = True
        self.write_policy(0)
        self.boot("maker", lambda kernel: kernel._journal())
        self.nodes[0].on_death.append(lambda: setattr(self.machine, "over", True))
        self.machine.run()
        self.home.rename(self.folder / "template")

    def run(self):
        # Sizes that only a long log would otherwise reach.
        index.STRIDE, folds.IDLE_STATES = self.rng.choice([4, 7, 512]), self.rng.choice([1, 64])
        tallies.STRETCH, tallies.SPAN, tallies.PAGE = self.rng.choice([(2, 2, 2), (3, 2, 8)])
        shutil.rmtree(self.home, ignore_errors=True)
        self.write_policy(0)
        if not self.scenario.fresh:
            self.home.mkdir()
            for name in ("log.db", "key"):
                shutil.copyfile(self.folder / "template" / name, self.home / name)
        self.machine.spawn(fake.Node("world"), self._conduct)
        if not self.machine.run():
            self.complain("Progress", "the run never ended")
        self.disk.unplug()
        self.counts += self.model.reached
        return self

    def _conduct(self):
        try:
            if self._see_jobs_through():
                self.calm = True
                time.sleep(max(self.disk.full_until - self.machine.now, 0))
                self.machine.kill(*self.nodes)
                inquest.hold(self)
        finally:
            self.machine.over = True

    def _see_jobs_through(self):
        deadline, rivals = self.machine.now + PATIENCE, 1 + self.scenario.rivals
        while self.machine.now < deadline and not self.broken:
            wanted = self._wanted()
            alive = Counter(node.name for node in self.nodes if node.alive)
            if not wanted and alive.keys() <= {"operator"}:
                return True
            wanted |= {"operator": self.operator.work} if self.operator.is_needed() else {}
            for name, work in wanted.items():
                for _ in range(0 if alive[name] else 1 if name == "operator" else rivals):
                    self.boot(name, work)
            self.machine.kill(*[it for it in self.nodes if it.doomed and self.rng.random() < 0.2])
            time.sleep(self.rng.choice([0.002, 0.01]))
        if not self.broken:
            self.complain("Progress", f"{[*self._wanted()]} had not ended after {PATIENCE} s")
        return False

    def _wanted(self):
        """By the name of its node: the work that is left."""
        processes, wanted = self.model.processes.values(), {}
        jobs = {job.name: job for job in self.scenario.jobs}
        for name in jobs.keys() - {it.spec["name"] for it in processes}:
            wanted[name] = partial(self._take_up, jobs[name], None)
        for top in [self.model.processes[pid] for pid in self._unfinished()]:
            job = jobs[self.model.processes[top.root].spec["name"]]
            name = top.pid if top.source else job.name
            if job.how == "served" and not (top.ended == "failed" or _is_new_fork(top)):
                wanted["server"] = self._serve
            else:
                wanted[name] = partial(self._take_up, job, top.pid)
        return dict(sorted(wanted.items()))

    def _unfinished(self):
        """The tops of trees. One that has failed is resumed once."""
        tops = []
        for it in self.model.processes.values():
            top = self.model.processes[it.top]
            again = it is top and it.ended == "failed" and it.failures == 1
            if again or (not it.ended and top.ended != "failed"):
                tops.append(it.top)
        return dict.fromkeys(tops)

    def _take_up(self, job, pid, kernel):
        with suppress(libos.BadInput):  # a rival has it, or it has just been ended
            if job.how in ("foreground", "served"):
                self._run_image(job, pid, kernel)
            elif job.how == "attached":
                _run(self._attach_async(job, pid, kernel))
            else:
                with self._attach(job, pid, kernel) as proc, suppress(libos.Deferred):
                    proc.sync(program.main(proc, json.dumps(job.program)))
                    proc.close()

    def _run_image(self, job, pid, kernel):
        if pid is None:
            image = IMAGE | {"name": job.name, "grants": job.grants, "budget": job.budget}
            goal, served = json.dumps(job.program), job.how == "served"
            folder = self.work if job.files else self.folder / "empty"
            pid = kernel.start(image | {"secrets": SECRETS}, goal, workspace=folder, detach=served)
        elif job.how == "served":
            kernel.resume_detached(pid)
        if job.how == "foreground":
            _run(kernel.resume_async(pid, wait=self.rng.random() < 0.9))

    def _attach(self, job, pid, kernel):
        options = {"grants": job.grants, "budget": job.budget, "secrets": SECRETS}
        options |= {"goal": json.dumps(job.program), "workspace": self.work if job.files else None}
        if job.how == "session":
            options |= {"session": True, "on_defer": self.rng.choice(["wait", "wait", "raise"])}
        return kernel.attach(pid or job.name, program.TOOLS, resume=job.how != "session", **options)

    async def _attach_async(self, job, pid, kernel):
        async with self._attach(job, pid, kernel) as proc:
            await program.main(proc, json.dumps(job.program))
            proc.close()

    def _serve(self, kernel):
        async def serve():
            serving = asyncio.create_task(kernel.serve_async(stop := asyncio.Event()))
            while "server" in self._wanted() and not serving.done():
                await asyncio.sleep(0.02)
            stop.set()
            await serving

        _run(serve())


def _is_new_fork(process):
    return process.source and not process.taken_up


def _run(work):
    """As `asyncio.run`, but what is left is dropped, as it is when the interpreter exits."""
    return asyncio.new_event_loop().run_until_complete(work)
