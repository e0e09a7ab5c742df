"""A policy: rules in, verdicts out."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.commands import Command, parts
from libos.capabilities.targets import canonical, refusal
from libos.documents import Document, read_text
from libos.errors import BadInput
from libos.policy.baseline import GIT, PRIVATE_NET, is_private
from libos.policy.clauses import Clause
from libos.policy.includes import PACK, Source, gather, read_pack
from libos.policy.index import CACHED_CHARS, Index, Matcher, Selection
from libos.policy.past import Watchers
from libos.policy.rules import SCORE, SYSTEM, Reader, Rule
from libos.policy.situation import NOBODY, NOTHING, Facts, Scores, Situation
from libos.policy.windows import Counters

STRICTNESS = ("permit", "defer", "deny")
_VERBS = {"deny": "denies this", "defer": "asks for approval"}
_ENDINGS = {"deny": ".", "defer": ", and its default is to ask for approval."}
_BUNDLE = "libos-policy"
_PERMISSIVE = "default: permit\n"
_NO_HISTORY = Situation(NOBODY)


class Decision(NamedTuple):
    verdict: str
    rules: list[str]
    """The first few rules that gave the verdict, in file order. Empty if the default did."""
    reason: str


class Policy:
    """Make one with `load`, `parse` or `permissive`."""

    def __init__(self, sources: Sequence[Source], reader: Reader, shadow: bool = False) -> None:
        self.sources, self.reader = sources, reader
        self.path: Path | None = None
        self.default = reader.shadow_default if shadow else reader.default
        self.rules = reader.rules
        """Its own as they are written, whether or not they are in force."""
        self.in_force = [rule for rule in reader.rules if shadow or not rule.shadow]
        self.system: Policy | None = None
        self.base = self
        """Without the system policy."""
        self.shadow: Policy | None = None
        """If any of it is in shadow mode, this policy with all of it in force."""
        self._all = [*(rule for rule in self.in_force if rule.effect != SCORE), *reader.baseline]
        self._ids = [rule.id for rule in self._all]
        self._index = Index([(rule.effect, rule.clause) for rule in self._all])
        self._score = SYSTEM * reader.system + ("shadow" if shadow else "risk")
        self._half_life = reader.risk.get("half_life", limits.HALF_LIFE_SECONDS * 1000)
        self._tests_risk = "risk" in reader.used
        if not shadow and (len(self.in_force) < len(self.rules) or sources[0].shadow):
            self.shadow = Policy(sources, reader, shadow=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, system: bool = False) -> "Policy":
        """Raises one BadInput that lists every problem with its line."""
        folder = Path(path).parent
        policy = cls.assemble(
            read_text(Path(path)), os.fspath(path), lambda key: read_text(folder / key), system
        )
        policy.path = Path(path).absolute()
        return policy

    @classmethod
    def parse(cls, text: str, name: str = "policy") -> "Policy":
        def no_files(key: str) -> str:
            raise BadInput("a policy given as text can include only packs; load it from a file")

        return cls.assemble(text, name, no_files)

    @classmethod
    def assemble(
        cls, text: str, name: str, read: Callable[[str], str], system: bool = False
    ) -> "Policy":
        """`read` gives an included file by its path from the folder of `name`."""
        sources = gather(
            name, text, lambda key: read_pack(key) if key.startswith(PACK) else read(key)
        )
        return cls(sources, Reader(sources, system))

    @classmethod
    def restore(cls, text: str, system: bool = False) -> "Policy":
        """From its `text`, as it was then."""
        if text == _PERMISSIVE and not system:
            return cls(cls.permissive().sources, cls.permissive().reader)
        if not text.startswith(f'{{"{_BUNDLE}":'):
            return cls.assemble(text, "policy", read_pack, system)
        bundle = orjson.loads(text)
        files = dict(bundle[_BUNDLE])
        sources = gather(first := next(iter(files)), files[first], files.__getitem__)
        policy = cls(sources, Reader(sources, system))
        if "system" not in bundle:
            return policy
        above = cls.restore(bundle["system"], system=True)
        above.path = bundle["system_path"] and Path(bundle["system_path"])
        return policy.under(above)

    @staticmethod
    def names_system(text: str) -> bool:
        return text.startswith(f'{{"{_BUNDLE}":') and "system" in orjson.loads(text)

    def is_still(self, text: str, read: Callable[[str], str]) -> bool:
        """Whether `assemble` would be given the same texts."""
        first, *others = self.sources
        with suppress(BadInput):
            files = (source for source in others if not source.key.startswith(PACK))
            return text == first.text and all(read(it.key) == it.text for it in files)
        return False

    @staticmethod
    @cache
    def permissive() -> "Policy":
        """Only the baseline: the rest is left to the grants."""
        document = Document({"default": "permit"}, "policy")
        sources = [Source("policy", _PERMISSIVE, document, document.data, False)]
        return Policy(sources, Reader(sources))

    def under(self, system: "Policy | None") -> "Policy":
        """This policy where a system policy applies too. The stricter verdict stands."""
        if system is self.system:
            return self
        both = copy(self)
        for name in [name for name, it in vars(Policy).items() if isinstance(it, cached_property)]:
            vars(both).pop(name, None)
        both.system, both.shadow = system, None
        own = self.shadow if self.shadow and self.shadow._score != self._score else None
        if own or (system and system.shadow):
            both.shadow = copy((own or both).under(system and (system.shadow or system)))
            both.shadow.shadow = None
        return both

    @cached_property
    def text(self) -> str:
        """All that it was made from."""
        if len(self.sources) == 1 and not self.system:
            return self.sources[0].text
        files = [(source.key, source.text) for source in self.sources]
        above = self.system
        more = (
            {"system": above.text, "system_path": above.path and str(above.path)} if above else {}
        )
        return orjson.dumps({_BUNDLE: files, **more}).decode()

    @cached_property
    def digest(self) -> str:
        return sha256(self.text.encode()).hexdigest()

    @cached_property
    def layers(self) -> list["Policy"]:
        return [self, *filter(None, [self.system])]

    @property
    def files(self) -> list[Path]:
        return [
            layer.path.parent / source.key
            for layer in self.layers
            for source in layer.sources
            if layer.path and not source.key.startswith(PACK)
        ]

    # The verdict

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
                situation.score = self._risk(situation.risk, now) / 1000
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
        for effect, nodes in selected:
            hits: list[int] = []
            for node in nodes:
                node.collect(args, facts, hits)
            if op == "net" and effect == "deny" and (named or not is_private(target)):
                hits = [at for at in hits if self._ids[at] != PRIVATE_NET]
            if hits and op == "fs.write" and args.get("inert") is True:
                hits = [at for at in hits if self._ids[at] != GIT]
            if not hits:
                continue
            if len(hits) == 1:
                ids = [self._ids[hits[0]]]
            else:
                hits = sorted(set(hits))[: limits.DECIDING_RULES]
                if effect == "defer" and len(hits) == limits.DECIDING_RULES:
                    hits = sorted({*hits, *(at for at, _ in self._demanding.matching(facts))})
                ids = [*map(self._ids.__getitem__, hits)]
            reason = "" if effect == "permit" else _reason(self._all[hits[0]], facts)
            return Decision(effect, ids, reason)
        if default == "permit":
            return Decision(default, [], "")
        whose = "the system policy" if self.reader.system else "the policy"
        reason = f"No rule of {whose} permits {op} {target[:200]!r}{_ENDINGS[default]}"
        return Decision(default, [], reason)

    @cached_property
    def _demanding(self) -> Matcher[int]:
        """The rules whose approvers or expiry must be heeded, however many others fire."""
        usual = Rule._field_defaults["approval"]
        asking = ((at, r) for at, r in enumerate(self._all) if r.approval[:4] != usual[:4])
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

    def rule(self, id: str) -> Rule | None:
        """One that is in force."""
        return self._by_id.get(id)

    @cached_property
    def _by_id(self) -> dict[str, Rule]:
        return {rule.id: rule for layer in self.layers for rule in layer._all}

    def fingerprint(self, rule_ids: Iterable[str]) -> str:
        """Changes when one of these rules changes its meaning or goes; for none, the default."""
        meanings = [rule and rule.meaning() for rule in map(self.rule, sorted(set(rule_ids)))]
        defaults = [layer.default for layer in self.layers]
        return sha256(ascii(meanings or defaults).encode()).hexdigest()

    # What it needs to know of history

    def clauses(self) -> Iterator[Clause]:
        """Everything in it that selects actions."""
        for layer in self.layers:
            yield from (rule.clause for rule in layer.rules)
            yield from layer.reader.clauses

    def uses(self, *keys: str) -> bool:
        return any(not layer.reader.used.isdisjoint(keys) for layer in self.layers)

    @cached_property
    def counters(self) -> Counters | None:
        rules = (rule for layer in self.layers for rule in layer.rules)
        counted = [(rule.clause.static(), rule.over) for rule in rules if rule.over]
        return Counters(counted) if counted else None

    @cached_property
    def watchers(self) -> Watchers | None:
        watchers = (each for layer in self.layers for each in layer.reader.watchers)
        return Watchers(watchers) if self.uses("after", "stage", "from") else None

    @cached_property
    def labels(self) -> Matcher[str]:
        return Matcher([pair for layer in self.layers for pair in layer.reader.labels])

    @cached_property
    def quarantined(self) -> frozenset[str]:
        """The labels that a quarantined child keeps from its parent."""
        said = (layer.reader.quarantine for layer in self.layers)
        own, *others = (frozenset(["untrusted"] if it is None else it) for it in said)
        theirs = {*self.system.reader.names["label"]} - others[0] if self.system else set()
        return own - theirs

    @cached_property
    def _weighing(self) -> list[tuple["Policy", Matcher[Rule], int]]:
        layers = [*self.layers, *(self.shadow.layers if self.shadow else ())]
        found = []
        for layer in {layer._score: layer for layer in layers}.values():
            weighed = [(rule.clause, rule) for rule in layer.in_force if rule.weight]
            if weighed or "denied" in layer.reader.risk:
                found.append((layer, Matcher(weighed), layer.reader.risk.get("denied", 0)))
        return found

    @cached_property
    def historic(self) -> bool:
        """Whether anything that has happened can bear on a verdict, or is noted for a later one."""
        parts = (self.counters, self.watchers, self.labels.ops, self._weighing, self.shadow)
        return any(parts) or self.uses("labelled")

    def weigh(self, actions: Sequence[Facts], denied: bool = False) -> Scores:
        """Raise the situation's risk by the weights of a call, or else of its refusal.

        Returns the scores that rose.
        """
        risen: dict[str, list[int]] = {}
        for layer, rules, for_denial in self._weighing if actions else ():
            _, _, _, _, now, situation = actions[0]
            name, weight = layer._score, 0
            score = layer._risk(scores := situation.risk, now)
            if denied:
                weight = for_denial
            else:
                situation.score = score / 1000
                for facts in actions:
                    for rule, _ in rules.matching(facts):
                        weight += rule.weight
            if weight:
                since = scores[name][0] if name in scores else now
                risen[name] = [max(since, now), score + weight]
                situation.risk = {**scores, **risen}
        return risen

    def risk(self, scores: Scores, now: int) -> float:
        return max(layer._risk(scores, now) for layer in self.layers) / 1000

    def _risk(self, scores: Scores, now: int) -> int:
        since, score = scores.get(self._score) or (now, 0)
        if now <= since:
            return score
        return int(score * 0.5 ** ((now - since) / self._half_life) + 0.5)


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
