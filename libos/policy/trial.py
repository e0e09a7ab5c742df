"""A policy over made-up or recorded runs, with all that it would remember of them. Nothing runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from libos.capabilities import commands
from libos.capabilities.action import Action
from libos.policy.past import FAILED, Past
from libos.policy.policy import Policy
from libos.policy.situation import NOTHING, Actor, Facts, Scores, Situation
from libos.policy.verdicts import Decision, strictest

__all__ = ["FAILED", "Subject", "Trial", "facts_of", "parts_of"]


def parts_of(action: Action) -> list[Action]:
    """A command line as its commands."""
    if action.op != "exec" or not isinstance(action.target, str):
        return [action]
    return commands.actions(action.target, action.args)


def facts_of(actions: Iterable[Action], now: int, situation: Situation) -> list[Facts]:
    context, facts = situation.actor.context, []
    for op, target, args in actions:  # a comprehension costs a call, on every decision
        facts.append((op, target, args, context, now, situation))
    return facts


class Subject:
    """A process."""

    def __init__(self, actor: Actor, past: Past | None, labels: frozenset[str]) -> None:
        self.actor, self.past, self.labels = actor, past, labels


class Trial:
    def __init__(self, policy: Policy, counts: bool = True) -> None:
        self.policy = policy
        self.windows = policy.counters.windows() if policy.counters and counts else {}
        self.risk: dict[str, Scores] = {}  # by tree

    def start(self, actor: Actor, goal: str = "", parent: Subject | None = None) -> Subject:
        if parent:
            return Subject(actor, parent.past and parent.past.copy(), parent.labels)
        past = Past(self.policy.watchers) if self.policy.watchers else None
        if past:
            past.hear(goal)
        return Subject(actor, past, frozenset())

    def situation(self, subject: Subject, again: int = 0) -> Situation:
        risk = self.risk.get(subject.actor.tree, NOTHING)
        return Situation(subject.actor, subject.labels, subject.past, self.windows, risk, again)

    def judge(
        self,
        subject: Subject,
        actions: Sequence[Action],
        now: int,
        first: bool = True,
        again: int = 0,
        refused: bool = False,
        how: Mapping[str, bool] = NOTHING,
    ) -> Decision:
        """One call. Only its `first` judgement adds risk. `refused`: no grant covers it."""
        policy, situation = self.policy, self.situation(subject, again)
        facts = facts_of(actions, now, situation) if policy.historic else []
        if facts and first:
            policy.weigh(facts)
        decisions = []
        for at, action in enumerate(actions):
            if at and policy.counters:
                policy.counters.hold(facts[at - 1])
            context = subject.actor.context
            decisions.append(policy.decide(action, context, now=now, situation=situation, **how))
            if decisions[-1].verdict == "deny":  # as the gate stops there
                break
        decision = decisions[0] if len(decisions) == 1 else strictest(decisions)
        if facts and first:
            if refused or decision.verdict == "deny":
                policy.weigh(facts, denied=True)
            self.risk[subject.actor.tree] = situation.risk
        return decision

    def admit(
        self,
        subject: Subject,
        step: int,
        actions: Sequence[Action],
        now: int,
        line: str | None = None,
        again: int = 0,
    ) -> None:
        policy = self.policy
        if not policy.historic:
            return
        facts = facts_of(actions, now, self.situation(subject, again))
        for each in facts:
            for id, key, amount in (
                policy.counters.entries(each) if policy.counters and self.windows else ()
            ):
                self.windows[id].add(now, key, amount)
            if found := policy.labels.matching(each):
                subject.labels |= {label for label, _ in found}
        if subject.past:
            subject.past.begin(step, facts, line)

    def end(self, subject: Subject, step: int, result: Any) -> None:
        """`result` is FAILED for an error."""
        if subject.past:
            subject.past.end(step, result)
