"""One run of a framework's agent, and the way of its tool calls through the gate."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from cbor2 import CBORError

from libos.adapters import outcomes, sandbox
from libos.adapters.arguments import digest_plain, plain
from libos.adapters.attempts import Args, Attempt
from libos.adapters.ledger import Ledger
from libos.adapters.recording import Recorder, recorders
from libos.adapters.threads import followed
from libos.capabilities.action import Action
from libos.errors import Deferred, InvalidCall, ToolError, Unrecordable
from libos.kernel.attached import Attached
from libos.kernel.history import EXTERNAL
from libos.kernel.matching import keys_of
from libos.kernel.tools import Effect

_active: ContextVar["Turn | None"] = followed("libos.turn")
active = _active.get
"""The turn that is running here, if any."""


class Turn:
    paused = False
    """A call of it was deferred, or the adapter says that the framework has paused."""
    deferred: Deferred | None = None
    """The latest request that it, or a sub-agent of it, waits for."""
    _waits = ""  # the key of that call
    sessions: Any = None
    recorder: Recorder | None = None

    def __init__(
        self,
        ledger: Ledger,
        prefix: str,
        earlier: dict[str, bool],
        resumed: bool,
        outer: "Turn | None" = None,
    ) -> None:
        self.proc, self.prefix = ledger.proc, prefix
        self._ledger, self._earlier, self._resumed, self._outer = ledger, earlier, resumed, outer
        if outer:
            self.sessions, self.recorder = outer.sessions, outer.recorder

    @classmethod
    def begin(cls, ledger: Ledger, name: str | None, resumed: bool | str = False) -> "Turn":
        return cls(ledger, *ledger.begin(name, resumed), bool(resumed))

    @property
    def conversation(self) -> str:
        return self.proc.name.partition(":")[2]

    @property
    def waits(self) -> bool:
        """Whether a call of any turn had no outcome when this one began."""
        return bool(self._ledger.open)

    @property
    def in_tool(self) -> bool:
        """Whether it is a tool's, or that of an agent which a tool has started."""
        return self.prefix.endswith(">")

    def inner(self, resumed: bool) -> "Turn":
        return Turn(self._ledger, self.prefix, self._earlier, resumed, self)

    def running(self) -> "_Running":
        """Within this it is the active turn, and the SDKs' model calls are its own."""
        return _Running(self)

    def add_goal(self, text: str) -> None:
        """More of the user's own words. What a sub-agent is asked is a model's, and is left out."""
        if isinstance(self.proc, Attached) and not self._outer:
            self.proc.add_goal(text)

    def finish(self) -> None:
        """From here on, the same message is a new turn."""
        self._ledger.end(self.proc, self.prefix)

    def key(self, action: str, at: object = "", id: str | None = None) -> str:
        """For the next call of this run with that digest."""
        same, call = f"{self.prefix}/{action}/", f"{at}/{id or ''}/"
        return self._ledger.take(same, call, self._earlier, self._resumed)

    def call_sync(
        self, name: str, args: Mapping[str, Any], function: Callable[[Args], Any], **how: Any
    ) -> Any:
        """As `call`, from blocking code. It takes an `async def` too."""
        return self.proc.sync(self.call(name, args, function, **how))

    async def call(
        self,
        name: str,
        args: Mapping[str, Any],
        function: Callable[[Args], Any],
        *,
        id: str | None = None,
        at: object = "",
        declared: object = None,
        effect: Effect | None = None,
        afresh: bool = False,
        **how: Any,
    ) -> Any:
        """Run `function(args)` once, if the gate lets it. A `def` gets a thread.

        `args` are as the tool will get them, after the framework's validation. `id` is the
        provider's, and `at` tells this reply of the model from the turn's others: give both if the
        framework resumes in mid-turn. `declared` is the user's function, for its effect.
        With `afresh`, an agent that the tool starts is never resumed, but begins from its top.
        `how` is as for `Attempt`.
        """
        try:
            args = plain(dict(args))
            action = digest_plain(name, args)
            key = self.key(action, at, id and id.replace(">", "%3E"))
        except (Unrecordable, UnicodeError, CBORError) as error:
            raise InvalidCall(f"The arguments of {name} can't be recorded: {error}") from None
        if self.deferred and self._waits == key:
            self.deferred = None
        proc = self.proc.keyed(key)
        if key in self._earlier:
            proc.run.journal.read(self._heed, key)
        inside = Turn(self._ledger, f"{key}>", self._earlier, self._resumed and not afresh, self)
        marked: Any = getattr(declared, "__libos_tool__", (EXTERNAL,))
        attempt = Attempt(inside, Action("tool", name, args), function, effect or marked[0], **how)
        try:
            if builtin := getattr(declared, "__libos_builtin__", None):
                return await sandbox.run(builtin, proc, dict(args))
            value = await proc._make(attempt)
        except Deferred as deferred:
            self.pause(key, inside.deferred or (None if attempt.pause else deferred))
            if attempt.pause is None:
                raise
            failure: BaseException = attempt.pause
        except ToolError as error:
            raised = proc.run.journal.read(attempt.raised) if attempt.outcome else None
            failure = outcomes.revive(error, raised)
        else:
            if not isinstance(value, attempt.signals):
                return value
            failure = value
        raise failure

    def _heed(self, key: str) -> None:
        """A failure that the turn went on from stands: it may have got its way by a later call."""
        state = self.proc.run.journal.state(self.proc.run.pid)
        numbers = keys_of(state)
        if key in numbers and (step := state.steps[numbers[key] - 1]).failed:
            last = max(numbers.get(each, 0) for each in self._earlier)
            since = state.steps[step.number : last]
            step.heeded = any(step.refused or each.op == "model" for each in since)

    def pause(self, key: str, deferred: Deferred | None) -> None:
        self._ledger.give_back(key)
        turn: Turn | None = self
        while turn:
            turn.paused, turn.deferred, turn._waits = True, deferred or turn.deferred, key
            turn = turn._outer


class _Running:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def __enter__(self) -> Turn:
        turn = self._turn
        self._turns, self._recorders = _active.set(turn), recorders.set(turn.recorder)
        return turn

    def __exit__(self, *_: object) -> None:
        _active.reset(self._turns)
        recorders.reset(self._recorders)
