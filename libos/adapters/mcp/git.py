"""The files that a call of the git server would show or change, as git itself tells them.

Each function takes an argument of the call, and gives the one to send in its place.
"""

import os
import subprocess
from typing import TYPE_CHECKING

from libos import limits
from libos.errors import InvalidCall

if TYPE_CHECKING:
    from libos.adapters.mcp.maps import Touch

_NAMES = ("--name-only", "-z", "--no-renames", "--no-ext-diff")


def _git(folder: str, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder, *words]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limits.MCP_GIT_SECONDS
    )
    if done.returncode:
        raise InvalidCall(f"git says: {done.stderr.decode(errors='replace').strip()[:200]}")
    return os.fsdecode(done.stdout)


def _files(touch: "Touch", op: str, *words: str) -> None:
    names = filter(None, _git(touch.top, *words).split("\0"))
    touch.add(op, (os.path.join(touch.top, name) for name in dict.fromkeys(names)))


def _commit(touch: "Touch", revision: str) -> str:
    """A blob or a tree has no path of its own to judge."""
    try:
        words = ("rev-parse", "--verify", "--end-of-options", revision + "^{commit}")
        return _git(touch.top, *words).strip()
    except InvalidCall:
        raise InvalidCall(f"{revision[:200]!r} is not a commit of this repository.") from None


def repository(touch: "Touch", path: str) -> str:
    path = touch.absolute(path)
    if os.path.isabs(touch.paths.action("fs.read", os.path.realpath(path)).target):
        raise InvalidCall(f"The repository {path} is outside the workspace.")
    touch.top = _git(path, "rev-parse", "--show-toplevel").removesuffix("\n")
    if "$" in touch.top:  # which the server would expand
        raise InvalidCall("The path of a repository can't hold a $.")
    return touch.list(touch.top)


def changed(touch: "Touch", path: str) -> str:
    touch.add("fs.write", [f"{repository(touch, path)}/.git/index"])
    return touch.top


def unstaged(touch: "Touch", path: str, *options: str) -> str:
    repository(touch, path)
    _files(touch, "fs.read", "diff", *_NAMES, *options)
    return touch.top


def staged(touch: "Touch", path: str) -> str:
    return unstaged(touch, path, "--cached")


def compared(touch: "Touch", revision: str) -> str:
    _files(touch, "fs.read", "diff", *_NAMES, commit := _commit(touch, revision), "--")
    return commit


def shown(touch: "Touch", revision: str) -> str:
    revision, colon, path = revision.partition(":")
    commit = _commit(touch, revision)
    if colon:
        touch.add("fs.read", [os.path.normpath(os.path.join(touch.top, path))])
    else:
        options = ("-r", "--root", "--no-commit-id", "--diff-merges=first-parent")
        _files(touch, "fs.read", "diff-tree", *_NAMES, *options, commit)
    return commit + colon + path


def added(touch: "Touch", patterns: list[str]) -> list[str]:
    if not isinstance(patterns, list):
        raise InvalidCall("The argument files must be a list.")
    options = ("-z", "--modified", "--others", "--exclude-standard")
    _files(touch, "fs.read", "ls-files", *options, "--", *patterns)
    return patterns


def checked_out(touch: "Touch", name: str) -> str:
    try:  # of a branch and a tag with one name, a checkout takes the branch
        commit = _commit(touch, f"refs/heads/{name}")
    except InvalidCall:
        commit = _commit(touch, name)
    _files(touch, "fs.write", "diff", *_NAMES, "HEAD", commit, "--")
    return name
