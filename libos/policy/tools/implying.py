"""Proofs that what one part of a policy asks of an action and its history implies another's."""

from collections.abc import Callable, Sequence
from typing import Any

from libos.capabilities import containment
from libos.capabilities.arguments import ArgumentTest, texts
from libos.capabilities.durations import parse_duration
from libos.policy.provenance import BUILT_IN
from libos.policy.terms import TERMS
from libos.policy.tools.parts import Spec, entries, labels_of, normal, rests_on, tests_of

Carries = Callable[[str, str, bool], bool]
"""Whether a label, a trusted value, a stage or a risk score that the inner part's policy gives is
also given by the outer part's; with True, the other way round."""


def all_implied(given: Sequence[ArgumentTest], wanted: Sequence[ArgumentTest]) -> bool:
    return all(any(containment.implies(ours, theirs) for ours in given) for theirs in wanted)


def follows(inner: Spec, wide: bool, outer: Spec, its_wide: bool, carries: Carries) -> bool:
    """Whether all that `outer` says of an action holds wherever all that `inner` says does."""
    given, wanted = tests_of(inner.get("args"), wide), tests_of(outer.get("args"), its_wide)
    return all_implied(given, wanted) and terms_follow(inner, wide, outer, its_wide, carries)


def terms_follow(inner: Spec, wide: bool, outer: Spec, its_wide: bool, carries: Carries) -> bool:
    return all(
        key in inner and _term(key, inner[key], wide, outer[key], its_wide, carries)
        for key in filter(outer.__contains__, TERMS)
    )


def _term(key: str, ours: Any, wide: bool, theirs: Any, its_wide: bool, carries: Carries) -> bool:
    doubts_too = its_wide or not wide
    match key:
        case "when":
            return doubts_too and bool(ours.strip() == theirs.strip())
        case "context":
            return all_implied(tests_of(ours, wide), tests_of(theirs, its_wide))
        case "image":
            mine, its = ({"image": {"glob": each}} for each in (ours, theirs))
            return all_implied(tests_of(mine, wide), tests_of(its, its_wide))
        case "unless":  # each excuse of theirs must be one of ours

            def back(kind: str, name: str, turned: bool) -> bool:
                return carries(kind, name, not turned)

            return all(
                any(follows(its, not its_wide, it, not wide, back) for _, it in entries((), ours))
                for _, its in entries((), theirs)
            )
        case "labelled":
            held, wanted = {*labels_of(ours)}, {*labels_of(theirs)}
            kept = {name for name in held & wanted if carries("labels", name, False)}
            if isinstance(theirs, dict) and len(wanted) > 1:
                return isinstance(ours, dict) and kept == wanted
            return bool(kept) if isinstance(ours, dict) else kept == held
        case "stage":
            return {*texts(ours)} <= {*texts(theirs)} and carries("stages", "", False)
        case "risk":
            return bool(ours >= theirs) and carries("risk", "", False)
        case "from":
            return all(
                field in ours
                and all(
                    name in texts(sources) and (name in BUILT_IN or carries("trusted", name, False))
                    for name in texts(ours[field])
                )
                for field, sources in theirs.items()
            )
    # A later failure takes an `after` back, so one that selects more need not hold more often.
    spans = [parse_duration(it["within"]) if "within" in it else 2**53 for it in (ours, theirs)]
    return (
        wide == its_wide
        and spans[0] <= spans[1]
        and normal({**ours, "within": 0}) == normal({**theirs, "within": 0})
        and all(carries(*name, turned) for name in rests_on(ours) for turned in (False, True))
    )
