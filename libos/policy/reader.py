"""Reading a policy's files, finding everything that is wrong with them on the way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from libos import limits
from libos.capabilities.arguments import texts
from libos.capabilities.durations import parse_duration
from libos.capabilities.globs import fold
from libos.documents import Location, unknown
from libos.errors import BadInput
from libos.policy.baseline import BASELINE
from libos.policy.clauses import Clause
from libos.policy.conditions import Condition
from libos.policy.includes import Source
from libos.policy.index import EFFECTS
from libos.policy.past import Stage, Trust
from libos.policy.provenance import BUILT_IN
from libos.policy.rules import NAMING, SYSTEM, Rule, RuleReader, is_name, weight_of
from libos.policy.terms import WATCHED, steps_of

POLICY_KEYS = ("default", "mode", "include", "disable", "rules", "labels", "quarantine")
POLICY_KEYS += ("trusted", "stages", "risk", "roles", "signers")  # type: ignore[assignment]
_BASELINE_IDS = [spec["id"] for spec in BASELINE]


class Reader(RuleReader):
    """All that a policy's files say. Raises one BadInput that lists every problem with its line."""

    def __init__(self, sources: Sequence[Source], system: bool = False) -> None:
        super().__init__(system)
        self.default = self.shadow_default = "deny"
        self.rules: list[Rule] = []
        self.labels: list[tuple[Clause, str]] = []
        self.risk: dict[str, int] = {}
        self.quarantine: list[str] | None = None
        self.signers: list[str] = []
        self.owners = dict.fromkeys(_BASELINE_IDS, "a baseline rule")  # of each id
        self._disabled: set[str] = set()
        self._shadowy: list[tuple[Source, Location, str, str]] = []  # what shadow files define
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
        for kind, key in (("source", "trusted"), ("stage", "stages"), ("role", "roles")):
            for name, given in self._named(data, key):
                self._defines((key, name), kind, [name] if given else [])
        for name, members in self._named(data, "roles"):
            with self.at("roles", name):
                people = {fold(each.strip()) for each in texts(members)}
                self.roles[name] = self.roles.get(name, frozenset()) | people

    def _defines(self, where: Location, kind: str, names: Iterable[str]) -> None:
        self._shadowy += [(self._source, where, kind, it) for it in names if self._source.shadow]

    def _read(self, data: Mapping[str, Any]) -> None:
        self._default(data)
        self._rules([] if data.get("rules") is None else data["rules"])
        self.enforcing = not self._source.shadow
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
                self._defines(("quarantine",), "label", {*self.quarantine} ^ {"untrusted"})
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
            if isinstance(id, str) and id in self.owners:
                self._disabled.add(id)
            elif len(self.problems) <= limits.DOCUMENT_PROBLEMS:
                self.problems.append((("disable", at), unknown("rule", id, self.owners)))
            if self._source.shadow and not self._main.shadow:
                self.problems.append((("disable", at), "an included shadow file can't drop a rule"))
        for source, where, kind, name in self._shadowy:
            if source is self._source and (kind, name) in self.relied:
                why = "would change a rule in force, though this file is in shadow mode"
                self.problems.append((where, f"{why}; rename it, or move it to a file in force"))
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
        default = self.effect(("default",), data.get("default", "deny"), EFFECTS)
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
        for key, parse in (("half_life", parse_duration), ("denied", weight_of)):
            with self.at("risk", key):
                if key in spec:
                    self._defines(("risk", key), "risk", {key} - self.risk.keys())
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
            if len(self.problems) > limits.DOCUMENT_PROBLEMS:
                raise self._source.document.error(self.problems)
            if not isinstance(spec, dict):
                self.problems.append((("rules", at), "must be a mapping with id, effect and op"))
                continue
            id = spec.get("id")
            if not isinstance(id, str) or not id.strip() or not id.isprintable():
                self.problems.append(
                    (("rules", at, "id"), "every rule needs a name, such as no-keys")
                )
            elif id in self.owners or id.startswith(SYSTEM):
                owner = self.owners.get(id, "the system policy's rules")
                taken = f"{id!r} is already the id of {owner}; choose another"
                self.problems.append((("rules", at, "id"), taken))
            else:
                self.owners[id] = f"rules[{at}]{file}"
            self.rules.append(
                self.rule(self._source, ("rules", at), spec, f"{SYSTEM * self.system}{id}")
            )
