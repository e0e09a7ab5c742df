"""`supervise`: following another process's steps, and pausing, forking or killing it."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from libos import limits
from libos.errors import BadInput, ProcessError
from libos.kernel import labels, trees
from libos.kernel.dispatcher import dispatcher_of
from libos.kernel.history import READ, Step
from libos.kernel.primitives.mail import Addressed
from libos.kernel.reports import report_step
from libos.kernel.state import State

_LIFTED = (None, "supervisor", "fork")  # the pauses that aren't left to an operator


class Order(Addressed):
    op = "supervise"

    def perform(self) -> Any:
        journal, other, by = self.run.journal, self.other, f"process {self.run.pid}"
        journal.make_durable()
        try:
            match self.args["do"]:
                case "fork" | "resume" if other.ended == "killed" or trees.is_held(journal, other):
                    raise BadInput(f"Only an operator can let {other.pid} go on.")
                case "fork":
                    return self._fork(self.run.state())
                case "kill":
                    trees.kill(journal, other, by)
                case "pause" if other.paused in _LIFTED:
                    trees.pause(journal, other, by, "supervisor")
                case "resume" if other.paused in _LIFTED:
                    trees.unpause(journal, other, by)
                    if other.source and (tops := dispatcher_of(self.run, self.loop).tops):
                        tops.setdefault(other.top, {})
                case "resume":
                    raise BadInput(f"Only an operator can lift this pause of {other.pid}.")
        except BadInput as error:
            raise ProcessError(str(error)) from None
        return None

    def _fork(self, state: State) -> str:
        """One on its own family's budget is its child, and so is stopped with it."""
        parent = state if state.root == self.other.root else None
        pid = trees.fork(self.run.journal, self.other, self.args["at"], parent)
        self.extras |= {"child": pid} if parent else {}
        return pid


class Follow(Addressed):
    """The steps that have changed after a position in the log. It waits until there are some."""

    op = "supervise"
    effect = READ
    is_async = True

    async def perform(self) -> dict[str, Any]:
        journal, loop, news = self.run.journal, asyncio.get_running_loop(), asyncio.Event()

        def tell() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        while not (found := journal.read(partial(self._look, tell))):
            await news.wait()
            news.clear()
            self.run.check()
        return found

    def _look(self, tell: Any, _: None) -> dict[str, Any] | None:
        journal, after = self.run.journal, self.args["after"]
        state = journal.state(self.other.pid)
        # Its own following is left out, or two that follow each other would never stop.
        news = (it for it in state.changed_after(after) if not _is_following(it[1]))
        changed = [*islice(news, limits.FOLLOWED_STEPS)]
        if not (changed or state.ended):
            journal.followers.setdefault(state.pid, set()).add(tell)
            return None
        labels.hear(self, state.pid, state.last, state.labels)
        steps = [vars(report_step(state, step)) for _, step in changed]
        return {"pid": state.pid, "steps": steps, "after": changed[-1][0] if changed else None}


def _is_following(step: Step) -> bool:
    return step.op == "supervise" and step.effect == READ
