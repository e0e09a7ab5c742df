"""Resolved paths: relative to the workspace, with `/` between names and "." for the root."""

import os

from libos.errors import StoreError

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def split(path: str) -> list[str]:
    """The names in a resolved path. Any other path is refused, since it could lead anywhere."""
    if path == ".":
        return []
    names = path.split("/")
    if "" in names or "." in names or ".." in names or "\0" in path:
        raise StoreError(f"{path!r} is not a path inside a workspace, so it was refused.")
    return names


def join(path: str, name: str) -> str:
    """The path of a name that was read from a tree, which may come from someone else's store."""
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise StoreError(f"A tree holds the name {name!r}, which no file has, so it was refused.")
    return name if path == "." else f"{path}/{name}"


def lineage(path: str) -> list[str]:
    """`a`, `a/b` and `a/b/c` for `a/b/c`."""
    names = split(path)
    return ["/".join(names[: end + 1]) for end in range(len(names))]


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "."


def name(path: str) -> str:
    return path.rpartition("/")[2]


def some(names: list[str]) -> str:
    """For a message."""
    return ", ".join(map(repr, names[:10])) + f" and {len(names) - 10} more" * (len(names) > 10)


def failure(code: int, path: str, reason: str = "") -> OSError:
    """The subclass of OSError for `code`, naming no path of the host."""
    return OSError(code, reason or os.strerror(code), path)
