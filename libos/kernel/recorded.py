"""A request as the log has it. Its payload is a pair: the arguments as written, and notes."""

import os
import reprlib
from hashlib import sha256
from typing import Any

from libos.audit.records import Leaf
from libos.audit.values import canonical, thaw
from libos.capabilities.action import Action
from libos.kernel.history import Step
from libos.kernel.state import State

CONVERSATION = ("messages", "tools")  # the arguments of `model` that the transcript holds

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxdict = 20


def identity(op: str, target: str, args: Any, key: str | None) -> bytes:
    """What a call meets its record by."""
    return sha256(canonical([op, target, args, key])).digest()


def describe(op: str, target: str, args: Any) -> str:
    if op == "model":  # what differs is nearly always the latest message
        last = [thaw(message) for message in args["messages"][-1:]]
        args = {"messages": len(args["messages"]), "last": last, "tools": len(args["tools"])}
    return f"{op} {target!r} {_brief.repr(args)}"


def implied(notes: dict[str, Any]) -> list[Action]:
    """The other actions that a call was judged as."""
    return [Action(op, os.fsdecode(at), args) for op, at, args in notes.get("also", ())]


class Recorded:
    def __init__(self, state: State, step: Step, record: tuple[Leaf, Any] | None = None) -> None:
        """`record` is the step's call, if that has been read already."""
        self._state = state
        self.leaf, (self._args, self.notes) = record or state.records.read(step.call)
        self.op: str = step.op
        self.target: str = self.notes["target"]
        self.key: str | None = self.notes.get("key")

    @property
    def args(self) -> dict[str, Any]:
        args: dict[str, Any] = self._args
        if self.op == "model":
            unpack = self._state.transcript.unpack
            return {**args, **{name: unpack(args[name]) for name in CONVERSATION}}
        return args

    def action(self, whole: bool = True) -> Action:
        """What was judged. Unless `whole`, of a conversation only the messages that were new."""
        args = self.notes.get("args", self._args)
        if self.op == "model" and whole:
            args = {**args, **{name: [*map(thaw, self.args[name])] for name in CONVERSATION}}
        elif self.op == "model":
            args = {"new": [*map(thaw, self.notes["new"])], "options": args["options"]}
        return Action(self.op, self.notes.get("resolved", self.target), args)


def identity_of(state: State, step: Step, record: Any = None) -> bytes:
    if step.identity is None:
        request = Recorded(state, step, record)
        step.identity = identity(request.op, request.target, request.args, request.key)
    return step.identity
