"""A policy: how it is made, laid under the system's, and what it needs to know of history."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path

import orjson

from libos.documents import Document, read_text
from libos.errors import BadInput
from libos.policy.clauses import Clause
from libos.policy.includes import PACK, Source, gather, read_pack
from libos.policy.index import Matcher
from libos.policy.past import Watchers
from libos.policy.reader import Reader
from libos.policy.risk import Score
from libos.policy.rules import Rule
from libos.policy.situation import Facts, Scores
from libos.policy.verdicts import Ruleset
from libos.policy.windows import Counters

_BUNDLE = "libos-policy"
_PERMISSIVE = "default: permit\n"


class Policy(Ruleset):
    """Make one with `load`, `parse` or `permissive`."""

    def __init__(self, sources: Sequence[Source], reader: Reader, shadow: bool = False) -> None:
        super().__init__(reader, shadow)
        self.sources = sources
        self.path: Path | None = None
        self.rules = reader.rules
        """Its own as they are written, whether or not they are in force."""
        self.base = self
        """Without the system policy."""
        self.shadow: Policy | None = None
        """If any of it is in shadow mode, this policy with all of it in force."""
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
        for name in [*vars(both)]:
            if isinstance(getattr(Policy, name, None), cached_property):
                del vars(both)[name]
        both.system, both.shadow = system, None
        own = self.shadow if self.shadow and self.shadow.with_shadow != self.with_shadow else None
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

    @property
    def files(self) -> list[Path]:
        return [
            layer.path.parent / source.key
            for layer in self.layers
            for source in layer.sources
            if layer.path and not source.key.startswith(PACK)
        ]

    def rule(self, id: str) -> Rule | None:
        """One that is in force."""
        return self._by_id.get(id)

    @cached_property
    def _by_id(self) -> dict[str, Rule]:
        return {rule.id: rule for layer in self.layers for rule in layer.judging}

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
    def _rising(self) -> list[Score]:
        layers = [*self.layers, *(self.shadow.layers if self.shadow else ())]
        scores = {layer.score.name: layer.score for layer in layers}
        return [score for score in scores.values() if score.can_rise]

    @cached_property
    def historic(self) -> bool:
        """Whether anything that has happened can bear on a verdict, or is noted for a later one."""
        parts = (self.counters, self.watchers, self.labels.ops, self._rising, self.shadow)
        return any(parts) or self.uses("labelled")

    def weigh(self, actions: Sequence[Facts], denied: bool = False) -> Scores:
        """Raise the situation's risk by the weights of a call, or else of its refusal.

        Returns the scores that rose.
        """
        risen: dict[str, list[int]] = {}
        for score in self._rising if actions else ():
            if higher := score.rise(actions, denied):
                risen[score.name], situation = higher, actions[0][5]
                situation.risk = {**situation.risk, **risen}
        return risen

    def risk(self, scores: Scores, now: int) -> float:
        return max(layer.score.at(scores, now) for layer in self.layers) / 1000
