"""What a new policy allows that an old one did not.

Each rule is either proved to widen nothing, or becomes a finding. The proof is for any one action
after any one history: a label, a trusted value, a stage or a risk score counts as the same thing in
both policies only where their definitions show that it is.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from operator import is_
from typing import NamedTuple

from libos.capabilities.action import OPS
from libos.capabilities.arguments import texts
from libos.capabilities.containment import Shape
from libos.capabilities.globs import ToolGlob, fold, is_literal
from libos.policy.policy import Policy
from libos.policy.provenance import BUILT_IN
from libos.policy.rules import ANYONE
from libos.policy.tools.asking import asks, laxer
from libos.policy.tools.covering import Piece, Shelf, is_void, may_be_incidental, pieces
from libos.policy.tools.implying import Carries
from libos.policy.tools.parts import Outline, Part, line_of, normal, rests_on
from libos.policy.tools.witnesses import Search, Witness
from libos.policy.verdicts import STRICTNESS

_DEFINITIONS = {
    "labels": "the sources of the label {}",
    "trusted": "the trusted source {}",
    "stages": "the stages",
    "risk": "the weights or `risk:`",
}


class Finding(NamedTuple):
    status: str  # wider, or unknown
    place: str
    message: str
    witness: Witness | None = None


def compare(old: Policy, new: Policy, tools: Collection[str] = ()) -> list[Finding]:
    """Empty only if the new one is no wider. `tools`, if given, are all that there are."""
    return [*_Comparison(old, new, tools).findings()]


class _Comparison:
    def __init__(self, old: Policy, new: Policy, tools: Collection[str]) -> None:
        self.old, self.new = Outline(old), Outline(new)
        self._spellings: dict[str, set[str]] = {}
        for name in tools:
            self._spellings.setdefault(fold(name), set()).add(name)
        self._lost: set[tuple[str, str, bool]] = set()  # with True, from the new to the old
        self._blamed: dict[str, None] = {}
        self._forth, self._back = self._carrying(False), self._carrying(True)
        self._search = Search(self.old, self.new)

    def _carrying(self, back: bool) -> Carries:
        def carries(kind: str, name: str, turned: bool) -> bool:
            if lost := (kind, name, back != turned) in self._lost:
                self._blamed[_DEFINITIONS[kind].format(name)] = None
            return not lost

        return carries

    def findings(self) -> Iterator[Finding]:
        names = {it for each in (self.old, self.new) for p in each.parts for it in rests_on(p.spec)}
        claims = [
            (*it, back)
            for it in names
            if it[1] not in BUILT_IN or it[0] == "labels"
            for back in (False, True)
        ]
        # A definition rests only on earlier steps, so the claims that hold up together are true.
        while lost := {it for it in claims if it not in self._lost and not self._holds(*it)}:
            self._lost |= lost
        yield from self._settings()
        yield from self._labels()
        yield from self._verdicts()

    def _holds(self, kind: str, name: str, back: bool) -> bool:
        """Whether what one policy gives, the other does too."""
        ours, theirs = (self.new, self.old) if back else (self.old, self.new)
        carries = self._back if back else self._forth
        if kind == "risk":
            return _outweighs(theirs, ours, carries, back, self._lost)
        if kind == "stages":
            flows = [[*each.declared[kind].items()] for each in (ours, theirs)]
            said = [[(it, normal([p.spec for p in ways])) for it, ways in each] for each in flows]
            used = (it for _, ways in flows[0] for part in ways for it in rests_on(part.spec))
            return said[0] == said[1] and all(carries(*it, t) for it in used for t in (False, True))
        if kind == "labels" and name in theirs.policy.quarantined - ours.policy.quarantined:
            return False
        shelf = Shelf(theirs.declared[kind].get(name, ()), carries)
        return all(
            shelf.cover(piece, _gives(part, field))
            for part in ours.declared[kind].get(name, ())
            for field in texts(part.spec.get("fields", "."))
            for piece in pieces(part)
        )

    def _settings(self) -> Iterator[Finding]:
        old, new = self.old.policy, self.new.policy
        document = new.sources[0].document
        for label in sorted((new.quarantined - old.quarantined) & {*old.reader.names["label"]}):
            message = f"a quarantined child no longer passes the label {label} to its parent"
            yield Finding("wider", line_of((document, ("quarantine",))), message)
        signers = {*new.reader.signers}
        if old.reader.signers and not (signers and signers <= {*old.reader.signers}):
            message = "it accepts policies that none of the old signers has signed"
            yield Finding("wider", line_of((document, ("signers",))), message)

    def _labels(self) -> Iterator[Finding]:
        """These matter even where no rule tests them, as labels pass to other policies."""
        for name, parts in self.old.declared["labels"].items():
            shelf = Shelf(self.new.declared["labels"].get(name, ()), self._forth)
            for part in parts:
                claim = f"this source of the label {name} may not give it any more"
                yield from self._prove(part, shelf.cover, claim, label=name)

    def _verdicts(self) -> Iterator[Finding]:
        """Deny beats defer, which beats permit, which beats the default."""
        old, new = self.old, self.new
        was, now = old.policy.default, new.policy.default
        stopped, stopped_before = (
            Shelf(new.having("deny", "defer"), self._forth),
            Shelf(old.having("deny")),
        )
        opened = Shelf(new.having("permit", "defer"))
        named_before, stopped_now = (
            Shelf(old.having(*STRICTNESS), self._back),
            Shelf(new.having("deny", "defer")),
        )

        def still_stopped(piece: Piece) -> object:
            asked = piece.part.rule.approval if piece.part.rule else ANYONE
            denies = piece.part.effect == "deny"
            if stopped.cover(
                piece, lambda it: it.effect == "deny" or (not denies and asks(it, asked))
            ):
                return True
            by_default = now == "deny" or (
                now == "defer" and not (denies or laxer([asked], [ANYONE]))
            )
            if by_default and not may_be_incidental(piece) and opened.misses(piece):
                return True
            return not denies and stopped_before.cover(piece)

        def no_news(piece: Piece) -> object:
            """Where an old rule fires, the verdict was permit or `still_stopped` speaks for it."""
            if was == "permit" or (was == "defer" and asks(piece.part, ANYONE)):
                return True
            return named_before.cover(self._as_spelt(piece)) or stopped_now.cover(
                piece, lambda it: it.effect == "deny" or (was == "defer" and asks(it, ANYONE))
            )

        for part in old.having("deny", "defer"):
            verb = "denied" if part.effect == "deny" else "asked about"
            yield from self._prove(
                part, still_stopped, f"what {part.name} {verb} may get by more easily"
            )
        for part in new.having("permit", "defer"):
            verb = "permit" if part.effect == "permit" else "let a person approve"
            claim = f"{part.name} may {verb} more than was allowed"
            if part.wide and "tool" in part.selector.ops and not self._spellings:
                claim += " (a defer ignores letter case; --image or --tools says which tools exist)"
            yield from self._prove(part, no_news, claim)
        if STRICTNESS.index(now) < STRICTNESS.index(was):
            place = new.policy.sources[0].document, ("default",)
            rest = Part("default", {"op": [*OPS]}, False, place)
            yield from self._prove(rest, no_news, f"the default has gone from {was} to {now}")

    def _as_spelt(self, piece: Piece) -> Piece:
        """A defer of `pay` also takes in `PAY`, unless there is known to be no such tool."""
        text = piece.shape.text
        if piece.op == "tool" and is_literal(text) and self._spellings.get(fold(text)) == {text}:
            return piece._replace(shape=Shape(text, ToolGlob(text, False), False))
        return piece

    def _prove(
        self, part: Part, proof: Callable[[Piece], object], claim: str, label: str = ""
    ) -> Iterator[Finding]:
        self._blamed.clear()
        if gaps := [piece for piece in pieces(part) if not (proof(piece) or is_void(piece))]:
            cause = f", with the change to {' and '.join(self._blamed)}" * bool(self._blamed)
            witness = self._search.find(gaps, label)
            yield Finding(
                "wider" if witness else "unknown", line_of(part.place), claim + cause, witness
            )


def _gives(inner: Part, field: str) -> Callable[[Part], bool]:
    return lambda outer: (
        field in texts(outer.spec.get("fields", "."))
        and all(
            normal(outer.spec[key]) == normal(inner.spec.get(key))
            for key in ("result", "where")
            if key in outer.spec
        )
    )


def _outweighs(
    heavy: Outline, light: Outline, carries: Carries, back: bool, lost: set[tuple[str, str, bool]]
) -> bool:
    """Whether one policy's risk score is never below the other's."""
    ours, theirs = light.policy, heavy.policy
    if ours.score.half_life > theirs.score.half_life:
        return False
    if denied := ours.reader.risk.get("denied", 0):
        # The new one refuses all that the old one did, or there is a finding. But it may add some.
        said = [{(it.effect, it.meaning) for it in each.rules} for each in (light, heavy)]
        same = said[0] == said[1] and ours.default == theirs.default and not lost
        if denied > theirs.reader.risk.get("denied", 0) or (back and not same):
            return False
    left = {_as_score(it): it.rule.weight for it in heavy.rules if it.rule and it.rule.weight}
    shelf = Shelf(left, carries)
    for part in light.rules:
        if weight := part.rule and part.rule.weight:
            own = [*pieces(_as_score(part))]
            for other in (it.part for it in shelf.near(own[0]) if left[it.part] >= weight):
                if all(shelf.cover(piece, partial(is_, other)) for piece in own):
                    left[other] -= weight
                    break
            else:
                return False
    return True


def _as_score(part: Part) -> Part:
    return Part(
        part.name,
        part.spec,
        part.wide,
        part.place,
        part.rule and part.rule._replace(effect="score"),
    )
