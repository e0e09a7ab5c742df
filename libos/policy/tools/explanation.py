"""Why a call got its verdict: the rules that decided, and those that nearly did."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from libos import limits
from libos.capabilities.action import OPS
from libos.capabilities.arguments import MISSING, ArgumentTest, reach
from libos.capabilities.commands import parts
from libos.capabilities.targets import canonical
from libos.policy.clauses import Term
from libos.policy.policy import Policy
from libos.policy.rules import SCORE, Rule
from libos.policy.situation import Facts
from libos.policy.terms import TARGET, steps_of
from libos.policy.tools.moments import Moment
from libos.policy.tools.parts import line_of, tests_of
from libos.policy.tools.remedies import Remedy, remedies
from libos.policy.tools.spelling import flow
from libos.policy.trial import facts_of
from libos.policy.windows import UNIT, UNKNOWN


@dataclass(frozen=True)
class Finding:
    rule: str
    effect: str
    place: str
    why: list[str]


@dataclass
class Explanation:
    verdict: str
    rules: list[str]
    reason: str
    decided: list[Finding]
    defaults: list[str]
    """The places of the defaults that gave the verdict, where no rule did."""
    overruled: list[Finding]
    """They fired, but a stricter rule or default stands."""
    near: list[Finding]
    remedies: list[Remedy]
    """Each is enough for a permit. That was checked by deciding again."""
    shadow: dict[str, Any] | None
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [*self.notes, headline(self.verdict, self.rules), *filter(None, [self.reason])]
        if self.shadow:
            lines.append(f"Without shadow mode: {headline(**self.shadow)}")
        lines += [f"Decided by the default of {place}." for place in self.defaults]
        groups = {"Decided by": self.decided, "Overruled": self.overruled, "Near misses": self.near}
        for title, findings in groups.items():
            lines += [f"{title}:"] * bool(findings)
            for each in findings:
                lines.append(f"  {each.place}: {each.effect} {each.rule}")
                lines += [f"    {why}" for why in each.why]
        lines += ["Any one of these would permit it:"] * bool(self.remedies)
        return "\n".join([*lines, *(f"  - {each.text}" for each in self.remedies)])


def headline(verdict: str, rules: list[str]) -> str:
    return f"{verdict} ({', '.join(rules)})" if rules else verdict


def explain(policy: Policy, moment: Moment) -> Explanation:
    verdict, ids, reason = moment.decide(policy)
    decided: dict[str, Finding] = {}
    fired: dict[str, Finding] = {}
    near: dict[str, tuple[tuple[bool, int], Rule, Finding]] = {}
    for rule, facts in _pairs(policy, moment):
        aimed, misses = _misses(rule, facts, bool(moment.how.get("folder")))
        whose = f"For {facts[1]!r:.80}: " * (len(moment.actions) > 1)
        why = [whose + each for each in misses or _holding(rule, facts)]
        finding = Finding(rule.id, rule.effect, line_of(rule.place), why)
        if not misses and rule.id in ids:
            decided.setdefault(rule.id, finding)
        elif not misses and rule.place and rule.effect not in (verdict, SCORE):
            fired.setdefault(rule.id, finding)
        elif misses and (aimed or (len(misses) == 1 and rule.effect == "permit" != verdict)):
            closeness = not aimed, len(misses)
            if rule.id not in near or closeness < near[rule.id][0]:
                near[rule.id] = closeness, rule, finding
    missed = [it for id, it in near.items() if id not in decided and id not in fired]
    missed = sorted(missed, key=lambda it: it[0])[: limits.NEAR_MISSES]
    involved = [*filter(None, map(policy.rule, ids)), *(rule for _, rule, _ in missed)]
    shadow = policy.shadow and moment.decide(policy.shadow)
    return Explanation(
        verdict,
        ids,
        reason,
        [*decided.values()],
        [*_defaults(policy, moment, verdict)] if not ids else [],
        [*fired.values()][: limits.NEAR_MISSES],
        [finding for _, _, finding in missed],
        [] if verdict == "permit" else remedies(policy, moment, involved),
        {"verdict": shadow[0], "rules": shadow[1]} if shadow and shadow[0] != verdict else None,
    )


def _defaults(policy: Policy, moment: Moment, verdict: str) -> Iterator[str]:
    valid = all(canonical(OPS[op], target) is not None for op, target, _ in moment.actions)
    for layer in policy.layers:
        if valid and layer.default == verdict:
            shadow = layer.default != layer.reader.shadow_default
            place = layer.sources[0].document, ("mode" if shadow else "default",)
            yield line_of(place) + ", which is in shadow mode" * shadow


def _pairs(policy: Policy, moment: Moment) -> Iterator[tuple[Rule, Facts]]:
    """Each rule with each action of its op, as the gate would show it that action."""
    situation = moment.situation.fresh()
    every = facts_of(moment.actions, moment.now, situation)
    if moment.first:
        policy.weigh(every)
    for facts in every:
        op = facts[0]
        target = parts(facts[1], facts[2])[0][0] if op == "exec" else canonical(OPS[op], facts[1])
        for layer in policy.layers if target is not None else ():
            situation.score = layer.score.at(situation.risk, moment.now) / 1000
            for rule in (*layer.in_force, *layer.reader.baseline):
                if op in rule.selector.ops:
                    yield rule, (op, target or "", *facts[2:])
        if policy.counters:
            policy.counters.hold(facts)


def _misses(rule: Rule, facts: Facts, folder: bool) -> tuple[bool, list[str]]:
    """Whether it is aimed at the target, and all that keeps it from firing."""
    selector, (op, target, args) = rule.selector, facts[:3]
    misses, aimed = [], True
    if not selector.selects(op, target, folder):
        aimed = any(pattern.matches(target) for pattern in selector.patterns[op][0])
        excepted = f"The target is taken out by except: {flow(selector.exceptions):.200}"
        misses.append(excepted if aimed else f"Its target is {flow(selector.targets):.200}")
    misses += [_test("args", test, args) for test in selector.tests if not test.holds(args)]
    return aimed, misses + [_term(rule, t, facts) for t in rule.clause.terms if not t.holds(facts)]


def _holding(rule: Rule, facts: Facts) -> list[str]:
    tests = [_test("args", test, facts[2]) for test in rule.selector.tests]
    return tests + [_term(rule, term, facts) for term in rule.clause.terms]


def _shown(values: list[Any]) -> str:
    return ", ".join("missing" if it is MISSING else f"{it!r:.80}" for it in values[:5]) or "empty"


def _test(root: str, test: ArgumentTest, data: Any) -> str:
    verb = {True: "meets", False: "fails", None: "can't be tested by"}[test.answer(data)]
    return f"{root}.{test.field} is {_shown(reach(data, test.steps))}, which {verb} {test}"


def _term(rule: Rule, term: Term, facts: Facts, wide: bool | None = None) -> str:
    holds, situation = term.holds(facts), facts[5]
    wide = rule.selector.wide if wide is None else wide
    if term.key == "unless":
        telling = [each for each in term.inner if not (holds and each.holds(facts))]
        inner = "; ".join(_term(rule, each, facts, not wide) for each in telling)
        return f"Its `unless` {'is no excuse' if holds else 'excuses this'}: {inner}"
    if term.key in ("args", "context"):
        data = facts[2] if term.key == "args" else facts[3]
        tests = tests_of(term.written, wide)
        return "; ".join(_test(term.key, it, data) for it in tests if it.holds(data) == holds)
    stages = situation.past.stages.values() if situation.past else ()
    state = {
        "labelled": f"the process's labels are {flow(sorted(situation.labels))}",
        "image": f"the image is {flow(situation.actor.images[:1])}",
        "risk": f"the score is {situation.score:g}",
        "stage": f"the stage is {' and '.join(stages) or 'still the first'}",
    }
    if term.key == "from":
        [name] = term.written
        values = [facts[1]] if name == TARGET else reach(facts[2], steps_of(name))
        state["from"] = f"{name} is {_shown(values)}"
    if rule.over and term.key == "over":
        window, amount = situation.windows.get(rule.over.id), rule.over.amount(facts)
        before = window.total(rule.over.key(facts), facts[4]) if window else 0
        adds = "no valid amount" if amount is None else f"{amount / UNIT:.12g}"
        state["over"] = f"{before / UNIT:.12g} so far, and this adds {adds}"
        if erased := rule.over.erased(facts):
            more = "any amount" if erased >= UNKNOWN else erased // UNIT
            state["over"] += f"; calls erased before this rule was written may add {more}"
    said = f"`{term.key}: {flow(term.written):.200}` {'holds' if holds else 'does not hold'}"
    return f"{said}: {state[term.key]}" if term.key in state else said
