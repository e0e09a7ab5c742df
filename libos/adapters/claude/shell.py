"""The files that a command line plainly reads and writes.

No sandbox is behind this. It stops an agent that goes the obvious way, not one that writes a
script.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice

from libos import limits
from libos.adapters.claude.files import GUARD, Files, Use
from libos.capabilities import commands
from libos.capabilities.action import Action
from libos.capabilities.words import Word
from libos.capabilities.wrappers import program
from libos.errors import Denied

_OPERATOR = re.compile(
    r"\bagentctl\b(?!\.\w)|(?:-\w*m\s*|\bimport\s+|\bfrom\s+|\buninstall\b.*\s)libos\b|LIBOS_HOME"
    "|LIBOS_DATABASE_URL"
)
_LOOKS = "[ basename cd dirname du echo ls mkdir printf pushd realpath stat test tree which"
_VIEWS = "ack ag cat cmp cp cut diff egrep fgrep git grep head less nl rg sed tail wc"
_CHANGES = "chmod chown ln mv rm rmdir shred tee touch truncate unlink"
_CARRIES = "cp diff mv rsync scp tar zip"  # they read all that is in a folder
_SEARCHES = "ack ag egrep fgrep grep rg"
_GIT_CHANGES = ("checkout", "clean", "mv", "restore", "rm", "stash")
_SCRIPTED = re.compile(r"python[\d.]*|node|deno|bun|perl|ruby|php|[gm]?awk")
_STREAMS = re.compile(r"/dev/(null|zero|u?random|tty|std(in|out|err)|fd/.*)")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Line:
    def __init__(self, files: Files, use: Use) -> None:
        self._files, self._use, self._left = files, use, limits.CLAUDE_COMMAND_PATHS
        self._folders: list[str] = [files.cwd]  # that it may be in at some point
        self._lost = False

    def judge(self, line: str) -> None:
        """Adds to the use, or raises Denied."""
        files = self._files
        known = {"HOME": files.site.home, "TMPDIR": files.site.env.get("TMPDIR") or "/tmp"}
        for name, value in known.items():
            if re.fullmatch(r"[\w/.-]+", value) and re.search(rf"\${{?{name}\b", line):
                line = re.sub(rf"\$({name}\b|\{{{name}\}})", value, line)
                self._use.plain = False
        parts = [part for part, _ in commands.parts(line, {})]
        if any(part.unknown for part in parts):
            raise Denied("What this line runs can't be told from its text. Spell it out.", [GUARD])
        runs = [(program(part.words[0]), part.words[1:]) for part in parts if part.words]
        if any(map(_OPERATOR.search, [line, *parts])) or "claude" in dict(runs):
            raise Denied("Only the user runs libos's commands, or another Claude Code.", [GUARD])
        for name, words in runs:
            if name in ("cd", "pushd"):
                self._enter(line, words)
        for word, written in commands.redirections(line):
            self._write([word]) if written else self._read(self._paths([word]), "cat")
        for name, words in runs:
            self._command(name, words)
        if any(_SCRIPTED.fullmatch(name) for name, _ in runs):
            quoted = {*re.findall(r"""(?<=['"])[\w./~@+-]+(?=\\?['"])""", line)}
            found = self._paths([*map(Word.of, sorted(quoted))])
            self._read([real for real in found if not os.path.isdir(real)], "python")

    def _enter(self, line: str, words: Sequence[Word]) -> None:
        operands = _operands(words) or [Word.of("~")]
        found = [real for real in self._paths(operands) if os.path.isdir(real)]
        self._lost |= not all(map(_texts, operands))
        leads = re.match(rf"\s*cd +['\"]?{re.escape(operands[0].value)}['\"]? *(&&|;|\n)", line)
        sure = leads and found and self._folders == [self._files.cwd] and not self._lost
        self._folders = [*dict.fromkeys(found if sure else [*self._folders, *found])]

    def _command(self, name: str, words: Sequence[Word]) -> None:
        flags, operands = [word.value for word in words if word.value[:1] == "-"], _operands(words)
        # Such as --file=NAME, of=NAME, @NAME and HEAD:NAME.
        tails = [re.split("[=@:]", word.value)[-1] for word in words if word.known]
        paths = self._paths([*operands, *map(Word.of, tails)])
        undoes = name == "git" and any(word.value in _GIT_CHANGES for word in operands[:3])
        self._read([*dict.fromkeys(paths)], "rm" if undoes else name)
        deep = name in _SEARCHES.split() and ("grep" not in name or _has(flags, "rR", "recursive"))
        if deep:
            named = self._paths(operands if _has(flags, "ef", "regexp") else operands[1:])
            given = [*filter(os.path.exists, named)]
            for top in given or self._folders:
                self._search(name, [word.value for word in words], top)
        elif name in _CARRIES.split():
            sources = operands[:-1] if name in ("cp", "mv", "rsync", "scp") else operands
            for top in self._paths(sources):
                for path in self._files.obstacles(top, "fs.read"):
                    self._read([os.path.realpath(path)], "cat")
        if name in ("cp", "mv", "ln", "install") and len(operands) > 1:
            if any(flag.startswith(("-t", "--target")) for flag in flags):
                raise Denied(f"Give {name} its destination last, without -t.", [GUARD])
            self._write(operands[:-1] if name == "mv" else [], "delete")
            self._write(operands[-1:], names=self._paths(operands[:-1]))
        elif name in _CHANGES.split():
            sizes = name in ("chmod", "chown") or (name == "truncate" and "-s" in flags)
            self._write(operands[sizes:], "delete" if name in ("rm", "rmdir") else "write")
        elif name in ("sed", "perl") and _has(flags, "i", "in-place"):
            self._write([Word.of(real) for real in self._paths(operands) if os.path.isfile(real)])
        elif name == "dd":
            self._write([Word.of(word.value[3:]) for word in words if word.value[:3] == "of="])

    def _search(self, name: str, words: list[str], top: str) -> None:
        def given(option: str) -> list[str]:
            return [word.partition("=")[2] for word in words if word.startswith(f"--{option}=")]

        only, skipped = given("include"), given("exclude") + given("exclude-dir")
        dotted = name != "rg" or _has([w for w in words if w[:1] == "-"], "ug.", "hidden")
        for path in self._files.hidden(top, lax=True):
            parts = os.path.relpath(path, top).split("/")
            if (
                any(fnmatchcase(part, pattern) for part in parts for pattern in skipped)
                or (not dotted and any(part[0] == "." for part in parts))
                or (only and not os.path.isdir(path) and not _fits(parts[-1], only))
            ):
                continue
            option = "--exclude-dir" if os.path.isdir(path) else "--exclude"
            how = f"Search other folders, or use grep -r {shlex.quote(f'{option}={parts[-1]}')}."
            raise Denied(f"This would read {path}, which the policy hides. {how}", [GUARD])

    def _read(self, paths: list[str], name: str) -> None:
        files = self._files
        for real in paths:
            files.avoid_store(real)
            self._use.plain &= files.inside(real)
            if files.is_own(real) and name not in f"{_LOOKS} {_VIEWS}".split():
                files.action("fs.write", real)
            if name in _LOOKS.split() or not os.path.exists(real):
                continue
            folder = os.path.isdir(real)
            if (files.inside(real) and not folder) or files.veiled(real, folder, lax=True):
                self._add(files.named("fs.read", real))

    def _write(self, words: Sequence[Word], do: str = "write", names: Sequence[str] = ()) -> None:
        """A folder among `words` gets the files `names`, if there are any."""
        files = self._files
        for word in words:
            texts = _texts(word)
            if not texts or (self._lost and not all(text[:1] in "/~" for text in texts)):
                why = f"Which file {word.shown} is can't be told from this line. Spell it out."
                raise Denied(why, [GUARD])
        for real in self._paths(words):
            into = [os.path.join(real, os.path.basename(name)) for name in names]
            for path in into if into and os.path.isdir(real) else [real]:
                self._add(files.action("fs.write", os.path.realpath(path), do))
                for below in files.obstacles(path, "fs.write"):
                    self._add(files.action("fs.write", below, do))

    def _add(self, action: Action) -> None:
        if action not in self._use.implied:
            self._use.implied.append(action)

    def _paths(self, words: Sequence[Word]) -> list[str]:
        found: list[str] = []
        for word in words:
            self._use.plain &= bool(texts := _texts(word))
            for text, folder in ((text, folder) for text in texts for folder in self._folders):
                if _STREAMS.fullmatch(text) or not 0 < len(text) < 4096:
                    continue
                names = [text]
                if not word.known:
                    pattern = re.sub(r"\A~(?=/|\Z)", lambda _: self._files.site.home, text)
                    names = [*islice(glob.iglob(pattern, root_dir=folder), self._left + 1)] or names
                if (left := self._left - len(names)) < 0:
                    raise Denied("This line names too many files to judge. Split it.", [GUARD])
                self._left = left
                found += (real for name in names for real in self._files.readings(name, folder))
        return found


def _operands(words: Sequence[Word]) -> list[Word]:
    values = [word.value for word in words]
    end = values.index("--") if "--" in values else len(words)
    return [word for word in words[:end] if word.value[:1] != "-"] + [*words[end + 1 :]]


def _has(flags: list[str], letters: str, name: str) -> bool:
    return any(name in it if it[:2] == "--" else {*it} & {*letters} for it in flags)


def _fits(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern.replace("\0", "*")) for pattern in patterns)


def _texts(word: Word) -> list[str]:
    """The word, or the patterns that it stands for. None if a variable or a command is in it."""
    if word.known or word.value.startswith("/dev/fd/"):
        return [word.value]
    if re.search("[$`]", word.shown):
        return []
    return [*islice(_spread("".join(shlex.split(word.shown))), limits.CLAUDE_COMMAND_PATHS + 1)]


def _spread(text: str) -> Iterator[str]:
    if braces := _BRACES.search(text):
        for choice in braces[1].split(","):
            yield from _spread(text[: braces.start()] + choice + text[braces.end() :])
    else:
        yield text
