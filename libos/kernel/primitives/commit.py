"""The `fs.write` by which a command's changes reach the branch, once they are approved."""

from pathlib import Path

from libos import limits
from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.errors import Conflict, Denied
from libos.kernel import spares
from libos.kernel.call import Call
from libos.kernel.changesets import ChangeSet
from libos.kernel.failures import printable
from libos.kernel.history import INTERNAL
from libos.kernel.primitives.fs import also
from libos.kernel.run import Run
from libos.kernel.state import State


class Commit(Call):
    """The changes of a command that has run, where a rule wants them approved first."""

    op = "fs.write"
    effect = INTERNAL
    heavy = True

    def __init__(self, run: Run, step: int, changes: ChangeSet) -> None:
        super().__init__(run, ".", {"do": "commit", "step": step, "tree": changes.after})
        self._changes = changes

    def actions(self, state: State) -> list[Action]:
        try:
            self._tree = self._changes.onto(self.run.journal.store, state.tree)
        except Conflict as conflict:
            paths = printable(", ".join(conflict.paths[:5]))
            raise Denied(f"Another call has changed {paths} since the command ran.") from None
        return self._changes.actions(self.run.journal.store, Path(self.run.spec["workspace"]))

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        authority = self.run.authority(
            state := self.run.state(), self.run.journal.account(state), None
        )
        asked = [
            action.target for action in actions if authority.in_turn(action).verdict != "permit"
        ]
        paths = [*map(printable, asked[: limits.EXEC_LISTED_PATHS])]
        notes["args"] = {**self.args, "changes": len(actions), "held": len(asked), "paths": paths}
        notes["also"] = also(actions)

    def perform(self) -> None:
        self.extras.update(tree=self._tree, commits=self.args["step"])
        spares.follow(self.run, self._tree)
