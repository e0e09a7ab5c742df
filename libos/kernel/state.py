"""All that is known of one process, as a fold over its records and those of its source."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from libos.audit.records import ERASED, Leaf, Records
from libos.capabilities import narrowing
from libos.capabilities.grants import Grant
from libos.errors import Erased, StoreError
from libos.kernel.history import NEVER, WAITING, History
from libos.kernel.transcript import Transcript

if TYPE_CHECKING:
    from libos.kernel.tracking import Tracker

ENDS = ("done", "failed", "killed")
OVER = ("done", "killed")  # a failed process can still be resumed
STATES = ("ready", "running", "waiting", "paused", *ENDS)
NO_SPEC: Leaf = {  # of a process that was erased
    **dict.fromkeys(("name", "goal", "user"), ERASED),
    **{key: {} for key in ("context", "settings", "enclosure", "budget")},
    **dict.fromkeys(("image", "workspace", "policy", "session")),
    "grants": [],
}


class State(History):
    def __init__(self, records: Records) -> None:
        super().__init__()
        self.records = records
        self.transcript = Transcript(records, self.messages)
        self.pid = ""
        self.origin = ""  # the process that it is, or is at last a fork of
        self.layers: list[tuple[str, int]] = []  # a cache of the worlds whose objects it sees
        self.source: str | None = None  # what it is a fork of
        self.parent: str | None = None  # what spawned it, or forked it within its family
        self.top = ""  # the first of its tree. An operator's fork starts a tree of its own
        self.root = ""  # the first of its family, which shares a ledger and takes in forks
        self.first = self.last = self.seq = self.started = 0
        self.spec: dict[str, Any] = {}  # the name, image, goal, context and so on, as at the start
        self.goal = 0  # the record of the latest that the user has added to it
        self.grants: dict[str, Grant] = {}
        self.restrictions: list[int] = []
        self.rest: str | None = None  # left with no owner, "ready" or "waiting" to be taken up
        self.base: str | None = None  # the tree that the user's folder is taken to have
        self.applied: list[tuple[str, str | None]] = []  # each apply's undo, and the base before it
        self.policy_path: str | None = None
        self.policy_digest = ""
        self.owner: str | None = None
        self.epoch = 0
        self.ended: str | None = None
        self.ended_by = 0  # the step whose error failed it
        self.ending: int | None = None  # the record that has its result, or says why it stopped
        self.paused: str | None = None  # who or what did that, such as "operator" or "fork"
        self.fork: str | None = None  # the nearest fork that it is, or is below
        self.rehearsal = False  # that fork's external effects defer
        self.restored = False  # so do these, as a store that was lost may have had them already
        self.later_goals: list[tuple[int, str]] = []  # that forks were given, each with its record
        self.model: str | None = None  # that answers in place of any that it asks for
        self.eras: list[tuple[int, str]] = []  # the pid that its past had, up to each fork
        self.keys: dict[str, int] = {}  # a cache of the keys of `keyed`
        self.labels: frozenset[str] = frozenset()
        self.lifted: dict[str, int] = {}  # by label: where a person last released it
        self.votes: dict[int, list[int]] = {}  # by request's record: approvals short of a quorum
        self.standing: list[int] = []  # the approvals that are remembered
        self.erased = 0  # the first record that erased it, which holds what had to outlast that
        self.tracker: Tracker | None = None  # a cache of what its policy makes of its steps

    @property
    def state(self) -> str:
        if self.ended:
            return self.ended
        if self.paused:
            return "paused"
        if self.requests or any(self.due(step) for step in self.waits.values()):
            return "waiting"
        if self.owner or self.loans:
            return "running"
        return "waiting" if self.rest and self.wake else "ready"

    @property
    def cwd(self) -> str:
        return str(self.spec.get("cwd", "."))

    @property
    def wake(self) -> int | None:
        """When a scheduler should run it again. None if only a new record can bring that about."""
        if self.ended or self.paused or not self.rest:
            return None
        times = [
            self.due(step) if step.status is WAITING else 0 if step.answer else NEVER
            for step in self.open.values()
            if not step.cancelled
        ]
        time = min(times, default=0) if self.rest == "waiting" else 0
        return None if time == NEVER else time

    def check_whole(self) -> "State":
        """For whatever needs its payloads."""
        if self.erased:
            day = time.strftime("%F", time.gmtime(self.records.leaf(self.erased)["time"] / 1000))
            own = [step.number for step in self.steps if step.call > self.first]
            steps = f" and of steps {own[0]} to {own[-1]}" if own else ""
            raise Erased(
                f"Process {self.pid} was erased on {day}, by record {self.erased}. The text of its "
                f"start{steps} is gone. `agentctl log {self.pid}` shows what is left."
            )
        if self.records.partial:  # reading says so if the bundle left them out
            for position in (self.first, *(step.call for step in self.steps[-1:])):
                self.records.read(position)
        return self

    def fold(self, position: int, leaf: Leaf) -> None:
        transition = self.TRANSITIONS.get(leaf["kind"])
        if transition is None:
            raise StoreError(f"Record {position} is of a kind that needs a newer libos.")
        transition(self, position, leaf)
        if "labels" in leaf:
            self.labels = self.labels.union(leaf["labels"])
        self.last, self.seq, self.time = position, leaf["seq"], leaf["time"]

    def on_start(self, position: int, leaf: Leaf) -> None:
        self.pid = self.origin = self.root = self.top = leaf["pid"]
        if "parent" in leaf:
            self.parent, self.root, self.top = leaf["parent"], leaf["root"], leaf["top"]
        self.rest, self.paused = leaf.get("rest"), leaf.get("paused")
        self.fork, self.rehearsal = leaf.get("fork"), "rehearsal" in leaf
        self.invented = position if "invented" in leaf else 0
        self.restored = "restored" in leaf
        self.first, self.started = position, leaf["time"]
        self.base = leaf.get("tree")
        self.branch(position, self.base)
        self.spec = self.records.read_or(position, NO_SPEC)[1]
        self.grants = _parse(leaf, self.spec)
        for id, within in self.spec.get("within", {}).items():
            self.grants[id] = narrowing.unpack(self.grants[id], within)
        self.policy_path, self.policy_digest = self.spec["policy"], leaf["policy"]

    def on_fork(self, position: int, leaf: Leaf) -> None:
        self.cut()
        self.applied, self.standing, self.votes, self.labels = [], [], {}, frozenset()
        self.eras.append((position, self.pid))
        self.pid, self.source = leaf["pid"], leaf["source"]
        self.first, self.started, self.top = position, leaf["time"], leaf.get("top") or self.pid
        self.owner = self.ended = self.ending = self.rest = None
        self.parent = leaf.get("parent")
        for at in sorted({*leaf["restrictions"]} - {*self.restrictions}):
            self.on_restrict(at, self.records.leaf(at))
        self.paused, self.fork, self.rehearsal = "fork", self.pid, "live" not in leaf
        self.restored = "restored" in leaf
        self.replaced += [position] if leaf.get("model") != self.model or "replaced" in leaf else []
        self.model = leaf.get("model")
        self.policy_path = self.records.read_or(position, None)[1]
        self.policy_digest = leaf["policy"]

    def on_own(self, position: int, leaf: Leaf) -> None:
        self.interrupt(list(self.open.values()))
        if "top" in leaf:
            self.rewind(self.ended_by)
        self.owner, self.epoch = leaf["owner"], leaf["epoch"]
        self.ended, self.ended_by, self.ending, self.rest = None, 0, None, None
        if self.paused in ("fork", "divergence"):
            self.paused = None
        self.policy_digest = leaf["policy"]
        if "payload" in leaf:
            self.policy_path = self.records.read_or(position, NO_SPEC)[1]["policy"]

    def on_release(self, position: int, leaf: Leaf) -> None:
        self.interrupt(list(self.open.values()))
        self.owner, self.rest = None, leaf.get("rest")
        if self.rest == "waiting":
            self.settled = position
        if self.ended or "as" not in leaf:
            return
        self.ending = position
        if leaf["as"] == "paused":
            self.paused = self.paused or "divergence"
        else:
            self._finish(leaf["as"], leaf.get("step", 0))

    def on_kill(self, position: int, leaf: Leaf) -> None:
        self.ending = position
        self._finish("killed", 0)

    def _finish(self, how: str, step: int) -> None:
        self.ended, self.ended_by = how, step
        if how != "failed":  # which can be resumed
            self.withdraw(list(self.open.values()))
        self.give_up(list(self.loans.values()))

    def on_pause(self, position: int, leaf: Leaf) -> None:
        self.paused = leaf["as"]
        if "why" in leaf:
            self.ending = position

    def on_restore(self, position: int, leaf: Leaf) -> None:
        """What was approved or permitted may have been used since."""
        self.interrupt(list(self.open.values()))
        self.give_up(list(self.open.values()))
        for step in self.steps:
            step.approval = None
        self.standing, self.votes, self.owner = [], {}, None
        self.paused, self.restored = self.paused or leaf["as"], True

    def on_unpause(self, position: int, leaf: Leaf) -> None:
        self.paused = None
        self.rest = leaf.get("rest", self.rest)
        if not self.ended:
            self.ending = None

    def on_policy(self, position: int, leaf: Leaf) -> None:
        self.policy_digest = leaf["policy"]

    def on_label(self, position: int, leaf: Leaf) -> None:
        self.labels = self.labels.difference(leaf.get("lifted", ()))
        self.lifted |= dict.fromkeys(leaf.get("lifted", ()), position)

    def on_vote(self, position: int, leaf: Leaf) -> None:
        self.votes.setdefault(self.steps[leaf["step"] - 1].call, []).append(position)

    def on_answer(self, position: int, leaf: Leaf) -> None:
        super().on_answer(position, leaf)
        self.standing += [position] if "remembered" in leaf else []

    def on_checkpoint(self, position: int, leaf: Leaf) -> None:
        """A name that a person or a program chose is in a payload, where it can be erased."""
        if leaf["checkpoint"] != 1:
            return super().on_checkpoint(position, leaf)
        named = self.steps[leaf["step"] - 1].call if "step" in leaf else position
        if said := self.records.read_or(named, None)[1]:
            self.checkpoints[said[1]["target"] if "step" in leaf else said] = position

    def on_goal(self, position: int, leaf: Leaf) -> None:
        self.goal = position
        if "replaced" in leaf:
            self.replaced.append(position)
            goal = self.records.read_or(position, ERASED)[1]
            self.spec = self.spec | ({"goal": goal} if "first" in leaf else {})
            self.later_goals += [] if "first" in leaf else [(position, goal)]

    def on_grant(self, position: int, leaf: Leaf) -> None:
        self.grants |= _parse(leaf, self.records.read_or(position, NO_SPEC)[1])

    def on_restrict(self, position: int, leaf: Leaf) -> None:
        to = _parse(leaf, self.records.read_or(position, NO_SPEC)[1])
        self.grants = narrowing.restrict(self.grants, [*to.values()])
        self.restrictions.append(position)

    def on_apply(self, position: int, leaf: Leaf) -> None:
        self.applied.append((leaf["undo"], self.base))
        self.base = leaf["tree"]

    def on_undo(self, position: int, leaf: Leaf) -> None:
        self.base = self.applied.pop()[1]

    def on_discard(self, position: int, leaf: Leaf) -> None:
        self.branch(position, self.base)
        self.asides.clear()

    def on_salvage(self, position: int, leaf: Leaf) -> None:
        self.branch(position, leaf["tree"])
        self.asides.clear()

    def on_erase(self, position: int, leaf: Leaf) -> None:
        """Its labels stay, and so does all that the ledger has of it."""
        self.erased = self.erased or position
        self.spec = NO_SPEC | self.records.read_or(self.erased, {})[1].get("spec", {})
        self.grants, self.keys, self.checkpoints, self.asides = {}, {}, {}, {}
        self.standing, self.applied, self.trees, self.later_goals = [], [], [], []
        self.policy_path = self.tree = self.base = self.tracker = None
        self.transcript = Transcript(self.records, self.messages)

    def on_account(self, position: int, leaf: Leaf) -> None:
        """These change only what processes share and is folded apart: the ledger, or objects."""

    TRANSITIONS: ClassVar[dict[str, Callable[["State", int, Leaf], None]]] = {
        "call": History.on_call,
        "outcome": History.on_outcome,
        "redeem": History.on_redeem,
        "aside": History.on_aside,
        "salvage": on_salvage,
        "cancel": History.on_cancel,
        "interrupt": History.on_interrupt,
        "answer": on_answer,
        "vote": on_vote,
        "label": on_label,
        "checkpoint": on_checkpoint,
        "start": on_start,
        "fork": on_fork,
        "own": on_own,
        "release": on_release,
        "kill": on_kill,
        "pause": on_pause,
        "unpause": on_unpause,
        "restore": on_restore,
        "grant": on_grant,
        "restrict": on_restrict,
        "policy": on_policy,
        "goal": on_goal,
        "revoke": on_account,
        "object": on_account,
        "mail": History.on_mail,
        "child": History.on_child,
        "apply": on_apply,
        "undo": on_undo,
        "discard": on_discard,
        "erase": on_erase,
    }


def _parse(leaf: Leaf, payload: dict[str, Any]) -> dict[str, Grant]:
    pairs = () if payload is NO_SPEC else zip(leaf["grants"], payload["grants"], strict=True)
    return {id: Grant.parse(spec, id, leaf["time"]) for id, spec in pairs}


Chain = Callable[[str], list[tuple[int, Leaf]]]


def inherited(records: Records, chain: Chain, pid: str) -> list[tuple[int, Leaf]]:
    """A fork's past is its source's records up to the cut, and so on back to the first process."""
    parts = [chain(pid)]
    cut = parts[0][-1][0]
    opening = parts[0][0][1]
    while opening["kind"] == "fork":
        cut = min(cut, opening["cut"])
        source = chain(opening["source"])
        if source[-1][0] < cut:
            raise records.store.tampered(f"records of process {opening['source']} are missing")
        parts.append([record for record in source if record[0] <= cut])
        opening = source[0][1]
    return [record for part in reversed(parts) for record in part]


def fold_state(records: Records, chain: Chain, pid: str) -> State:
    state = State(records)
    for position, leaf in inherited(records, chain, pid):
        state.fold(position, leaf)
    return state
