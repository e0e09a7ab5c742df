"""The tools and arguments that a policy names, against the JSON Schemas of those that there are."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import orjson

from libos.capabilities.arguments import ArgumentTest, OneOf, Range, texts
from libos.capabilities.containment import Shape, values_of
from libos.capabilities.globs import ToolGlob, fold, is_literal
from libos.capabilities.targets import EVERYTHING
from libos.documents import Document, Location, read_text
from libos.errors import BadInput
from libos.policy.provenance import ABSENT
from libos.policy.terms import TARGET, steps_of
from libos.policy.tools.covering import pieces
from libos.policy.tools.fields import TYPES, Schema, advice, field_of, mapping_of, types_of
from libos.policy.tools.parts import Part, conditions, same_of, tests_of

Fault = tuple[str, str, Location, str]
_CEL_TEXT = re.compile(r"""'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*\"""")


def _takes(untyped: str = "", **typed: Schema) -> Schema:
    named = {name: {"type": it} if isinstance(it, str) else it for name, it in typed.items()}
    return {"type": "object", "properties": dict.fromkeys(untyped.split(), True) | named}


def _one_of(words: str) -> Schema:
    return {"type": "string", "enum": words.split()}


_CLAUDE = "replace_all edits cell_id cell_type edit_mode"
BUILT_IN = {
    "fs.read": _takes("into as", do=_one_of("read list search"), pattern="string"),
    "fs.write": _takes(
        f"data old new destination inert from step tree child {_CLAUDE}", do="string"
    ),
    "exec": _takes("timeout stdin memory processes disk output incidental", argv="array"),
    "net": _takes("body", method={"type": "string", "capitals": True}, headers="object"),
    "code": _takes(source="string", timeout="number", argv="array"),
    "model": _takes(messages="array", tools="array", options="object"),
    "memory.read": _takes("version after limit query", do=_one_of("get history search list")),
    "memory.write": _takes("value version", do=_one_of("put delete")),
    "spawn": _takes("image grants budget quarantine", goal="string", cwd="string"),
    "send": _takes("value"),
    "ask": _takes(question="string"),
}
"""The arguments of the ops that always have the same ones."""


class Signature(NamedTuple):
    name: str
    args: Schema = True
    result: Schema = True
    listed: bool = False  # by a server, which fills in no defaults before the gate judges


def read_tools(path: Path) -> list[Signature]:
    """An MCP `tools/list` answer, or a list of tools as OpenAI's or Anthropic's API takes it."""
    text = read_text(path)
    try:
        data = orjson.loads(text)
    except orjson.JSONDecodeError:
        data = Document(text, str(path)).data
    for key in ("result", "tools"):
        data = data.get(key, data) if isinstance(data, dict) else data
    if not (isinstance(data, list) and data):
        raise BadInput(f'{path} must hold a list of tools, or {{"tools": [...]}} as in MCP.')
    found = []
    for at, tool in enumerate(data):
        tool = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(tool, dict) and isinstance(tool.get("name"), str)):
            raise BadInput(f"{path}: tools[{at}] needs a `name`.")
        args = next(
            (tool[k] for k in ("inputSchema", "input_schema", "parameters") if k in tool), True
        )
        result = tool.get("outputSchema", True)
        if isinstance(result, dict):  # the gateway shows rules the whole of MCP's answer
            whole = _takes("content isError", structuredContent=result)
            result = {
                **{k: result[k] for k in ("$defs", "definitions") if k in result},
                "anyOf": [whole, result],
            }
        found.append(Signature(tool["name"], args, result, True))
    return found


class Tools:
    def __init__(self, signatures: Sequence[Signature] = (), complete: bool = True) -> None:
        """Unless `complete`, there are others that it knows nothing of."""
        self.known, self.complete = signatures, complete and bool(signatures)
        self._named: dict[str, list[Signature]] = {}
        for each in signatures:
            self._named.setdefault(fold(each.name.rpartition("/")[2]), []).append(each)
        self._matching = lru_cache(None)(self._match)

    def _match(self, shape: Shape) -> list[Signature]:
        name = shape.text.rpartition("/")[2]
        bare = ToolGlob(name, shape.wide)
        return [
            it
            for it in (self._named.get(fold(name), []) if is_literal(name) else self.known)
            if shape.pattern.matches(it.name)
            or (it.listed and "/" not in it.name and bare.matches(it.name))
        ]

    def having(self, shape: Shape, field: str) -> list[str]:
        steps = field.removeprefix("args.").split(".") if field else []
        return [
            it.name for it in self._matching(shape) if not isinstance(field_of(it.args, steps), str)
        ]

    def check(self, part: Part) -> Iterator[Fault]:
        chosen: dict[str, Signature] = {}
        for piece in pieces(part):
            text = piece.shape.text
            if piece.op != "tool":
                chosen[piece.op] = Signature(piece.op, BUILT_IN.get(piece.op, True))
                continue
            found = self._matching(piece.shape)
            spared = [it.pattern for it in piece.exceptions]
            chosen |= {it.name: it for it in found if not any(p.matches(it.name) for p in spared)}
            if not self.complete and not (found and is_literal(text)):
                chosen[""] = Signature("")
            elif not found and piece.shape.pattern is not EVERYTHING and ":" not in text:
                # A slip of the pen is an error. A policy may also be for more than these tools.
                close = get_close_matches(text, [it.name for it in self.known], 1, 0.8)
                advice = f"did you mean {close[0]!r}?" if close else "correct or remove it"
                if len(part.selector.ops) == 1 or close:
                    yield (
                        "error" if close else "warning",
                        "tool",
                        ("target",),
                        f"no tool matches {text!r}; {advice}",
                    )
        for use in _uses(part) if chosen else ():
            if not (use.optional and part.is_shipped):  # a pack allows for several spellings
                yield from _judge(use, [*chosen.values()], part)


class _Use(NamedTuple):
    """A field that a part names."""

    where: Location
    steps: list[str]
    of: str = "args"
    wants: Sequence[str] = ()  # the types that will do, if not any
    test: ArgumentTest | None = None
    optional: bool = False  # it does no harm that some of the tools lack it


_SCALARS = ("string", "number")


def _uses(part: Part) -> Iterator[_Use]:
    spec = part.spec
    for at, said, wide in conditions(spec, part.wide):
        for of in ("args", "result"):
            for test in tests_of(said.get(of), wide) if at or of != "args" else part.selector.tests:
                yield _Use((*at, of, test.field), test.steps, of, _wanted(test), test, bool(at))
        for key in ("when", "where", "result"):
            code = _CEL_TEXT.sub("", said[key]) if isinstance(said.get(key), str) else ""
            for of, field in re.findall(r"(?<![\w.])(args|result)((?:\.\w+\b(?!\s*\())+)", code):
                yield _Use((*at, key), field.split(".")[1:], of, optional=True)
        for field, sources in said.get("from", {}).items():
            if field != TARGET:
                optional = bool(at) or ABSENT in texts(sources)
                yield _Use((*at, "from", field), steps_of(field), wants=_SCALARS, optional=optional)
        for field, _ in same_of(said.get("after", {})):
            yield _Use((*at, "after", "same"), steps_of(field), wants=_SCALARS)
    for _, field in same_of(spec):
        first, *rest = steps = steps_of(field) or [""]
        of, steps = (first, rest) if first in ("args", "result") else ("args", steps)
        yield _Use(("same",), steps, of, _SCALARS)
    over = spec.get("over", {})
    for key, wants in (("sum", ["number"]), ("bytes", ["string"]), ("by", _SCALARS)):
        for field in texts(over[key]) if key in over else ():
            if key != "by" or not (field == "target" or field.startswith("context.")):
                yield _Use(("over", key), steps_of(field.removeprefix("args.")), wants=wants)
    for field in texts(spec["fields"]) if "fields" in spec else ():
        yield _Use(("fields",), steps_of(field), "result", _SCALARS, optional=True)
    if part.rule and isinstance(fixed := part.rule.approval.remember, tuple):
        yield from (_Use(("remember",), it.split("."), optional=True) for it in fixed)


def _wanted(test: ArgumentTest) -> list[str]:
    if isinstance(test, OneOf):
        types = sorted({TYPES[type(value)] for value in values_of(test)})
        return [] if types == ["null"] else types
    return ["number" if isinstance(test, Range) else "string"]


def _judge(use: _Use, tools: list[Signature], part: Part) -> Iterator[Fault]:
    faults = {it.name: fault for it in tools if (fault := _fault(use, it))}
    name, fault = next(iter(faults.items()), ("", ""))
    if part.is_shipped:
        fault = f"{fault.partition(';')[0]}; `disable` {part.name} and write your own"
    if len(faults) == len(tools):
        yield "error", "argument", use.where, f"{name}: {fault}"
    elif faults and not use.optional:
        always = "always holds for it" if part.wide else "never holds for it"
        yield (
            "warning",
            "argument",
            use.where,
            f"{name}: {fault.partition(';')[0]}, so this {always}; split the rule",
        )
    elif (test := use.test) and test.wide and not (use.optional or part.is_shipped) and part.rule:
        for tool in (it for it in tools if it.name not in BUILT_IN and _may_lack(it, test)):
            guard = f'when: "has(args.{test.steps[0]}) && args.{test.steps[0]} != null"'
            if f"args.{test.steps[0]}" not in part.spec.get("when", ""):
                yield (
                    "warning",
                    "optional",
                    use.where,
                    (
                        f"{tool.name} can be called without it, and then this holds too; "
                        f"add {guard}, or make the argument required"
                    ),
                )
                return


def _may_lack(tool: Signature, test: ArgumentTest) -> bool:
    schema, name = tool.args if isinstance(tool.args, dict) else {}, test.steps[0]
    about = mapping_of(schema.get("properties")).get(name)
    filled = not tool.listed and mapping_of(about).get("default") is not None
    required = isinstance(schema.get("required"), list) and name in schema["required"]
    return about is not None and not (filled or required)


def _fault(use: _Use, tool: Signature) -> str:
    field, found = ".".join(use.steps) or "the result", field_of(getattr(tool, use.of), use.steps)
    if isinstance(found, str):
        return found if use.of == "args" else f"in its result, {found}"
    types = {kind for each in found for kind in types_of(each)}
    if use.wants and "" not in types and types.isdisjoint(use.wants):
        quotes = (
            "put the value in quotes" if "string" in types and isinstance(use.test, OneOf) else ""
        )
        fix = (
            f"write {field}.*"
            if "array" in types
            else quotes or "name another field, or change the test"
        )
        return (
            f"{field} is of type {' or '.join(sorted(types))}, not {' or '.join(use.wants)}; {fix}"
        )
    test, real = use.test, [each for each in found if types_of(each) != {"null"}]
    if not isinstance(test, OneOf) or not real:
        return ""
    for value in (it for it in values_of(test) if it is not None):
        if all(isinstance(each.get("enum"), list) for each in real):
            choices = [choice for each in real for choice in each["enum"]]
            if not any(test.key(choice) == test.key(value) for choice in choices):
                return f"{field} is never {value!r}; {advice(str(value), [*map(str, choices)])}"
        elif real[0].get("capitals") and not test.wide and str(value) != str(value).upper():
            return f"{field} is never {value!r}; write {str(value).upper()}"
    return ""
