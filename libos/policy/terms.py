"""The keys of a rule that are not its selector, each made into a test.

Doubt goes against the action. So a *wide* test, one of a deny or defer, holds when it can't tell,
and any other does not. `unless` turns that round.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from libos import limits
from libos.capabilities.arguments import MISSING, number, plain_name, reach, texts
from libos.capabilities.durations import parse_duration
from libos.capabilities.globs import NameGlob
from libos.capabilities.selectors import KEYS, Selector
from libos.documents import Location, Problem, strays, unknown
from libos.errors import BadInput
from libos.policy.clauses import Clause, Term, guard_of
from libos.policy.conditions import Condition
from libos.policy.past import After, Since, Watcher
from libos.policy.provenance import ABSENT, BUILT_IN, GOAL, NUMBERS, as_text
from libos.policy.situation import NOTHING, Facts, Test

W = TypeVar("W", bound=Watcher)
TERMS = ("when", "image", "context", "labelled", "stage", "risk", "from", "after", "unless")
WATCHED = (*KEYS, *(key for key in TERMS if key != "risk"))
TARGET = "$target"


class Terms:
    """Reads clauses. They must not be used if it has `problems`."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.names: dict[str, list[str]] = {"label": [], "source": [*BUILT_IN], "stage": []}
        self.watchers: list[Watcher] = []
        self.clauses: list[Clause] = []  # all but those of rules
        self.used: set[str] = set()  # keys of terms, and `now OP` if the time bears on an op
        self._timed = 0  # conditions that read it
        self.opening: list[Location] = []  # where a label makes an action more welcome
        self.enforcing = True  # what is being read is not in shadow mode
        self.relied: set[tuple[str, str]] = set()  # kinds and names that what is in force uses
        self.scope = object()  # keeps its sources and stages apart from another policy's

    @contextmanager
    def at(self, *where: str | int) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            self.problems.append((where, str(error)))

    def keys(self, where: Location, spec: Mapping[str, Any], known: Sequence[str]) -> None:
        self.problems += strays(spec, known, where)

    def mappings(self, where: Location, given: Any) -> Iterator[tuple[Location, dict[str, Any]]]:
        """One mapping, or a list of them."""
        many = isinstance(given, list)
        for at, spec in enumerate(given if many else [given]):
            if isinstance(spec, dict) and spec:
                yield (*where, at) if many else where, spec
            else:
                self.problems.append((where, "must be a mapping such as {op: tool, target: pay}"))

    def clause(self, where: Location, spec: Mapping[str, Any], wide: bool) -> Clause:
        selector = Selector(spec, wide)
        if selector.problems:
            self.problems += [((*where, *inner), message) for inner, message in selector.problems]
        if spec.keys().isdisjoint(TERMS):
            return Clause(selector, (), None)
        timed, terms = self._timed, self._terms(where, spec, wide, TERMS)
        self.used.update(f"now {op}" for op in selector.ops if self._timed > timed)
        return Clause.of(selector, terms)

    def watcher(
        self, kind: type[W], where: Location, spec: Mapping[str, Any], wide: bool, *more: str
    ) -> W:
        self.keys(where, spec, (*WATCHED, "result", *more))
        result = None
        with self.at(*where, "result"):
            if "result" in spec:
                result = self._result((*where, "result"), spec["result"], wide)
        watcher = kind(self.clause(where, spec, wide), result)
        self.watchers.append(watcher)
        self.clauses.append(watcher.clause)
        return watcher

    def known(self, kind: str, given: Any) -> list[str]:
        for name in (names := texts(given)):
            if name not in self.names[kind]:
                key = {"label": "labels", "source": "trusted", "stage": "stages"}[kind]
                raise BadInput(f"{unknown(kind, name, self.names[kind])} (see `{key}:`)")
        self.rely(kind, *names)
        return names

    def rely(self, kind: str, *names: str) -> None:
        self.relied.update((kind, name) for name in names if self.enforcing)

    def _terms(
        self, where: Location, spec: Mapping[str, Any], wide: bool, keys: Sequence[str]
    ) -> list[Term]:
        terms: list[Term] = []
        for key in filter(spec.__contains__, keys):
            self.used.add(key)
            with self.at(*where, key):
                terms += getattr(self, f"_{key}")((*where, key), spec[key], wide)
        return terms

    def _tests(self, where: Location, given: Any, wide: bool) -> Callable[[Any], bool]:
        selector = Selector({"op": "tool", "args": given}, wide)
        self.problems += [((*where, *inner[1:]), message) for inner, message in selector.problems]
        if given == {}:
            raise BadInput("is empty; give a test or remove the key")
        return lambda data: selector.failing(data) is None

    def _result(self, where: Location, given: Any, wide: bool) -> Callable[[Facts, Any], bool]:
        if isinstance(given, str):
            answer = Condition(given, "result").answer
            return lambda facts, result: (
                answer(facts, result) in ((True, None) if wide else (True,))
            )
        fits = self._tests(where, given, wide)
        return lambda _, result: fits(result)

    def _args(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        fits = self._tests(where, given, wide)
        yield Term("args", given, lambda facts: fits(facts[2]), True)

    def _context(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        fits = self._tests(where, given, wide)
        yield Term("context", given, lambda facts: fits(facts[3]), True)

    def _when(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        condition = Condition(given)
        answer, misses = condition.answer, (False,) if wide else (False, None)
        self._timed += condition.timed
        yield Term("when", condition.text, lambda facts: answer(facts) not in misses, True)

    def _image(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        """What binds a process binds all below it, under whatever name they go."""
        patterns = [NameGlob(text, wide) for text in texts(given)]

        def holds(facts: Facts) -> bool:
            names = facts[5].actor.images[: None if wide else 1]
            return any(p.matches(name) for name in names for p in patterns) if names else wide

        yield Term("image", given, holds, True)

    def _labelled(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        every = isinstance(given, dict) and given.keys() == {"all"}
        names = self.known("label", given["all"] if every else given)
        wanted, joined = frozenset(names), (" and " if every else " or ").join(names)
        self.opening += [] if wide else [where]

        def holds(facts: Facts) -> bool:
            return wanted <= facts[5].labels if every else not wanted.isdisjoint(facts[5].labels)

        yield Term("labelled", given, holds, met=f"This process is labelled {joined}.")

    def _stage(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        names, scope = self.known("stage", given), self.scope
        first = self.names["stage"][0]

        def holds(facts: Facts) -> bool:
            past = facts[5].past
            return (past.stages.get(scope, first) if past else first) in names

        yield Term("stage", given, holds, unmet=f"It belongs to the stage {' or '.join(names)}.")

    def _risk(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        if number(given) is None or given <= 0:
            raise BadInput("takes the score from which it holds, such as 10")
        self.rely("risk", "half_life", "denied")
        met = f"The session's risk has reached {given}."
        yield Term("risk", given, lambda facts: facts[5].score >= given, met=met)

    def _from(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        if wide:
            raise BadInput("says what is safe, so put it in a permit, or under `unless` here")
        if not (isinstance(given, dict) and given):
            raise BadInput("must map arguments to their sources: {to: [goal, contacts]}")
        for field, sources in given.items():
            with self.at(*where, field):
                names = self.known("source", sources)
                real = " or ".join(name for name in names if name != ABSENT) or "nowhere"
                unmet = f"The {'target' if field == TARGET else field} must come from {real}."
                holds = _came_from(steps_of(field), names, self.scope)
                yield Term("from", {field: sources}, holds, unmet=unmet)

    def _after(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        if not isinstance(given, dict):
            raise BadInput("takes one action, such as {op: exec, target: pytest}; use a rule each")
        after = self.watcher(After, where, given, wide, "same", "within", "since")
        with self.at(*where, "within"):
            after.within = parse_duration(given["within"]) if "within" in given else 0
        with self.at(*where, "same"):
            after.same = _same(given["same"]) if "same" in given else ()
        for at, spec in self.mappings((*where, "since"), given.get("since", [])):
            self.watcher(Since, at, spec, not wide).after = after
        selector = after.clause.selector
        what = f"{' or '.join(selector.ops)} {' or '.join(selector.targets)}".strip()
        alike = " for the same " + ", ".join(".".join(each[0]) for each in after.same)
        what += alike * bool(after.same)
        met, unmet = f"It comes after {what}.", f"First, {what} has to succeed."
        yield Term("after", given, after.holds, met=met, unmet=unmet)

    def _unless(self, where: Location, given: Any, wide: bool) -> Iterator[Term]:
        if given == []:
            raise BadInput("is empty; give a condition or remove the key")
        for at, spec in self.mappings(where, given):
            self.keys(at, spec, keys := ("args", *TERMS))
            inner = self._terms(at, spec, not wide, keys)
            unexcused = guard_of(inner, not wide, met=False)
            static = all(term.static for term in inner)
            yield Term("unless", spec, unexcused, static, inner=tuple(inner))


def steps_of(field: Any) -> list[str]:
    """`.` is the whole value."""
    if not isinstance(field, str) or (field != "." and "" in field.split(".")):
        raise BadInput(f"{field!r} is not a field; write a name, payee.iban or to.*")
    if field.count(".") >= limits.DOCUMENT_DEPTH:
        raise BadInput(f"is nested more than {limits.DOCUMENT_DEPTH} deep")
    return [] if field == "." else field.split(".")


def _same(given: Any) -> list[tuple[list[str], bool, list[str]]]:
    pairs = given if isinstance(given, dict) else {name: name for name in texts(given)}
    same = []
    for mine, theirs in pairs.items():
        steps = steps_of(theirs)
        late = steps[:1] == ["result"]
        same.append((steps_of(mine), late, steps[1:] if late or steps[:1] == ["args"] else steps))
    lists = any(s in ("*", "$keys", "$values") for mine, _, its in same for s in (*mine, *its))
    if not same or (lists and len(same) > 1):
        raise BadInput("names arguments, as in [order] or {id: result.id}; a list must stand alone")
    return same


def _came_from(steps: list[str], sources: list[str], scope: Hashable) -> Test:
    tables = [(scope, name) for name in sources if name not in BUILT_IN]
    words, numbers, optional = GOAL in sources, NUMBERS in sources, ABSENT in sources
    name = plain_name(steps)

    def trusts(facts: Facts, text: str | None) -> bool:
        if not (text and (past := facts[5].past)):
            return False
        for table in tables:
            if text in past.tables.get(table, NOTHING):
                return True
        for goal in past.goals:
            if (words and goal.names(text)) or (numbers and text in goal.numbers):
                return True
        return False

    def target(facts: Facts) -> bool:
        spellings = [str(facts[1])]
        if facts[0] == "net":  # as people write a URL
            spellings += [facts[1][:-1]] if facts[1].count("/") == 3 and facts[1][-1] == "/" else []
            spellings += [each.removeprefix("https://") for each in spellings]
        return any(trusts(facts, each) for each in spellings)

    def argument(facts: Facts) -> bool:
        if name and type(value := facts[2].get(name)) is str:
            return trusts(facts, value)
        values = (facts[2].get(name),) if name else reach(facts[2], steps)
        if not name and words and len(values) > limits.GOAL_VALUES:  # each may scan all of it
            return False
        for value in values:
            if value is None or value is MISSING:
                if not optional:
                    return False
            elif not trusts(facts, value if type(value) is str else as_text(value)):
                return False
        return True

    return target if steps == [TARGET] else argument
