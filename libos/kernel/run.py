"""One owner's hold on a process: what is loaded for it, and which of its calls are in flight."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.audit.values import freeze, map_text, thaw
from libos.capabilities import narrowing
from libos.capabilities.grants import Grant
from libos.capabilities.ledger import Account
from libos.errors import LibosError, Stopped
from libos.kernel import gate, policies
from libos.kernel.approvals import Request
from libos.kernel.call import Call
from libos.kernel.history import EXTERNAL, NEVER, OPEN, WAITING
from libos.kernel.journal import Journal
from libos.kernel.judge import Authority
from libos.kernel.progress import Progress
from libos.kernel.protected import protected_for
from libos.kernel.reports import StepReport, report_step
from libos.kernel.review import relabel
from libos.kernel.scheduler import Share, share_settings
from libos.kernel.situations import situation_of
from libos.kernel.state import State
from libos.kernel.tape import Tape
from libos.kernel.tracking import origin_of
from libos.network.secrets import NONE, Secrets
from libos.policy.policy import Policy
from libos.policy.situation import Situation

if TYPE_CHECKING:
    from libos.kernel.dispatcher import Dispatcher
    from libos.kernel.tools import HostTool


@dataclass(frozen=True)
class Watch:
    """Callbacks for live calls, from any thread. What is replayed is not reported again."""

    text: Callable[[str], None] | None = None
    """A piece of a model's reply, before the reply is recorded."""
    step: Callable[[StepReport], None] | None = None
    request: Callable[[Request], None] | None = None
    hidden: Callable[[list[str]], None] | None = None
    """The paths that a command which is about to start will not see."""
    terminal: bool = False
    """A `command:` image gets this OS process's own stdin, stdout and stderr."""


class Scope:
    """The calls of a program, or those made inside one call."""

    def __init__(self, tape: Tape | None = None) -> None:
        self.tape = tape
        self.calls: set[Call] = set()
        self.sent_back: dict[Call, Future[None]] = {}
        """By the gate, before they had a step. Each future is done when its call has been back."""
        self.moves = 0  # calls in and out, by which one can tell that it was not alone


class Run:
    def __init__(
        self,
        journal: Journal,
        state: State,
        policy: Policy,
        loaded: Iterable[str | Path] = (),
        secrets: Secrets = NONE,
    ) -> None:
        self.secrets = secrets
        self.journal, self.policy = journal, policy
        self.pid, self.spec, self.epoch = state.pid, state.spec, state.epoch
        self.parent = state.spec.get("parent")
        self.goal: Any = state.spec["goal"]  # or the state that it last restarted with
        self.origin = origin_of(state.origin, state.root, state.spec)
        self.workspace, self._no_history = self.origin.workspace, Situation(self.origin.actor)
        # What no grant of this process reads, or writes. Both hold for its descendants too.
        self.sealed = [*map(str, secrets.files), *state.spec.get("sealed", ())]
        if journal.log.key and journal.log.key.agent:
            self.sealed.append(journal.log.key.agent)
        self.guarded: list[str] = []
        self._guard([*state.spec.get("guarded", ()), *loaded, *policy.files])
        self.policy_due = 0  # when its policy's file is next looked at
        self.tools: dict[str, HostTool] = {}
        self.references: dict[str, str] = {}  # FILE:FUNCTION, for those that came from an image
        self.images: dict[Any, Any] = {}  # of its children, as they were read
        self.dispatcher: Dispatcher | None = None
        self.rest: str | None = None  # how it is left, if it is let go of before its end
        self.released = False
        self.restarted = 0  # its scope's moves at its latest restart
        self.eras, self.model = state.eras, state.model
        self._later_goals = [*state.later_goals]
        self.ceiling: list[Grant] | None = None
        self.watch = Watch()
        self.on_defer = "wait"
        self.replaying = False
        self.patient = False  # someone at a terminal answers its requests
        self.paused = False  # as of its latest record
        self.family = state.root
        image = state.spec["image"]
        watched = (image and not image["command"]) or "repeats" in state.spec["budget"]
        self.progress = Progress(bool(image and image["model"])) if watched else None
        self.scope = Scope()
        self.claimed: dict[int, Call] = {}  # by step
        self.unclaimed: set[int] = set()  # steps that may be open with no call waiting on them
        self.parked: set[Call] = set()
        self.unready: set[Call] = set()  # sent back by the gate, until windows have been read
        self.performing: set[Call] = set()
        self.stopped: LibosError | None = None
        self.notify: Callable[[], object] = lambda: None  # it has been stopped

    def _guard(self, files: Iterable[str | Path]) -> None:
        self.guarded = [*dict.fromkeys(map(str, [*self.guarded, *files]))]
        home = self.journal.store.root
        self.protected = protected_for(self.workspace, home, self.sealed, self.guarded)

    @property
    def share(self) -> Share:
        return Share(self.family, **share_settings(self.spec))

    def check(self) -> None:
        if self.stopped:
            raise copy(self.stopped)

    def stop(self, error: LibosError) -> None:
        """Close the gate to this owner, and wake its calls to find that out."""
        with self.journal.store.lock:
            self.stopped = self.stopped or error
            for call in [*self.parked]:
                self._wake(call)
            for ticket in filter(None, (call.ticket for call in [*self.performing])):
                ticket.pool.withdraw(ticket)
        self.notify()

    def suspend(self) -> None:
        """Stop it, to be run again from its records once what it waits for has come."""
        with self.journal.store.lock:
            if not self.stopped:
                held_by_pause = any(not c.holds or c.step.status is OPEN for c in self.parked)
                self.rest = "waiting" if self.idle() and not held_by_pause else "ready"
                self.stop(Stopped(f"Process {self.pid} was suspended."))

    def next_timer(self) -> int:
        """A deadline on a wait that has no time of its own is no reason to stay."""
        calls = (call for call in [*self.parked] if not call.rang and call.clamped != NEVER)
        steps = (call.step for call in calls if call.holds)
        return min((step.until for step in steps if step.status is WAITING), default=NEVER)

    def idle(self) -> bool:
        """Whether it only waits, and could be resumed from here."""

        def waits(call: Call) -> bool:
            inner = [*call.scope.calls] if call.scope and call.step.effect != EXTERNAL else []
            return call in self.parked or (bool(inner) and all(map(waits, inner)))

        calls = [*self.scope.calls]
        timers_only = all(call.op == "sleep" and call.target for call in calls)  # of `timeout`
        return not timers_only and all(map(waits, calls))

    def new_goals(self) -> list[str]:
        """Those that forks were given, each once, when the program has come to its cut."""
        here = self.scope.tape.position if self.scope.tape else NEVER
        due = [goal for at, goal in self._later_goals if at < here]
        del self._later_goals[: len(due)]
        return due

    def scope_in(self, call: Call) -> Scope:
        with self.journal.store.lock:
            call.scope = call.scope or Scope()
            return call.scope

    def forget(self, call: Call) -> None:
        """The caller is gone. A call that is still being performed keeps its step till it ends."""
        if self.claimed.get(call.number) is call and call not in self.performing:
            with self.journal.store.lock:
                self.leave(call)
        if self.parked or self.unready:
            self.parked.discard(call)
            self.unready.discard(call)

    def discreet(self, frozen: bytes) -> bytes:
        """A frozen value without any brokered secret, whichever tool or file it came from."""
        if not self.secrets or self.secrets.scrub(frozen) == frozen:
            return frozen
        return freeze(map_text(thaw(frozen), self.secrets.scrub))

    def report(self, call: Call) -> None:
        def read(_: None) -> StepReport:
            state = self.journal.state(self.pid)
            return report_step(state, state.steps[call.number - 1])

        if self.watch.step:
            self.watch.step(self.journal.read(read))

    # Inside a job

    def state(self) -> State:
        """The process's state, provided that this is still its owner."""
        state = self.journal.state(self.pid)
        if state.ended:
            self.stop(Stopped(f"Process {self.pid} was {state.ended}."))
        elif state.epoch != self.epoch or state.owner != self.journal.owners.mine:
            reason = "has another owner. After fork(), attach it again in the child."
            self.stop(Stopped(f"Process {self.pid} {reason}"))
        self.check()
        return state

    def leave(self, call: Call) -> None:
        self.performing.discard(call)
        if self.claimed.get(call.number) is call:
            del self.claimed[call.number]
            if call.outcome is None:
                self.unclaimed.add(call.number)

    def changed(self, state: State) -> None:
        """After each commit that has a record of this process, whoever wrote it."""
        self.paused = state.paused is not None
        if state.ended:
            self.stop(Stopped(f"Process {self.pid} was {state.ended}."))
        elif state.epoch > self.epoch or not state.owner:  # as its lease had run out
            self.stop(Stopped(f"Process {self.pid} has another owner."))
        if self.parked:
            free = [c for c in [*self.parked] if not gate.blocked(c, state) or _asks_anew(c, state)]
            for call in sorted(free, key=lambda call: call.number):
                self._wake(call)

    def _wake(self, call: Call) -> None:
        self.parked.discard(call)
        if (parked := call.parked) and not parked.done():
            parked.set_result(None)

    def authority(
        self, state: State, account: Account, paid: tuple[str, ...] | None, history: bool = True
    ) -> Authority:
        """`paid` are the uses that the step being judged has itself taken. `history` can take long
        to read, and is not needed for what is `live` or `frozen`."""
        used, grants = account.ledger.used, state.grants
        if paid:
            used = used | {id: used[id] - 1 for id in paid}
        if self.ceiling is not None:
            first = dict([*grants.items()][: len(self.spec["grants"])])
            grants = grants | narrowing.restrict(first, self.ceiling)
        if self.model:
            models = ((id, it) for id, it in grants.items() if "model" in it.ops)
            grants = grants | {f"{id}'": narrowing.stand_in(it, self.model) for id, it in models}
        policy, context, now = self.policy, self.spec["context"], self.journal.now
        situation = self._no_history
        if policy.historic and history:
            situation = situation_of(self, state, account)
        return Authority(grants, used, account, self.protected, policy, context, now, situation)

    def reload_policy(self, state: State, at_once: bool) -> None:
        """An answer can take days, and the action then runs under the policy in force."""
        journal = self.journal
        self.policy_due = journal.now + int(limits.RELOAD_SECONDS * 1000)
        self.policy = policies.in_force(self.policy, at_once)
        if self.policy.digest != state.policy_digest:
            journal.store.put_blobs({self.policy.digest: self.policy.text.encode()})
            journal.append(state, {"kind": "policy", "policy": self.policy.digest})
            self._guard(self.policy.files)
            relabel(journal, state, self.policy)

    def prepare_children(self, call: Call, state: State) -> None:
        """An interrupted call runs again against the records of the calls made inside it."""
        children = [step for step in state.steps[call.number :] if step.parent == call.number]
        call.scope = Scope(Tape(state, children, ordered=call.op == "code"))


def _asks_anew(call: Call, state: State) -> bool:
    step = state.requests.get(call.number)
    return step is not None and step.request_id(state.pid) != call.request_id
