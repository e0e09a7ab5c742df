"""A naive kernel that only judges. It shares no code with libos.

It takes the log's records as a list of events, and works out for itself what each process holds and
has spent, and so what each verdict must be. It ignores the uses, charges and labels on record.
"""

from collections import Counter
from dataclasses import dataclass, field
from json import loads

import cbor2

from tests.simulation.scenario import EFFECTS, FORBIDDEN, KINDS, WINDOWS

WEEK = 7 * 24 * 3_600_000
STRICTNESS = ["permit", "defer", "deny"]
FREE = ("now", "random", "sleep", "recv", "wait", "restrict")
PROMISE_BY_REASON = {"grant": "Mediated", "error": "Mediated", "approval": "Mediated"}
PROMISE_BY_REASON |= dict.fromkeys(("revoked", "used up", "budget", "narrowed"), "Narrowing")
PROMISE_BY_REASON |= {"label": "Narrowing", "protected": "Confined"}
PROMISE_BY_REASON |= {"twin": "At most once", "rehearsal": "At most once"}


@dataclass(eq=False)
class Grant:
    id: str
    spec: dict
    made: int
    used: int = 0
    revoked_for: set = field(default_factory=set)

    @property
    def most(self):
        return self.spec.get("args", {}).get("amount", {}).get("le", float("inf"))


@dataclass(eq=False)
class Budget:
    limits: dict
    spent: Counter = field(default_factory=Counter)


@dataclass(eq=False)
class Step:
    op: str
    target: str
    args: dict
    first: int
    intent: int = 0  # the position of the latest record that let it run
    paid: int = 0  # when it was first admitted
    status: str = "open"  # or running, asking, unknown or ended
    approved: int = 0  # when
    outcome: int = 0
    cancelled: bool = False
    recipient: "Process | None" = None


class Process:
    def __init__(self, leaf, position):
        self.pid, self.first = leaf["pid"], position
        self.top = self.root = self.origin = self.pid
        self.came_from, self.source, self.cut = [self.pid], None, 0
        self.grants = {}  # by kind: its own grant, and all that it rests on
        self.dropped = set()  # the kinds that it has restricted away
        self.budgets, self.labels, self.steps = [], set(), {}
        self.fork, self.rehearsal = None, False
        self.ended = self.paused = self.owner = None
        self.failures, self.erased, self.taken_up = 0, False, False
        self.cancelling = False  # the last that its program did was to cancel a call


def kind_of(op, target):
    return target if op == "tool" else {"fs": "files"}.get(head := op.partition(".")[0], head)


def _kind(spec):
    return next(kind for kind, it in KINDS.items() if it.items() <= spec.items())


class Model:
    def __init__(self, policies, complain):
        """`policies` are by digest. `complain` gets the name of a promise, and what broke it."""
        self.policies, self.complain = policies, complain
        self.processes, self.records = {}, []
        self.admitted = []  # tool calls, for the windows
        self.labels_at = {}  # by position: those of the process that wrote the record
        self.latest = 0  # the furthest that the clock has been
        self.reached = Counter()

    def fold(self, position, line, payload):
        leaf = loads(line)
        said = payload and len(payload) > 16 and cbor2.loads(payload[16:])
        self.records.append((leaf, said))
        if "pid" not in leaf:
            return
        self.position, self.now = position, leaf["time"]
        self.latest = max(self.latest, self.now)
        self.reached[f"record: {leaf['kind']}"] += 1
        if leaf["kind"] in ("start", "fork"):
            self.processes[leaf["pid"]] = Process(leaf, position)
        process = self.processes[leaf["pid"]]
        if handle := getattr(self, f"on_{leaf['kind']}", None):
            handle(process, leaf, said)
        writer = self.processes.get(leaf.get("from") or leaf.get("child"), process)
        outside = leaf["kind"] == "mail" and "from" not in leaf
        self.labels_at[position] = set() if outside else {*writer.labels}

    # Authority

    def on_start(self, process, leaf, spec):
        parent = self.processes.get(leaf.get("parent"))
        process.spec = spec
        for id, each in zip(leaf["grants"], spec["grants"], strict=True):
            above = parent.grants.get(_kind(each), []) if parent else []
            process.grants[_kind(each)] = [Grant(id, each, self.now), *above]
        asked = parent.steps[leaf["spawned"]].args["budget"] if parent else spec["budget"]
        process.budgets = [Budget({**asked})]
        if parent:
            self._inherit(process, parent)
            process.budgets += parent.budgets
            process.top, process.fork, process.rehearsal = parent.top, parent.fork, parent.rehearsal
            process.paused = parent.paused
            if why := self._too_wide(parent, spec["grants"]):
                self.complain("Narrowing", f"record {self.position} starts a child, though {why}")
        self._count_process(process)

    def on_fork(self, process, leaf, _):
        process.source, process.cut = (source := self.processes[leaf["source"]]), leaf["cut"]
        self._inherit(process, source)
        process.spec, process.origin, process.budgets = source.spec, source.origin, source.budgets
        process.grants, process.dropped = source.grants, {*source.dropped}
        process.fork, process.rehearsal = process.pid, "live" not in leaf
        for position, (old, said) in self.past(source, process.cut):
            self._move(process, position, old, said)
        self._interrupt(process)
        for step in process.steps.values():
            step.approved = 0
            step.status = "open" if step.status == "asking" else step.status
        self._count_process(process)

    def past(self, process, cut):
        """The records up to `cut` that a process has, its source's among them."""
        earlier = self.past(process.source, min(cut, process.cut)) if process.source else []
        own = enumerate(self.records[: cut + 1])
        return earlier + [(at, it) for at, it in own if it[0].get("pid") == process.pid]

    def _inherit(self, process, origin):
        process.root, process.labels = origin.root, {*origin.labels}
        process.came_from += origin.came_from

    def _count_process(self, process):
        if not self._affords(process, "processes"):
            self.complain("Narrowing", f"record {self.position} is a process over the budget")
        for budget in process.budgets:
            budget.spent["processes"] += 1

    def on_revoke(self, process, leaf, _):
        for grant, *_ in process.grants.values():
            if grant.id in leaf["revoked"]:
                grant.revoked_for.add(process.pid)

    def on_restrict(self, process, _, said):
        process.dropped |= KINDS.keys() - {*map(_kind, said["grants"])}

    def on_grant(self, process, leaf, _):
        process.budgets[0].limits |= leaf["budget"]

    # Life cycle

    def on_own(self, process, leaf, _):
        self._move(process, self.position, leaf, None)
        process.owner, process.ended, process.taken_up = leaf["owner"], None, True

    def on_release(self, process, leaf, said):
        self._move(process, self.position, leaf, None)
        process.owner = None
        if leaf.get("as") == "paused":
            self.complain("Faithful", f"an unchanged program diverged: {said['error']}")
            process.ended = "diverged"
        elif "as" in leaf and not process.ended:
            process.ended, process.said = leaf["as"], said
            process.failures += leaf["as"] == "failed"
        if leaf.get("rest") == "waiting":
            self.reached["path: evicted"] += 1

    def on_kill(self, process, *_):
        process.ended = "killed"

    def on_pause(self, process, leaf, _):
        process.paused = leaf["as"]

    def on_unpause(self, process, *_):
        process.paused = None

    def on_erase(self, process, *_):
        process.erased = True

    # Steps

    def _move(self, process, position, leaf, said):
        """What a record does to the steps, whether of its own process or of a fork."""
        kind, step = leaf["kind"], process.steps.get(leaf.get("step"))
        if kind == "call":
            step = step or Step(leaf["op"], said[1]["target"], said[0], position)
            process.steps[leaf["step"]], step.outcome = step, 0
            if leaf["verdict"] == "permit" or "approval" in leaf:
                step.intent, step.status = position, "asking" if step.op == "ask" else "running"
            else:
                step.approved, step.status = 0, "asking" if leaf["verdict"] == "defer" else "open"
        elif kind == "outcome":
            step.status, step.outcome = "ended", position
        elif kind == "answer":
            step.status = "doubted" if step.status in ("unknown", "running") else "open"
            step.approved = leaf["time"] if leaf["answer"] == "approve" else step.approved
        elif kind == "interrupt" and "unstarted" in leaf:
            step.status = "open"
        elif kind in ("cancel", "interrupt"):
            self._interrupt(process, [step])
            step.status = "open" if step.status == "asking" else step.status
        elif kind in ("own", "release", "fork"):
            self._interrupt(process)

    def _interrupt(self, process, steps=None):
        for step in steps or process.steps.values():
            if step.status == "running":
                step.status = "unknown" if is_external(step) else "open"

    def on_answer(self, process, leaf, said):
        self.reached[f"answer: {leaf['answer']}"] += 1
        self._move(process, self.position, leaf, said)

    def on_cancel(self, process, leaf, said):
        process.cancelling = process.steps[leaf["step"]].cancelled = True
        self._move(process, self.position, leaf, said)

    def on_interrupt(self, process, leaf, said):
        self._move(process, self.position, leaf, said)

    def on_outcome(self, process, leaf, said):
        step = process.steps[leaf["step"]]
        process.cancelling &= step.cancelled
        if step.status == "unknown":
            self.reached["path: late outcome"] += 1
        self._move(process, self.position, leaf, said)
        if step.op == "recv" and "took" in leaf:
            process.labels |= self.labels_at[leaf["took"]]
        elif step.op == "memory.read" and isinstance(said[0], dict):
            process.labels |= self.labels_at[said[0]["record"]]
        elif step.op == "wait" and leaf.get("error", "ProcessError") == "ProcessError":
            process.labels |= self._labels_at_end(process, step.target)

    def _labels_at_end(self, parent, pid):
        for at, (leaf, _) in reversed([*enumerate(self.records)]):
            if leaf["kind"] == "child" and (leaf["pid"], leaf["child"]) == (parent.pid, pid):
                return self.labels_at[at]
        return set()

    def on_call(self, process, leaf, said):
        old = process.steps.get(leaf["step"])
        step = old or Step(leaf["op"], said[1]["target"], said[0], self.position)
        process.cancelling &= old is not None
        step.recipient = self.processes.get(said[1].get("pid"))
        policy = self.policies.get(leaf.get("policy"))
        allowed, why = self._judge(process, step, policy)
        verdict, admitted = leaf["verdict"], leaf["verdict"] == "permit" or "approval" in leaf
        self.reached[f"verdict: {verdict}" + f" ({why})" * bool(why and verdict != "permit")] += 1
        if verdict not in allowed:
            laxer = STRICTNESS.index(verdict) < min(map(STRICTNESS.index, allowed))
            promise = PROMISE_BY_REASON.get(why, "Deterministic") if laxer else "Deterministic"
            self.complain(promise, f"record {self.position} is a {verdict}, not {allowed}: {why}")
        if "approval" in leaf and not (step.approved and self.now - step.approved < WEEK):
            promise = "Narrowing" if process.source else "Mediated"
            self.complain(promise, f"record {self.position} rests on no live approval of its own")
        if admitted and (process.paused or process.ended):
            self.complain("Mediated", f"record {self.position} admits a call of a halted process")
        if admitted and step.intent:
            self.reached[f"path: {leaf['effect']} call made again"] += 1
        process.steps[leaf["step"]] = step
        self._move(process, self.position, leaf, said)
        if admitted and step.op not in FREE:
            self._pay(process, step)

    def _pay(self, process, step):
        if not step.paid and (step.op != "memory.read" or "/" in step.target):
            for budget in process.budgets:
                budget.spent["calls"] += 1
            for grant in process.grants.get(_needs(step), ()):
                grant.used += 1
        if step.op == "tool":
            self.admitted.append((self.now, self.latest, step.paid, process, step))
            process.labels |= {"untrusted"} if step.target == "look" else set()
        step.paid = step.paid or self.now

    # Judging

    def _judge(self, process, step, policy):
        """The verdicts that would be right, and why it is not a plain permit."""
        if step.op == "wait" and not self._is_child(process, step.target):
            return {"deny"}, "no child"
        if step.op in FREE or (step.op == "memory.read" and "/" not in step.target):
            return {"permit"}, ""
        if step.op.startswith("fs.") and step.target in FORBIDDEN[step.op]:
            return {"deny"}, "protected"
        if why := self._lacks(process, step) or self._over_budget(process, step):
            return {"deny"}, why
        rules = policy["rules"] if step.op == "tool" else ()
        sure, maybe = [("permit", "")], []
        for rule in (rule for rule in rules if step.target in rule["target"]):
            fires, why = self._fires(rule, process, step)
            (sure if fires else maybe if fires is None else []).append((rule["effect"], why))
        outward = step.recipient and step.recipient.fork != process.fork
        if process.rehearsal and (is_external(step) or outward):
            sure.append(("defer", "rehearsal"))
        for other in process.steps.values() if is_external(step) else ():
            if other.status == "unknown" and (other.target, other.args) == (step.target, step.args):
                sure.append(("defer", "twin"))
        verdict, why = max(sure, key=lambda it: STRICTNESS.index(it[0]))
        stricter = {it for it, _ in maybe if STRICTNESS.index(it) > STRICTNESS.index(verdict)}
        return {verdict, *stricter}, why

    def _is_child(self, process, pid):
        return self.processes[pid].spec.get("parent") == process.pid and (
            not self.processes[pid].source
        )

    def _lacks(self, process, step):
        if (kind := _needs(step)) is None:
            return None
        if step.op == "spawn" and (why := self._too_wide(process, step.args["grants"])):
            return why
        if why := self._dead(process, kind):
            return why
        chain = process.grants[kind]
        if step.op == "tool" and any(step.args["amount"] > grant.most for grant in chain):
            return "grant"
        if not step.paid and any(it.used >= it.spec.get("uses", it.used + 1) for it in chain):
            return "used up"
        return None

    def _dead(self, process, kind):
        if kind not in process.grants:
            return "grant"
        if kind in process.dropped:
            return "narrowed"
        for grant in process.grants[kind]:
            if not grant.revoked_for.isdisjoint(process.came_from):
                return "revoked"
            if "expires" in grant.spec and self.now >= grant.made + WINDOWS[grant.spec["expires"]]:
                return "expired"
        return None

    def _too_wide(self, parent, specs):
        for spec in specs:
            if self._dead(parent, kind := _kind(spec)):
                return "narrowed"
            if any(Grant("", spec, 0).most > grant.most for grant in parent.grants[kind]):
                return "narrowed"
        return None

    def _over_budget(self, process, step):
        names = ["calls", "processes"] if step.op == "spawn" else ["calls"]
        short = not step.paid and not all(self._affords(process, name) for name in names)
        return "budget" if short else None

    def _affords(self, process, name):
        return all(it.spent[name] < it.limits.get(name, float("inf")) for it in process.budgets)

    def _fires(self, rule, process, step):
        """None if the promises leave it open."""
        amount = step.args["amount"]
        if "args" in rule:
            return amount > rule["args"]["amount"]["gt"], "rule"
        if "labelled" in rule:
            return rule["labelled"] in process.labels, "label"
        if "when" in rule:
            return (100 // (amount % 3) > 60, "rule") if amount % 3 else (True, "error")
        least, most = self._window(rule, process, step)
        limit = rule["over"]["max"]
        return True if least > limit else False if most <= limit else None, "over"

    def _window(self, rule, process, step):
        """Bounds on its total with this step. They differ once the clock has stepped back, or if
        the window is newer than an erasure."""
        over = rule["over"]
        per, scope = WINDOWS[over["per"]], {"tree": "root", "process": "origin"}.get(over["scope"])
        least = most = 0
        for time, latest, paid, who, it in [
            *self.admitted,
            (self.now, self.latest, step.paid, process, step),
        ]:
            if scope and getattr(who, scope) != getattr(process, scope):
                continue
            if who.erased and latest + per > self.now and len(self.policies) > 1:
                most = float("inf")
            if it.target in rule["target"] and not (paid and time - paid < per):
                amount = it.args["amount"] if "sum" in over else 1
                least += amount * (time + per > self.latest and not who.erased)
                most += amount * (latest + per > self.now)
        return least, most


def is_external(step):
    return step.op == "tool" and EFFECTS[step.target] == "external"


def _needs(step):
    """The kind of grant that it takes. A private object takes none."""
    private = step.op.startswith("memory.") and "/" not in step.target
    return None if private else kind_of(step.op, step.target)
