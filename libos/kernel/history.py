"""A process's steps, as a fold over its records. A step says where its payloads are, no more."""

import time
from collections.abc import Iterable
from hashlib import sha256
from heapq import heappop, heappush

from libos.audit.records import Leaf

# A step's status.
OPEN = "open"  # to be judged, for the first time or again
RUNNING = "running"
DEFERRED = "deferred"  # waits for an approval
ASKING = "asking"  # waits for the reply to a question
UNKNOWN = "unknown"  # may have happened; waits for someone to say
WAITING = "waiting"  # for a message, a child or a time
PERMITTED = "permitted"  # someone else may perform it, once they have redeemed the permit
LENT = "lent"  # someone else performs it, and has yet to report
ENDED = "ended"
FOR_A_PERSON = (DEFERRED, ASKING, UNKNOWN)

# What repeating a call would do.
READ, IDEMPOTENT, EXTERNAL = "read", "idempotent", "external"
INTERNAL = "internal"  # commits with its record, so it is never half done
QUESTION = "question"

MAIL = "mail"  # what a step awaits, if not the child with that pid
NEVER = 2**62


class Step:
    """One call. The integers other than `number` and `parent` are positions in the log."""

    __slots__ = (
        *("answer", "approval", "call", "cancelled", "effect", "failed", "first", "identity"),
        *("loose", "nonce", "number", "op", "order", "outcome", "parent", "patience", "status"),
        *("doubt", "refused", "time", "uses", "awaits", "until", "took", "raises", "lent"),
        *("redeem", "streams", "heeded", "paid"),
    )

    def __init__(self, position: int, leaf: Leaf, patience: int) -> None:
        self.number: int = leaf["step"]
        self.op: str = leaf["op"]
        self.parent: int = leaf.get("parent", 0)
        self.time: int = leaf["time"]
        self.nonce: str = leaf["payload"]  # salted, so it is unique and survives a retry
        self.first = self.call = position
        self.effect = READ
        self.status = OPEN
        self.uses: tuple[str, ...] | None = None  # set once it has been admitted, and so paid for
        self.paid = 0  # when that was
        self.answer: int | None = None  # to what it waits for now
        self.approval: int | None = None
        self.outcome: int | None = None
        self.doubt: int | None = None  # says why the outcome is unknown
        self.order: int | None = None  # where the agent saw it end
        self.failed = self.cancelled = self.raises = False
        self.refused = True  # its latest verdict did not let it run
        self.loose = False  # a resumed program may or may not make this call again
        self.patience = patience  # ms that the program took to make it, or to cancel it
        self.awaits: str | None = None
        self.until = NEVER  # when it stops waiting in any case
        self.took: int | None = None  # the message that it received
        self.identity: bytes | None = None  # a cache of its request's digest
        self.lent = "lent" in leaf  # it is for someone else to perform
        self.redeem: int | None = None
        self.heeded = False  # a turn that is being repeated went on from its failure
        self.streams = "streams" in leaf  # the program sees some of its result before its end

    @property
    def overdue(self) -> bool:
        """Its permit or its report is, though no record says so yet."""
        return self.status in (PERMITTED, LENT) and self.until <= time.time() * 1000

    def request_id(self, pid: str) -> str:
        return sha256(f"{pid} {self.call}".encode()).hexdigest()[:12]


class History:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.open: dict[int, Step] = {}  # all that have not ended
        self.requests: dict[int, Step] = {}  # those that no person has answered yet
        self.requests_changed = False
        self.waits: dict[int, Step] = {}  # those that await a message or a child
        self.loans: dict[int, Step] = {}  # external effects that someone else is performing
        self.mail: list[int] = []  # a heap of the messages not yet received
        self.children: dict[str, Leaf | None] = {}  # with the record that says how each ended
        self.merged: dict[str, str] = {}  # by child: its tree as it was last merged
        self.settled = 0  # what came before this position is no part of a crash
        self.since = 0  # how many steps came before the latest `restart`
        self.keyed: list[Step] = []
        self.messages: list[int] = []  # the records that add to the transcript
        self.checkpoints: dict[str, int] = {}
        self.replaced: list[int] = []  # the records with which a fork had something otherwise
        self.invented = 0  # from where its past, or its parent's, has an invented result
        self.tree: str | None = None
        self.trees: list[tuple[int, str]] = []  # each that the branch has been, from a position on
        self.asides: dict[int, int] = {}  # by step: the record of a command's uncommitted changes
        self.time = 0

    def _move(self, step: Step, status: str) -> None:
        step.status, step.answer = status, None
        if status is ENDED:
            self.open.pop(step.number, None)
        else:
            self.open[step.number] = step
        if step.lent:
            step.loose = self.requests_changed = True
            self.loans.pop(step.number, None)
            if status is LENT and step.effect == EXTERNAL:
                self.loans[step.number] = step
        if step.awaits:
            self.requests_changed = True
            if status is WAITING:
                self.waits[step.number] = step
            else:
                self.waits.pop(step.number, None)
        if status in FOR_A_PERSON:
            self.requests[step.number] = step
            step.loose |= step.raises  # the program goes on without it, and may come back later
            self.requests_changed = True
        elif step.number in self.requests:
            del self.requests[step.number]
            self.requests_changed = True

    def on_call(self, position: int, leaf: Leaf) -> None:
        if leaf["step"] > len(self.steps):
            self.steps.append(Step(position, leaf, leaf["time"] - self.time))
            if "keyed" in leaf:
                self.keyed.append(self.steps[-1])
        step = self.steps[leaf["step"] - 1]
        step.call, step.effect, step.outcome, step.doubt = position, leaf["effect"], None, None
        step.raises, step.failed = "raises" in leaf, False
        if "messages" in leaf:
            self.messages.append(position)
        step.refused = leaf["verdict"] != "permit" and "approval" not in leaf
        if not step.refused:
            if step.uses is None:
                step.paid = leaf["time"]
            step.uses = (*(step.uses or ()), *leaf.get("uses", ()))
            if step.parent and step.effect == EXTERNAL:
                outer = self.steps[step.parent - 1]
                if outer.op == "exec":  # running it again could repeat this in other words
                    outer.effect = EXTERNAL
            if step.lent:
                step.until, step.redeem = leaf["lent"], None
                return self._move(step, PERMITTED if "permit" in leaf else LENT)
            if "until" in leaf:
                step.awaits, step.until = leaf.get("awaits"), leaf["until"]
                return self._move(step, WAITING)
            self._move(step, ASKING if step.effect == QUESTION else RUNNING)
        else:
            step.approval = None
            self._move(step, DEFERRED if leaf["verdict"] == "defer" else OPEN)

    def on_redeem(self, position: int, leaf: Leaf) -> None:
        step = self.steps[leaf["step"] - 1]
        step.until, step.redeem = leaf["lent"], position
        self._move(step, LENT)

    def on_outcome(self, position: int, leaf: Leaf) -> None:
        step = self.steps[leaf["step"] - 1]
        step.outcome, step.failed = position, "error" in leaf
        if step.order is None:
            step.order = step.first if "early" in leaf else position
        if "tree" in leaf:
            self.branch(position, leaf["tree"])
            self.asides.pop(leaf.get("commits", step.number), None)
        if "messages" in leaf:
            self.messages.append(position)
        if "replaced" in leaf:
            self.replaced.append(position)
            self.invented = self.invented or position
        elif "checkpoint" in leaf:
            self.on_checkpoint(position, leaf)
        if step.effect == INTERNAL or "child" in leaf:
            self._take_effect(step, leaf)
        self._end(step)

    def _take_effect(self, step: Step, leaf: Leaf) -> None:
        if "took" in leaf:
            step.took = heappop(self.mail)
        elif "child" in leaf:
            self.children[leaf["child"]] = None
        elif "merged" in leaf:
            self.merged.update(leaf["merged"])
        elif "restart" in leaf:
            self.since = step.number

    def on_mail(self, position: int, leaf: Leaf) -> None:
        heappush(self.mail, position)

    def on_child(self, position: int, leaf: Leaf) -> None:
        self.children[leaf["child"]] = leaf if "as" in leaf else None

    def changed_after(self, position: int) -> list[tuple[int, Step]]:
        """Each step with a later call, outcome or cancellation, in the order of the latest."""
        found = []
        for step in reversed(self.steps):
            if (latest := max(step.call, step.outcome or 0, step.order or 0)) > position:
                found.append((latest, step))
        return sorted(found, key=lambda pair: pair[0])

    def due(self, step: Step) -> int:
        """The time from which a step that is waiting can go on."""
        there = self.mail if step.awaits == MAIL else self.children.get(step.awaits or "")
        return 0 if there else step.until

    def on_aside(self, position: int, leaf: Leaf) -> None:
        self.asides[leaf["step"]] = position

    def branch(self, position: int, tree: str | None) -> None:
        self.tree = tree
        if tree:
            self.trees.append((position, tree))

    def on_cancel(self, position: int, leaf: Leaf) -> None:
        step = self.steps[leaf["step"] - 1]
        step.order, step.cancelled = position, True
        step.patience = max(step.patience, leaf["time"] - step.time)
        if step.took is not None:  # the program never saw it, so it is still to be delivered
            heappush(self.mail, step.took)
            step.took = step.outcome = None
        if step.status is RUNNING and step.effect == EXTERNAL:
            self._move(step, UNKNOWN)
        elif step.status is not UNKNOWN:
            self._end(step)

    def on_interrupt(self, position: int, leaf: Leaf) -> None:
        step = self.steps[leaf["step"] - 1]
        step.doubt = position
        if step.lent:
            self.give_up([step])
        elif "unstarted" not in leaf:
            self.interrupt([step])
        elif step.cancelled:
            self._end(step)
        else:
            self._move(step, OPEN)

    def on_answer(self, position: int, leaf: Leaf) -> None:
        step = self.steps[leaf["step"] - 1]
        if step.status is LENT:
            self.give_up([step])
        step.answer = position
        if leaf["answer"] == "approve":
            step.approval = position
        self.requests.pop(step.number, None)
        self.requests_changed = True

    def on_checkpoint(self, position: int, leaf: Leaf) -> None:
        self.checkpoints[leaf["checkpoint"]] = position

    def _end(self, step: Step) -> None:
        self._move(step, ENDED)
        if self.open and step.number < len(self.steps):
            self.withdraw([child for child in self.open.values() if child.parent == step.number])

    def withdraw(self, steps: Iterable[Step]) -> None:
        """Nobody will wait for these any more. What may have happened still needs an answer."""
        for step in steps:
            if step.status is LENT:
                self.give_up([step])
            elif step.status not in (RUNNING, UNKNOWN):
                self._end(step)

    def give_up(self, steps: Iterable[Step]) -> None:
        """Expect no report of these. One that comes after all is still taken."""
        for step in steps:
            if step.status in (PERMITTED, LENT):
                self._move(step, UNKNOWN if step.effect == EXTERNAL else OPEN)

    def interrupt(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.status is RUNNING:
                self._move(step, UNKNOWN if step.effect == EXTERNAL else OPEN)

    def cut(self) -> None:
        """Become the past of a fork, which inherits no approval and pays for what it asks again."""
        self.interrupt(list(self.open.values()))
        self.give_up(list(self.open.values()))  # its source's permit can be redeemed after the cut
        for step in self.steps:
            step.approval = step.uses = step.took = None
            if step.status in (DEFERRED, ASKING, WAITING):
                self._move(step, OPEN)
        self.mail, self.children = [], {}
        self.requests_changed = True

    def rewind(self, ended_by: int) -> None:
        """Prepare to run from the top, after a crash or after step `ended_by` failed the process.

        What happened while the program was going down is no part of its next attempt: calls that
        it cancelled then are made again, and calls that it finished then are not required.
        """
        if not self.steps:
            return
        top = [step for step in self.steps if not step.parent]
        since = max(step.first if step.cancelled else step.order or step.first for step in top)
        failing = self.steps[ended_by - 1] if ended_by else None
        while failing and failing.failed and failing.order and is_retried(failing):
            siblings = [step for step in self.steps if step.parent == failing.parent]
            for step in siblings:
                if step.order and step.order > failing.order and not step.cancelled:
                    step.loose = True
            since = min(since, failing.order)
            self._reopen(failing)
            children = [step for step in self.steps if step.parent == failing.number]
            failing = max(children, key=lambda step: step.order or 0, default=None)
        for step in self.steps:
            if step.cancelled and step.order and step.order > max(since, self.settled):
                step.cancelled, step.order = False, step.outcome
                step.loose = step.outcome is not None
                if step.status is ENDED and step.outcome is None:
                    self._reopen(step)

    def _reopen(self, step: Step) -> None:
        step.outcome = step.order = None
        step.failed = step.loose = False
        self._move(step, OPEN)


def is_retried(step: Step) -> bool:
    if step.heeded:
        return False
    return step.effect in (READ, IDEMPOTENT) or step.refused or step.op in ("wait", "send", "recv")
