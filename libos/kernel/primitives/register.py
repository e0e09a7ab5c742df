"""`register`: a tool or an image. The step is the registration; kernel/registry.py reads it."""

import re
from hashlib import sha256
from importlib import import_module
from typing import Any

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import canonical
from libos.capabilities.action import Action
from libos.capabilities.globs import fold
from libos.capabilities.grants import Grant, check_asked
from libos.documents import describe
from libos.errors import BadInput, Denied, InvalidCall, ToolError
from libos.kernel import arguments, children, registry
from libos.kernel.call import Call
from libos.kernel.history import INTERNAL
from libos.kernel.primitives.code import LANGUAGES
from libos.kernel.primitives.written import RunsTool
from libos.kernel.state import State

BUILT_IN = "libos.tools.toolbox"  # what a model sees; a layer above this one


def _check_room(state: State, kind: str, name: str) -> None:
    if len(registry.entries(state, kind).keys() | {name}) > limits.REGISTERED:
        raise InvalidCall(
            f"A process can have {limits.REGISTERED} registered {kind}s. Reuse a name."
        )


class RegisterTool(RunsTool):
    op = "register"

    def actions(self, state: State) -> list[Action]:
        self.tool = self.args
        self._check_name(state)
        _check_room(state, "tool", self.target)
        _check_source(self.args)
        _check_tests(self.args["tests"])
        _check_grants(self.args["grants"])
        self.digest = sha256(canonical([self.target, {**self.args, "tests": None}])).hexdigest()
        return [Action(self.op, self.target, self.args), self.code()]

    def _check_name(self, state: State) -> None:
        name, run = self.target, self.run
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
            raise InvalidCall("A tool's name is a letter, then up to 63 letters, digits and _.")
        if fold(name) in map(fold, [*run.tools, *import_module(BUILT_IN).TOOLS]):
            raise Denied(f"{name} is the name of a host or built-in tool. Choose another.")
        # A plain `tool` grant is how a registered tool is allowed. Terms were set for another one.
        grants = state.grants.values()
        rules = [clause.selector for clause in run.policy.clauses()]
        terms = [g.selector for g in grants if g.uses is not None or g.selector.tests]

        def named(op: str, selectors: list[Any]) -> bool:
            return any(op in s.ops and fold(name) in map(fold, s.targets) for s in selectors)

        if named("tool", rules + terms) and not named(
            "register", rules + [g.selector for g in grants]
        ):
            raise Denied(
                f"A rule or grant is meant for another tool named {name}. Choose another name, "
                "or have the operator name this one in a `register` grant."
            )

    def perform(self) -> str:
        arguments.check_schema(self.args["schema"])
        tests, refused = self.args["tests"], f"{self.target} was not registered"
        try:
            if self.args["language"] == "wasm":
                from libos.sandbox.modules import prepare

                prepare(self.args["source"])
            elif not tests:
                self.invoke(None)
        except (BadInput, ToolError) as error:
            raise ToolError(f"{refused}: it does not load. {error}", "TestFailed") from None
        for number, test in enumerate(tests, 1):
            try:
                value = self.invoke(test["args"], number)
            except (InvalidCall, ToolError) as error:
                fault = f"failed.\n{error}"
            else:
                if "result" not in test or _same(value, test["result"]):
                    continue
                fault = f"returned {value!r:.500}, not {test['result']!r:.500}."
            label = f"test {number} ({test.get('name', test['args'])!s:.200})"
            raise ToolError(f"{refused}: {label} {fault}", "TestFailed")
        return self.digest


def _same(value: Any, wanted: Any) -> bool:
    """As JSON sees it: 2.0 is 2, and true is not 1."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        return value.keys() == wanted.keys() and all(_same(value[k], wanted[k]) for k in value)
    if isinstance(value, list) and isinstance(wanted, list | tuple):
        return len(value) == len(wanted) and all(map(_same, value, wanted))
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)


def _check_source(args: dict[str, Any]) -> None:
    source, language, description = args["source"], args["language"], args["description"]
    if language == "wasm":
        from libos.sandbox.modules import problem

        if why := problem(source):
            raise InvalidCall(f"source {why}.")
    elif language not in LANGUAGES:
        raise InvalidCall(f"language is python, javascript or wasm, not {language!r:.100}.")
    elif not isinstance(source, str) or len(source) > limits.TOOL_SOURCE_CHARS:
        raise InvalidCall(
            f"source must be text of at most {limits.TOOL_SOURCE_CHARS:,} characters."
        )
    if not isinstance(description, str) or len(description) > limits.TOOL_DESCRIPTION_CHARS:
        raise InvalidCall(
            f"description must be text of at most {limits.TOOL_DESCRIPTION_CHARS} characters."
        )


def _check_tests(tests: Any) -> None:
    if not isinstance(tests, list | tuple) or len(tests) > limits.TOOL_TESTS:
        raise InvalidCall(f"tests must be a list of at most {limits.TOOL_TESTS} tests.")
    for number, test in enumerate(tests, 1):
        fits = isinstance(test, dict) and isinstance(test.get("args"), dict)
        if not fits or test.keys() - {"name", "args", "result"}:
            raise InvalidCall(f'Write test {number} as {{"args": {{...}}, "result": ...}}.')
        arguments.check_json(test["args"], f"The arguments of test {number}")


def _check_grants(specs: Any) -> None:
    if specs is None:
        return
    if not isinstance(specs, list | tuple) or len(specs) > limits.TOOL_GRANTS:
        raise InvalidCall(f"grants must be a list of at most {limits.TOOL_GRANTS} grants.")
    try:
        check_asked(specs)
    except BadInput as error:
        raise InvalidCall(str(error)) from None
    for at, spec in enumerate(specs):
        if not isinstance(spec, dict) or spec.keys() & {"uses", "expires"}:
            raise InvalidCall(f"grants[{at}] must be a mapping, without `uses` or `expires`.")
        for where, why in Grant.problems(spec):
            raise InvalidCall(describe(("grants", at, *where), why))


class RegisterImage(Call):
    op = "register"
    effect = INTERNAL
    _digest = ""

    def actions(self, state: State) -> list[Action]:
        name, image = self.target, self.args["image"]
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
            raise InvalidCall(
                "An image's name is a letter, then up to 63 letters, digits, - and _."
            )
        if not isinstance(image, dict) or image.get("name", name) != name:
            raise InvalidCall(f"An image is a mapping whose `name` is left out, or is {name}.")
        if (children.folder_of(self.run) / f"{name}.yaml").exists():
            raise Denied(f"{name}.yaml is an image of the operator's. Choose another name.")
        _check_room(state, "image", name)
        try:
            self._digest = children.find(self.run, state, {**image, "name": name}).digest
        except BadInput as error:
            raise InvalidCall(str(error)) from None
        return super().actions(state)

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        if self._digest:
            leaf["registered"] = self._digest
        return self.frozen

    def perform(self) -> str:
        return self._digest
