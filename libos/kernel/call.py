"""One call on its way through the gate. Each primitive is a subclass."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from libos.audit.records import Leaf
from libos.audit.values import Simplify, freeze, pair, thaw
from libos.capabilities.action import Action
from libos.errors import Deferred, Denied, Diverged, LibosError, Stopped, StoreError
from libos.kernel import failures, recorded
from libos.kernel.history import READ, Step
from libos.kernel.state import State

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

    from libos.capabilities.ledger import Account
    from libos.kernel.judge import Ruling
    from libos.kernel.run import Run, Scope
    from libos.kernel.scheduler import Pool, Ticket
    from libos.policy.windows import Counters

current: ContextVar["Call | None"] = ContextVar("libos.call", default=None)
"""The call whose host tool or guest is running, and so the parent of any call made here."""

UNWINDING = (Deferred, Diverged, Stopped, StoreError)
"""From a call made inside another, these interrupt the outer one. They are not its outcome."""

_NO_NOTES = freeze(None)


class Call:
    # What a primitive declares
    op: str
    effect = READ
    judged = True  # needs a grant and the policy's consent
    charged = False  # counts against the budget, even if it is not judged
    leaves = False  # runs host code or leaves the machine, so its intent is synced first
    is_async = False  # `perform` gives an awaitable at once; otherwise it needs a thread
    outlives = False  # even if it is aborted, it has something to put on record
    plain = False  # its jobs read nothing from the store, and cost little to run again
    heavy = False  # its jobs can take long, so they are kept off an event loop
    folder = False  # its target is a folder whose entries are judged one by one
    staged = False  # it is a command that sees no more than a branch
    unsplit = False  # its first action is a whole command line
    outward = False  # though it commits with its record, it reaches outside the fork that makes it

    # What the gate fills in
    key: str | None = None
    parent: "Call | None" = None
    around: "Call | None" = None  # like `parent`, but of any process
    depth = 0
    scope: "Scope | None" = None  # of the calls made inside it
    loop: "AbstractEventLoop | None" = None
    number = 0  # of its step
    intent = 0  # the position of the record under which it may run
    step: Step
    holds = False  # it has been that step's caller
    parked: "Future[None] | None" = None
    request_id: str | None = None  # what it waits for, if that is a person
    announced: str | None = None
    cancelled = False
    marks: Leaf | None = None  # for its request's leaf, from being judged
    rang = False  # it has waited until its time
    deadline = 0  # when its `time` budget runs out, if it has one
    clamped = 0  # when its wait would have ended, if that deadline comes first
    unready: "Counters | None" = None  # whose windows have to be read before it comes back
    comes_back = True  # if the gate sends it away for that
    crowded = False  # it waits for other calls to settle what they hold of its budget
    hurried = False  # it blocks an event loop, so it can't wait for other calls
    outcome: tuple[str | None, Any, Any] | None = None  # error kind, value, notes

    # What an attempt came to: an ending to record, or else an interruption
    ending: bytes | None = None
    started = False
    cause: BaseException | None = None
    escapes = False  # `cause` is raised to the caller
    ticket: "Ticket | None" = None  # for the slot that it runs in
    queued = False  # it had to wait for that
    expired = False  # its deadline cut it short
    task: "Task[Any] | None" = None  # that awaits what `perform` gave

    def __init__(self, run: "Run", target: str, args: Any, simplify: Simplify | None = None):
        """Takes a frozen copy, so that nothing the caller does later changes what runs."""
        self.run = run
        self.target = str.__str__(target) if isinstance(target, str) else repr(target)
        self.frozen = freeze(args, "args", simplify)
        self.args: dict[str, Any] = thaw(self.frozen)
        self.extras: Leaf = {}  # for the outcome's leaf

    # For a primitive to define

    def actions(self, state: State) -> list[Action]:
        """The canonical actions to judge, all of which must pass. Raises Denied if it has none."""
        return [Action(self.op, self.target, self.args)]

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        """Put on record what was judged, where that differs from the request as written."""
        _, target, args = actions[0]
        if target != self.target:
            notes["resolved"] = target
        if args is not self.args and args != self.args:
            notes["args"] = args

    def contents(self, actions: list[Action]) -> Leaf:
        """What an approver has to see besides the arguments, which only name it."""
        return {}

    def binding(self, state: State) -> str | None:
        """What an approval depends on, besides the action."""
        return None

    def afford(self, account: "Account") -> "Ruling | None":
        """Before each attempt under a budget: gives a deny, or may set `crowded`."""
        return None

    def pool(self) -> "Pool | None":
        """Where it needs a slot."""
        return None

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        """The arguments, as they go into the request's record."""
        return self.frozen

    def perform(self) -> Any:
        raise NotImplementedError

    def abort(self) -> None:
        """Stop `perform` early, from any thread."""

    def waiting(self) -> AbstractContextManager[Any]:
        """Entered while a call made inside this one waits for a person."""
        return self.parent.waiting() if self.parent else nullcontext()

    def abandoned(self) -> Leaf:
        """For the leaf of its cancellation or interruption: what it cost, with no outcome."""
        return {}

    def succeed(self, value: Any) -> None:
        self.end(None, freeze(value, "The result"))

    def fail(self, error: BaseException) -> None:
        self.cause = error
        if isinstance(error, UNWINDING) or not isinstance(error, Exception):
            self.escapes = True
        else:
            self.end_with(error)

    def conclude(self, state: State, recorded: bool) -> None:
        """In the job that settles it, before its outcome is, if that is to be `recorded`."""

    def present(self, value: Any, notes: Any) -> Any:
        return value

    # For the gate

    def end(self, kind: str | None, value: bytes, notes: Any = None) -> None:
        if kind:
            self.extras["error"] = kind
        self.ending = pair(value, _NO_NOTES if notes is None else freeze(notes))
        if self.run.secrets:
            self.ending = self.run.discreet(self.ending)

    def end_with(self, error: Exception) -> None:
        kind, arguments = failures.encode(error)
        self.end(kind, freeze(arguments))

    def again(self) -> None:
        """Forget an attempt that left no outcome on record."""
        self.ending = self.cause = self.ticket = self.task = None
        self.started = self.queued = self.expired = False
        self.intent, self.extras = 0, {}

    def restorer(self) -> Callable[[], None]:
        """Puts it back as it is now, for a job that runs again after its transaction was lost."""
        run, before, extras = self.run, vars(self).copy(), self.extras.copy()
        claimed, unclaimed = run.claimed.get(self.number) is self, run.unclaimed.copy()
        parked = self in run.parked

        def restore() -> None:
            run.policy_due = 0  # the record of a new policy may have been lost
            if not parked:
                run.parked.discard(self)
            if run.claimed.get(self.number) is self:
                del run.claimed[self.number]
            now = vars(self)  # another thread may be cancelling it
            for name in {*now} - {*before, "cancelled"}:
                del now[name]
            now |= {name: value for name, value in before.items() if name != "cancelled"}
            self.extras = extras.copy()
            run.unclaimed |= unclaimed
            run.claimed |= {self.number: self} if claimed else {}

        return restore

    def is_twin(self, other: "Call") -> bool:
        return (other.op, other.target, other.frozen) == (self.op, self.target, self.frozen)

    def identity(self) -> bytes:
        return recorded.identity(self.op, self.target, self.args, self.key)

    def result(self) -> Any:
        """Made from the recorded bytes alone, so that it is what a replay gives."""
        if self.outcome is None:
            raise LibosError("The call has no outcome.")
        kind, value, notes = self.outcome
        if kind is None:
            return self.present(value, notes)
        error = failures.decode(kind, value)
        if isinstance(error, LibosError):
            error.step = self.number
        if notes and isinstance(error, Denied):
            error.result = self.present(notes, None)
        raise error from self.cause
