"""The part that grants and rules share: `op`, `target`, `except` and `args`."""

from collections.abc import Iterator, Mapping
from typing import Any

from libos.capabilities.action import OPS
from libos.capabilities.arguments import BOUNDS, TESTS, ArgumentTest, texts
from libos.capabilities.globs import Pattern
from libos.capabilities.targets import EVERYTHING, compile_pattern, selects
from libos.documents import Problem, unknown
from libos.errors import BadInput

KEYS = ("op", "target", "except", "args")


class Selector:
    """Which actions a grant or rule is about. It must not be used if it has `problems`."""

    def __init__(self, spec: Mapping[str, Any], wide: bool) -> None:
        self.wide = wide
        self.problems: list[Problem] = []
        self.ops = tuple(dict.fromkeys(self._ops(spec)))
        self.targets = self._texts(spec, "target")
        self.exceptions = self._texts(spec, "except")
        self.patterns = {
            op: (
                self._compile("target", self.targets, op, wide) or (EVERYTHING,),
                self._compile("except", self.exceptions, op, not wide),
            )
            for op in self.ops
        }
        self.tests = tuple(self._tests(spec["args"])) if "args" in spec else ()

    def selects(self, op: str, target: str, folder: bool) -> bool:
        """Whether one of its ops and a canonical target are meant, whatever the arguments."""
        patterns, exceptions = self.patterns[op]
        for pattern in patterns:  # a generator would double a grant's cost
            if exceptions or folder:
                if selects(pattern, exceptions, target, self.wide, folder):
                    return True
            elif target == pattern.literal or pattern.matches(target):
                return True
        return False

    def failing(self, args: Mapping[str, Any]) -> ArgumentTest | None:
        for test in self.tests:
            if not test.holds(args):
                return test
        return None

    def _ops(self, spec: Mapping[str, Any]) -> Iterator[str]:
        if "op" not in spec:
            self.problems.append((("op",), f"is required; use one of {', '.join(OPS)}"))
        for written in self._texts(spec, "op"):
            if (op := written.strip().lower()) in OPS:
                yield op
            else:
                self.problems.append((("op",), unknown("op", written, OPS)))

    def _texts(self, spec: Mapping[str, Any], key: str) -> list[str]:
        try:
            return texts(spec[key]) if key in spec else []
        except BadInput as error:
            self.problems.append(((key,), str(error)))
            return []

    def _compile(self, key: str, written: list[str], op: str, wide: bool) -> tuple[Pattern, ...]:
        patterns = []
        for at, text in enumerate(written):
            try:
                patterns.append(compile_pattern(OPS[op], text, wide))
            except BadInput as error:
                self.problems.append(((key, at) if len(written) > 1 else (key,), str(error)))
        return tuple(patterns)

    def _tests(self, args: Any) -> Iterator[ArgumentTest]:
        if not isinstance(args, Mapping):
            self.problems.append((("args",), "must map names to tests: {amount: {le: 500}}"))
            return
        for field, tests in args.items():
            if not isinstance(field, str) or "" in field.split(".") or field.startswith("*"):
                self.problems.append((("args", str(field)), "is not the name of an argument"))
            elif tests is None or tests == {}:
                self.problems.append((("args", field), "is empty; give a test such as {eq: 1}"))
            elif isinstance(tests, Mapping):
                yield from self._field(field, tests)
            elif any("*" in str(item) for item in (tests if isinstance(tests, list) else [tests])):
                self.problems.append((("args", field), "has a *; say {glob: ...} or {eq: ...}"))
            else:
                yield from self._field(field, {"in" if isinstance(tests, list) else "eq": tests})

    def _field(self, field: str, tests: Mapping[str, Any]) -> Iterator[ArgumentTest]:
        bounds = {name: tests[name] for name in BOUNDS if name in tests}
        for name, operand in tests.items():
            try:
                if name not in TESTS:
                    nested = f" (a nested argument is written {field}.{name})"
                    raise BadInput(unknown("test", name, TESTS) + nested)
                if name not in bounds:
                    yield TESTS[name](field, name, operand, self.wide)
                elif name == next(iter(bounds)):
                    yield TESTS[name](field, "range", bounds, self.wide)
            except BadInput as error:
                self.problems.append((("args", field, str(name)), str(error)))
