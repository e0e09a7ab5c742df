"""Turns a path as an agent wrote it into the one path that the gate judges."""

import os
from collections.abc import Callable
from pathlib import Path

from libos import limits
from libos.errors import Denied, InvalidCall


def resolve(folder: Path, path: str, follow: bool, target_of: Callable[[str], str | None]) -> str:
    """`target_of` gives the target of the link at a resolved path, or None for anything else."""
    here: list[str] = []
    ahead: list[str] = []

    def take(text: str) -> None:
        names = _names(text)
        if text.startswith("/"):
            here.clear()
            inside = _enter(folder, names)
            if inside is None:
                raise _outside(path)
            names = inside
        ahead.extend(reversed(names))

    take(path)
    hops = 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            if not here:
                raise _outside(path)
            here.pop()
            continue
        if len(here) >= limits.FOLDER_DEPTH:
            raise InvalidCall(f"A path may be at most {limits.FOLDER_DEPTH} folders deep.")
        target = target_of("/".join([*here, name])) if ahead or follow else None
        if target is None:
            here.append(name)
        elif (hops := hops + 1) > limits.LINK_HOPS:
            raise InvalidCall(f"{path!r} leads into a loop of symbolic links.")
        else:
            take(target)
    return "/".join(_names("/".join(here))) or "."


def _names(text: str) -> list[str]:
    try:
        data = os.fsencode(text)
    except UnicodeEncodeError:
        raise InvalidCall("The path holds a character that no file name can.") from None
    if b"\0" in data:
        raise InvalidCall("A path can't hold a NUL character.")
    names = data.split(b"/")
    if len(data) > limits.PATH_BYTES or max(map(len, names)) > limits.NAME_BYTES:
        raise InvalidCall(
            f"The path is too long: it may have {limits.PATH_BYTES} bytes, "
            f"and each name in it {limits.NAME_BYTES}."
        )
    # Decoded afresh, since escaped bytes would be a second spelling of the same name.
    return [os.fsdecode(name) for name in names if name not in (b"", b".")]


def _enter(folder: Path, names: list[str]) -> list[str] | None:
    """Follows an absolute path on the host until it is in the workspace, and returns the rest."""
    root, reached = Path(os.path.realpath(folder)), Path("/")
    rest = iter(names)
    while not reached.is_relative_to(root):
        name = next(rest, None)
        if name is None or not os.path.isdir(reached):
            return None
        reached = Path(os.path.realpath(reached / name))
    return [*reached.relative_to(root).parts, *rest]


def _outside(path: str) -> Denied:
    reason = f"{path!r} leads outside the workspace. Use a path inside it."
    return Denied(reason, ["outside-workspace"])
