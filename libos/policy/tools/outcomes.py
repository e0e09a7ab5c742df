"""Running test cases, and what came of them: failures, coverage and JUnit's XML."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from libos.policy.includes import PACK
from libos.policy.index import Matcher
from libos.policy.policy import Policy
from libos.policy.rules import SCORE, Rule
from libos.policy.situation import Actor
from libos.policy.tools.cases import MAIN, Case, Step
from libos.policy.tools.explanation import explain, headline
from libos.policy.tools.moments import IMAGE, Moment, made_up
from libos.policy.trial import FAILED, Subject, Trial, facts_of
from libos.policy.verdicts import Decision

_RESULTS = {"exec": {"exit_code": 0}, "net": {"status": 200}}


class Outcome(NamedTuple):
    case: Case
    failure: str | None
    covered: set[str]


class Failure(Exception):
    """A step did not go as its case says."""


class Play:
    """One case, in a store of its own."""

    def __init__(self, policy: Policy, now: int) -> None:
        self._policy, self._trial, self._now = policy, Trial(policy), now
        self._subjects: dict[str, Subject] = {}
        self._quarantined: set[str] = set()
        self._scores = [(it.clause, it.id) for it in policy.rules if it.effect == SCORE]
        self._scoring = Matcher(self._scores) if self._scores else None
        self.covered: set[str] = set()
        self.decisions: list[Decision] = []

    def take(self, step: Step) -> None:
        kind, said, _ = step
        if kind == "wait":
            self._now += said["wait"]
            return
        if kind == "start":
            name = said["start"]
            actor = Actor(name, name, (said.get("image", IMAGE),), said.get("context", {}))
            self._subjects[name] = self._trial.start(actor, said.get("goal", ""))
            self._subjects[name].labels = said.get("labels", frozenset())
            return
        subject = self._subject(said.get("by", MAIN))
        if kind == "op":
            for turn in range(said.get("repeat", 1)):
                self._act(subject, said, f" on repeat {turn + 1}" * ("repeat" in said))
        elif kind == "goal" and subject.past:
            subject.past.hear(said[kind])
        elif kind == "label":
            subject.labels |= said[kind]
        elif kind == "release":
            subject.labels -= said[kind]
        elif kind in ("receives", "waits_for"):
            bound = kind == "waits_for" and said[kind] in self._quarantined
            kept = self._policy.quarantined if bound else frozenset()
            subject.labels |= self._subject(said[kind]).labels - kept

    def _subject(self, name: str) -> Subject:
        if name not in self._subjects:
            raise Failure(f"{name} never started, as its spawn did not go through")
        return self._subjects[name]

    def _act(self, subject: Subject, said: dict[str, Any], when: str) -> None:
        policy, trial, now, op = self._policy, self._trial, self._now, said["op"]
        how = {"folder": said.get("folder", False)}
        actions = made_up(op, said["target"], said.get("args", {}), **how)
        moment = Moment(actions, now, trial.situation(subject), how)
        decision = trial.judge(subject, actions, now, how=how)
        self.decisions.append(decision)
        if "expect" in said:
            self._check(policy, moment, decision, said["expect"], said.get("rules"), when)
        if "shadow" in said:
            strict, when = policy.shadow or policy, f"{when} without shadow mode"
            wanted = said["shadow"], said.get("shadow_rules")
            self._check(strict, moment, moment.decide(strict), *wanted, when)
        if self._scoring:
            for facts in facts_of(actions, now, moment.situation):
                facts[5].score = policy.base.risk(facts[5].risk, now)
                self.covered.update(id for id, _ in self._scoring.matching(facts))
        if decision.verdict != "permit" and not (
            decision.verdict == "defer" and said.get("approved")
        ):
            return
        number = len(self.decisions)
        trial.admit(subject, number, actions, now, said["target"])
        if op == "exec":  # a command could read any file
            sources = policy.labels.items
            subject.labels |= {label for it, label in sources if "fs.read" in it.selector.ops}
        if (child := said.get("child")) and not said.get("fails"):
            images = (*dict.fromkeys([said["target"], *subject.actor.images]),)
            actor = subject.actor._replace(process=f"{child} {number}", images=images)
            self._subjects[child] = trial.start(actor, parent=subject)
            self._quarantined |= {child} if actions[0].args.get("quarantine") else set()
        result = FAILED if said.get("fails") else said.get("result", _RESULTS.get(op))
        trial.end(subject, number, result)

    def _check(
        self, policy: Policy, moment: Moment, got: Decision, verdict: str, rules: Any, when: str
    ) -> None:
        if got.verdict != verdict or (rules is not None and {*rules} != {*got.rules}):
            wanted = headline(verdict, rules) if rules != [] else f"{verdict} by default"
            why = str(explain(policy, moment))
            raise Failure(f"expected {wanted}{when}, but got {why}")
        self.covered.update(got.rules)


def run(policy: Policy, case: Case) -> Outcome:
    """A case stops at its first failure, and then covers nothing."""
    play = Play(policy, case.at)
    for step in case.steps:
        try:
            play.take(step)
        except Failure as failure:
            return Outcome(case, f"{step.place}: {failure}", set())
    return Outcome(case, None, play.covered)


def coverage(policy: Policy, outcomes: Sequence[Outcome]) -> tuple[float, list[Rule]]:
    """The percentage of its own rules that are covered, and the others. Packs don't count."""
    covered = {id for outcome in outcomes for id in outcome.covered}
    own = [it for it in policy.rules if it.place and not it.place[0].name.startswith(PACK)]
    missed = [rule for rule in own if rule.id not in covered]
    return 100 * (len(own) - len(missed)) / len(own) if own else 100.0, missed


def junit(outcomes: Sequence[Outcome]) -> bytes:
    def add(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {k: _shown(v) for k, v in fields.items()})

    root = ElementTree.Element("testsuites")
    for file, own in _by_file(outcomes):
        failures = sum(bool(outcome.failure) for outcome in own)
        suite = add(root, "testsuite", name=file, tests=len(own), failures=failures, errors=0)
        for case, failure, _ in own:
            test = add(suite, "testcase", name=case.name, classname=file, file=file, line=case.line)
            if failure:
                add(test, "failure", message=failure.partition("\n")[0]).text = _shown(failure)
    xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return xml


def _by_file(outcomes: Sequence[Outcome]) -> Iterator[tuple[str, list[Outcome]]]:
    for file in dict.fromkeys(outcome.case.file for outcome in outcomes):
        yield file, [outcome for outcome in outcomes if outcome.case.file == file]


def _shown(value: object) -> str:
    """XML has no way to write most control characters."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value))
