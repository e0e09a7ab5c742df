"""One rule, and how it is read."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.arguments import number, texts
from libos.capabilities.durations import parse_duration
from libos.capabilities.selectors import KEYS, Selector
from libos.documents import Document, Location, one_of, unknown
from libos.errors import BadInput
from libos.policy.clauses import Clause, Term
from libos.policy.includes import Source, is_shadow
from libos.policy.index import EFFECTS
from libos.policy.terms import TERMS, Terms, steps_of
from libos.policy.windows import LARGEST, SCOPES, Over, units

SCORE = "score"
"""The effect of a rule that only adds its weight."""
SYSTEM = "system:"
"""What the ids of the system policy's rules start with."""

_ASKING = ("approvers", "expires", "remember")
RULE_KEYS = ("id", "effect", *KEYS, *TERMS, "over", "weight", *_ASKING, "mode", "reason")
OVER_KEYS = ("sum", "bytes", "max", "per", "scope", "by")
_RULE_KEYS = frozenset(RULE_KEYS)


class Approval(NamedTuple):
    """What a defer rule asks of its approval."""

    role: str = ""
    members: frozenset[str] = frozenset()  # folded
    quorum: int = 1
    expires: int = limits.APPROVAL_SECONDS * 1000
    remember: tuple[str, ...] | bool = True  # the arguments that a remembered approval fixes


ANYONE = Approval()


class Rule(NamedTuple):
    id: str
    effect: str
    clause: Clause
    reason: str
    weight: int = 0  # in thousandths
    over: Over | None = None
    approval: Approval = ANYONE
    shadow: bool = False
    place: tuple[Document, Location] | None = None

    @property
    def selector(self) -> Selector:
        return self.clause.selector

    def meaning(self) -> list[Any]:
        """What the rule does, apart from its wording and the order of its lists."""
        role, _, *asked = self.approval
        return [self.id, self.effect, self.clause.meaning(), role, *asked]


class RuleReader(Terms):
    def __init__(self, system: bool) -> None:
        super().__init__()
        self.system = system
        self.roles: dict[str, frozenset[str]] = {}

    def rule(self, source: Source, where: Location, spec: Mapping[str, Any], id: str) -> Rule:
        if not _RULE_KEYS.issuperset(spec):
            self.keys(where, spec, RULE_KEYS)
        if not isinstance(reason := spec.get("reason") or "", str):
            self.problems.append(((*where, "reason"), "must be text; put it in quotes"))
        effect = self.effect((*where, "effect"), spec.get("effect"), (*EFFECTS, SCORE))
        shadow, place = source.shadow, (source.document, where)
        if "mode" in spec:
            with self.at(*where, "mode"):
                shadow |= is_shadow(spec["mode"])
        self.enforcing = not shadow
        clause = self.clause(where, spec, wide=effect != "permit")
        rule = Rule(id, effect, clause, str(reason).strip(), 0, None, ANYONE, shadow, place)
        if "weight" in spec or effect == SCORE:
            with self.at(*where, "weight"):
                rule = rule._replace(weight=weight_of(spec.get("weight")))
        if "over" in spec:
            with self.at(*where, "over"):
                rule = self._over((*where, "over"), spec["over"], rule)
        if effect == "defer":
            return rule._replace(approval=self._approval(where, spec, rule))
        self.problems += [((*where, key), "is only for a defer") for key in _ASKING if key in spec]
        return rule

    def _over(self, where: Location, spec: Any, rule: Rule) -> Rule:
        if rule.effect == "permit":
            raise BadInput("holds once a limit is passed, so it goes on a deny, defer or score")
        if not (isinstance(spec, dict) and {"max", "per"} <= spec.keys()) or "count" in spec:
            raise BadInput("is {max: 5, per: 1h} to count, or {sum: amount, max: 100, per: 24h}")
        self.keys(where, spec, OVER_KEYS)
        measures = [key for key in ("sum", "bytes") if key in spec]
        most, scope = units(spec["max"]), one_of("scope", spec.get("scope", "store"), SCOPES)
        if len(measures) > 1:
            raise BadInput("has both sum and bytes; use a rule each")
        if most is None or spec["max"] >= LARGEST:
            raise BadInput(f"max takes a plain number such as 1000, not {spec['max']!r}")
        by = texts(spec["by"]) if "by" in spec else []
        field = ".".join(steps_of(spec[measures[0]])).removeprefix("args.") if measures else ""
        if any("*" in steps_of(name) for name in by):
            raise BadInput("by takes single values, such as context.customer or args.to")
        per, measure = parse_duration(spec["per"]), "".join(measures)
        over = Over(rule.clause.static().meaning(), measure, field, most, per, scope, sorted(by))
        what = {"sum": f"sum of {field}", "bytes": f"bytes of {field}"}.get(measure, "count")
        met = f"The {what}{' for each ' * bool(by)}{', '.join(by)} may not pass {spec['max']}"
        term = Term("over", spec, over.exceeded, met=f"{met} in {spec['per']}.")
        return rule._replace(clause=Clause.of(rule.selector, (*rule.clause.terms, term)), over=over)

    def _approval(self, where: Location, spec: Mapping[str, Any], rule: Rule) -> Approval:
        """Unless it says so, a rule that rests on history or on a role is asked about each time."""
        simple = all(term.static for term in rule.clause.terms)
        asked = Approval(remember=simple and not self.system and "approvers" not in spec)
        with self.at(*where, "approvers"):
            if "approvers" in spec:
                role, quorum = self._approvers((*where, "approvers"), spec["approvers"])
                asked = asked._replace(role=role, members=self.roles[role], quorum=quorum)
        with self.at(*where, "expires"):
            if "expires" in spec:
                asked = asked._replace(expires=parse_duration(spec["expires"]))
        with self.at(*where, "remember"):
            given = spec.get("remember", asked.remember)
            fixed = given if isinstance(given, bool) else () if given == [] else tuple(texts(given))
            asked = asked._replace(remember=fixed)
        return asked

    def _approvers(self, where: Location, given: Any) -> tuple[str, int]:
        spec = given if isinstance(given, dict) else {"role": given}
        self.keys(where, spec, ("role", "quorum"))
        role, quorum = spec.get("role"), spec.get("quorum", 1)
        if not isinstance(role, str) or role not in self.roles:
            raise BadInput(f"{unknown('role', role, self.roles)} (see `roles:`)")
        if type(quorum) is not int or not 0 < quorum <= len(self.roles[role]):
            raise BadInput(f"quorum must be from 1 to {len(self.roles[role])}, the size of {role}")
        self.rely("role", role)
        return role, quorum

    def effect(self, where: Location, written: Any, known: Sequence[str]) -> str:
        effect = str(written).strip().lower()
        if written is None:
            self.problems.append((where, "must be given: deny, defer or permit"))
        elif effect not in known:
            self.problems.append((where, unknown("effect", written, known)))
        return effect


NAMING = "use up to 64 small letters, digits, - and _"


def is_name(name: object) -> bool:
    """Labels pass between policies, where two spellings of one would not meet."""
    allowed = "abcdefghijklmnopqrstuvwxyz0123456789-_"
    return isinstance(name, str) and 0 < len(name) <= 64 and not name.strip(allowed)


def weight_of(given: Any) -> int:
    if number(given) is None or not 0.001 <= given <= 1_000_000:
        raise BadInput("takes a number from 0.001 to 1,000,000")
    return int(given * 1000 + 0.5)
