"""What a process's records mean to a policy, as a fold. All of it runs inside a job."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from libos.audit.records import Leaf
from libos.audit.values import thaw
from libos.capabilities.action import Action
from libos.kernel import index
from libos.kernel.history import NEVER
from libos.kernel.recorded import implied
from libos.kernel.state import NO_SPEC, inherited
from libos.policy.policy import Policy
from libos.policy.situation import Actor, Situation
from libos.policy.trial import FAILED, Subject, Trial, facts_of
from libos.policy.windows import UNIT, UNKNOWN, Counters

if TYPE_CHECKING:
    from libos.kernel.journal import Journal


class Origin(NamedTuple):
    actor: Actor
    workspace: Path | None


def origin_of(pid: str, root: str, spec: Leaf) -> Origin:
    actor = Actor(pid, root, (*spec.get("images", [spec["name"]]),), spec["context"])
    return Origin(actor, Path(spec["workspace"]) if spec["workspace"] else None)


def opening(journal: "Journal", pid: str) -> tuple[Leaf, Any]:
    for row in index.listed(journal.store, "pid = ?", pid):
        leaf, said = journal.log.read_or(row.first, NO_SPEC)
        if (leaf.get("pid"), leaf.get("seq")) == (pid, 0):
            return leaf, said
    raise journal.store.tampered(f"its index does not lead to process {pid}")


def is_erased(journal: "Journal", pid: str) -> bool:
    return opening(journal, pid)[1] is NO_SPEC


def find_origin(journal: "Journal", pid: str) -> Origin:
    """Without folding the process."""
    leaf, spec = opening(journal, pid)
    while leaf["kind"] == "fork":
        leaf, spec = opening(journal, leaf["source"])
    return origin_of(leaf["pid"], leaf.get("root") or leaf["pid"], spec)


def value_of(journal: "Journal", position: int, payload: bytes | None) -> Any:
    return thaw(payload) if payload else journal.log.read(position)[1]


def is_admitted(leaf: Leaf) -> bool:
    return "policy" in leaf and (leaf["verdict"] == "permit" or "approval" in leaf)


def touches(leaf: Leaf, ops: frozenset[str]) -> bool:
    return leaf["op"] in ops or ("ops" in leaf and not ops.isdisjoint(leaf["ops"]))


def ops_of(leaf: Leaf) -> list[str]:
    """Of the actions of a call, or of a command's outcome."""
    return [leaf["op"], *leaf.get("ops", ())] if leaf["kind"] == "call" else ["fs.write"]


def judged(op: str, written: Leaf, notes: Leaf) -> list[Action]:
    """The actions of a call's record. A model's has no conversation."""
    args, target = notes.get("args", written), notes.get("resolved") or notes["target"]
    actions = implied(notes)
    if op == "exec":
        from libos.capabilities import commands

        return commands.actions(args.get("argv", target), args) + actions
    if op == "fs.write" and args.get("do") in ("commit", "merge"):
        return actions
    return [Action(op, target, args), *actions]


def flags(notes: Leaf) -> dict[str, bool]:
    """The options with which the policy was asked about a call."""
    return {flag: True for flag in ("folder", "named") if flag in notes}


def writes(journal: "Journal", origin: Origin, leaf: Leaf) -> list[Action]:
    """Those of a command, whose outcome this is."""
    from libos.kernel.changesets import ChangeSet

    changes = ChangeSet(leaf["before"], leaf["after"])
    return changes.actions(journal.store, origin.workspace or Path())


def counted(
    journal: "Journal",
    counters: Counters,
    origin: Callable[[str], Origin],
    position: int,
    leaf: Leaf,
    payload: bytes | None,
    erased_before: int = 0,
) -> list[tuple[int, str, Hashable, int]]:
    """What a record adds to the windows, each with its time.

    If it was `erased_before` that position, windows that were not asked then assume the worst.
    """
    kind = leaf["kind"]
    calls = kind == "call" and is_admitted(leaf) and touches(leaf, counters.ops)
    commits = kind == "outcome" and leaf.get("verdict") == "permit" and "fs.write" in counters.ops
    if not (calls or commits):
        return []
    if not (payload := payload or journal.log.stored(position)[1]):
        erasure = journal.log.erasure_of(position) if erased_before else None
        if not erasure or erasure[0] >= erased_before:
            return []
        actor, ops = origin(leaf["pid"]).actor, ops_of(leaf)
        unasked = (it for it in counters.about(ops) if it.id not in erasure[1].get("windows", ()))
        return [
            (leaf["time"], it.id, it.erased_key(actor), UNKNOWN if it.measure else UNIT)
            for it in unasked
        ]
    if calls:
        actions = judged(leaf["op"], *thaw(payload))
    else:
        actions = writes(journal, origin(leaf["pid"]), leaf)
    situation = Situation(origin(leaf["pid"]).actor, again=leaf.get("again", 0))
    every = facts_of(actions, leaf["time"], situation)
    return [(leaf["time"], *entry) for facts in every for entry in counters.entries(facts)]


class Tracker:
    """One process under one policy. It takes its labels from the records."""

    def __init__(self, journal: "Journal", trial: Trial, subject: Subject, origin: Origin) -> None:
        self.journal, self.trial, self.subject, self.origin = journal, trial, subject, origin
        self.ops = trial.policy.watchers.ops if trial.policy.watchers else frozenset()

    @classmethod
    def started(
        cls, journal: "Journal", trial: Trial, leaf: Leaf, spec: Leaf, parent: "Tracker | None"
    ) -> Any:
        origin = origin_of(leaf["pid"], leaf.get("root") or leaf["pid"], spec)
        subject = trial.start(origin.actor, spec["goal"], parent.subject if parent else None)
        return cls(journal, trial, subject, origin)

    @classmethod
    def of(cls, journal: "Journal", policy: Policy, pid: str, until: int = NEVER) -> Any:
        """A child's past starts with its parent's, and a fork's with its source's."""
        trial, tracker = Trial(policy, counts=False), None
        for position, leaf in _lineage(journal, pid, until):
            if leaf["kind"] == "start":
                tracker = cls.started(journal, trial, leaf, journal.log.read(position)[1], tracker)
            if tracker:
                tracker.fold(position, leaf, None)
        return tracker

    def fold(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        kind, past = leaf["kind"], self.subject.past
        if kind == "call":
            if is_admitted(leaf) and touches(leaf, self.ops):
                args, notes = value_of(self.journal, position, payload)
                self.admit(leaf, judged(leaf["op"], args, notes), notes)
        elif kind == "outcome":
            if leaf.get("verdict") == "permit" and "fs.write" in self.ops:
                self.admit(leaf, writes(self.journal, self.origin, leaf), {})
            self.end(position, leaf, payload)
        elif kind == "goal" and past:
            past.goals = () if "first" in leaf else past.goals
            past.hear(value_of(self.journal, position, payload))

    def admit(self, leaf: Leaf, actions: Sequence[Action], notes: Leaf) -> None:
        self.subject.labels = frozenset(leaf.get("labelled", ()))
        self.trial.admit(self.subject, leaf["step"], actions, leaf["time"], notes.get("target"))

    def end(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        if (past := self.subject.past) and leaf["step"] in past.open:
            failed = "error" in leaf
            past.end(
                leaf["step"], FAILED if failed else value_of(self.journal, position, payload)[0]
            )


def _lineage(journal: "Journal", pid: str, until: int) -> Iterator[tuple[int, Leaf]]:
    records = inherited(journal.log, journal.chain, pid)
    first, start = records[0]
    if "parent" in start:
        yield from _lineage(journal, start["parent"], first)
    yield from (record for record in records if record[0] <= until)
