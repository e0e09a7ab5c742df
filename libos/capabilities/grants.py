"""Grants: what a process may do at all. The policy then has to consent."""

from collections.abc import Container, Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.commands import Command, parts
from libos.capabilities.durations import parse_duration
from libos.capabilities.hosts import names
from libos.capabilities.selectors import KEYS, Selector
from libos.capabilities.targets import canonical, refusal
from libos.documents import Problem, describe, strays
from libos.errors import BadInput

_KEYS = (*KEYS, "uses", "expires")
_CACHED_SPECS = 4096


class _Compiled(NamedTuple):
    spec: dict[str, Any]
    selector: Selector
    lifetime: int | None
    problems: list[Problem]


_compiled: dict[str, _Compiled] = {}


class Grant(NamedTuple):
    id: str
    spec: dict[str, Any]
    """Shared between grants that were written alike: don't change it."""
    ops: tuple[str, ...]
    uses: int | None
    expires: int | None
    """In milliseconds since the epoch; the grant is dead from this moment on."""
    selector: Selector
    spends: tuple[str, ...] = ()
    """The grants of which an action takes a use: this one and, once found, those it rests on."""
    within: tuple[tuple["Grant", ...], ...] = ()
    """Sets of grants. One of each set has to allow an action too."""

    @classmethod
    def parse(cls, spec: Mapping[str, Any], id: str, now: int) -> "Grant":
        if not isinstance(spec, Mapping):
            raise BadInput(f"A grant is a mapping such as {{op: tool, target: pay}}, not {spec!r}")
        plain, selector, lifetime, problems = _compile(spec)
        if problems:
            raise BadInput("\n".join(f"grant: {describe(*problem)}" for problem in problems))
        expires = None if lifetime is None else now + lifetime
        spends = (id,) if "uses" in plain else ()
        return cls(id, plain, selector.ops, plain.get("uses"), expires, selector, spends)

    @staticmethod
    def problems(spec: Mapping[str, Any]) -> list[Problem]:
        """All that `parse` would refuse, located within the spec, for reporting with lines."""
        return list(_compile(spec).problems)

    def matches(self, action: Action, folder: bool = False) -> bool:
        """Whether the action is within this grant, leaving uses, expiry and its sources aside."""
        lasting = self._replace(uses=None, expires=None, within=())
        return not isinstance(find([lasting], action, 0, {}, (), folder), str)

    def tolerates(self, command: Command) -> bool:
        """Any grant of `exec` covers an incidental command, unless its `except` names it."""
        return (
            "exec" in self.ops
            and not any(each.matches(command) for each in self.selector.patterns["exec"][1])
            and all(any(each.tolerates(command) for each in bounds) for bounds in self.within)
        )

    def is_live(self, now: int, revoked: Container[str]) -> bool:
        """Neither revoked nor expired, and the same holds for what it rests on."""
        return (
            self.id not in revoked
            and (self.expires is None or now < self.expires)
            and all(any(each.is_live(now, revoked) for each in bounds) for bounds in self.within)
        )


def find(
    grants: Iterable[Grant],
    action: Action,
    now: int,
    used: Mapping[str, int],
    revoked: Container[str],
    folder: bool = False,
    named: bool = False,
) -> Grant | str:
    """The grant that allows the action, an unlimited one if possible, or else why there is none.

    With `named`, only grants that spell out the host of a URL count.
    """
    op, written, args = action
    target = canonical(OPS[op], written) if op in OPS else None
    if target is None:
        return f"No grant can allow this: {refusal(action)}."
    if op == "exec" and not isinstance(target, Command):
        return _find_line(list(grants), action, now, used, revoked)
    limited = None
    misses = []
    for grant in grants:
        if op not in grant.ops or not grant.selector.selects(op, target, folder):
            continue
        if named and not names(grant.selector, target):
            continue
        if grant.selector.tests and (test := grant.selector.failing(args)):
            absent = ", but it is missing or of the wrong type" if test.answer(args) is None else ""
            misses.append(
                f"Grant {grant.id} needs the argument {test.field} to fit {test}{absent}."
            )
        elif grant.id in revoked:
            misses.append(f"Grant {grant.id} was revoked.")
        elif grant.expires is not None and now >= grant.expires:
            misses.append(f"Grant {grant.id} has expired.")
        elif grant.uses is not None and used.get(grant.id, 0) >= grant.uses:
            misses.append(f"Grant {grant.id} is used up (uses: {grant.uses}).")
        else:
            for bounds in grant.within:
                source = find(bounds, action, now, used, revoked, folder, named)
                if isinstance(source, str):
                    narrowed = f"Grant {grant.id} was narrowed, and no longer reaches that far."
                    misses.append(source.partition(". ")[2] or narrowed)
                    break
                if source.spends:
                    grant = grant._replace(spends=(*grant.spends, *source.spends))
            else:
                if not grant.spends:
                    return grant
                limited = limited or grant
    # The target stays out of the reason: it is a payload, which must remain erasable.
    return limited or " ".join([f"No grant allows this {op} action.", *misses[:3]])


def _find_line(
    grants: list[Grant], action: Action, now: int, used: Mapping[str, int], revoked: Container[str]
) -> Grant | str:
    """Every command of the line needs a grant, and the line takes one use of each."""
    spends: dict[str, None] = {}
    grant: Grant | str = "No grant allows this exec action."
    for command, incidental in parts(action.target, action.args):
        if incidental:
            able = [g for g in grants if g.is_live(now, revoked) and g.tolerates(command)]
            grant = able[-1]._replace(spends=()) if able else "No grant allows this exec action."
        else:
            grant = find(grants, action._replace(target=command), now, used, revoked)
        if isinstance(grant, str):
            return grant
        spends |= dict.fromkeys(grant.spends)
    return grant if isinstance(grant, str) else grant._replace(spends=(*spends,))


def check_asked(written: object) -> None:
    """For grants or an image of an agent's, which are compiled while the store is locked."""

    def regexes(value: object) -> int:
        if isinstance(value, Mapping):
            own = value.get("regex", ())
            return (len(own) if isinstance(own, list | tuple) else 1) + regexes([*value.values()])
        return sum(map(regexes, value)) if isinstance(value, list | tuple) else 0

    if len(str(written)) > limits.ASKED_CHARS:
        raise BadInput(f"That is over {limits.ASKED_CHARS:,} characters. Shorten it.")
    if regexes(written) > limits.ASKED_REGEXES:
        raise BadInput(f"That has over {limits.ASKED_REGEXES} regular expressions. Use fewer.")


def _compile(spec: Mapping[str, Any]) -> _Compiled:
    key = repr(dict(spec))  # unlike equality, this tells 1 from True
    if cached := _compiled.get(key):
        return cached
    plain = deepcopy(dict(spec))
    selector = Selector(plain, wide=False)
    problems = selector.problems + strays(plain, _KEYS)
    if "uses" in plain and not (type(plain["uses"]) is int and plain["uses"] >= 0):
        problems.append((("uses",), "must be a whole number; leave it out for no limit"))
    lifetime = None
    try:
        lifetime = parse_duration(plain["expires"]) if "expires" in plain else None
    except BadInput as error:
        problems.append((("expires",), str(error)))
    if len(_compiled) >= _CACHED_SPECS:
        _compiled.clear()
    _compiled[key] = compiled = _Compiled(plain, selector, lifetime, problems)
    return compiled
