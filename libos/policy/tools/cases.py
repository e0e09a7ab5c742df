"""Reading a file of test cases, finding everything that is wrong with it on the way."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.action import OPS
from libos.capabilities.arguments import texts
from libos.capabilities.durations import parse_duration
from libos.documents import Document, Location, one_of, read_text, unknown
from libos.errors import BadInput
from libos.policy.policy import Policy
from libos.policy.terms import Terms
from libos.policy.tools.moments import known, parse_time
from libos.policy.tools.parts import line_of
from libos.policy.verdicts import STRICTNESS

MAIN = "main"

_PROCESS = ("image", "goal", "context", "labels")
_ACTION = ("op", "target", "args", "folder", "expect", "rules", "shadow", "shadow_rules")
_ACTION += ("result", "fails", "approved", "repeat", "child")  # type: ignore[assignment]
_STEPS = {
    "op": (*_ACTION, "by"),
    "start": ("start", *_PROCESS),
    "wait": ("wait",),
    **{key: (key, "by") for key in ("goal", "label", "release", "receives", "waits_for")},
}


class Step(NamedTuple):
    kind: str
    said: dict[str, Any]
    place: str


class Case(NamedTuple):
    name: str
    file: str
    line: int
    at: int
    steps: list[Step]  # the first starts the main process


def read_cases(path: Path, policy: Policy) -> list[Case]:
    """Raises one BadInput that lists every problem with its line."""
    document = Document(read_text(path), str(path))
    reader, data = _Reader(document, policy), document.data
    if not (isinstance(data, dict) and isinstance(data.get("cases"), list) and data["cases"]):
        example = "{name: small, op: tool, target: pay, expect: permit}"
        raise document.error([(("cases",), f"must list at least one case, such as {example}")])
    reader.keys((), data, ("cases", "at", *_PROCESS))
    shared = reader.values((), data, ("at", *_PROCESS))
    cases = [reader.case(("cases", at), spec, shared) for at, spec in enumerate(data["cases"])]
    if reader.problems:
        raise document.error(reader.problems)
    return cases


class _Reader(Terms):
    def __init__(self, document: Document, policy: Policy) -> None:
        super().__init__()
        self._document, self._actions = document, 0
        self._titles: set[str] = set()
        self._processes: dict[str, str | None] = {}  # of this case, each with its parent
        layers = policy.layers
        self._ids = [it.id for layer in layers for it in (*layer.rules, *layer.reader.baseline)]
        self._parsers: dict[str, Callable[[Any], Any]] = {
            "op": lambda given: one_of("op", given, OPS),
            "at": parse_time,
            "wait": parse_duration,
            "repeat": _repeat,
            "result": lambda given: given,
            **dict.fromkeys(("name", "target", "image", "goal", "start", "child"), _text),
            **dict.fromkeys(("args", "context"), _mapping),
            **dict.fromkeys(("folder", "fails", "approved"), _flag),
            **dict.fromkeys(("expect", "shadow"), lambda it: one_of("verdict", it, STRICTNESS)),
            **dict.fromkeys(("rules", "shadow_rules"), self._rules),
            **dict.fromkeys(("by", "receives", "waits_for"), self._process),
            **dict.fromkeys(
                ("labels", "label", "release"), lambda it: known(policy, "label", _names(it))
            ),
        }

    def values(self, where: Location, spec: dict[str, Any], keys: Any) -> dict[str, Any]:
        said = {}
        for key in filter(spec.__contains__, keys):
            with self.at(*where, key):
                said[key] = self._parsers[key](spec[key])
        return said

    def case(self, where: Location, spec: Any, shared: dict[str, Any]) -> Case:
        line, self._processes = self._document.line(where), {MAIN: None}
        if not isinstance(spec, dict):
            self.problems.append((where, "must be a mapping with op, target and expect, or steps"))
            return Case("", "", line, 0, [])
        self.keys(
            where, spec, ("name", "at", *_PROCESS, *(["steps"] if "steps" in spec else _ACTION))
        )
        own = self.values(where, spec, ("name", "at", *_PROCESS))
        own = shared | own | {"context": shared.get("context", {}) | own.get("context", {})}
        if (name := own.get("name", f"line {line}")) in self._titles and "name" in own:
            self.problems.append(((*where, "name"), "another case has this name; change one"))
        self._titles.add(name)
        if "steps" in spec:
            given = [*self.mappings((*where, "steps"), spec["steps"])]
        else:
            given = [(where, {key: spec[key] for key in _ACTION if key in spec})]
        if not any("expect" in step or "shadow" in step for _, step in given):
            self.problems.append((where, "asserts nothing; add `expect: permit`, defer or deny"))
        steps = [Step("start", own | {"start": MAIN}, ""), *(self._step(*each) for each in given)]
        return Case(name, self._document.name, line, own.get("at", _NOON), steps)

    def _step(self, where: Location, spec: dict[str, Any]) -> Step:
        kind = next((key for key in _STEPS if key in spec), "op")
        self.keys(where, spec, _STEPS[kind] if kind in spec else (*_STEPS["op"], *_STEPS))
        said = self.values(where, spec, _STEPS[kind])
        before, self._actions = self._actions, self._actions + said.get("repeat", 1)
        new, by = said.get("start") or said.get("child"), said.get("by", MAIN)
        waited = self._processes.get(said.get("waits_for", ""), by)
        faults = {
            "op": kind == "op" and "op" not in spec and f"is required; use one of {', '.join(OPS)}",
            "target": kind == "op" and "target" not in spec and "is required",
            "rules": "rules" in spec and "expect" not in spec and "needs `expect` beside it",
            "shadow_rules": "shadow_rules" in spec and "shadow" not in spec and "needs `shadow`",
            "result": "result" in spec and said.get("fails") and "can't go with `fails`; keep one",
            "folder": "folder" in said and said.get("op") != "fs.read" and "is only for fs.read",
            "child": "child" in said and said.get("op") != "spawn" and "is only for a spawn",
            "waits_for": waited != by and f"is not a child of {by}; use `receives`",
            "repeat": before <= limits.CASE_STEPS < self._actions
            and f"takes the file past {limits.CASE_STEPS:,} steps; split it",
        }
        if new in self._processes:
            faults["start" if kind == "start" else "child"] = "is taken; choose another name"
        self.problems += [((*where, key), fault) for key, fault in faults.items() if fault]
        if new:
            self._processes[new] = by if kind == "op" else None
        return Step(kind, said, line_of((self._document, where)))

    def _rules(self, given: Any) -> list[str]:
        for id in (ids := _names(given)):
            if id not in self._ids:
                raise BadInput(unknown("rule", id, self._ids))
        return ids

    def _process(self, given: Any) -> str:
        if (name := _text(given)) not in self._processes:
            raise BadInput(f"{unknown('process', name, self._processes)} (see `start` and `child`)")
        return name


_NOON = parse_time("2030-01-01T12:00:00Z")


def _names(given: Any) -> list[str]:
    return [] if given == [] else texts(given)


def _text(given: Any) -> str:
    if not (isinstance(given, str) and given):
        raise BadInput("must be text; put it in quotes")
    return given


def _mapping(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise BadInput("must be a mapping such as {amount: 5}")
    return given or {}


def _flag(given: Any) -> bool:
    return one_of("value", given, ("true", "false", "yes", "no")) in ("true", "yes")


def _repeat(given: Any) -> int:
    if type(given) is not int or given < 1:
        raise BadInput("takes a whole number from 1")
    return given
