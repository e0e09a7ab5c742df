"""`ask`: a question for a person. It waits beside the approvals, and the reply is its outcome."""

from libos.capabilities.action import Action
from libos.errors import InvalidCall
from libos.kernel.call import Call
from libos.kernel.history import QUESTION
from libos.kernel.state import State


class Ask(Call):
    op = "ask"
    effect = QUESTION

    def actions(self, state: State) -> list[Action]:
        if not isinstance(self.args["question"], str):
            raise InvalidCall("question must be text.")
        return super().actions(state)
