"""Lending from a session without owning it, which spares two records and their transactions.

An owner keeps others out between transactions. A loan is judged and recorded in one.
"""

from libos import limits
from libos.kernel import policies
from libos.kernel.enclosure import check_present
from libos.kernel.journal import Journal
from libos.kernel.process import Process
from libos.kernel.run import Run
from libos.kernel.state import State


class MustAttach(Exception):
    """The session has or had an owner that is not done, has ended, or gets another policy."""


class _Visit(Run):
    def state(self) -> State:
        state = self.journal.state(self.pid)
        if state.owner or state.ended or state.epoch != self.epoch:
            raise MustAttach
        return state


def visit(journal: Journal, state: State) -> Process:
    """It is only for `lending.lend`. That and this raise MustAttach with nothing recorded."""
    policy = policies.for_resume(None, journal.store, state.policy_path, state.policy_digest)
    path = policy.path and str(policy.path)
    if state.erased or (policy.digest, path) != (state.policy_digest, state.policy_path):
        raise MustAttach
    run = _Visit(journal, state, policy, (), check_present(state.spec["enclosure"]))
    run.policy_due = int((journal.clock() + limits.RELOAD_SECONDS) * 1000)
    return Process(run)
