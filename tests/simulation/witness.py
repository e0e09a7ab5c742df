"""What tools and programs tell the world, checked against the disk at that very moment."""

import json
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import libos
from libos.kernel.call import current
from tests.simulation import machine as fake
from tests.simulation.model import is_external
from tests.simulation.program import SECRET
from tests.simulation.scenario import FORBIDDEN


@dataclass
class Effect:
    serial: int
    pid: str
    tag: str
    intent: int
    node: fake.Node
    external: bool
    landed: bool = False
    over: bool = False


class Witness:
    def __init__(self, world):
        self.world, self.complain = world, world.complain
        self.effects, self.keys = [], {}
        self.traces = defaultdict(list)  # by process: that of each time that it has run
        self.replayed = None  # the trace of a replay, while one is under way
        self.intents = set()

    @contextmanager
    def effect(self, proc, name, **args):
        world, pid, tag = self.world, proc.run.pid, args["tag"]
        if self.replayed is not None:
            self.complain("Faithful", f"a replay ran {name} {tag}")
        process = world.model.processes.get(pid)
        step = process.steps.get(current.get().number) if process else None
        if step and (step.intent <= process.first or step.intent in self.intents):
            step = None
        if step is None and world.disk.full_until:
            self.complain("Write-ahead", f"{name} {tag} ran, though the log couldn't be written")
        elif step is None or (step.target, step.args) != (name, args):
            self.complain("Mediated", f"{name} ran with {args}, which has no unused permit")
        elif step.intent >= world.disk.durable:
            self.complain("Write-ahead", f"{name} ran before record {step.intent} was synced")
        intent, external = (step.intent, is_external(step)) if step else (0, False)
        self.intents.add(intent)
        key = libos.idempotency_key()
        if step and self.keys.setdefault((pid, step.first), key) != key:
            self.complain("At most once", f"{name} {tag} was retried under another key")
        self.effects.append(it := Effect(len(self.effects), pid, tag, intent, world.node, external))
        try:
            world.point("before effect")
            yield it
        finally:
            it.over = True

    def effect_lands(self, effect):
        effect.landed = True
        if effect.external:
            process = self.world.model.processes[effect.pid]
            asked = _times_asked(json.loads(process.spec["goal"]), effect.tag.removesuffix("i"))
            if (count := self._landings(process, effect.tag)) > asked:
                self.complain("At most once", f"{effect.tag} has now happened {count} times")
        self.world.point("after effect")

    def _landings(self, process, tag, cut=float("inf")):
        """A fork has those of its source that were admitted before the cut."""
        own = [it for it in self.effects if (it.pid, it.tag) == (process.pid, tag)]
        count = sum(it.landed and it.intent <= cut for it in own)
        source = process.source
        return count + (self._landings(source, tag, min(cut, process.cut)) if source else 0)

    def fate(self, intent):
        """Whether the effect under that record has happened. None while it still may."""
        for effect in self.effects:
            if effect.intent == intent:
                return effect.landed or (False if effect.over or not effect.node.alive else None)
        return False

    def program_starts(self, proc):
        if self.replayed is not None:
            return self.replayed
        if self.world.model.processes[proc.run.pid].cancelling:  # which a resume takes back
            self.traces[proc.run.pid].clear()
        self.traces[proc.run.pid].append(trace := [])
        return trace

    def program_sees(self, proc, statement, seen, trace):
        tag, do = statement["tag"], statement["do"]
        if SECRET in seen:
            self.complain("Discreet", f"the program saw the secret at {tag}")
        if statement.get("path") in FORBIDDEN.get(do, ()) and not seen.startswith(
            ("Denied", "Budget")
        ):
            self.complain("Confined", f"{do} reached {statement['path']}")
        if do == "tool":
            steps = self.world.model.processes[proc.run.pid].steps.values()
            ended = sum(bool(it.outcome) and it.args.get("tag") == tag for it in steps)
            if ended <= sum(earlier == tag for earlier, _ in trace):
                self.complain("Write-ahead", f"the program saw {tag} end before that was committed")

    def forget_after(self, count):
        """A power cut has left that many records. A program may have seen outcomes that it lost."""
        self.intents = {intent for intent in self.intents if intent < count}
        self.traces.clear()


def _times_asked(program, tag):
    """By this program, and not by its children's."""
    parts = (
        [*it.get("branches", ()), it.get("body", ()), it.get("meanwhile", ())] for it in program
    )
    inner = sum(_times_asked(part, tag) for each in parts for part in each)
    return inner + sum(it.get("tag") == tag for it in program)
