"""A score that rules add to, and that decays. It is kept in whole thousandths."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from libos import limits
from libos.policy.index import Matcher
from libos.policy.rules import Rule
from libos.policy.situation import Scores


class Score:
    def __init__(self, name: str, settings: Mapping[str, int], rules: Sequence[Rule]) -> None:
        self.name, self._rules = name, rules
        self.half_life = settings.get("half_life", limits.HALF_LIFE_SECONDS * 1000)
        self.denied = settings.get("denied", 0)

    @cached_property
    def weights(self) -> Matcher[int]:
        return Matcher([(rule.clause, rule.weight) for rule in self._rules if rule.weight])

    def at(self, scores: Scores, now: int) -> int:
        since, score = scores.get(self.name) or (now, 0)
        if now <= since:
            return score
        return int(score * 0.5 ** ((now - since) / self.half_life) + 0.5)
