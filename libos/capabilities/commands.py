"""Splits a command line into the commands that it would run, so that each can be judged."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from libos import limits
from libos.capabilities.action import Action
from libos.capabilities.bash import BashReader
from libos.capabilities.words import ANYTHING, HOLE, Findings, Simple, Unknowable, Word
from libos.capabilities.wrappers import SETTERS, SHELL_OPTION, Inner, Words, program, unwrap

_CACHED_CHARS = 512

INCIDENTAL = "incidental"
"""The argument that marks a command which needs no grant or permit, as others in its line do."""

_BUILTINS = (
    ": [ break cd continue echo exit false popd printf pushd pwd read return shift test true"
)
_KEYWORDS = "case coproc do done elif else esac fi for function if select then time until while"
_HARMLESS = re.compile(
    r"(?:LANG|LANGUAGE|LC_[A-Z]+|TZ|TERM|COLUMNS|LINES|IFS|CI|NO_COLOR|FORCE_COLOR|CLICOLOR"
    r"|PYTHONUNBUFFERED|PYTHONDONTWRITEBYTECODE|RUST_BACKTRACE|RUST_LOG)(?:=|\Z)"
)
# Without `export`, only variables that the shell reads, or that are already exported, matter.
_SENSITIVE = re.compile(
    r"(?:LD|DYLD|GIT|NODE|PIP|UV|SSL|SSH|XDG|CARGO|npm)_|PYTHON|\w*(?:PATH|HOME|ENV|OPTS|FLAGS"
    r"|IGNORE|BUNDLE|PROXY|_proxy|PWD|SHELL|TMPDIR|PAGER|EDITOR|POSIXLY_CORRECT)="
)
_EVALUATED = re.compile(r"(?:BASH\w*|PS4|S?RANDOM|OPTIND|HISTCMD|SECONDS|MAILCHECK)=")
_AUTOMATIC = re.compile(r"_|BASH\w*|REPLY|OPTARG|MAPFILE|FUNCNAME|DIRSTACK|\w*(?:PWD|PATH|HOME)")


class Command(str):
    """One command, as bash that reads back as the same command."""

    assignments: Words
    words: Words
    unknown: bool
    """It could run anything."""

    def __new__(cls, assignments: Words, words: Words, unknown: bool = False) -> "Command":
        shown = [word.shown for word in words]
        first = shown[0] if shown else ""
        keyword = first in _KEYWORDS.split() or (unknown and first in SETTERS)
        if keyword or re.match(r"\w+\+?=", first):  # as a first word, it would mean something else
            shown[0] = f"'{first}'" if words[0].known else f"''{first}"
        shown[:0] = [_assigned(word.value) for word in assignments]
        self = super().__new__(cls, " ".join(shown))
        self.assignments, self.words, self.unknown = assignments, words, unknown
        return self


def actions(command: str | list[str], args: Mapping[str, Any]) -> list[Action]:
    """An action for each command that would run. A str is for `bash -c`; a list is an argv."""
    args = {key: value for key, value in args.items() if key != INCIDENTAL}
    return [
        Action("exec", str(each), {**args, INCIDENTAL: True} if incidental else args)
        for each, incidental in parts(command, args)
    ]


def parts(line: str | list[str], args: Mapping[str, Any]) -> Sequence[tuple[Command, bool]]:
    """Each command, and whether it is incidental. Those that are come last."""
    short = isinstance(line, str) and len(line) <= _CACHED_CHARS
    found = _cached(str(line)) if short else _split(line)
    return [(each, True) for each, _ in found] if args.get(INCIDENTAL) is True else found


def redirections(line: str) -> list[tuple[Word, bool]]:
    """Each file, and whether it is written, for a line none of whose `parts` is unknown."""
    splitter = _Splitter()
    splitter.script(line, posix=False)
    return splitter._found.redirections


def matters(assignment: str) -> bool:
    return not _HARMLESS.match(assignment)


def _assigned(assignment: str) -> str:
    name, _, value = assignment.partition("=")
    return f"{name}={Word.of(value).shown}"


def _split(line: str | list[str]) -> tuple[tuple[Command, bool], ...]:
    text = line if isinstance(line, str) else " ".join(line)
    splitter = _Splitter()
    try:
        if len(text) > limits.COMMAND_CHARS or HOLE in text:
            raise Unknowable
        if isinstance(line, str):
            splitter.script(line, posix=False)
        else:
            splitter.add(Simple((), tuple(map(Word.of, line))), posix=False)
        return splitter.result()
    except Unknowable:
        return ((Command((), (ANYTHING, Word.of(text[:200].replace(HOLE, ""))), True), False),)


_cached = lru_cache(1024)(_split)


class _Splitter:
    def __init__(self) -> None:
        self._found = Findings()
        self._kinds: dict[str, dict[Command, None]] = {
            kind: {} for kind in ("program", "function", "builtin", "wrapper")
        }
        self._texts: set[str] = set()  # variables that may hold something other than a number
        self._chars = 0
        self._unsets = False

    def script(self, text: str, posix: bool) -> None:
        commands = self._found.commands = []
        BashReader(text, self._found, posix).script()
        for simple in commands:
            self.add(simple, posix)

    def add(self, simple: Simple, posix: bool) -> None:
        assignments, words, function = simple
        for word in assignments:
            name, _, value = word.value.partition("=")
            if not (word.numeric or re.fullmatch("-?[0-9]*", value)):
                self._texts.add(name)
        unknown = any(_EVALUATED.match(word.value) for word in assignments)
        keeps = matters if words or unknown else _SENSITIVE.match
        assignments = tuple(word for word in assignments if keeps(word.value))
        if not words and not assignments:
            return
        try:
            inner = unwrap(words) if words else Inner()
        except Unknowable:
            inner, unknown = Inner(), True
        kind = "program"
        if words and not assignments and not unknown:
            plain = "function" if function else "builtin" if _harmless(words) else kind
            kind = "wrapper" if inner.clear else plain
        self._note(kind, Command(assignments, words, unknown))
        name = program(words[0]) if words else ""
        self._unsets |= name == "unset"
        if inner.commands or inner.script:
            with self._found.nested():
                for each in inner.commands:
                    self.add(each, posix)
                if inner.script:
                    self.script(inner.script, posix if name in ("eval", "trap") else name != "bash")

    def _note(self, kind: str, command: Command) -> None:
        self._kinds[kind][command] = None
        self._chars += len(command)
        if (
            self._chars > limits.COMMAND_CHARS
            or sum(map(len, self._kinds.values())) > limits.COMMAND_PARTS
        ):
            raise Unknowable

    def result(self) -> tuple[tuple[Command, bool], ...]:
        if any(name in self._texts or _AUTOMATIC.fullmatch(name) for name in self._found.computed):
            raise Unknowable
        programs, functions, builtins, wrappers = self._kinds.values()
        if self._unsets:  # the name of a function may be that of a program again
            programs |= functions
        # Every line needs a grant for something.
        needed = programs or builtins or {Command((), (Word.of(":"),)): None}
        every = needed | functions | builtins | wrappers
        return tuple((each, each not in needed) for each in every)


def _harmless(words: Words) -> bool:
    """Whether this is a builtin that can neither start a program nor change which one starts."""
    name, rest = words[0].value, words[1:]
    if name == "export":
        return not any(matters(word.value) for word in rest)
    if name == "set":
        return all(SHELL_OPTION.fullmatch(word.value) for word in rest)
    if name == "command":
        return bool(rest) and rest[0].value in ("-v", "-V")
    # An unknown word might be `-v`, with which these two can run code.
    if name == "printf":
        return not rest or not rest[0].value.startswith(("-", HOLE))
    if name in ("test", "["):
        named = any(a.could_be("-v") and (not b.known or "[" in b.value) for a, b in pairwise(rest))
        return not named and not any(word.many for word in rest)
    return name in _BUILTINS.split() or (name == "wait" and not rest)
