"""What a command does besides running its own program: other commands, a script, variables."""

import re
from itertools import pairwise
from typing import NamedTuple

from libos import limits
from libos.capabilities.globs import clean, fold
from libos.capabilities.words import ANYTHING, HOLE, NAME, Simple, Unknowable, Word

Words = tuple[Word, ...]

# The options that each takes before its command, for getopt. Any other makes it unknowable.
_WRAPPERS = {
    "builtin": "",
    "busybox": "",
    "command": "pvV",
    "doas": "nu:",
    "env": "i0vu:C: ignore-environment null unset= chdir=",
    "exec": "cla:",
    "ionice": "tc:n:",
    "nice": "0123456789n: adjustment=",
    "nohup": "",
    "setsid": "cfw ctty fork wait",
    "stdbuf": "i:o:e: input= output= error=",
    "sudo": "AbEHknPSu:g:p:D: user= group= chdir= preserve-env non-interactive set-home",
    "time": "apqvf:o: append portability quiet verbose format= output=",
    "timeout": "vk:s: foreground preserve-status verbose kill-after= signal=",
    "xargs": "0rtxa:d:E:I:L:n:P:s: null no-run-if-empty verbose delimiter= max-args= max-procs=",
}
_SHELLS = ("sh", "dash", "bash", "ash", "ksh", "mksh", "zsh")
_CLEAR = {*_WRAPPERS, "sh", "dash", "bash", "eval", "trap"} - {"busybox", "doas", "sudo"}
_OPAQUE = ("chroot", "csh", "fish", "flock", "parallel", "runuser", "su", "tcsh", "watch")
# These builtins rebind the names of commands or variables, or run text as code.
_REBINDERS = ("alias", "compgen", "enable", "fc", "getopts", "hash", "let", "mapfile", "readarray")
SETTERS = ("export", "declare", "local", "readonly", "typeset", "unset")
SHELL_OPTION = re.compile(r"[-+][celuxvfn]*o?|pipefail|errexit|nounset|xtrace")


class Inner(NamedTuple):
    commands: tuple[Simple, ...] = ()
    script: str | None = None
    clear: bool = False  # the wrapper adds nothing of its own


def program(word: Word) -> str:
    return fold(word.value.rpartition("/")[2])


def unwrap(words: Words) -> Inner:
    """Raises Unknowable if the command runs something that can't be told from its words."""
    name, rest = program(words[0]), words[1:]
    if not words[0].known:
        raise Unknowable
    if len(rest) == 1 and rest[0].value in ("--help", "--version"):
        return Inner()
    if name in _OPAQUE or (name in _REBINDERS and rest) or _names_variable(name, rest):
        raise Unknowable
    if name in _WRAPPERS:
        inner = _wrapped(name, rest)
    elif name in _SHELLS:
        inner = _shell(rest)
    elif name in ("eval", "trap", "source", "."):
        inner = _builtin(name, rest[1:] if rest and rest[0].value == "--" else rest)
    elif name in (*SETTERS, "read"):
        inner = Inner(_variables(name, rest))
    else:
        return Inner(_found(rest)) if name == "find" else Inner()
    genuine = words[0].value in (name, f"/bin/{name}", f"/usr/bin/{name}")
    return inner._replace(clear=inner.clear and genuine and name in _CLEAR)


def _names_variable(name: str, words: Words) -> bool:
    """`-v` takes the name of a variable, and bash runs what is substituted in its subscript."""
    if name == "printf":
        return bool(words) and words[0].value.startswith("-v")
    return name in ("test", "[") and any(
        first.value == "-v" and not (second.known and "[" not in second.value)
        for first, second in pairwise(words)
    )


def _options(spec: str, words: Words) -> tuple[dict[str, str], Words]:
    from getopt import GetoptError, getopt

    short, *long = spec.split(" ")
    head = [word.value for word in words[: limits.COMMAND_OPTION_WORDS]]
    try:
        options, rest = getopt(head, short, long)
    except GetoptError:
        raise Unknowable from None
    used = len(head) - len(rest)
    if used == limits.COMMAND_OPTION_WORDS or any(word.many for word in words[:used]):
        raise Unknowable
    return dict(options), words[used:]


def _wrapped(name: str, words: Words) -> Inner:
    options, words = _options(_WRAPPERS[name], words)
    if name == "command" and options.keys() & {"-v", "-V"}:
        return Inner()
    if name == "timeout" and words:
        if not words[0].known:
            raise Unknowable
        words = words[1:]
    count = 0
    while name in ("env", "sudo") and count < len(words) and "=" in words[count].value:
        if words[count].many or not re.match(f"{NAME}=", words[count].value, re.ASCII):
            raise Unknowable
        count += 1
    assignments, words = tuple(Word.of(word.value) for word in words[:count]), words[count:]
    if not words:
        return Inner(clear=name == "exec")
    if words[0].value.startswith("-") or HOLE in options.get("-I", ""):
        raise Unknowable
    if name == "xargs":
        if "-I" in options:
            words = _replace(words, options["-I"], HOLE)
        if "-I" not in options or options.keys() & {"-L", "-n", "--max-args"}:
            words += (ANYTHING,)
    # The options of these change the environment, or which program is found.
    alters = bool(options) and name in ("env", "exec", "command")
    return Inner((Simple(assignments, words),), clear=not alters)


def _shell(words: Words) -> Inner:
    at, inline = 0, False
    while at < len(words) and words[at].value.startswith(("-", "+")):
        option, at = words[at].value, at + 1
        if option in ("--login", "--norc", "--noprofile", "--posix"):
            continue
        if option in ("-", "--"):
            break
        named = words[at : at + option.endswith("o")]
        if not all(map(SHELL_OPTION.fullmatch, (option, *(word.value for word in named)))):
            raise Unknowable
        at, inline = at + len(named), inline or "c" in option
    if not inline:
        return _builtin("source", words[at:])
    return _builtin("eval", words[at : at + 1])


def _builtin(name: str, words: Words) -> Inner:
    words = words if name == "eval" else words[:1]
    text = " ".join(word.value for word in words)
    if HOLE in text:
        raise Unknowable
    if name in ("eval", "trap"):
        return Inner(script="" if name == "trap" and text in ("-", "-p") else text, clear=True)
    if not text or re.search(r"(?:^|/)(?:dev|proc)/|(?:^|/)(?:stdin|[0-9]+)$", clean(text)):
        raise Unknowable  # the script comes down a pipe
    return Inner()


def _variables(name: str, words: Words) -> tuple[Simple, ...]:
    options, words = _options("rsd:n:p:t:u:" if name == "read" else "aAfgprvx", words)
    if not all(re.match(rf"{NAME}(?:=|\Z)", w.value, re.ASCII) and not w.many for w in words):
        raise Unknowable  # a subscript in a name is arithmetic
    values = [w.value if "=" in w.value and not options else w.value + "=" + HOLE for w in words]
    return tuple(Simple((Word.of(value),)) for value in values)


def _found(words: Words) -> tuple[Simple, ...]:
    """The commands of `find`. An unknown word may turn out to start or end one."""
    commands: list[Simple] = []
    alone = len(words) > 1 and words[0].value[:1] not in "-(!" and words[1].value[:1] == "-"
    room = 4 * len(words)  # commands that might overlap would take quadratic time
    end = None  # going backwards, the nearest word that surely ends a command, or else might
    for at in reversed(range(len(words))):
        word = words[at]
        if any(map(word.could_be, ("-exec", "-execdir", "-ok", "-okdir"))):
            if word.many or room < 0:
                raise Unknowable
            if end and end > at + 1 and not words[at + 1].value.startswith("-"):
                room -= end - at
                start = words[0].value[:32] if alone and word.value == "-exec" else ""
                commands.append(Simple((), _replace(words[at + 1 : end], "{}", start + HOLE)))
        sure = word.value == ";" or (word.value == "+" and words[at - 1].value == "{}")
        if sure or (end is None and (word.could_be(";") or word.could_be("+"))):
            end = at
    return tuple(reversed(commands))


def _replace(words: Words, mark: str, value: str) -> Words:
    def replaced(word: Word) -> Word:
        return ANYTHING if word.many else Word.of(word.value.replace(mark, value))

    return tuple(replaced(word) if mark in word.value else word for word in words)
