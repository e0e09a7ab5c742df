"""Tells what git writes in its ordinary work from what would make it run a command.

Each path is judged alone, so that no merge or partial apply can put harmless parts together.
"""

import re
from pathlib import Path

from libos.audit.store import Store
from libos.memory import disk, paths
from libos.memory.nodes import Entry, alike, is_folder

_HARMLESS = {
    b"core": b"repositoryformatversion filemode bare logallrefupdates ignorecase symlinks "
    b"precomposeunicode autocrlf sparsecheckout sparsecheckoutcone",
    b"extensions": b"objectformat refstorage",
    b"remote": b"url fetch tagopt",
    b"branch": b"remote merge rebase",
    b"user": b"name email",
    b"commit": b"gpgsign",
    b"init": b"defaultbranch",
    b"submodule": b"active",
}
# Only the plainest spelling is understood. `name::address` would start a remote helper.
_SECTION = re.compile(rb'\[([a-z]+)(?: "[^"\\\0-\x1f]*")?\]')
_SETTING = re.compile(rb'\t([A-Za-z]+) = (?![^/]*::)(?![ -])[^"\\\0-\x1f]*')
_BRANCH = re.compile(rb'\[branch "[^"\\\0-\x1f]*"\]')
_TRACKING = re.compile(rb'\t(?:remote = ([\w.-]+)|(?:merge|vscode-merge-base) = \w[^"\\\0- ]*)')
_HEAD = re.compile(rb"ref:|[0-9a-fA-F]{40}")
_REF = re.compile(rb"ref: refs/\S+|[0-9a-f]{40,64}(?: .*)?")
# The lines that an unfinished rebase, cherry-pick or `git am` may leave.
_UNFINISHED = {
    "rebase-merge/git-rebase-todo": re.compile(
        rb"#.*|noop|break|b|"
        rb"(?:pick|reword|edit|squash|fixup|drop|label|reset|merge|update-ref|[presfdltmu]) .*"
    ),
    "rebase-merge/strategy": re.compile(rb"ort|recursive"),
    "rebase-apply/apply-opt": re.compile(rb" '-q'"),
    "sequencer/opts": re.compile(rb"\[options\]|\t[a-z-]+ = (?:true|false|[0-9]+)"),
}


def inert(store: Store, path: str, old: Entry | None, new: Entry | None, theirs: bool) -> bool:
    """Whether a change is harmless although git may take orders from such a path.

    `theirs` says that the path lies in the data of a repository that the user has.
    """
    folded = f"/{path.casefold()}/"
    inside, name = "/" + folded.partition(".git/")[2], paths.name(path)
    if (new and new.kind == "link") or folded.endswith("/commondir/"):
        return False

    def lines() -> list[bytes]:
        data = store.blob(new.digest.hex()) if new and new.kind == "file" else b""
        return [*filter(None, data.split(b"\n"))]

    if re.search("/refs/(.*/)?(hooks|config)/", inside) and not re.search("/hooks/.*refs/", inside):
        runnable = new and new.kind == "file" and new.mode & 0o111
        return not runnable and all(map(_REF.fullmatch, lines()))  # a branch of such a name
    if "/hooks/" in inside or inside.endswith("/config/"):
        if theirs or (old and old.live):
            return False
        if name == "config" and "/hooks/" not in inside:
            return _runs_nothing(lines())
        return is_folder(new or old) or bool(re.search(r"/hooks/[a-z0-9-]+\.sample$", path))
    if folded.endswith("/head/"):  # what makes git take a folder for a repository
        return not any(map(is_head, lines()[:1]))
    if test := _UNFINISHED.get("/".join(path.split("/")[-2:])):
        return all(map(test.fullmatch, lines()))
    return inside != "/" and any(file.startswith(f"{name}/") for file in _UNFINISHED)


def is_head(data: bytes) -> bool:
    """Whether git could accept a file named HEAD that starts like this."""
    return bool(_HEAD.match(data))


def only_tracks(
    store: Store, folder: Path, path: str, old: Entry | None, new: Entry | None
) -> bool:
    """Whether a change to a config only says which branch of a known remote each one follows."""
    if not re.search(r"\.git/(modules/.+/)?config$", path) or "/hooks/" in path.casefold():
        return False
    if not (old and new and old.kind == "file" and old[:2] == new[:2]):
        return False
    try:
        before = disk.content(folder, path) if old.live else store.blob(old.digest.hex())
        if old.live and not alike(disk.look(folder, path), old):
            return False
    except OSError:
        return False
    if re.search(rb"\\\r?$", before, re.MULTILINE):  # a line that goes on could swallow a new one
        return False
    remotes = {None, b".", *re.findall(rb'(?m)^\[remote "(.*)"\]$', before)}

    def rest(config: bytes) -> list[tuple[bytes, bytes]]:
        section, lines = b"", []
        for line in filter(None, config.split(b"\n")):
            section = line if line.lstrip().startswith(b"[") else section
            setting = _TRACKING.fullmatch(line)
            tracks = line == section or (setting and setting[1] in remotes)
            if not (tracks and _BRANCH.fullmatch(section)):
                lines.append((section, line))
        return lines

    return rest(before) == rest(store.blob(new.digest.hex()))


def _runs_nothing(config: list[bytes]) -> bool:
    allowed: list[bytes] = []
    for line in config:
        if section := _SECTION.fullmatch(line):
            allowed = _HARMLESS.get(section[1], b"").split()
        elif not ((setting := _SETTING.fullmatch(line)) and setting[1].lower() in allowed):
            return False
    return True
