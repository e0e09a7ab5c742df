"""Handing authority down, and dropping it.

A derived grant is `within` others, and allows an action only while one of those does too. That is
what keeps it narrow, shares uses and carries revocation. The proof here is made besides, so that a
request for more than there is to give fails at once and not at its first use.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from libos import limits
from libos.capabilities.containment import Shape, disjoint, implies
from libos.capabilities.grants import Grant
from libos.capabilities.selectors import Selector
from libos.errors import Denied


def restrict(grants: Mapping[str, Grant], to: Sequence[Grant]) -> dict[str, Grant]:
    """Each grant, cut down to what `to` allows as well."""
    return {id: _bound(grant, to) for id, grant in grants.items()}


def _bound(grant: Grant, to: Iterable[Grant]) -> Grant:
    bounds = tuple(each for each in to if not {*each.ops}.isdisjoint(grant.ops))
    ops = tuple(op for op in grant.ops if any(op in each.ops for each in bounds))
    return grant._replace(ops=ops, within=(*grant.within, bounds))


def stand_in(grant: Grant, model: str) -> Grant:
    """A grant of any model, for this one instead. Its id stays, so its uses and revocation do."""
    spec = {key: value for key, value in grant.spec.items() if key != "except"}
    twin = Grant.parse(spec | {"op": "model", "target": model}, grant.id, 0)
    within = (tuple(stand_in(g, model) for g in each if "model" in g.ops) for each in grant.within)
    return twin._replace(expires=grant.expires, within=tuple(within))


def delegate(asked: Grant, held: Sequence[Grant], implied: bool = False) -> Grant:
    """`asked`, within those of `held` that cover it. Raises Denied if none provably does.

    An `implied` grant, such as that of a listed tool, takes on the argument tests of its sources.
    """
    sources: dict[str, Grant] = {}
    for op, (patterns, _) in asked.selector.patterns.items():
        for written, pattern in zip(asked.selector.targets or ["**"], patterns, strict=True):
            able = [each for each in held if op in each.ops]
            shape = Shape(written, pattern, False)
            gaps = [_whole_gap(each, asked.selector, op, shape, implied) for each in able]
            covering = [each for each, gap in zip(able, gaps, strict=True) if gap is None]
            if not covering:
                hints = [f" {g.id} {gap}." for g, gap in zip(able, gaps, strict=True) if gap]
                raise Denied(
                    f"A child can't have more than its parent, and no grant of the parent covers "
                    f"{op} {written!r}.{''.join(hints[:3])}"
                )
            lasting = [each for each in covering if _lasts(each) and not implied]
            sources.update((each.id, each) for each in lasting[:1] or covering)
    derived = _bound(asked, sources.values())
    if weight(derived) > limits.GRANT_SOURCES:
        raise Denied(f"A grant may rest on {limits.GRANT_SOURCES} others at most. Ask for fewer.")
    return derived


def _lasts(grant: Grant) -> bool:
    return all(each.uses is None and each.expires is None for each in lineage([grant]))


def weight(grant: Grant) -> int:
    return 1 + sum(weight(each) for bounds in grant.within for each in bounds)


def lineage(grants: Iterable[Grant]) -> Iterator[Grant]:
    """These grants, and all that they rest on."""
    for grant in grants:
        yield grant
        for bounds in grant.within:
            yield from lineage(bounds)


def pack(within: tuple[tuple[Grant, ...], ...]) -> list[Any]:
    """A grant's bounds as plain data, so that a child is judged without its ancestors' records."""
    return [[[g.id, g.spec, g.expires, pack(g.within)] for g in bounds] for bounds in within]


def unpack(grant: Grant, within: list[Any]) -> Grant:
    for bounds in within:
        rebuilt = (
            unpack(Grant.parse(spec, id, 0)._replace(expires=expires), further)
            for id, spec, expires, further in bounds
        )
        grant = _bound(grant, rebuilt)
    return grant


def _whole_gap(held: Grant, *asked: Any) -> str | None:
    gap = _gap(held.selector, *asked)
    for bounds in held.within if gap is None else ():
        gaps = [_whole_gap(each, *asked) for each in bounds if asked[1] in each.ops]
        if None not in gaps:
            return next(filter(None, gaps), "was narrowed")
    return gap


@lru_cache(maxsize=4096)
def _gap(outer: Selector, inner: Selector, op: str, shape: Shape, implied: bool) -> str | None:
    """None if `outer` covers this pattern of `inner`. Else why not, if it comes close."""
    patterns, exceptions = outer.patterns[op]
    if not any(each.contains(shape.pattern) for each in patterns):
        return ""
    for written, exception in zip(outer.exceptions, exceptions, strict=True):
        repeated = any(each.contains(exception) for each in inner.patterns[op][1])
        if not (repeated or disjoint(Shape(written, exception, True), shape)):
            return f"has the exception {written!r}; repeat it"
    for test in () if implied else outer.tests:
        if not any(implies(own, test) for own in inner.tests):
            return f"needs the argument {test.field} to fit {test}; ask for that or less"
    return None
