"""Recorded runs under another policy. No program runs.

Each call is judged as it was asked: what the agent would have done next can't be known.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.capabilities.globs import clean
from libos.kernel import index, judge, labels, tracking
from libos.kernel.history import IDEMPOTENT
from libos.kernel.journal import Journal
from libos.kernel.recorded import Recorded
from libos.kernel.state import State, inherited
from libos.kernel.tallies import first_after
from libos.kernel.tracking import Tracker, is_admitted, judged, value_of
from libos.memory.branch import Branch
from libos.policy.policy import Policy
from libos.policy.situation import Situation
from libos.policy.trial import Trial

Timeline = list[tuple[int, frozenset[str]]]


@dataclass(frozen=True)
class Changed:
    """A step that another policy would have judged otherwise."""

    step: int
    was: str
    now: str
    rules: list[str]
    op: str
    target: str
    pid: str
    reason: str


class Relabelling(Tracker):
    """Works out a process's labels, where a `Tracker` takes those on record."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        policy = self.trial.policy
        self.ops |= policy.labels.ops | ({"exec"} if "fs.read" in policy.labels.ops else set())
        self.tree: str | None = None
        self._browsing: set[int] = set()  # steps that list or search objects
        self._explored: set[tuple[str | None, str]] = set()

    def fold(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        super().fold(position, leaf, payload)
        self.note(leaf)

    def note(self, leaf: Leaf) -> None:
        self.tree = leaf.get("tree", self.tree)
        if "stained" in leaf or "given" in leaf:
            self.subject.labels |= {*leaf["labels" if "given" in leaf else "stained"]}
        if "lifted" in leaf:
            self.subject.labels -= {*leaf["lifted"]}
            self._explored.clear()

    def admit(self, leaf: Leaf, actions: Sequence[Action], notes: Leaf) -> None:
        subject, policy, op = self.subject, self.trial.policy, leaf.get("op")
        line, again = notes.get("target"), leaf.get("again", 0)
        self.trial.admit(subject, leaf["step"], actions, leaf["time"], line, again)
        if op == "exec" and leaf["effect"] != IDEMPOTENT:
            subject.labels |= labels.on_files(policy).keys()
        elif op == "memory.read":
            self._browsing |= {leaf["step"]} if actions[0].args.get("do") != "get" else set()
        elif (op == "exec" or "folder" in notes) and self.tree and self.origin.workspace:
            path = "." if op == "exec" else actions[0].target
            branch = Branch(self.journal.store, self.origin.workspace, self.tree)
            if op == "fs.read" and actions[0].args.get("do") == "list":
                subject.labels |= labels.of_entries(
                    policy, subject.actor, op, self._listed(branch, path)
                )
            elif (self.tree, path) not in self._explored:
                self._explored.add((self.tree, path))
                subject.labels |= labels.beneath(
                    policy, subject.actor, branch, path, self._denies, subject.labels
                )

    def end(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        super().end(position, leaf, payload)
        if leaf["step"] in self._browsing:
            self._browsing.remove(leaf["step"])
            match value_of(self.journal, position, payload)[0]:
                case [[*entries], _] if "error" not in leaf:
                    keys = (it["key"] for it in entries if type(it) is dict and "key" in it)
                    policy, actor = self.trial.policy, self.subject.actor
                    self.subject.labels |= labels.of_entries(policy, actor, "memory.read", keys)

    def _listed(self, branch: Branch, path: str) -> Iterator[str]:
        with suppress(OSError):
            for name, kind in branch.list(path):
                if kind != "folder" and not self._denies(file := clean(f"{path}/{name}"), False):
                    yield file

    def _denies(self, path: str, folder: bool) -> bool:
        reading, policy = Action("fs.read", path, {"do": "read"}), self.trial.policy
        best = self.trial.situation(self.subject)
        best.assume = False
        return (
            policy.decide(reading, best.actor.context, folder=folder, situation=best)[0] == "deny"
        )


def relabel(journal: Journal, state: State, policy: Policy) -> None:
    """A source that a new policy names has labelled those who have read it already."""
    if policy.labels.ops and (state.steps or state.parent):
        found = Relabelling.of(journal, policy, state.pid).subject.labels - state.labels
        if found:
            journal.append(state, {"kind": "label", "labels": sorted(found)})


class Review:
    """Goes through the log in order. It judges one family of processes, or else all."""

    def __init__(self, journal: Journal, policy: Policy, root: str | None = None) -> None:
        self._journal, self._policy, self._root = journal, policy, root
        self._trial = Trial(policy)
        self._origin = lru_cache(4096)(partial(tracking.find_origin, journal))
        self._is_erased = lru_cache(4096)(partial(tracking.is_erased, journal))
        self._trackers: dict[str, Relabelling] = {}
        self._labels: dict[str, Timeline] = {}
        self._lifted: dict[str, dict[str, int]] = {}  # by process and label: its latest release
        self._steps: dict[str, int] = {}  # by process: the latest that has been judged
        self._refused: set[tuple[str, int]] = set()
        modelled = (it for it in policy.clauses() if "model" in it.selector.ops)
        self._reads_prompts = any(it.selector.tests or it.terms for it in modelled)

    def fold(self, position: int, leaf: Leaf, payload: bytes | None) -> Changed | None:
        pid, kind = leaf.get("pid", ""), leaf["kind"]
        if self._root not in (None, leaf.get("root", pid)) or not pid or self._is_erased(pid):
            self._count(position, leaf, payload)
            return None
        if kind == "start" or kind == "fork":
            self._trackers[pid] = self._begin(position, leaf, payload)
        tracker = self._trackers.get(pid) or self._trackers.setdefault(
            pid, self._again(pid, position)
        )
        changed = None
        if kind == "call":
            changed = self._call(tracker, position, leaf, payload) if "policy" in leaf else None
            if "given" in leaf:
                tracker.note(leaf)
        elif kind == "outcome":
            changed = self._outcome(tracker, position, leaf, payload)
        else:
            tracker.fold(position, leaf, payload)
            for label in leaf.get("lifted", ()):
                self._lifted.setdefault(pid, {})[label] = position
        if (held := tracker.subject.labels) or pid in self._labels:
            timeline = self._labels.setdefault(pid, [])
            timeline += [] if timeline and timeline[-1][1] == held else [(position, held)]
        if kind == "kill" or leaf.get("as") == "done" and kind == "release":  # noqa: RUF021
            del self._trackers[pid]
        return changed

    def situation(self, pid: str, position: int) -> Situation:
        """Of a process, once the records before that position have been folded."""
        tracker = self._trackers.get(pid) or self._again(pid, position)
        return self._trial.situation(tracker.subject)

    def _begin(self, position: int, leaf: Leaf, payload: bytes | None) -> Relabelling:
        if leaf["kind"] == "fork":
            return self._again(leaf["pid"], position, leaf["source"])
        spec, parent = value_of(self._journal, position, payload), leaf.get("parent")
        above = parent and (self._trackers.get(parent) or self._again(parent, position))
        tracker: Relabelling = Relabelling.started(self._journal, self._trial, leaf, spec, above)
        return tracker

    def _again(self, pid: str, position: int, source: str | None = None) -> Relabelling:
        """For a fork, whose past is another's as it once was, or for one that has ended."""
        tracker: Relabelling = Relabelling.of(self._journal, self._policy, pid, position - 1)
        tracker.trial, tracker.subject.labels = self._trial, self._held(source or pid, position)
        return tracker

    def _held(self, pid: str, position: int) -> frozenset[str]:
        earlier = [held for since, held in self._labels.get(pid, ()) if since <= position]
        return earlier[-1] if earlier else frozenset()

    def _call(
        self, tracker: Relabelling, position: int, leaf: Leaf, payload: bytes | None
    ) -> Changed | None:
        pid, step, by = leaf["pid"], leaf["step"], leaf.get("by")
        first, self._steps[pid] = step > self._steps.get(pid, 0), max(step, self._steps.get(pid, 0))
        if by == "call" or (by and not self._policy.historic):
            return None
        args, notes = value_of(self._journal, position, payload)
        actions = judged(leaf["op"], args, notes)
        if leaf["op"] == "model" and self._reads_prompts:
            state = self._journal.state(pid)
            actions = [Recorded(state, state.steps[step - 1]).action()]
        if not actions:
            return None
        how = tracking.flags(notes)
        now, rules, reason = self._trial.judge(
            tracker.subject, actions, leaf["time"], first, leaf.get("again", 0), bool(by), how
        )
        if by:  # refused whatever the policy says
            return None
        if now == "permit" and not judge.REASONS.keys().isdisjoint(leaf["rules"]):
            now = "defer"
        # What was put to a person counts once they agreed. What would newly be, counts at once.
        if is_admitted(leaf) and now != "deny" or now == "permit" and leaf["verdict"] == "deny":  # noqa: RUF021
            tracker.admit(leaf, actions, notes)
        told = (pid, step) in self._refused
        if now == leaf["verdict"] or told:
            return None
        self._refused.add((pid, step))
        target = notes.get("resolved", notes["target"])
        return Changed(step, leaf["verdict"], now, rules, leaf["op"], target, pid, reason)

    def _outcome(
        self, tracker: Relabelling, position: int, leaf: Leaf, payload: bytes | None
    ) -> Changed | None:
        changed, subject = None, tracker.subject
        if "verdict" in leaf and (actions := tracking.writes(self._journal, tracker.origin, leaf)):
            now, rules, reason = self._trial.judge(subject, actions, leaf["time"])
            if now != "deny":
                tracker.admit(leaf, actions, {})
            if now != leaf["verdict"]:
                changed = Changed(
                    leaf["step"], leaf["verdict"], now, rules, "fs.write", ".", leaf["pid"], reason
                )
        for pid, at in leaf.get("heard", {}).items():
            ours = pid and self._journal.log.holds(at)
            ours = ours and (self._root is None or self._origin(pid).actor.tree == self._root)
            ours = ours and not self._is_erased(pid)
            carried = self._held(pid, at) if ours else frozenset(leaf.get("labels", ()))
            carried -= {it for it, since in self._lifted.get(pid, {}).items() if since > at}
            subject.labels |= carried - self._policy.quarantined if "bound" in leaf else carried
        tracker.end(position, leaf, payload)
        tracker.note(leaf)
        return changed

    def _count(self, position: int, leaf: Leaf, payload: bytes | None) -> None:
        """Another family's action counts against a limit as it did."""
        if counters := self._policy.counters:
            for time, id, key, amount in tracking.counted(
                self._journal, counters, self._origin, position, leaf, payload
            ):
                self._trial.windows[id].add(time, key, amount)


def what_if(journal: Journal, policy: Policy, pid: str | None) -> Iterator[Changed]:
    """Rules in shadow mode count as in force. It holds the store for one page at a time."""
    policy = policy.shadow or policy
    start, stop, root, cuts = journal.read(lambda _: span(journal, policy, pid))
    review = Review(journal, policy, root)

    def page(first: int) -> list[Changed]:
        found = []
        for position, leaf, payload in journal.log.stream(first, min(first + PAGE, stop)):
            own = cuts is None or position <= cuts.get(leaf.get("pid", ""), 0)
            if (own or policy.historic) and (it := review.fold(position, leaf, payload)) and own:
                found.append(it)
        return found

    def alone(pid: str) -> list[Changed] | None:
        """A short run is quicker to follow by its links than to find among others' records."""
        if sum(_last(journal, it)[1]["seq"] for it in cuts or ()) > PAGE:
            return None
        records = inherited(journal.log, journal.chain, pid)
        return [*filter(None, (review.fold(*record, None) for record in records))]

    if pid and not policy.historic and (found := journal.read(alone, pid)) is not None:
        yield from found
        return
    for first in journal.log.pages(start, stop, PAGE):
        yield from journal.read(page, first)


PAGE = 2000


def span(
    journal: Journal, policy: Policy, pid: str | None
) -> tuple[int, int, str | None, dict[str, int] | None]:
    """The positions to read, the family, and by process the last record that is the run's."""
    if pid is None:
        for row in journal.rows("1 = 1") if journal.log.partial else ():
            if not (state := journal.state(row.pid)).erased:
                state.check_whole()
        return 1, journal.log.tree.size, None, None
    if tracking.is_erased(journal, pid):
        journal.state(pid).check_whole()
    leaf, cut = tracking.opening(journal, pid)[0], _last(journal, pid)[0]
    cuts = {pid: cut}
    while leaf["kind"] == "fork":
        cut = cuts[leaf["source"]] = min(cut, leaf["cut"])
        leaf = tracking.opening(journal, leaf["source"])[0]
    root, stop = leaf.get("root") or leaf["pid"], cuts[pid] + 1
    began = tracking.opening(journal, root)[0]["time"]
    start = journal.rows("pid = ?", root)[0].first
    if policy.labels.ops and _hears_others(journal, root, start, stop):
        return 1, stop, None, cuts
    if policy.counters:
        start = min(start, first_after(journal, began - policy.counters.longest))
    return start, stop, root, cuts


def _hears_others(journal: Journal, root: str, start: int, stop: int) -> bool:
    """Then its labels depend on what the policy would have made of their runs too."""
    rows = journal.rows(index.FAMILY, root)
    family = {"", *(row.pid for row in rows)}
    hearing = (leaf for _, leaf, _ in journal.log.stream(start, stop) if "heard" in leaf)
    return any(leaf["pid"] in family and not family.issuperset(leaf["heard"]) for leaf in hearing)


def _last(journal: Journal, pid: str) -> tuple[int, Leaf]:
    for row in journal.rows("pid = ?", pid):
        if (leaf := journal.log.leaf(row.last)).get("pid") == pid:
            return row.last, leaf
    raise journal.store.tampered(f"its index does not lead to process {pid}")
