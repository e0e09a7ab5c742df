"""From an action to its verdict."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.commands import Command, parts
from libos.capabilities.targets import canonical, refusal
from libos.policy.baseline import GIT, PRIVATE_NET, is_private
from libos.policy.index import CACHED_CHARS, Index, Matcher, Selection
from libos.policy.reader import Reader
from libos.policy.risk import Score
from libos.policy.rules import SCORE, SYSTEM, Rule
from libos.policy.situation import NOBODY, NOTHING, Facts, Situation

STRICTNESS = ("permit", "defer", "deny")
_VERBS = {"deny": "denies this", "defer": "asks for approval"}
_ENDINGS = {"deny": ".", "defer": ", and its default is to ask for approval."}
_NO_HISTORY = Situation(NOBODY)


class Decision(NamedTuple):
    verdict: str
    rules: list[str]
    """The first few rules that gave the verdict, in file order. Empty if the default did."""
    reason: str


class Ruleset:
    """The rules of one policy that are in force, indexed. With `shadow`, all of them are."""

    def __init__(self, reader: Reader, shadow: bool) -> None:
        self.reader, self.with_shadow = reader, shadow
        self.default = reader.shadow_default if shadow else reader.default
        self.in_force = [rule for rule in reader.rules if shadow or not rule.shadow]
        self.judging = [*(it for it in self.in_force if it.effect != SCORE), *reader.baseline]
        self.system: Self | None = None
        name = SYSTEM * reader.system + ("shadow" if shadow else "risk")
        self.score = Score(name, reader.risk, self.in_force)
        self._ids = [rule.id for rule in self.judging]
        self._index = Index([(rule.effect, rule.clause) for rule in self.judging])
        self._tests_risk = "risk" in reader.used

    @cached_property
    def layers(self) -> list[Self]:
        return [self, *filter(None, [self.system])]

    def decide(
        self,
        action: Action,
        context: Mapping[str, Any] = NOTHING,
        *,
        now: int = 0,
        folder: bool = False,
        named: bool = False,
        situation: Situation = _NO_HISTORY,
        alone: bool = False,
    ) -> Decision:
        """Never raises: an error in deciding is a deny.

        `now` is in milliseconds since the epoch. `folder` says that the target is a folder whose
        entries will be judged one by one; `named`, that a grant names the URL's host outright.
        Without a `situation`, nothing has happened yet. `alone` leaves out the system policy.
        """
        if self.system and not alone:
            how: Any = {"now": now, "folder": folder, "named": named, "situation": situation}
            return strictest([it.decide(action, context, alone=True, **how) for it in self.layers])
        try:
            op, written, args = action
            if self._tests_risk:
                situation.score = self.score.at(situation.risk, now) / 1000
            spelt = self._index.spelt.get(op)
            if spelt and type(written) is str and not folder and (selected := spelt.get(written)):
                facts = op, written, args, context, now, situation
                return self._first(selected, facts, named, self.default)
            target = canonical(OPS[op], written) if op in OPS else None
            if target is None:
                return Decision("deny", [], f"No rule can permit this: {refusal(action)}.")
            facts = op, target, args, context, now, situation
            if op == "exec":
                return self._decide_line(facts)
            select = self._index.cached if len(target) <= CACHED_CHARS else self._index.select
            return self._first(select(op, target, folder), facts, named, self.default)
        except Exception as error:
            return Decision("deny", [], f"The rules failed on this action: {type(error).__name__}.")

    def _first(self, selected: Selection, facts: Facts, named: bool, default: str) -> Decision:
        op, target, args, _, _, _ = facts
        hits: list[int] = []
        for effect, nodes in selected:
            for node in nodes:
                node.collect(args, facts, hits)
            if not hits:
                continue
            if op == "net" and effect == "deny" and (named or not is_private(target)):
                hits = [at for at in hits if self._ids[at] != PRIVATE_NET]
            elif op == "fs.write" and args.get("inert") is True:
                hits = [at for at in hits if self._ids[at] != GIT]
            if len(hits) == 1:
                ids = [self._ids[hits[0]]]
            elif hits:
                hits = sorted(set(hits))[: limits.DECIDING_RULES]
                if effect == "defer" and len(hits) == limits.DECIDING_RULES:
                    hits = sorted({*hits, *(at for at, _ in self._demanding.matching(facts))})
                ids = [*map(self._ids.__getitem__, hits)]
            else:
                continue
            reason = "" if effect == "permit" else _reason(self.judging[hits[0]], facts)
            return tuple.__new__(Decision, (effect, ids, reason))  # half the cost of calling it
        if default == "permit":
            return Decision(default, [], "")
        whose = "the system policy" if self.reader.system else "the policy"
        reason = f"No rule of {whose} permits {op} {target[:200]!r}{_ENDINGS[default]}"
        return Decision(default, [], reason)

    @cached_property
    def _demanding(self) -> Matcher[int]:
        """The rules whose approvers or expiry must be heeded, however many others fire."""
        usual = Rule._field_defaults["approval"]
        asking = ((at, r) for at, r in enumerate(self.judging) if r.approval[:4] != usual[:4])
        return Matcher([(rule.clause, at) for at, rule in asking])

    def _decide_line(self, facts: Facts) -> Decision:
        """The strictest of the decisions on its commands."""
        decisions, line = [], facts[1]
        for command, incidental in parts(line, facts[2]):
            selected = self._index.select("exec", command, False, incidental)
            default = "permit" if incidental else self.default
            decision = self._first(selected, ("exec", command, *facts[2:]), False, default)
            if decision.verdict != "permit":
                naming = _naming(command, bool(decision.rules) and command != line)
                decision = decision._replace(reason=decision.reason + naming)
            if decision.verdict == "deny":
                return decision
            decisions.append(decision)
        return strictest(decisions)


def strictest(decisions: Sequence[tuple[str, list[str], str]]) -> Decision:
    """With the rules of all that agree with it."""
    verdict = max((each[0] for each in decisions), key=STRICTNESS.index)
    deciding = [each for each in decisions if each[0] == verdict]
    rules = dict.fromkeys(id for each in deciding for id in each[1])
    return Decision(verdict, list(rules), deciding[0][2])


def _reason(rule: Rule, facts: Facts) -> str:
    reason = f"Rule {rule.id} {_VERBS[rule.effect]}{': ' if rule.reason else '.'}{rule.reason}"
    for test in rule.selector.tests:
        if test.answer(facts[2]) is None:
            return f"{reason} The argument {test.field} is missing or of the wrong type."
    if rule.over and None in (rule.over.amount(facts), rule.over.key(facts)):
        return f"{reason} What it sums or counts by is missing, negative or of the wrong type."
    for term in rule.clause.terms:
        lacking = [each.unmet for each in term.inner if each.unmet and not each.holds(facts)]
        reason = " ".join([reason, *filter(None, [term.met, *lacking])])
    return reason


def _naming(command: Command, quote: bool) -> str:
    name = f" The command is `{command:.200}`." if quote else ""
    return name + (" What it runs can't be told from its text; spell it out." * command.unknown)
