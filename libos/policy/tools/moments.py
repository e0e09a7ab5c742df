"""One call in its situation, which can be judged again and again, under any policy."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from libos.capabilities.action import OPS, Action
from libos.documents import one_of, unknown
from libos.errors import BadInput
from libos.policy.policy import Policy
from libos.policy.rules import Rule
from libos.policy.situation import NOTHING, Actor, Situation
from libos.policy.tools.parts import line_of
from libos.policy.trial import Subject, Trial, parts_of
from libos.policy.verdicts import Decision

IMAGE = "agent"
"""The image of a made-up process, if none is named."""
USUAL = {"fs.read": {"do": "read"}, "fs.write": {"do": "write"}, "net": {"method": "GET"}}


class Moment(NamedTuple):
    actions: Sequence[Action]
    now: int
    situation: Situation
    how: Mapping[str, bool] = NOTHING  # `folder` and `named`
    first: bool = True  # if not, its weights are in the situation's risk already

    def trial(self, policy: Policy) -> tuple[Trial, Subject]:
        """They share its past and its windows."""
        trial, situation = Trial(policy, counts=False), self.situation
        trial.windows, trial.risk = {**situation.windows}, {situation.actor.tree: situation.risk}
        return trial, Subject(situation.actor, situation.past, situation.labels)

    def decide(self, policy: Policy) -> Decision:
        trial, subject = self.trial(policy)
        again = self.situation.again
        return trial.judge(subject, self.actions, self.now, self.first, again, how=self.how)

    def but(self, **changes: Any) -> "Moment":
        situation = self.situation.fresh()
        for name, value in changes.items():
            setattr(situation, name, value)
        return self._replace(situation=situation)


def made_up(op: Any, target: Any, args: Any, folder: bool = False) -> list[Action]:
    """The actions of a call, with the arguments that the kernel would add."""
    name = one_of("op", op, OPS)
    usual = {"do": "list"} if folder else USUAL.get(name, {})
    return parts_of(Action(name, target, {**usual, **args}))


def suppose(
    policy: Policy,
    actions: Sequence[Action],
    now: int,
    *,
    image: str = IMAGE,
    context: Mapping[str, Any] = NOTHING,
    goal: str = "",
    labels: Sequence[str] = (),
    stage: str | None = None,
    risk: float = 0,
    folder: bool = False,
) -> Moment:
    """The first call of a process."""
    trial = Trial(policy)
    subject = trial.start(Actor("main", "main", (image,), context), goal)
    subject.labels = known(policy, "label", labels)
    known(policy, "stage", [stage] if stage else [])
    if not 0 <= risk <= 10**9:
        raise BadInput("A risk score is a number from 0 to 1,000,000,000.")
    for layer in policy.layers:
        if subject.past and stage and stage in layer.reader.names["stage"]:
            subject.past.stages[layer.reader.scope] = stage
    layers = [*policy.layers, *(policy.shadow.layers if policy.shadow else ())]
    trial.risk["main"] = {layer.score.name: [now, round(risk * 1000)] for layer in layers}
    return Moment(actions, now, trial.situation(subject), {"folder": folder})


def known(policy: Policy, kind: str, names: Sequence[str]) -> frozenset[str]:
    """A misspelt label would seem to be harmless."""
    declared = [name for layer in policy.layers for name in layer.reader.names[kind]]
    for name in names:
        if name not in declared:
            raise BadInput(f"{unknown(kind, name, declared)} (see the policy's `{kind}s:`)")
    return frozenset(names)


def parse_time(text: Any) -> int:
    try:
        time = datetime.fromisoformat(str(text).strip().upper())
        if (since := (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()) > 0:
            return int(since * 1000)
    except ValueError:
        pass
    raise BadInput(f"{text!r} is not a time since 1970; write it like 2030-01-31T09:00:00Z")


def place_of(rule: Rule) -> str:
    return line_of(rule.place)
