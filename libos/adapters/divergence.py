"""A tape that says where a call differs from the one on record."""

from difflib import unified_diff
from typing import Any

from libos import limits
from libos.adapters.cassette import dump
from libos.audit.values import thaw
from libos.errors import BadInput, Diverged
from libos.kernel.call import Call
from libos.kernel.callers import Caller
from libos.kernel.history import Step
from libos.kernel.recorded import CONVERSATION, Recorded, describe
from libos.kernel.state import State
from libos.kernel.tape import Tape

_ABSENT = type("Absent", (), {"__repr__": lambda _: "nothing"})()


class Comparing(Tape):
    """`found` gets each divergence, as the program may swallow the error."""

    def __init__(self, state: State, found: list[str]) -> None:
        super().__init__(state, [step for step in state.steps if not step.parent])
        self._found = found

    async def play(self, call: Call, caller: Caller) -> bool:
        try:
            return await super().play(call, caller)
        except BadInput:  # its key is on record for another action
            error = call.run.journal.read(self._compare, call)
        call.run.stop(error)
        raise error

    def _divergence(self, waiting: Call, head: Step | None) -> Diverged:
        if self._strangers:
            return waiting.run.journal.read(self._compare, self._strangers[0])
        skipped = head and head.number not in self._turns
        now = f"{_brief(waiting)}, which came later" if skipped else "it was not cancelled"
        return waiting.run.journal.read(
            lambda _: self._at(head, now) if head else self._compare(waiting)
        )

    def _compare(self, call: Call) -> Diverged:
        unmet = [step for steps in self._unmet.values() for step in steps]
        if not unmet:
            return self._note(f"after its last step.\n  now: {_brief(call)}")
        first = min(unmet, key=lambda step: step.number)
        # Of calls that ran at once, it is the one that is most like this.
        beside = [step for step in unmet if step is first or step.first < (first.order or 0)]
        pairs = [(step, _request(Recorded(self._state, step))) for step in beside]
        now = _request(call)
        step, was = min(pairs, key=lambda pair: (len(_diff(pair[1], now)), pair[0].number))
        if {**was, "key": 0} != {**now, "key": 0}:  # a key often follows from the rest
            del was["key"], now["key"]
        path, before, after = _difference(was, now)
        lines = [
            line[: limits.DIVERGENCE_CHARS] for line in _diff(was, now)[: limits.DIVERGENCE_LINES]
        ]
        where = f"  first difference, at {path[1:]}:\n    was {before}\n    now {after}"
        return self._at(step, "\n".join([_brief(call), where, *lines]))

    def _at(self, step: Step, now: str) -> Diverged:
        was = _brief(Recorded(self._state, step))
        return self._note(f"at step {step.number}.\n  recorded: {was}\n  now:      {now}")

    def _note(self, text: str) -> Diverged:
        self._found.append(f"{self._state.spec['name']} diverged from its recording {text}")
        return Diverged(self._found[-1])


def _brief(call: Call | Recorded) -> str:
    return describe(call.op, call.target, call.args)


def _request(call: Call | Recorded) -> dict[str, Any]:
    args = call.args
    if call.op == "model":
        args = {**args, **{name: [*map(thaw, args[name])] for name in CONVERSATION}}
    return {"op": call.op, "target": call.target, "args": args, "key": call.key}


def _diff(was: Any, now: Any) -> list[str]:
    before, after = (dump(_shown(each)).splitlines() for each in (was, now))
    return [*unified_diff(before, after, "recorded", "now", lineterm="")]


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _shown(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_shown, value)]
    return value if isinstance(value, str | int | float | None) else repr(value)


def _difference(was: Any, now: Any, path: str = "") -> tuple[str, str, str]:
    if type(was) is type(now) and isinstance(was, dict | list):
        old, new = (it if isinstance(it, dict) else dict(enumerate(it)) for it in (was, now))
        for key in old | new:
            before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
            if before != after or type(before) is not type(after):
                inner = f"{path}.{key}" if isinstance(was, dict) else f"{path}[{key}]"
                return _difference(before, after, inner)
    texts = [repr(was), repr(now)]
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
    start = max(same - limits.DIVERGENCE_CHARS // 4, 0)
    before, after = (
        "..." * bool(start) + it[start : start + limits.DIVERGENCE_CHARS] for it in texts
    )
    return path, before, after
