"""Reading a policy's files into rules, finding everything that is wrong with them on the way."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.arguments import number, texts
from libos.capabilities.durations import parse_duration
from libos.capabilities.globs import fold
from libos.capabilities.selectors import KEYS, Selector
from libos.documents import Document, Location, unknown
from libos.errors import BadInput
from libos.policy.baseline import BASELINE
from libos.policy.clauses import Clause, Term
from libos.policy.conditions import Condition
from libos.policy.includes import Source, is_shadow
from libos.policy.index import EFFECTS
from libos.policy.past import Stage, Trust
from libos.policy.provenance import BUILT_IN
from libos.policy.terms import TERMS, WATCHED, Terms, steps_of
from libos.policy.windows import LARGEST, SCOPES, Over, units

SCORE = "score"
"""The effect of a rule that only adds its weight."""
SYSTEM = "system:"
"""What the ids of the system policy's rules start with."""

POLICY_KEYS = ("default", "mode", "include", "disable", "rules", "labels", "quarantine")
POLICY_KEYS += ("trusted", "stages", "risk", "roles", "signers")  # type: ignore[assignment]
_ASKING = ("approvers", "expires", "remember")
RULE_KEYS = ("id", "effect", *KEYS, *TERMS, "over", "weight", *_ASKING, "mode", "reason")
OVER_KEYS = ("sum", "bytes", "max", "per", "scope", "by")
_RULE_KEYS = frozenset(RULE_KEYS)
_BASELINE_IDS = [spec["id"] for spec in BASELINE]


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


class Reader(Terms):
    """All that a policy's files say. Raises one BadInput that lists every problem with its line."""

    def __init__(self, sources: Sequence[Source], system: bool = False) -> None:
        super().__init__()
        self.system = system
        self.default = self.shadow_default = "deny"
        self.rules: list[Rule] = []
        self.labels: list[tuple[Clause, str]] = []
        self.roles: dict[str, frozenset[str]] = {}
        self.risk: dict[str, int] = {}
        self.quarantine: list[str] | None = None
        self.signers: list[str] = []
        self._owners = dict.fromkeys(_BASELINE_IDS, "a baseline rule")
        self._disabled: set[str] = set()
        self._main, faults = sources[0], []
        for step in (self._declare, self._read, self._conclude):
            for self._source in sources:
                step(self._source.data)
                faults.append((self._source.document, self.problems))
                self.problems = []
        found = {
            document: [p for d, ps in faults if d is document for p in ps] for document, _ in faults
        }
        if errors := [str(document.error(ps)) for document, ps in found.items() if ps]:
            raise BadInput("\n".join(errors))
        self.rules = [r for r in self.rules if r.id.removeprefix(SYSTEM) not in self._disabled]
        self.baseline = [
            Rule(spec["id"], "deny", self.clause((), spec, True), spec["reason"])
            for spec in BASELINE
            if spec["id"] not in self._disabled
        ]

    def _named(self, data: Mapping[str, Any], key: str) -> Iterator[tuple[str, Any]]:
        given = {} if data.get(key) is None else data[key]
        if not isinstance(given, dict):
            self.problems.append(((key,), "must be a mapping, with a `name:` line for each"))
            return
        for name, value in given.items():
            if is_name(name) and not (key == "trusted" and name in BUILT_IN):
                yield name, value
            else:
                self.problems.append(((key, name), f"can't be a name; {NAMING}"))

    def _declare(self, data: Mapping[str, Any]) -> None:
        """Names come first, as any file can use those of another."""
        self.keys((), data, POLICY_KEYS)
        if data.get("stages") and self.names["stage"]:
            self.problems.append(
                (("stages",), "another file has stages; a policy has one workflow")
            )
        for kind, key in (("label", "labels"), ("source", "trusted"), ("stage", "stages")):
            names = (name for name, _ in self._named(data, key))
            self.names[kind] = [*dict.fromkeys([*self.names[kind], *names])]
        for name, members in self._named(data, "roles"):
            with self.at("roles", name):
                people = {fold(each.strip()) for each in texts(members)}
                self.roles[name] = self.roles.get(name, frozenset()) | people

    def _read(self, data: Mapping[str, Any]) -> None:
        self._default(data)
        self._rules([] if data.get("rules") is None else data["rules"])
        for name, given in self._named(data, "labels"):
            for where, spec in self.mappings(("labels", name), given or []):
                self.keys(where, spec, WATCHED)
                self.labels.append((self.clause(where, spec, True), name))
                self.clauses.append(self.labels[-1][0])
        for name, given in self._named(data, "trusted"):
            for where, spec in self.mappings(("trusted", name), given or []):
                self._trust(name, where, spec)
        for name, given in self._named(data, "stages"):
            if not given and name != self.names["stage"][0]:
                self.problems.append((("stages", name), "needs the action that leads to it"))
            for where, spec in self.mappings(("stages", name), given or []):
                stage = self.watcher(Stage, where, spec, False)
                stage.workflow, stage.name = self.scope, name
        if "risk" in data:
            self._scoring(data["risk"])
        with self.at("quarantine"):
            if "quarantine" in data and self.quarantine is None:
                self.quarantine = data["quarantine"] and self.known("label", data["quarantine"])
                self.quarantine = self.quarantine or []
        with self.at("signers"):
            if "signers" in data and not (self.system and self._source is self._main):
                raise BadInput(
                    "only the system policy says who signs; a file can't vouch for itself"
                )
            self.signers += texts(data["signers"]) if "signers" in data else []
        if self.system:
            opens = "a project can add labels, so in the system policy they can only restrict"
            self.problems += [(where, opens) for where in self.opening]
            self.opening.clear()

    def _conclude(self, data: Mapping[str, Any]) -> None:
        disabled = [] if data.get("disable") is None else data["disable"]
        for at, id in enumerate(disabled if isinstance(disabled, list) else [disabled]):
            if isinstance(id, str) and id in self._owners:
                self._disabled.add(id)
            else:
                self.problems.append((("disable", at), unknown("rule", id, self._owners)))
            if self._source.shadow and self._source is not self._main:
                self.problems.append((("disable", at), "an included shadow file can't drop a rule"))
        if self._source is not self._main:
            return
        weighed = sum(bool(rule.weight) for rule in self.rules)
        if "risk" in self.used and not (weighed or self.risk.get("denied")):
            self.problems.append((("rules",), "a rule tests `risk`, but none has a `weight`"))
        watched = weighed + len(self.clauses) + sum(bool(rule.over) for rule in self.rules)
        if watched > limits.POLICY_WATCHED:
            many = f"more than {limits.POLICY_WATCHED:,} sources, stages, `after`s, `over`s"
            self.problems.append((("rules",), f"has {many} and weights in all; merge some"))

    def _default(self, data: Mapping[str, Any]) -> None:
        source = self._source
        default = self._effect(("default",), data.get("default", "deny"), EFFECTS)
        if source is self._main:
            self.shadow_default = default
            self.default = "permit" if source.shadow else default
        elif "default" in data and (default, self.shadow_default) in combinations(EFFECTS, 2):
            lost = f"is stricter than that of {self._main.document.name}, which alone counts"
            self.problems.append((("default",), f"{lost}; remove one, or make them agree"))

    def _scoring(self, spec: Any) -> None:
        if not isinstance(spec, dict):
            self.problems.append((("risk",), "must be a mapping such as {half_life: 1h}"))
            return
        self.keys(("risk",), spec, ("half_life", "denied"))
        for key, parse in (("half_life", parse_duration), ("denied", _weight)):
            with self.at("risk", key):
                if key in spec:
                    self.risk.setdefault(key, parse(spec[key]))

    def _trust(self, name: str, where: Location, spec: Mapping[str, Any]) -> None:
        trust = self.watcher(Trust, where, spec, False, "fields", "where")
        trust.name = self.scope, name
        with self.at(*where, "fields"):
            if "fields" not in spec:
                raise BadInput('is required: which fields of the result, such as "*.email"')
            trust.fields = [*map(steps_of, texts(spec["fields"]))]
        with self.at(*where, "where"):
            trust.where = Condition(spec["where"], "item") if "where" in spec else None

    def _rules(self, specs: Any) -> None:
        if not isinstance(specs, list) or len(specs) + len(self.rules) > limits.POLICY_RULES:
            wanted = f"must be a list of at most {limits.POLICY_RULES:,} rules, each after a dash"
            self.problems.append((("rules",), wanted))
            return
        file = "" if self._source is self._main else f" of {self._source.document.name}"
        for at, spec in enumerate(specs):
            if not isinstance(spec, dict):
                self.problems.append((("rules", at), "must be a mapping with id, effect and op"))
                continue
            id = spec.get("id")
            if not isinstance(id, str) or not id.strip() or not id.isprintable():
                self.problems.append(
                    (("rules", at, "id"), "every rule needs a name, such as no-keys")
                )
            elif id in self._owners or id.startswith(SYSTEM):
                owner = self._owners.get(id, "the system policy's rules")
                taken = f"{id!r} is already the id of {owner}; choose another"
                self.problems.append((("rules", at, "id"), taken))
            else:
                self._owners[id] = f"rules[{at}]{file}"
            self.rules.append(self._rule(("rules", at), spec, f"{SYSTEM * self.system}{id}"))

    def _rule(self, where: Location, spec: Mapping[str, Any], id: str) -> Rule:
        if not _RULE_KEYS.issuperset(spec):
            self.keys(where, spec, RULE_KEYS)
        if not isinstance(reason := spec.get("reason") or "", str):
            self.problems.append(((*where, "reason"), "must be text; put it in quotes"))
        effect = self._effect((*where, "effect"), spec.get("effect"), (*EFFECTS, SCORE))
        clause, source = self.clause(where, spec, wide=effect != "permit"), self._source
        place = source.document, where
        rule = Rule(id, effect, clause, str(reason).strip(), 0, None, ANYONE, source.shadow, place)
        if "mode" in spec:
            with self.at(*where, "mode"):
                rule = rule._replace(shadow=is_shadow(spec["mode"]) or source.shadow)
        if "weight" in spec or effect == SCORE:
            with self.at(*where, "weight"):
                rule = rule._replace(weight=_weight(spec.get("weight")))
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
        most, scope = units(spec["max"]), str(spec.get("scope", "store")).strip().lower()
        if len(measures) > 1:
            raise BadInput("has both sum and bytes; use a rule each")
        if most is None or spec["max"] >= LARGEST:
            raise BadInput(f"max takes a plain number such as 1000, not {spec['max']!r}")
        if scope not in SCOPES:
            raise BadInput(unknown("scope", scope, SCOPES))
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
        return role, quorum

    def _effect(self, where: Location, written: Any, known: Sequence[str]) -> str:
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


def _weight(given: Any) -> int:
    if number(given) is None or not 0.001 <= given <= 1_000_000:
        raise BadInput("takes a number from 0.001 to 1,000,000")
    return int(given * 1000 + 0.5)
