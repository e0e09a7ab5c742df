"""From recorded targets to a few patterns. Order makes no difference."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from os.path import splitext
from typing import Any

from libos import limits
from libos.capabilities.urls import clean_url, origin_of, split_url
from libos.policy.tools.spelling import literal

EVIDENCE = 3  # different things in one place, from which the place is named instead

BENEATH = "\0"
"""As the last part of a path: all that is there."""
Parts = tuple[str, ...]

_SECRET = re.compile(
    r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{16}|[A-Za-z0-9]{28}|[0-9]{12}|[0-9a-f]{8}-[0-9a-f]{4}-"
    r"|\b(?:[sprw]k|gh[opsur]|xox.|glpat|hf|whsec)[-_][\w-]{6}|AKIA|eyJ|://[^/]*@"
)
_IBAN = re.compile(r"[A-Z]{2}[0-9]{2}[A-Z0-9]{11,30}")
SECRET_NAME = re.compile(
    r"(?i)passw|passphrase|secret|token|credential|cookie|bearer|api.?key|authoriz"
    r"|(?<![a-z])(?:key|pass|pwd|pin|otp|auth|cvv|cvc|ssn|card|session)(?![a-z])"
)
_WORD = re.compile(r"[\w.@:/+#=,%~-]{1,80}")


def is_secret(text: str) -> bool:
    return bool(_SECRET.search(text)) and not _IBAN.fullmatch(text)


def is_word(value: Any) -> bool:
    """Whether it names something, and so can be printed."""
    return type(value) is str and bool(_WORD.fullmatch(value)) and not is_secret(value)


# Paths


def parts_of(path: str, beneath: bool = False) -> Parts:
    return (*(part for part in path.split("/") if part not in ("", ".")), *[BENEATH] * beneath)


def cover(paths: Collection[Parts], avoid: Collection[Parts] = ()) -> list[str]:
    """Path patterns. None is widened over a place where there is something to `avoid`."""
    kept = {path[:end] for path in avoid for end in range(len(path) + 1)}
    kept |= {(*path[:-1], BENEATH, splitext(path[-1])[1]) for path in avoid if path}
    for evidence in range(EVIDENCE, 0, -1):
        found = sorted({*_cover((), paths, kept, evidence)})
        if len(found) <= limits.LEARNED_PATTERNS:
            return found
    return found if kept else ["**"]


def _cover(at: Parts, paths: Iterable[Parts], kept: set[Parts], evidence: int) -> list[str]:
    below: dict[str, list[Parts]] = defaultdict(list)
    depth, itself = len(at), False
    for path in paths:
        if len(path) > depth:
            below[path[depth]].append(path)
        else:
            itself = True
    here = "".join(("*" if _is_opaque(part) else literal(part)) + "/" for part in at)
    if BENEATH in below or depth >= 32:
        return [f"{here}**"]
    files = {name for name, its in below.items() if all(len(it) == depth + 1 for it in its)}
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in files:
        kinds[splitext(name)[1]].append(name)
    alike = len(kinds) == 1 and len(files) == len(below) and "" not in kinds
    if at and at not in kept and len(below) >= evidence and not (alike and evidence > 1):
        deep = len(files) < len(below) or evidence == 1
        return [f"{here}**"] if deep else [f"{here}*", *[here[:-1]] * itself]
    found = [here[:-1] or "."] * itself
    for kind, names in kinds.items():
        near = ((*at, BENEATH, kind) if kind else at) in kept
        if len(names) >= evidence and (kind or evidence == 1) and not (near or _is_opaque(kind)):
            found.append(f"{here}*{literal(kind)}")
            for name in names:
                del below[name]
    return found + [
        it for name, its in below.items() for it in _cover((*at, name), its, kept, evidence)
    ]


def _is_opaque(part: str) -> bool:
    return len(part) > 100 or is_secret(part)


def cover_names(names: Collection[Parts], avoid: Collection[Parts] = ()) -> list[str]:
    """For keys of objects, in whose globs a star spans slashes."""
    return sorted({re.sub(r"\*\*\Z", "*", each) for each in cover(names, avoid)})


def cover_urls(urls: Iterable[str], avoid: Iterable[str] = ()) -> list[str]:
    """A query is never looked at. A path that could be misread stands for all that is beside it."""

    def by_origin(given: Iterable[str]) -> dict[str, set[Parts]]:
        found = defaultdict(set)
        for url in filter(None, map(clean_url, given)):
            path = parts_of(split_url(url)[3])
            plain = [bool(re.fullmatch(r"[\w.~@:+=*-]+", it)) and not _is_opaque(it) for it in path]
            cut = (*path[: plain.index(False)], BENEATH) if False in plain else path
            found[origin_of(url)].add(cut or (BENEATH,))
        return {origin: paths for origin, paths in found.items() if "*" not in origin}

    wanted, others = by_origin(urls), by_origin(avoid)
    patterns = {origin: cover(paths, others.get(origin, ())) for origin, paths in wanted.items()}
    many = sum(map(len, patterns.values())) > limits.LEARNED_PATTERNS
    for origin, its in patterns.items():
        if origin not in others and len(its) > (1 if many else limits.LEARNED_VALUES):
            patterns[origin] = ["**"]
    return sorted(o if it == "**" else f"{o}/{it}" for o, its in patterns.items() for it in its)


# Commands

_RUNNERS = re.compile(
    r"(?:(?:ba|da|z|k|a|c|tc|fi|pw|s)?sh|python|pypy|ipython|node|nodejs|deno|bun|perl|ruby|php|lua"
    r"|R|Rscript|julia|java|tclsh|[gmn]?awk|sed|find|g?make|npx|bunx|uvx|pipx|sudo|doas|su|env|exec"
    r"|busybox|source|\.|strace|gdb|vim?|sqlite|psql|mysql|run|x|dlx|tool|git|gh|npm|pnpm|yarn|pip|uv"
    r"|poetry|conda|cargo|go|docker|podman|kubectl|helm|terraform|aws|gcloud|az|apt|apt-get|curl"
    r"|wget|tar|xargs|timeout|nice|nohup|time|ts-node|tsx|jq)[0-9.]*"
)
_SCRIPTED = ("sed", "sqlite3", "psql", "mysql", "gdb", "vi", "vim")  # a script can come last
_READERS = "cat cut diff du echo grep head ls printf pwd stat tail tr uniq wc"


def is_open(words: Sequence[str]) -> bool:
    """Whether further words could say what is to run: `python -u` is open, `python a.py` is not."""
    opened = False
    for before, word in zip(["", *words], words, strict=False):
        if (
            _RUNNERS.fullmatch(word.rpartition("/")[2])
            and (opened or not before)
            and (word != "." or not before)
        ):
            opened = True
        elif opened and is_word(word) and not word.startswith(("-", "+")) and word != ".":
            names_it = before == "-m" or re.search(r"\w\.\w+$", word)
            opened = before in ("-c", "-e") or (before.startswith(("-", "+")) and not names_it)
    return opened or any(word.rpartition("/")[2] in _SCRIPTED for word in words[:1])


def is_private(words: Sequence[str], at: int) -> bool:
    word, before = words[at], words[at - 1] if at else ""
    named = before.startswith("-") and (SECRET_NAME.search(before) or before in ("-p", "-u", "-H"))
    named = (
        named
        and not (before == "-u" and ":" not in word)
        and not (before == "-p" and words[0] == "mkdir")
    )
    given = SECRET_NAME.search(word) and re.search(r"[=: ]", word)
    return bool(named or given or is_secret(word) or re.match(r"-p\S{4}|\w+://.*\?", word))


def leading(words: Sequence[str]) -> Parts:
    """Its words, up to the first that is free text, private or not known."""
    for at, word in enumerate(words):
        prose = at and words[at - 1] in ("-m", "--message") and not is_open([*words[: at - 1], "-"])
        if (
            not is_word(word)
            or is_private(words, at)
            or prose
            or (at and words[0] in _READERS.split())
        ):
            return (*words[:at],)
    return (*words,)


def cover_commands(commands: Collection[Parts], avoid: Collection[Parts] = ()) -> list[str]:
    kept = {words[:end] for words in avoid for end in range(len(words) + 1)}

    def walk(at: Parts, below: Collection[Parts], evidence: int) -> list[str]:
        following: dict[str, list[Parts]] = defaultdict(list)
        for words in below:
            following["".join(words[len(at) : len(at) + 1])].append(words)
        varied = len(following) >= evidence and at not in kept and not is_open(at)
        if "" in following or len(at) >= 32 or (at and varied and "=" not in at[-1]):
            return [shlex.join(at)]
        return [it for word, its in following.items() for it in walk((*at, word), its, evidence)]

    found = walk((), commands, EVIDENCE)
    return sorted(found if len(found) <= limits.LEARNED_PATTERNS else walk((), commands, 1))
