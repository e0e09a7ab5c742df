"""A policy as it is written: each place in it that selects actions, with its file and line."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from libos.capabilities.arguments import ArgumentTest, texts
from libos.capabilities.selectors import KEYS, Selector
from libos.documents import Document, Location
from libos.policy.baseline import BASELINE
from libos.policy.includes import PACK
from libos.policy.policy import Policy
from libos.policy.rules import Rule
from libos.policy.terms import TERMS

Spec = Mapping[str, Any]
Place = tuple[Document, Location]
_BASELINE = {spec["id"]: spec for spec in BASELINE}
_DECLARED = {"labels": True, "trusted": False, "stages": False}  # whether its parts are wide


def entries(where: Location, given: Any) -> list[tuple[Location, Spec]]:
    """One mapping, or a list of them."""
    if isinstance(given, list):
        return [((*where, at), spec) for at, spec in enumerate(given)]
    return [(where, given)] if given else []


def normal(value: Any) -> str:
    """The same however lists and keys are ordered, and for a list of one and its item."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{key!a}:{normal(it)}" for key, it in value.items())) + "}"
    if isinstance(value, list):
        items = sorted(map(normal, value))
        return items[0] if len(items) == 1 else f"[{','.join(items)}]"
    return ascii(value)


def tests_of(given: Any, wide: bool) -> tuple[ArgumentTest, ...]:
    return Selector({"op": "tool", "args": given}, wide).tests if isinstance(given, dict) else ()


def conditions(
    spec: Spec, wide: bool, where: Location = ()
) -> Iterator[tuple[Location, Spec, bool]]:
    """It and each `unless` in it: all that is said of one action."""
    yield where, spec, wide
    for at, inner in entries((*where, "unless"), spec.get("unless")):
        yield from conditions(inner, not wide, at)


def labels_of(given: Any) -> list[str]:
    return texts(given["all"] if isinstance(given, dict) else given)


def same_of(after: Spec) -> list[tuple[str, str]]:
    """Each argument of the later action, with its match in the earlier."""
    given = after.get("same", {})
    return [*given.items()] if isinstance(given, dict) else [(it, it) for it in texts(given)]


def rests_on(spec: Spec) -> Iterator[tuple[str, str]]:
    """What it refers to that is defined elsewhere in the policy."""
    if "labelled" in spec:
        yield from (("labels", name) for name in labels_of(spec["labelled"]))
    for sources in spec.get("from", {}).values():
        yield from (("trusted", name) for name in texts(sources))
    yield from ((kind, "") for key, kind in (("stage", "stages"), ("risk", "risk")) if key in spec)
    for key in ("unless", "after", "since"):
        for _, inner in entries((), spec.get(key)):
            yield from rests_on(inner)


class Part:
    """A rule, a source of a label or of trust, a way into a stage, an `after` or a `since`."""

    def __init__(
        self, name: str, spec: Spec, wide: bool, place: Place | None, rule: Rule | None = None
    ) -> None:
        self.name, self.spec, self.wide, self.place, self.rule = name, spec, wide, place, rule
        self.selector = rule.selector if rule else Selector(spec, wide)
        self.effect = rule.effect if rule else ""

    @cached_property
    def meaning(self) -> str:
        """Equal for parts that are written to select the same actions."""
        kept = {key: self.spec[key] for key in (*KEYS, *TERMS, "over") if key in self.spec}
        return normal([self.wide, kept, "" if self.place else self.name])

    @property
    def is_shipped(self) -> bool:
        return not self.place or self.place[0].name.startswith(PACK)

    def earlier(self) -> Iterator["Part"]:
        """Its `after`s and their `since`s, at any depth."""
        document, where = self.place or (None, ())
        for at, spec, wide in conditions(self.spec, self.wide, where):
            for key, its_wide in (("after", wide), ("since", not wide)):
                for there, inner in entries((*at, key), spec.get(key)):
                    yield (
                        part := Part(key, inner, its_wide, (document, there) if document else None)
                    )
                    yield from part.earlier()


class Outline:
    def __init__(self, policy: Policy, shadow: bool = False) -> None:
        """With `shadow`, as if all of it were in force."""
        self.policy = policy = (shadow and policy.shadow) or policy
        self.rules = [*map(_part, (*policy.in_force, *policy.reader.baseline))]
        self.declared: dict[str, dict[str, list[Part]]] = {kind: {} for kind in _DECLARED}
        self.places: dict[tuple[str, str], Place] = {}  # where a name is first declared
        for source in policy.sources:
            for kind in (*_DECLARED, "roles"):
                for name, given in (source.data.get(kind) or {}).items():
                    self.places.setdefault((kind, name), (source.document, (kind, name)))
                    if kind in _DECLARED:
                        self.declared[kind].setdefault(name, []).extend(
                            Part(name, spec, _DECLARED[kind], (source.document, where))
                            for where, spec in entries((kind, name), given)
                        )

    @cached_property
    def parts(self) -> list[Part]:
        """All of them but the baseline's."""
        named = (part for kind in self.declared.values() for each in kind.values() for part in each)
        tops = [*(part for part in self.rules if part.place), *named]
        return [part for top in tops for part in (top, *top.earlier())]

    def having(self, *effects: str) -> list[Part]:
        return [part for part in self.rules if part.effect in effects]


def _part(rule: Rule) -> Part:
    spec = rule.place[0].data["rules"][rule.place[1][1]] if rule.place else _BASELINE[rule.id]
    return Part(rule.id, spec, rule.selector.wide, rule.place, rule)


def line_of(place: Place | None) -> str:
    return f"{place[0].name}:{place[0].line(place[1])}" if place else "the baseline"
