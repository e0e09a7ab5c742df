"""`send` and `recv`. A message is a record of its recipient, made with the sender's outcome."""

from typing import Any

from libos.audit.records import Leaf
from libos.audit.values import freeze
from libos.capabilities.action import Action
from libos.errors import BadInput, InvalidCall
from libos.kernel import labels, trees
from libos.kernel.call import Call
from libos.kernel.history import INTERNAL, MAIL
from libos.kernel.primitives.ambient import Waiting
from libos.kernel.state import State


class Addressed(Call):
    """Written with a pid or a name, and judged by the name of the process that is meant."""

    effect = INTERNAL

    def actions(self, state: State) -> list[Action]:
        try:
            self.other = trees.addressed(self.run.journal, state, self.target)
        except BadInput as error:
            raise InvalidCall(str(error)) from None
        self.outward = self.effect == INTERNAL and self.other.fork != state.fork
        return [Action(self.op, self.other.spec["name"], self.args)]

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        super().annotate(actions, notes)
        notes["pid"] = self.other.pid

    def binding(self, state: State) -> str:
        return self.other.pid


class Send(Addressed):
    op = "send"

    def perform(self) -> None:
        message = {"from": self.run.pid, "sent": self.number, **labels.carries(self.run.state())}
        payload = self.run.discreet(freeze({"value": self.args["value"]}))
        trees.deliver(self.run.journal, self.other, message, payload)


class Receive(Waiting):
    op = "recv"
    awaits = MAIL

    def perform(self) -> list[Any]:
        state = self.run.state()
        if not state.mail:
            raise TimeoutError(f"No message came within {self.args['seconds']:g} s.")
        leaf, said = state.records.read(state.mail[0])
        self.extras["took"] = state.mail[0]
        labels.hear(self, leaf.get("from", ""), state.mail[0], leaf.get("carries", ()))
        return [leaf.get("from"), said["value"]]
