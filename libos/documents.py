"""The one YAML reader, for policies and images: strict, bounded, and it remembers lines."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from libos import limits
from libos.errors import BadInput

if TYPE_CHECKING:
    from pydantic import BaseModel

M = TypeVar("M", bound="BaseModel")
Location = tuple[str | int, ...]
Problem = tuple[Location, str]

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
# Decimal only: `010` and `0x1f` are more often account numbers than quantities, so they stay text.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99}|(?=\.))(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_ODD_SPACE = r"(?:^|[ \n])([\xa0\u2000-\u200a\u202f\u3000])"
# Pasted from a page or a word processor, these would make a deny that matches nothing.
_PASTED = r"[\u200b\u2060\ufeff]|\A[\u2018\u201c\u201e].*[\u2019\u201c\u201d]\Z"
_COMMENT = r"(?<![^\s,{\[])(?://[^\n]*+|/\*(?s:.*?)(?:\*/|\Z))"
_JSON = rf'(?:\s|{_COMMENT})*+\{{(?:\s|{_COMMENT})*+"'
_JSON_PIECE = rf""""(?:[^"\\]|\\.?)*+"?|'[^'\n]*+'?|({_COMMENT})"""
_PAIR = r"\\\\|\\u(?i:(d[89ab][0-9a-f]{2}))\\u(?i:(d[c-f][0-9a-f]{2}))"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(limits.DOCUMENT_BYTES + 1)
        if len(raw) > limits.DOCUMENT_BYTES:
            raise BadInput(f"{path} is over {limits.DOCUMENT_BYTES // limits.MIB} MiB. Shorten it.")
        return raw.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def unknown(what: str, word: object, known: Iterable[str]) -> str:
    """The message for a word that is not one of `known`."""
    from difflib import get_close_matches

    choices, said = [*islice(known, 1000)], f"unknown {what} {word!r:.200}"
    close = get_close_matches(str(word)[:200].lower(), choices, n=1)
    listed = ", ".join(choices[:40]) + ", ..." * bool(choices[40:])
    advice = f"did you mean {close[0]!r}?" if close else f"use one of {listed}"
    return f"{said}; {advice}" if choices else said


def one_of(what: str, given: object, known: Collection[str]) -> str:
    """A keyword, in whatever case it is written."""
    if (word := str(given).strip().lower()) not in known:
        raise BadInput(unknown(what, given, known))
    return word


def strays(spec: Iterable[Any], known: Collection[str], where: Location = ()) -> list[Problem]:
    """A problem for each key that is not one of `known`."""
    odd = islice((key for key in spec if key not in known), limits.DOCUMENT_PROBLEMS + 1)
    return [((*where, str(key)), unknown("key", key, known)) for key in odd]


def describe(location: Location, message: str) -> str:
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return f"{field.removeprefix('.')}: {message}" if location else message


class Document:
    """A parsed file. `data` holds dicts with text keys, lists, text, numbers, bools and None."""

    def __init__(self, text: str | Mapping[str, Any], name: str) -> None:
        """A mapping stands for a file that is already parsed, and has no lines."""
        self.name = name
        self.data: Any = None
        # Each container is kept beside its lines so that its id can't be reused.
        self._lines: dict[int, tuple[object, dict[Any, int]]] = {}
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._nodes = self._chars = self._deepest = 0
        self._faults: list[str] = []
        self._has_lines = isinstance(text, str)
        if not isinstance(text, str):
            self.data = dict(text)
            return
        import yaml

        # So that the work of compiling it is in proportion to its size, whatever its aliases.
        self._room = min(limits.DOCUMENT_NODES, limits.ALIASED_NODES + len(text))
        raw = (_as_yaml(text) if re.match(_JSON, text) else text).encode(errors="surrogatepass")
        try:
            # Events, because the C composer recurses and so can overflow the stack.
            self._events: Iterator[Any] = yaml.parse(raw, yaml.CSafeLoader)
            for count, event in enumerate(self._events):
                if isinstance(event, yaml.DocumentStartEvent):
                    if count > 1:
                        raise self._refuse(event, "a second document starts here; remove the ---")
                    self.data = self._value(next(self._events), 0)
        except yaml.MarkedYAMLError as error:
            raise BadInput(self._syntax(error, text)) from None
        except yaml.reader.ReaderError as error:
            line = raw.count(b"\n", 0, error.position) + 1
            raise BadInput(f"{name}:{line}: {error.reason}. Save it as plain UTF-8.") from None
        if self._faults:
            raise _listing(self._faults)

    def line(self, location: Location) -> int:
        return self._find(location)[0]

    def problem(self, location: Location, message: str) -> str:
        line = f":{self.line(location)}" if self._has_lines else ""
        return f"{self.name}{line}: {describe(location, message)}"

    def error(self, problems: Iterable[Problem]) -> BadInput:
        """One error that lists these problems in the order of their lines."""
        first = islice(problems, limits.DOCUMENT_PROBLEMS + 1)
        ordered = sorted(first, key=lambda problem: self.line(problem[0]))
        return _listing([self.problem(*problem) for problem in ordered])

    def validate(self, model: type[M]) -> M:
        from pydantic import ValidationError

        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            raise self.error(self._explain(model, each) for each in error.errors()) from None

    def _explain(self, model: type[M], detail: Any) -> Problem:
        location = self._find(detail["loc"])[1]
        if detail["type"] == "missing":
            return (*location, detail["loc"][-1]), "is required"
        if detail["type"] == "extra_forbidden":
            return location, unknown("key", location[-1], _keys(model, location[:-1]))
        if detail["type"] in ("model_type", "dict_type"):
            empty = ", but the file is empty" * (self.data is None)
            return location, f"must be a mapping of `key: value` lines{empty}"
        return location, detail["msg"].removeprefix("Value error, ")

    def _find(self, location: Location) -> tuple[int, Location]:
        """The line of a location, and those of its steps that the file has."""
        line, value, found = 1, self.data, []
        for step in location:
            lines = self._lines.get(id(value), (None, {}))[1]
            if step in lines:
                line, value = lines[step], value[step]
                found.append(step)
        return line, tuple(found)

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event).__name__
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise self._refuse(event, f"no anchor &{event.anchor}; put a pattern in quotes")
            value, nodes, chars, height = self._anchors[event.anchor]
            self._count(event, nodes, chars, depth + height)
            return value
        if event.tag is not None:
            raise self._refuse(event, f"tags such as {event.tag} aren't read; put it in quotes")
        nodes, chars, outer, self._deepest = self._nodes, self._chars, self._deepest, depth
        self._count(event, 1, 0, depth)
        if kind == "ScalarEvent":
            value = self._text(event) if event.style else _scalar(self._text(event))
        elif kind == "SequenceStartEvent":
            value = self._list(depth + 1)
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            size = self._nodes - nodes, self._chars - chars, self._deepest - depth
            self._anchors[event.anchor] = value, *size
        self._deepest = max(outer, self._deepest)
        return value

    def _list(self, depth: int) -> list[Any]:
        items: list[Any] = []
        lines = {}
        while type(event := next(self._events)).__name__ != "SequenceEndEvent":
            lines[len(items)] = event.start_mark.line + 1
            items.append(self._value(event, depth))
        self._lines[id(items)] = items, lines
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        items: dict[str, Any] = {}
        lines: dict[str, int] = {}
        while (kind := type(event := next(self._events)).__name__) != "MappingEndEvent":
            if kind != "ScalarEvent":
                raise self._refuse(event, "a key must be text; put it in quotes")
            key, line = self._text(event), event.start_mark.line + 1
            if key in lines:
                self._faults.append(
                    f"{self.name}:{line}: {key}: already given on line {lines[key]}; keep one"
                )
            lines[key], items[key] = line, self._value(next(self._events), depth)
        if "<<" in items:
            merged, line = items.pop("<<"), lines.pop("<<")
            for source in merged if isinstance(merged, list) else [merged]:
                if not isinstance(source, dict):
                    raise BadInput(f"{self.name}:{line}: << takes a mapping or a list of them")
                for key, value in source.items():
                    items.setdefault(key, value)
                    lines.setdefault(key, line)
        self._lines[id(items)] = items, lines
        return items

    def _text(self, event: Any) -> str:
        """YAML reads a no-break space as a letter, so one that indents joins a key or a value."""
        text: str = event.value
        self._chars += len(text)
        if event.style or text.isascii():
            return text
        if odd := re.search(_PASTED, text):
            what = "curly quotes" if odd[0][1:] else f"an invisible U+{ord(odd[0]):04X}"
            raise self._refuse(event, f"{text!r:.80} has {what}; type it again, in plain quotes")
        if odd := re.search(_ODD_SPACE, text):
            line = (event.end_mark if odd.start(1) else event.start_mark).line + 1
            raise BadInput(
                f"{self.name}:{line}: a no-break or other special space (U+{ord(odd[1]):04X}) "
                "stands where YAML needs a plain one; indent and separate with plain spaces"
            )
        return text

    def _count(self, event: Any, nodes: int, chars: int, depth: int) -> None:
        self._nodes += nodes
        self._chars += chars
        self._deepest = max(self._deepest, depth)
        if depth > limits.DOCUMENT_DEPTH:
            raise self._refuse(event, f"nested more than {limits.DOCUMENT_DEPTH} deep; flatten it")
        if self._nodes > self._room:
            raise self._refuse(event, f"over {self._room:,} values, counting aliases")
        if self._chars > limits.DOCUMENT_BYTES:
            raise self._refuse(event, f"over {limits.DOCUMENT_BYTES:,} letters, counting aliases")

    def _refuse(self, event: Any, message: str) -> BadInput:
        return BadInput(f"{self.name}:{event.start_mark.line + 1}: {message}")

    def _syntax(self, error: Any, text: str) -> str:
        line = error.problem_mark.line
        message = f"{self.name}:{line + 1}: not valid YAML: {error.problem}"
        if error.context_mark and error.context_mark.line != line:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        if "alias" in (error.context or ""):
            return f"{message}; put a pattern that starts with * in quotes"
        nearby = "\n".join(text.split("\n")[max(line - 3, 0) : line + 1])
        if "\t" in nearby or "\xa0" in nearby or re.search(_ODD_SPACE, nearby):
            return f"{message}; use plain spaces, not tabs or no-break spaces"
        if "```" in nearby:
            return f"{message}; remove the ``` lines"
        return message


def _listing(lines: list[str]) -> BadInput:
    most = limits.DOCUMENT_PROBLEMS
    more = [f"Only {most} problems are listed."] * (len(lines) > most)
    return BadInput("\n".join([*dict.fromkeys(lines[:most]), *more]))


def _as_yaml(json: str) -> str:
    """YAML takes JSON, but for editors' comments and the escape of an emoji as two halves."""

    def whole(found: re.Match[str]) -> str:
        pair = bytes.fromhex("".join(found.groups(""))).decode("utf-16-be")
        return f"\\U{ord(pair):08x}" if pair else found[0]

    bare = re.sub(_JSON_PIECE, lambda it: "\n" * it[1].count("\n") if it[1] else it[0], json)
    return re.sub(_PAIR, whole, bare)


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text


def _keys(annotation: Any, location: Location) -> list[str]:
    """The keys that a pydantic model accepts at a location inside it."""
    if not hasattr(annotation, "model_fields"):
        return [key for inner in get_args(annotation) for key in _keys(inner, location)]
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    for at, step in enumerate(location):
        if step in fields:
            return _keys(fields[step].annotation, location[at + 1 :])
    return list(fields)
