"""A score that rules add to, and that decays. It is kept in whole thousandths."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from libos import limits
from libos.policy.index import CACHED_CHARS, CACHED_TARGETS, Matcher
from libos.policy.rules import Rule
from libos.policy.situation import NOBODY, NOTHING, Facts, Scores, Situation


class Score:
    def __init__(self, name: str, settings: Mapping[str, int], rules: Sequence[Rule]) -> None:
        self.name = name
        self.half_life = settings.get("half_life", limits.HALF_LIFE_SECONDS * 1000)
        self.denied = settings.get("denied", 0)
        weighed = [(rule.clause, rule.weight) for rule in rules if rule.weight]
        self.can_rise = bool(self.denied or weighed)
        self._weighed = weighed
        # Most rules that score ask only for a target and labels, so their weight can be kept.
        self._varying = {"exec"} | {
            op
            for (selector, terms, _), _ in weighed
            if selector.tests or any(term.key != "labelled" for term in terms)
            for op in selector.ops
        }
        self._kept = lru_cache(CACHED_TARGETS)(self._of_any)

    @cached_property
    def _weights(self) -> Matcher[int]:
        return Matcher(self._weighed)

    def _of(self, facts: Facts) -> int:
        return sum([weight for weight, _ in self._weights.matching(facts)])

    def _of_any(self, op: str, target: str, labels: frozenset[str]) -> int:
        return self._of((op, target, NOTHING, NOTHING, 0, Situation(NOBODY, labels)))

    def rise(self, actions: Sequence[Facts], denied: bool) -> list[int] | None:
        """The score with the weights of a call, or else of its refusal, if there are any."""
        _, _, _, _, now, situation = actions[0]
        score, weight = self.at(scores := situation.risk, now), self.denied if denied else 0
        for facts in () if denied else actions:
            op, target = facts[0], facts[1]
            if op in self._varying or type(target) is not str or len(target) > CACHED_CHARS:
                situation.score = score / 1000
                weight += self._of(facts)
            else:
                weight += self._kept(op, target, frozenset(situation.labels))
        if not weight:
            return None
        since = scores[self.name][0] if self.name in scores else now
        return [since if since > now else now, score + weight]

    def at(self, scores: Scores, now: int) -> int:
        if self.name not in scores:
            return 0
        since, score = scores[self.name]
        if now <= since:
            return score
        return int(score * 0.5 ** ((now - since) / self.half_life) + 0.5)
