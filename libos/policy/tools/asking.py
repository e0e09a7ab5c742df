"""Comparing what defers ask of an approval."""

from collections.abc import Sequence

from libos.policy.rules import Approval
from libos.policy.tools.parts import Part


def asks(part: Part, asked: Approval) -> bool:
    """Whether it is a defer whose approval is at least as hard to get."""
    if part.effect != "defer" or not part.rule:
        return False
    own = part.rule.approval
    people = own.role and own.members <= asked.members and own.quorum >= asked.quorum
    return bool(people or not asked.role) and not laxer([asked], [own])


def laxer(was: Sequence[Approval], now: Sequence[Approval]) -> tuple[str, str] | None:
    """A way in which what some rules ask of an approval is easier to meet, before and after."""
    for old in (each for each in was if each.role):
        people = {
            name
            for new in now
            for name in sorted(new.members, key=lambda it: (it in old.members, it))[: new.quorum]
        }
        if len(people & old.members) < old.quorum:
            enough = " and ".join(sorted(people)) or "anyone"
            return f"needs {old.quorum} of {', '.join(sorted(old.members))}", f"{enough} will do"
    before, after = (min(each.expires for each in side) for side in (was, now))
    if after > before:
        return f"an approval lasts {before / 1000:.10g}s", f"it lasts {after / 1000:.10g}s"
    ours, theirs = _fixed(was), _fixed(now)
    if theirs is False or ours == theirs or (theirs is True and ours is not False):
        return None
    if isinstance(ours, set) and isinstance(theirs, set) and ours <= theirs:
        return None
    return _remembered(ours), _remembered(theirs)


def _fixed(asked: Sequence[Approval]) -> set[str] | bool:
    said = [each.remember for each in asked]
    fields = {field for each in said if isinstance(each, tuple) for field in each}
    return False if False in said else True if True in said else fields


def _remembered(fixed: set[str] | bool) -> str:
    if isinstance(fixed, bool):
        return "can be remembered for the same arguments" if fixed else "can't be remembered"
    return f"can be remembered, fixing {', '.join(sorted(fixed)) or 'no argument'}"
