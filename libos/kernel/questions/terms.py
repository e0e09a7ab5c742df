"""What a record can be found by. These functions run inside a job."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from libos.audit.records import Leaf
from libos.audit.values import thaw
from libos.capabilities.action import Action
from libos.kernel import tracking
from libos.kernel.failures import printable
from libos.kernel.recorded import implied
from libos.kernel.state import ENDS

if TYPE_CHECKING:
    from libos.kernel.journal import Journal

Record = tuple[int, Leaf]
_UNSPACED = "\u0e00-\u0e7f\u2e80-\u9fff\uac00-\ud7af"  # each of these characters is a word
WORD = re.compile(f"[^\\W_{_UNSPACED}]+|[{_UNSPACED}]")


def scalars(value: Any) -> Iterator[str]:
    """The keys, text and numbers in a value."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from scalars(item)
    elif value is not None and not (isinstance(value, int) and value.bit_length() > 10_000):
        yield str(value)


def folded(text: str) -> str:
    return " ".join(printable(text).casefold().split())


def is_ending(leaf: Leaf) -> bool:
    return leaf["kind"] == "kill" or (leaf["kind"] == "release" and leaf.get("as") in ENDS)


def step_of(leaf: Leaf) -> int | None:
    """The step that a record is part of. A process's endings are its step 0."""
    return 0 if is_ending(leaf) else None if leaf["kind"] == "release" else leaf.get("step")


class Reader:
    def __init__(self, journal: "Journal") -> None:
        self.journal = journal
        self.origin = lru_cache(4096)(partial(tracking.find_origin, journal))
        self.opening = lru_cache(4096)(lambda pid: tracking.opening(journal, pid)[0])
        self.name = lru_cache(4096)(lambda pid: str(self._spec(pid)["name"]))
        self.is_invented = lru_cache(4096)(self._is_invented)

    def _is_invented(self, pid: str) -> bool:
        """Whether all its own steps rest on a made-up result. Only a fork has to be folded."""
        leaf = self.opening(pid)
        return "invented" in leaf or ("source" in leaf and bool(self.journal.state(pid).invented))

    def _spec(self, pid: str) -> Leaf:
        leaf, spec = tracking.opening(self.journal, pid)
        return self._spec(leaf["source"]) if leaf["kind"] == "fork" else spec

    def value(self, position: int, payload: bytes | None = None) -> Any:
        """None if it was erased."""
        return thaw(payload) if payload else self.journal.log.read_or(position, None)[1]

    def actions(self, leaf: Leaf, value: Any) -> list[Action]:
        """What a call asked for, or what a command turned out to write."""
        if value is None:
            return []
        if "before" in leaf:
            changes = {"before": leaf["before"], "after": leaf.get("after") or leaf["aside"]}
            return tracking.writes(self.journal, self.origin(leaf["pid"]), changes)
        if leaf["kind"] != "call":
            return []
        args, notes = value
        own = Action(leaf["op"], notes.get("resolved") or notes["target"], notes.get("args", args))
        if leaf["op"] == "model":
            return [own._replace(args={"new": [*map(thaw, notes["new"])]})]
        return [own, *implied(notes)]

    def facts(self, position: int, leaf: Leaf, payload: bytes | None = None) -> "Facts":
        kind = leaf["kind"]
        value = self.value(position, payload) if "payload" in leaf else None
        actions, terms = self.actions(leaf, value), {f"pid {leaf['pid']}"}
        shown: list[Any] = [[it.target for it in actions]]
        if kind == "call":
            terms.add(f"op {leaf['op']}")
            context = self.origin(leaf["pid"]).actor.context.items()
            terms |= {f"context {folded(f'{name}={it}')}" for name, it in context}
            shown += [[*it.args.values()] for it in actions[:1]]
        elif kind == "outcome":
            shown.append(value)
        elif kind in ("answer", "vote") and value:
            shown.append([value.get("by"), value.get("note")])
        for judged in (leaf, leaf.get("shadow", {})):
            terms |= {f"rule {folded(id)}" for id in judged.get("rules", ())}
        if leaf.get("error") == "Denied" and "after" in leaf and value:  # a command's writes
            terms |= {f"rule {folded(id)}" for id in value[0][1]}
        if "verdict" in leaf:
            terms.add(f"verdict {leaf['verdict']}")
        terms |= {
            f"label {folded(it)}" for it in (*leaf.get("labelled", ()), *leaf.get("labels", ()))
        }
        for op, target, _ in actions:
            terms |= {f"op {op}", *(f"target {word}" for word in WORD.findall(folded(target)))}
        text = folded("\0".join(scalars(shown)))
        terms.update(f"word {word}" for word in set(WORD.findall(text)))
        return terms, actions, text


Facts = tuple[set[str], list[Action], str]
"""A record's terms, its actions and its text."""
