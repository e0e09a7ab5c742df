"""Patterns over one command: leading words to allow it, and its words in any order to stop it."""

import re
import shlex
from itertools import takewhile

from libos.capabilities.commands import Command, matters
from libos.capabilities.globs import Clue, Pattern, clean, fold
from libos.capabilities.words import HOLE, NAME, Word
from libos.capabilities.wrappers import program
from libos.errors import BadInput

# Only these are known to take a subcommand first. For others, any argument might be the one meant.
_SUBCOMMANDS = (
    "apt apt-get aws az brew cargo conda docker gcloud gh git go helm hg kubectl npm pip pip3 pnpm "
    "podman poetry svn systemctl terraform uv yarn"
)
_LONG = {"-f": "--force", "-r": "--recursive"}
_SHORT = {long: short for short, long in _LONG.items()}


class CommandPattern(Pattern):
    def __init__(self, pattern: str, wide: bool) -> None:
        if "*" in pattern:
            raise BadInput(f"{pattern!r}: give a command's leading words, or * alone")
        bare = re.sub(r"""\\.|'[^']*'|"[^"\\]*\"""", "", pattern)
        if re.search(r"[^\S \t\n]", bare):
            raise BadInput(f"{pattern!r} has a no-break or other special space; use a plain one")
        if re.search(r"""[|&;<>()`'"\n]|\\$""", bare):
            raise BadInput(f"{pattern!r}: give the words of one command; each is judged by itself")
        words = shlex.split(pattern)
        assignments = list(takewhile(re.compile(f"{NAME}=").match, words))
        self._wide = wide
        self._assignments = list(filter(matters, assignments))
        self._words = words[len(assignments) :]
        if not self._words and not self._assignments:
            raise BadInput(f"{pattern!r} names no command")
        self._program = program(Word.of(self._words[0])) if self._words else ""
        self._options: list[str] = []
        self._operands: list[str] = []
        for word in map(fold, self._words[1:]):
            if re.fullmatch(r"-\w{2,4}", word) and self._program != "find":
                self._options += [f"-{letter}" for letter in word[1:]]
            elif word.startswith("-") and word.strip("-"):
                option, _, value = word.partition("=")
                self._options.append(option)
                self._operands += [value] if value else []
            else:
                self._operands.append(word)
        first = fold(self._words[1]) if self._words[1:] else "-"
        anchored = self._program in _SUBCOMMANDS.split() and not first.startswith(("-", "+"))
        self._subcommand = first if anchored else None

    def matches(self, text: str) -> bool:
        if not isinstance(text, Command) or text.unknown:
            return self._wide
        if not self._wide:
            leading = [word.value for word in text.words[: len(self._words) or 1]]
            assignments = [word.value for word in text.assignments]
            return assignments == self._assignments and leading == self._words
        if self._words and not (text.words and program(text.words[0]) == self._program):
            return False
        words = [word._replace(value=fold(word.value)) for word in text.words[1:]]
        return (
            all(any(w.could_be(each) for w in text.assignments) for each in self._assignments)
            and (self._subcommand is None or _leads(words, self._subcommand))
            and all(any(_gives(word, option) for word in words) for option in self._options)
            and all(any(_names(word, operand) for word in words) for operand in self._operands)
        )

    def contains(self, other: Pattern) -> bool:
        if not isinstance(other, CommandPattern) or other._assignments != self._assignments:
            return False
        leading = other._words if self._wide else other._words[: len(self._words) or 1]
        return leading == self._words

    def clues(self) -> list[Clue]:
        return [("part", self._program)]


def _leads(words: list[Word], subcommand: str) -> bool:
    """Whether it could be the first word that is neither an option nor an option's value."""
    after_option = False
    for word in words:
        if word.could_be(subcommand):
            return True
        option = word.value.startswith(("-", "+", HOLE))
        if not (option or after_option or word.many):
            return False
        after_option = option and "=" not in word.value
    return False


def _gives(word: Word, option: str) -> bool:
    name = word.value.partition("=")[0]
    if HOLE in name:  # no option has a slash or a dot in its name
        return name[0] in ("-", HOLE) and not re.search("[/.]", name)
    short, long = _SHORT.get(option, option), _LONG.get(option, option)
    if name.startswith("--"):  # long options can be abbreviated
        return len(name) > 2 and f"--{long.lstrip('-')}".startswith(name)
    letters = re.match(r"-(\w+)", name)
    clustered = len(short) == 2 and letters is not None and short[1] in letters[1]
    return clustered or name == f"-{long.lstrip('-')}"


def _names(word: Word, operand: str) -> bool:
    if word.value.startswith("-"):  # an option may have its value attached
        bundled = "" if word.value.startswith("--") else word.value[2:]
        attached = word.value.partition("=")[2] or bundled
        return word.could_be(operand) or word._replace(value=attached).could_be(operand)
    return word._replace(value=clean(word.value)).could_be(clean(operand))
