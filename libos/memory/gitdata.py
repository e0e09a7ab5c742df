"""What workspaces need to know of git's files. Git itself is never run: it runs what they name."""

import os
import re
from contextlib import suppress
from pathlib import Path

from libos import limits


def holds(path: str) -> bool:
    """Whether the path is a `.git` or lies in one."""
    return "/.git/" in f"/{path.lower()}/"


def is_index(path: str) -> bool:
    above, _, name = path.rpartition("/")
    nested = "/.git/modules/" in f"/{above}" or "/.git/worktrees/" in f"/{above}"
    return name == "index" and (nested or f"/{above}".endswith("/.git"))


def owner_of_objects(path: str) -> str | None:
    """If this folder is where git, or Git LFS, keeps files' contents: the repository's folder."""
    if not (folded := path.lower()).endswith("/objects"):
        return None
    is_lfs = folded.endswith("/lfs/objects") and not folded.endswith("/modules/lfs/objects")
    git = path.rsplit("/", 1 + is_lfs)[0]
    return git if is_index(f"{git.lower()}/index") else None


def top_of(folder: Path, git: str) -> str:
    """The folder whose files the index in `git` names.

    A checkout outside the workspace is judged as if it were the workspace's own.
    """
    shared = shared_folder(folder) if f"{git}/".startswith(".git/") else None
    own = f"{shared}{git[4:]}" if shared else f"{folder}/{git}"
    above, rest = re.split(r"(?i)/\.git/", f"/{git}/", maxsplit=1)
    top = link.parent if rest and (link := _pointer(f"{own}/gitdir", b"")) else None
    if rest and os.path.isfile(config := f"{own}/config"):
        with suppress(OSError, ValueError):
            if named := re.search(rb"(?m)^\tworktree = (.+)$", Path(config).read_bytes()):
                top = Path(os.path.realpath(os.path.join(own, os.fsdecode(named[1]))))
    if top and top.is_relative_to(folder):
        return os.path.relpath(top, folder)
    submodule = re.sub(r"worktrees/[^/]+/|modules/([^/]+/)", r"\1", rest)  # named for its path
    return f"{above}/{submodule}".strip("/") or "."


def index_of(folder: Path, top: str) -> str | None:
    """The index for the files in `top`, if it is one of the workspace's paths."""
    own = _pointer(f"{folder}/{top}/.git", b"gitdir: ") or folder / top / ".git"
    if (shared := shared_folder(folder)) and own.is_relative_to(shared):
        own = folder / ".git" / own.relative_to(shared)
    index = os.path.relpath(own / "index", folder)
    return index if own.is_relative_to(folder) and is_index(index) else None


def shared_folder(folder: Path) -> Path | None:
    """The repository of a linked worktree, which its branches have as `.git`.

    Anyone can write a `.git` file that points anywhere, so the repository has to point back.
    """
    if (own := _pointer(f"{folder}/.git", b"gitdir: ")) is None:
        return None
    top, shared = Path(os.path.realpath(folder)), own.parent.parent
    if own.parent.name != "worktrees" or _pointer(f"{own}/gitdir", b"") != top / ".git":
        return None
    return None if top.is_relative_to(shared) or shared.is_relative_to(top) else shared


def _pointer(file: str, prefix: bytes) -> Path | None:
    if not os.path.isfile(file):
        return None
    try:
        with open(file, "rb") as stream:
            line = stream.read(limits.PATH_BYTES).rstrip(b"\r\n")
        target = os.path.join(os.path.dirname(file), os.fsdecode(line.removeprefix(prefix)))
        return Path(os.path.realpath(target)) if line.startswith(prefix) else None
    except (OSError, ValueError):
        return None
