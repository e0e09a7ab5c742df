"""Reading a policy's data into rules, finding everything that is wrong with it on the way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.selectors import KEYS, Selector
from libos.documents import Location, Problem, unknown
from libos.errors import BadInput
from libos.policy.baseline import BASELINE
from libos.policy.conditions import Condition

EFFECTS = ("deny", "defer", "permit")
"""The strongest first."""

_POLICY_KEYS = ("default", "rules", "disable")
_RULE_KEYS = ("id", "effect", *KEYS, "when", "reason")
_UNSUPPORTED = ("labels", "labelled", "over")
_BASELINE_IDS = [spec["id"] for spec in BASELINE]


class Rule(NamedTuple):
    id: str
    effect: str
    selector: Selector
    when: Condition | None
    reason: str

    def meaning(self) -> list[Any]:
        """What the rule does, apart from its wording and the order of its lists."""
        selector = self.selector
        tests = []
        for test in selector.tests:
            operands = test.operand if isinstance(test.operand, list) else [test.operand]
            tests.append([test.field, test.name, *sorted(map(ascii, operands))])
        lists = map(sorted, (selector.ops, selector.targets, selector.exceptions))
        return [self.id, self.effect, *lists, sorted(tests), self.when and self.when.text]


class Reader:
    """The default, rules and baseline of a policy. They must not be used if it has `problems`."""

    def __init__(self, data: Any) -> None:
        self.problems: list[Problem] = []
        data = {} if data is None else data
        if not isinstance(data, dict):
            self.problems.append(((), "a policy is a mapping with `default:` and `rules:`"))
            data = {}
        self._keys((), data, _POLICY_KEYS)
        self.default = self._effect(("default",), data.get("default", "deny"))
        self.rules = self._rules([] if data.get("rules") is None else data["rules"])
        disabled = [] if data.get("disable") is None else data["disable"]
        disabled = disabled if isinstance(disabled, list) else [disabled]
        for at, id in enumerate(disabled):
            if id not in _BASELINE_IDS:
                self.problems.append((("disable", at), unknown("baseline rule", id, _BASELINE_IDS)))
        self.baseline = [self._rule((), spec) for spec in BASELINE if spec["id"] not in disabled]

    def _rules(self, specs: Any) -> list[Rule]:
        if not isinstance(specs, list) or len(specs) > limits.POLICY_RULES:
            wanted = f"must be a list of at most {limits.POLICY_RULES:,} rules, each after a dash"
            self.problems.append((("rules",), wanted))
            return []
        rules = []
        owners = dict.fromkeys(_BASELINE_IDS, "a baseline rule")
        for at, spec in enumerate(specs):
            if not isinstance(spec, dict):
                self.problems.append((("rules", at), "must be a mapping with id, effect and op"))
                continue
            rule = self._rule(("rules", at), spec)
            if rule.id and rule.id in owners:
                taken = f"{rule.id!r} is already the id of {owners[rule.id]}; choose another"
                self.problems.append((("rules", at, "id"), taken))
            owners.setdefault(rule.id, f"rules[{at}]")
            rules.append(rule)
        return rules

    def _rule(self, where: Location, spec: Mapping[str, Any]) -> Rule:
        self._keys(where, spec, _RULE_KEYS)
        id, reason = spec.get("id"), spec.get("reason") or ""
        if not isinstance(id, str) or not id.strip() or not id.isprintable():
            self.problems.append(((*where, "id"), "every rule needs a name, such as no-keys"))
            id = ""
        if not isinstance(reason, str):
            self.problems.append(((*where, "reason"), "must be text; put it in quotes"))
        effect = self._effect((*where, "effect"), spec.get("effect"))
        selector = Selector(spec, wide=effect != "permit")
        self.problems += [((*where, *inner), message) for inner, message in selector.problems]
        when = None
        try:
            when = Condition(spec["when"]) if "when" in spec else None
        except BadInput as error:
            self.problems.append(((*where, "when"), str(error)))
        return Rule(id, effect, selector, when, str(reason).strip())

    def _effect(self, where: Location, written: Any) -> str:
        effect = str(written).strip().lower()
        if written is None:
            self.problems.append((where, "must be given: deny, defer or permit"))
        elif effect not in EFFECTS:
            self.problems.append((where, unknown("effect", written, EFFECTS)))
        return effect

    def _keys(self, where: Location, spec: Mapping[str, Any], known: tuple[str, ...]) -> None:
        for key in spec:
            if key in _UNSUPPORTED:
                self.problems.append(((*where, key), "is not supported in this version"))
            elif key not in known:
                self.problems.append(((*where, key), unknown("key", key, known)))
