"""The gate's side of rules over history: what a call is judged in, and what its record notes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.capabilities.ledger import Account
from libos.kernel.judge import Authority, Ruling
from libos.kernel.state import State
from libos.kernel.tallies import windows_for
from libos.kernel.tracking import Tracker
from libos.policy.situation import NOTHING, Situation
from libos.policy.trial import facts_of
from libos.policy.verdicts import strictest

if TYPE_CHECKING:
    from libos.kernel.run import Run


def situation_of(run: "Run", state: State, account: Account) -> Situation:
    policy, journal, past = run.policy, run.journal, None
    if policy.watchers:
        if not (state.tracker and state.tracker.trial.policy is policy):
            state.tracker = Tracker.of(journal, policy, state.pid)
        past = state.tracker.subject.past
    windows = windows_for(journal, policy.counters) if policy.counters else NOTHING
    return Situation(run.origin.actor, state.labels, past, windows, account.ledger.risk)


def hand_down(parent: State, child: State, leaf: Leaf) -> None:
    """Spares a new child the reading of its parent's records."""
    if above := parent.tracker:
        child.tracker = Tracker.started(above.journal, above.trial, leaf, child.spec, above)


class Weighing:
    """Made before a call is judged. `first` is false if its weights are on record already."""

    __slots__ = ("_actions", "_authority", "_facts", "_policy", "_risen")

    def __init__(self, authority: Authority, actions: Sequence[Action], first: bool) -> None:
        self._authority, self._actions = authority, actions
        policy = authority.policy
        self._facts = facts_of(actions, authority.now, authority.situation) if first else []
        self._policy, self._risen = policy, policy.weigh(self._facts)

    def marks(self, ruling: Ruling, folder: bool = False) -> Leaf:
        """For the leaf: the risk that it has raised, and what rules in shadow mode would say."""
        policy, risen = self._policy, self._risen
        marks: Leaf = {"risk": risen} if risen else {}
        if policy.shadow and self._actions and ruling.by == "policy":
            authority = self._authority
            shadow = authority._replace(policy=policy.shadow, situation=authority.situation.fresh())
            rulings = (shadow.in_turn(action, folder) for action in self._actions)
            verdict, rules, _ = strictest([each[:3] for each in rulings])
            if verdict != ruling.verdict:
                marks["shadow"] = {"verdict": verdict, "rules": rules}
        if ruling.verdict == "deny" and (more := policy.weigh(self._facts, denied=True)):
            marks["risk"] = {**risen, **more}
        return marks
