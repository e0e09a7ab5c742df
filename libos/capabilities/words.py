"""One word of bash: its quotes and expansions. What isn't understood here is `Unknowable`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from libos import limits

HOLE = "\0"
"""Stands for text that isn't known before the command runs. No real word can hold it."""
NAME = r"[A-Za-z_]\w*"
_UNKNOWN = "${…}"  # how a hole is shown; bash can't expand it
_OPERAND = rf"(?:\d[\w#]*|\$[?#$]|\$\{{#\w+(?:\[@\])?\}}|\$?({NAME})|\$\{{({NAME})\}})(?![\w$])"


class Unknowable(Exception):
    """What this would run can't be told from its text."""


class Word(NamedTuple):
    value: str
    shown: str  # bash that reads back as this word, and runs nothing
    many: bool = False  # it may turn into no words, or several, each of which fits `value`
    numeric: bool = False  # it assigns a number, though not a known one

    @classmethod
    def of(cls, value: str) -> "Word":
        pieces = [_quote(piece) for piece in value.split(HOLE)]
        return cls(value, f'"{_UNKNOWN}"'.join(pieces) or "''")

    @property
    def known(self) -> bool:
        return HOLE not in self.value

    def could_be(self, text: str) -> bool:
        start, *rest = self.value.split(HOLE)
        return text.startswith(start) and text.endswith(rest[-1]) if rest else text == start


ANYTHING = Word(HOLE, _UNKNOWN, True)


class Simple(NamedTuple):
    """A simple command. With no words, it sets variables of the shell."""

    assignments: tuple[Word, ...]
    words: tuple[Word, ...] = ()
    function: bool = False  # its name is sure to have been defined as one


class Findings:
    """What the readers of one line have found, and how much work they have done."""

    def __init__(self) -> None:
        self.commands: list[Simple] = []
        self.redirections: list[tuple[Word, bool]] = []  # each file, and whether it is written
        self.computed: list[str] = []  # variables read by arithmetic, which runs code in them
        self.steps = self._depth = 0

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > limits.COMMAND_DEPTH:
            raise Unknowable
        yield
        self._depth -= 1


class WordReader(ABC):
    """`posix` is for `sh`, which may be dash: there, bash's own syntax means something else."""

    def __init__(self, text: str, found: Findings, posix: bool) -> None:
        self.text, self.found, self.posix = text, found, posix
        self.at = 0

    @abstractmethod
    def substitution(self) -> None:
        """Reads commands up to the closing parenthesis."""

    @abstractmethod
    def script(self) -> None:
        """Reads commands up to the end."""

    def take(self, pattern: str, bash_only: bool = False) -> re.Match[str] | None:
        match = _compiled(pattern).match(self.text, self.at)
        self.found.steps += 1
        if self.found.steps > limits.COMMAND_STEPS or (match and bash_only and self.posix):
            raise Unknowable
        if match:
            self.at = match.end()
        return match

    def need(self, pattern: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise Unknowable

    def word(self, split: bool = True) -> Word | None:
        """`split` is false for an assignment, where bash neither splits nor globs."""
        start, before = self.at, (len(self.found.commands), len(self.found.computed))
        pieces, masked = [], []  # the second has an underscore for each character that was quoted
        many = False
        while not self.take(r"(?=[ \t\n|&;()]|[<>](?!\()|\Z)"):
            if plain := self.take(r"""[^ \t\n|&;()<>'"\\$`]+"""):
                pieces.append(plain[0])
                masked.append(plain[0])
            else:
                piece, splits = self._piece()
                pieces.append(piece)
                masked.append("_" * len(piece))
                many |= splits
        source, value, bare = self.text[start : self.at], "".join(pieces), "".join(masked)
        if not source:
            return None
        if (many := many and split) or (bare[:1] == "~" and bare[:2] != "~/"):
            value = HOLE
        elif split and (expanded := _expand(value, bare)) != value:
            value, many = expanded, True
        if HOLE in value and before == (len(self.found.commands), len(self.found.computed)):
            return Word(value, source, many)
        return ANYTHING if many else Word.of(value)

    def _piece(self) -> tuple[str, bool]:
        """Some of a word's value, and whether it may be split."""
        # A continued line could join the halves of a keyword or a name, unless a blank follows.
        if quoted := self.take(r"'([^']*)'|\\([^\n])|\\\n(?=[ \t])"):
            return quoted[1] or quoted[2] or "", False
        if self.take('"'):
            start = self.at
            value = self.expansions('"')
            listed = _compiled(r"\$\{?@|\[@\]").search(self.text, start, self.at)
            return value, bool(listed) and HOLE in value
        if escaped := self.take(r"\$'((?:[^'\\]|\\.)*+)'", bash_only=True):
            return HOLE if "\\" in escaped[1] else escaped[1], False
        if self.take(r"[<>]\("):
            self.substitution()
            return f"/dev/fd/{HOLE}", False
        if self.take(r'\$[?#$]|\$(?=")'):
            return HOLE, False
        value = self._expansion()
        return value, value == HOLE

    def expansions(self, closer: str) -> str:
        """The inside of double quotes, of `${x:-...}` or of a here-document."""
        plain = {'"': r'[^"\\$`]+', r"\Z": r"[^\\$`]+"}.get(
            closer, r"""[^{}'"\\$`<>]+|[<>](?!\()|'[^{}'"\\$`(]*'"""
        )
        pieces = []
        with self.found.nested():
            while not self.take(closer):
                if text := self.take(rf'\\\n|\\([$`"\\])|(\\.|{plain})'):
                    pieces.append(text[1] or text[2] or "")
                elif closer == "}" and self.take('"'):
                    self.expansions('"')
                elif closer == "}" and self.take(r"\$'"):
                    raise Unknowable
                else:
                    pieces.append(self._expansion())
        return "".join(pieces)

    def _expansion(self) -> str:
        if self.take(rf"\$(?:{NAME}|[\d@*#?$!-]|\{{…\}})"):
            return HOLE
        if self.take(r"\$\(\("):
            self.arithmetic("))")
        elif self.take(r"\$\("):
            self.substitution()
        elif parameter := self.take(r"\$\{#?(\w+|[@*?#])(?:\[[@*]\])?"):
            self._parameter(parameter[1])
        elif ticks := self.take(r'`((?:[^`\\]|\\[^"\n])*+)`'):
            script = re.sub(r"\\([$`\\])", r"\1", ticks[1])
            type(self)(script, self.found, self.posix).script()
        else:
            return self.need(r"\$(?![{\[]|\\\n)")[0]
        return HOLE

    def _parameter(self, name: str) -> None:
        if self.take(r"\["):
            self.arithmetic("]")
        if operator := self.take(r":?[-+=?]|[#%/^,]|(?=\})"):
            if "=" in operator[0]:
                self.found.commands.append(Simple((Word.of(f"{name}={HOLE}"),)))
            self.expansions("}")
        else:
            self.need(":")
            self.arithmetic("}")

    def arithmetic(self, closer: str) -> None:
        with self.found.nested():
            while not self.take(re.escape(closer)):
                if self.take(r"\("):
                    self.arithmetic(")")
                elif not self.take(r"[-+*/%<>=!&|^~?:,; \t]+"):
                    operand = self.need(_OPERAND)
                    self.found.computed += filter(None, operand.groups())


def _expand(value: str, bare: str) -> str:
    """The value with a hole for each wildcard, and from any braces or brackets to the end."""
    braces = bare[bare.find("{") : bare.rfind("}") + 1] if "{" in bare else ""
    starts = [bare.find("{")] if "," in braces or ".." in braces else []
    starts += [bare.find("[")] if -1 < bare.find("[") < bare.rfind("]") else []
    if starts:
        value = value[: min(starts)] + HOLE
    if "*" in bare or "?" in bare:
        return "".join(HOLE if b in "*?" else v for v, b in zip(value, bare, strict=False))
    return value


def _quote(text: str) -> str:
    plain = re.fullmatch(r"\[|\]|\{\}|(?:~/)?[\w@%+=:,./^-]*", text)
    return text if plain else "'" + text.replace("'", "'\\''") + "'"


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | re.DOTALL)
