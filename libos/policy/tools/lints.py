"""What a valid policy says that its author can hardly have meant. Each warning rests on a proof."""

from collections.abc import Iterator
from typing import NamedTuple

from libos.capabilities.action import OPS
from libos.capabilities.arguments import texts
from libos.capabilities.containment import Shape, contains, shape_of
from libos.capabilities.globs import PathGlob, is_literal
from libos.capabilities.urls import UrlPattern
from libos.documents import Location, describe
from libos.policy.policy import Policy
from libos.policy.tools.asking import asks
from libos.policy.tools.covering import Piece, Shelf, is_void, pieces
from libos.policy.tools.implying import follows
from libos.policy.tools.parts import (
    Outline,
    Part,
    Place,
    conditions,
    entries,
    labels_of,
    line_of,
    rests_on,
)
from libos.policy.tools.signatures import Tools
from libos.policy.verdicts import STRICTNESS


class Problem(NamedTuple):
    level: str  # error or warning
    code: str
    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.level}: {self.message} [{self.code}]"


def check(policy: Policy, tools: Tools | None = None) -> list[Problem]:
    """In the order of their lines. Of a pack, only what doesn't fit the tools is reported."""
    outline, tools = Outline(policy, shadow=True), tools or Tools()
    found = [*_Lints(outline, tools).all()]
    for part in outline.parts:
        found += [
            (level, code, part.place, at, text) for level, code, at, text in tools.check(part)
        ]
    files = {source.document: at for at, source in enumerate(policy.sources)}
    problems = {}
    for level, code, place, more, text in found:
        if place and not (place[0].name.startswith("pack:") and code != "argument"):
            document, where = place[0], (*place[1], *more)
            line = line_of((document, where))
            order = files[document], int(line.rpartition(":")[2])
            problems[Problem(level, code, line, describe(where, text))] = order
    return sorted(problems, key=problems.__getitem__)


Found = Iterator[tuple[str, str, Place | None, Location, str]]


class _Lints:
    def __init__(self, outline: Outline, tools: Tools) -> None:
        self._outline, self._tools, self._default = outline, tools, outline.policy.default
        self._rules = Shelf(outline.having(*STRICTNESS))
        self._opening = Shelf(outline.having("permit", "defer"))
        self._limits = Shelf(_bare(it) for it in outline.rules if "over" in it.spec)
        self._globs = [it for it in self._opening.by_op["tool"] if _is_family(it.shape.text)]
        self._idle: set[Part] = set()  # rules that have been called redundant
        self._spawns = not self._never(Part("", {"op": "spawn"}, False, None))

    def all(self) -> Found:
        for part in reversed(self._outline.parts):  # of two alike, the later is the spare one
            if not part.is_shipped:
                for lint in (self._dead, self._reach, self._traps):
                    yield from (("warning", code, part.place, *rest) for code, *rest in lint(part))  # type: ignore[misc]
        for code, name, text in self._names():
            yield "warning", code, self._outline.places[name], (), text

    def _never(self, part: Part) -> bool:
        """Whether all that it selects is denied. Doubtful spellings are left aside."""
        plain = Part(part.name, part.spec, False, part.place)
        return all(
            self._rules.cover(piece, lambda it: it.effect == "deny" and _enforced(it))
            or (self._default == "deny" and self._opening.misses(piece))
            for piece in pieces(plain)
        )

    def _dead(self, part: Part) -> Iterator[tuple[str, Location, str]]:
        spec, own = part.spec, [*pieces(part)]
        spared = [any(it.pattern.contains(p.shape.pattern) for it in p.exceptions) for p in own]
        if all(gone or is_void(piece) for gone, piece in zip(spared, own, strict=True)):
            yield (
                "dead",
                (),
                "selects nothing, as its `except` or its tests rule out all; fix or remove it",
            )
            return
        for at, excuse in entries(("unless",), spec.get("unless")):
            if follows(spec, part.wide, excuse, not part.wide, lambda *_: True):
                yield "dead", at, "holds whenever the rest does, so this never fires; narrow it"
                return
        if part.name == "after" and not part.rule and not part.wide and self._never(part):
            yield (
                "unreachable",
                (),
                "this action is never permitted, so it can't come first; permit it",
            )
        if not part.rule or part.effect == "score" or part.rule.weight:
            return
        rank, approval = STRICTNESS.index(part.effect), part.rule.approval

        def beats(other: Part) -> bool:
            return STRICTNESS.index(other.effect) > rank and (
                _enforced(other) or not _enforced(part)
            )

        def repeats(other: Part) -> bool:
            same = other.effect == part.effect and (rank != 1 or asks(other, approval))
            spare = other is part or other in self._idle or other.is_shipped
            return same and not spare and _enforced(other) == _enforced(part)

        by_target: dict[str, list[Part | None]] = {}
        for piece in own:
            by_target.setdefault(piece.shape.text, []).append(self._rules.cover(piece, beats))
        beaten = {text: found[0] for text, found in by_target.items() if all(found) and found[0]}
        for text, other in [*beaten.items()][: 1 if len(beaten) == len(by_target) else None]:
            what = "never decides" if len(beaten) == len(by_target) else f"never decides {text!r}"
            by = f"the {other.effect} {other.name} ({line_of(other.place)})"
            fix = "give that an `except` or `unless`" if not other.is_shipped else "`disable` that"
            yield "shadowed", (), f"{part.name} {what}, as {by} always wins; {fix}, or drop this"
        if beaten:
            return
        # One for commands has a use: it spares them Claude Code's own prompt.
        if part.effect == "permit" == self._default and "exec" not in part.selector.ops:
            fix = "to allow only this, use `default: deny`, or a deny with `unless`"
            yield (
                "idle-permit",
                (),
                f"{part.name} changes no verdict under `default: permit`; {fix}",
            )
        elif (twin := self._rules.cover(own[0], repeats)) and all(
            self._rules.cover(piece, repeats) for piece in own[1:]
        ):
            self._idle.add(part)
            by = f"{twin.name} ({line_of(twin.place)})"
            yield "redundant", (), f"{part.name} adds nothing to {by}; narrow that, or drop this"

    def _reach(self, part: Part) -> Iterator[tuple[str, Location, str]]:
        """Patterns that stop less than they seem to."""
        ops = part.selector.ops
        lists: list[tuple[Location, str, list[Shape]]] = []
        for kind in ("path", "url") if part.wide else ():
            shapes = {it.shape.text: it.shape for it in pieces(part) if OPS[it.op] == kind}
            lists.append((("target",), kind, [*shapes.values()]))
            for test in (it for it in part.selector.tests if it.name == kind):
                tested = [shape_of(kind, text, True) for text in texts(test.operand)]
                lists.append((("args", test.field), kind, tested))
        for at, kind, written in lists:
            for shape in written:
                # It is usual to guard one file at the top from change, but not from sight.
                short, better = _shortfall(shape, ops == ("fs.write",))
                if short and not any(contains(it, shape_of(kind, better, True)) for it in written):
                    yield (
                        "short-reach",
                        at,
                        f"{shape.text!r} {short}; write {better!r}"
                        + (f", or './{shape.text}' if that is meant" * ("/" not in shape.text)),
                    )

    def _traps(self, part: Part) -> Iterator[tuple[str, Location, str]]:
        for at, spec, wide in conditions(part.spec, part.wide):
            if "labelled" in spec and not wide:
                yield (
                    "label-opens",
                    (*at, "labelled"),
                    (
                        f"a process gains by the label {labels_of(spec['labelled'])[0]}, which any "
                        "message or file can pass on; use `after` or `stage` instead"
                    ),
                )
        over = part.spec.get("over", {})
        if over.get("scope", "").strip().lower() == "process" and self._spawns:
            yield (
                "scope",
                ("over", "scope"),
                "spawn is permitted, and each child has its own count; use `tree`",
            )
        for piece in pieces(part) if over else ():
            if piece.op == "tool" and is_literal(name := piece.shape.text):
                for glob in (it for it in self._globs if it.shape.pattern.matches(name)):
                    if free := self._uncounted(glob, over.get("sum", "")):
                        yield (
                            "over-one",
                            ("over",),
                            (
                                f"limits {name}, but {glob.part.name} lets {free} through with "
                                f"no limit; make the target {glob.shape.text!r}"
                            ),
                        )
                        return

    def _uncounted(self, glob: Piece, field: str) -> str:
        names = self._tools.having(glob.shape, field) if self._tools.known else [glob.shape.text]
        parts = {it: Part("", {"op": "tool", "target": it}, False, None) for it in names}
        free = [it for it, part in parts.items() if not self._limits.cover(next(pieces(part)))]
        free = [it for it in free if not self._never(parts[it])]
        return ", ".join(free[:3]) if self._tools.known or not free else f"the rest of {free[0]}"

    def _names(self) -> Iterator[tuple[str, tuple[str, str], str]]:
        outline = self._outline
        used = {name for part in outline.parts for name in rests_on(part.spec)}
        used |= {("roles", it.rule.approval.role) for it in outline.rules if it.rule}
        reached = self._stages()
        for kind, name in outline.places:
            parts = outline.declared.get(kind, {}).get(name, [])
            if kind in ("trusted", "roles") and (kind, name) not in used:
                key = "from" if kind == "trusted" else "approvers"
                yield "unused", (kind, name), f"no `{key}` names it; use it or remove it"
            elif kind == "stages" and name not in reached:
                yield (
                    "unreachable",
                    (kind, name),
                    "no permitted action leads here from the first stage; add one",
                )
            elif kind in ("labels", "trusted") and parts and all(map(self._never, parts)):
                yield (
                    "unreachable",
                    (kind, name),
                    "none of its sources is ever permitted; check their targets",
                )
            elif kind == "trusted" and not parts:
                yield (
                    "unreachable",
                    (kind, name),
                    "nothing gives it; list an action and its `fields`",
                )

    def _stages(self) -> set[str]:
        stages = self._outline.declared["stages"]
        ways = [(name, it) for name in stages for it in stages[name] if not self._never(it)]
        reached = {*[*stages][:1]}
        while (
            more := {
                name
                for name, part in ways
                if "stage" not in part.spec or not reached.isdisjoint(texts(part.spec["stage"]))
            }
            - reached
        ):
            reached |= more
        return reached


def _enforced(part: Part) -> bool:
    return not (part.rule and part.rule.shadow)


def _bare(part: Part) -> Part:
    return Part(
        part.name, {k: part.spec[k] for k in ("op", "target") if k in part.spec}, True, part.place
    )


def _is_family(glob: str) -> bool:
    """As `pay*` is, and `bank/*` is not."""
    name = glob.rpartition("/")[2]
    return not is_literal(name) and bool(name.strip("*"))


def _shortfall(shape: Shape, only_writes: bool) -> tuple[str, str]:
    """What it misses, and a pattern that doesn't."""
    text, pattern = shape.text, shape.pattern
    if isinstance(pattern, PathGlob):
        if text == "*" or (text.endswith("/*") and is_literal(text[:-2].removeprefix("**/"))):
            return "misses what is in deeper folders", f"{text}*"
        usual = only_writes and is_literal(text) and not text.startswith(".env")
        if "/" not in text and text not in (".", "**") and not usual:
            return "matches only at the top, not in folders", f"**/{text}"
    elif isinstance(pattern, UrlPattern):
        if pattern.scheme == "https" and pattern.host != "*" and pattern.port == "443":
            return "misses http and other ports", text[len("https://") :].replace(":443", "", 1)
        if not pattern.any_path and is_literal(pattern.raw.parts[-1]):
            return "misses the paths beneath it", f"{text}/**"
    return "", ""
