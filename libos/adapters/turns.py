"""One run of a framework's agent: the keys of its tool calls, and their way through the gate.

A key is `TURN.N/ACTION/AT/ID/NTH`. A provider's id alone won't do: some give `call_0` in every
reply, and some give none. N counts the finished turns of that name, NTH the repeats in this run.
"""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from hashlib import sha256
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from cbor2 import CBORError
from pydantic import BaseModel, RootModel

from libos.adapters import outcomes, sandbox
from libos.adapters.attempts import Args, Attempt
from libos.adapters.defaults import with_defaults
from libos.audit.values import canonical, freeze, thaw
from libos.capabilities.action import Action
from libos.errors import Deferred, InvalidCall, ToolError, Unrecordable
from libos.kernel.attached import Attached
from libos.kernel.history import EXTERNAL
from libos.kernel.matching import keys_of
from libos.kernel.process import Process
from libos.kernel.tools import Effect, simplify

END = "end"
_active: ContextVar["Turn | None"] = ContextVar("libos.turn", default=None)
active = _active.get
"""The turn that is running here, if any."""
_replayed: WeakKeyDictionary[object, dict[str, bool]] = WeakKeyDictionary()


def digest(*values: Any) -> str:
    return sha256(canonical(_plain([*values]))).hexdigest()[:16]


def _plain(args: Any) -> Any:
    if type(args) is dict and outcomes.SCALARS.issuperset(map(type, args.values())):
        return args
    return thaw(freeze(args, "args", _fields))


def _fields(value: Any) -> Any:
    """All that a model holds, but for a default that is made anew: no two calls would be equal."""
    if not isinstance(value, BaseModel) or isinstance(value, RootModel):
        return simplify(value)
    return with_defaults(type(value), dict(value), value.model_fields_set)


class Ledger:
    """The keys that a process has used. A program that is fed its past starts with none."""

    def __init__(self, proc: Process) -> None:
        self.proc, self.lock = proc, threading.Lock()
        self.open: dict[str, bool] = {}  # by key, oldest first: whether it still has no outcome
        self.taken: set[str] = set()  # by a call of this run
        if proc.run.scope.tape is None:
            proc.run.journal.read(self._load)
        else:
            self.open = _replayed.setdefault(proc.run.scope, {})

    def _load(self, _: None) -> None:
        state = self.proc.run.journal.state(self.proc.run.pid)
        self.open = {
            key: number in state.open for key, number in keys_of(state).items() if "/" in key
        }

    def turn(self, name: str | None, resumed: bool | str) -> "Turn":
        if isinstance(resumed, str):
            prefix = resumed
        elif name is None:
            prefix = next(reversed(self.open), "0.0").partition("/")[0]
        else:
            ended = next(n for n in count() if f"{name}.{n}/{END}" not in self.open)
            prefix = f"{name}.{ended}"
            if resumed and ended and not any(key.startswith(f"{prefix}/") for key in self.open):
                prefix = f"{name}.{ended - 1}"  # another worker has resumed it to its end
        self.taken = set()
        earlier = {key: open for key, open in self.open.items() if key.startswith(f"{prefix}/")}
        return Turn(self, prefix, earlier, bool(resumed))


class Turn:
    paused = False
    """A call of it was deferred, or the adapter says that the framework has paused."""
    deferred: Deferred | None = None
    """The latest request that it, or a sub-agent of it, waits for."""
    _waits = ""  # the key of that call

    def __init__(
        self,
        ledger: Ledger,
        prefix: str,
        earlier: dict[str, bool],
        resumed: bool,
        outer: "Turn | None" = None,
    ) -> None:
        self.proc, self.prefix = ledger.proc, prefix
        self.sessions: Any = outer.sessions if outer else None
        self.variables: dict[ContextVar[Any], Any] = outer.variables if outer else {}
        self._ledger, self._earlier, self._resumed, self._outer = ledger, earlier, resumed, outer

    @property
    def conversation(self) -> str:
        return self.proc.name.partition(":")[2]

    @property
    def waits(self) -> bool:
        """Whether a call of any turn had no outcome when this one began."""
        return any(self._ledger.open.values())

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
        key = f"{self.prefix}/{END}"
        self.proc.sync(self.proc.keyed(key).checkpoint(f"turn {self.prefix}"))
        self._ledger.open[key] = False

    def key(self, action: str, at: object = "", id: str | None = None) -> str:
        """For the next call of this run with that digest.

        A model that is asked again after a crash gives other ids. Its call is still the one that
        an earlier run of this turn made, unless the framework has already seen that one's result.
        """
        ledger, same = self._ledger, f"{self.prefix}/{action}/"
        stem = f"{same}{at}/{id or ''}/"
        with ledger.lock:
            repeats = 0
            while (key := f"{stem}{repeats}") in ledger.taken:
                repeats += 1
            if self._earlier and key not in self._earlier:
                for other, is_open in self._earlier.items():
                    free = other not in ledger.taken and (is_open or not self._resumed)
                    if free and other.startswith(same) and ">" not in other[len(same) :]:
                        key = other
                        break
            ledger.taken.add(key)
            ledger.open.setdefault(key, False)
        return key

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
        **how: Any,
    ) -> Any:
        """Run `function(args)` once, if the gate lets it. A `def` gets a thread.

        `args` are as the tool will get them, after the framework's validation. `id` is the
        provider's, and `at` tells this reply of the model from the turn's others: give both if the
        framework resumes in mid-turn. `declared` is the user's function, for its effect.
        `how` is as for `Attempt`.
        """
        try:
            args = _plain(dict(args))
            action = sha256(canonical([name, args])).hexdigest()[:16]
            key = self.key(action, at, id and id.replace(">", "%3E"))
        except (Unrecordable, UnicodeError, CBORError) as error:
            raise InvalidCall(f"The arguments of {name} can't be recorded: {error}") from None
        if self.deferred and self._waits == key:
            self.deferred = None
        proc = self.proc.keyed(key)
        if key in self._earlier:
            proc.run.journal.read(self._heed, key)
        inside = Turn(self._ledger, f"{key}>", self._earlier, self._resumed, self)
        marked: Any = getattr(declared, "__libos_tool__", (EXTERNAL,))
        attempt = Attempt(inside, Action("tool", name, args), function, effect or marked[0], **how)
        try:
            if builtin := getattr(declared, "__libos_builtin__", None):
                return await sandbox.run(builtin, proc, dict(args))
            value = await proc._make(attempt)
        except Deferred as deferred:
            self._pause(key, inside.deferred or (None if attempt.pause else deferred))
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

    def _pause(self, key: str, deferred: Deferred | None) -> None:
        """The same call, and those made inside it, can be made again in this run."""
        with self._ledger.lock:
            self._ledger.taken -= {each for each in self._ledger.taken if each.startswith(key)}
        turn: Turn | None = self
        while turn:
            turn.paused, turn.deferred, turn._waits = True, deferred or turn.deferred, key
            turn = turn._outer


class _Running:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def __enter__(self) -> Turn:
        variables = self._turn.variables
        self._tokens = [
            _active.set(self._turn),
            *map(ContextVar.set, variables, variables.values()),
        ]
        return self._turn

    def __exit__(self, *_: object) -> None:
        for token in self._tokens:
            token.var.reset(token)
