"""Tells what `git init` and `git clone` write from what would make git run a command."""

import re
from pathlib import Path

from libos.audit.store import Store
from libos.memory import disk, paths
from libos.memory.view import View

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


def inert(store: Store, folder: Path, tree: str, path: str) -> bool:
    """Whether `path` is in a repository that the real folder lacks, and is in `tree` absent, a
    folder, a sample hook, or a `config` of settings that are known to run nothing."""
    names = paths.split(path)
    folded = [name.casefold() for name in names]
    if ".git" not in folded:
        return False
    end = folded.index(".git") + 1
    view, inside = View(store, folder, tree), "/".join(names[end:])
    try:
        if disk.look(folder, "/".join(names[:end])):
            return False
        entry = view.chain(path)[-1]
    except OSError:
        return False
    if entry is None or entry.kind == "folder":
        return True
    if entry.kind != "file" or entry.live:
        return False
    if inside == "config":
        return _runs_nothing(view.content(path, entry))
    return bool(re.fullmatch(r"hooks/[a-z0-9-]+\.sample", inside))


def _runs_nothing(config: bytes) -> bool:
    allowed: list[bytes] = []
    for line in filter(None, config.split(b"\n")):
        if section := _SECTION.fullmatch(line):
            allowed = _HARMLESS.get(section[1], b"").split()
        elif not ((setting := _SETTING.fullmatch(line)) and setting[1].lower() in allowed):
            return False
    return True
