"""The journal of one apply, and the renames that carry it out or take it back.

A marker in `applying/` says how far it got. While it is `staging`, only temporary names exist in
the folder. Once it is `swapping`, all new content is on disk, and it is finished after a kill.
"""

import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from libos.errors import Conflict
from libos.memory import disk, paths
from libos.memory.nodes import Entry, alike
from libos.memory.removal import remove

State = dict[str, str]
"""Kind, mode and fingerprint of all that is at and beneath one path."""


class Swap(NamedTuple):
    path: str
    before: State
    creates: bool


class Journal(NamedTuple):
    id: str
    label: str
    folder: Path
    paths: list[str]
    swaps: list[Swap]
    modes: dict[str, tuple[int, int]]
    """Of folders that stay: before and after."""
    undoes: str | None

    def staged(self, number: int) -> str:
        """Beside its destination, so on the same file system."""
        return paths.join(paths.parent(self.swaps[number].path), f".libos-{self.id}-{number}")

    def aside(self, number: int) -> str:
        return f"{self.staged(number)}-old"


def state(folder: Path, path: str, entry: Entry | None) -> State:
    if entry is None:
        return {}
    found = {path: f"{entry.kind} {entry.mode:o} {entry.digest.hex()}"}
    if entry.kind == "folder":
        for name, inner in disk.listing(folder, path).items():
            found |= state(folder, f"{path}/{name}", inner)
    return found


def forward(journal: Journal, strict: bool, placed: dict[str, Entry]) -> None:
    """Can be repeated. What the user has changed meanwhile is a conflict if `strict`, or stays.

    `placed` gets what is put at each path, for `backward`.
    """
    folder = journal.folder
    for number, (path, _, _) in enumerate(journal.swaps):
        if not _swap(journal, number, placed) and strict:
            raise Conflict(f"Nothing was changed, because {path!r} was just saved.", [path])
    for path, (_, mode) in journal.modes.items():
        chmod(folder, path, mode)
    sync(folder, {paths.parent(swap.path) for swap in journal.swaps})


def _swap(journal: Journal, number: int, placed: dict[str, Entry]) -> bool:
    """False if the user's own save is there instead. Nothing locks out an editor, so what is moved
    aside is looked at again, and nothing is put where something has appeared."""
    folder, (path, before, creates) = journal.folder, journal.swaps[number]
    staged, aside = journal.staged(number), journal.aside(number)

    def is_as_before(at: str) -> bool:
        found = state(folder, at, disk.look(folder, at))
        return {path + inner.removeprefix(at): it for inner, it in found.items()} == before

    if creates:
        if not (new := disk.look(folder, staged)):
            return True
        placed[path] = new
    if before and not disk.status(folder, aside):
        if not is_as_before(path):
            return False
        _rename(folder, path, aside, path)
    if before and not is_as_before(aside):
        _place(folder, aside, path)
        return False
    return not creates or _place(folder, staged, path)


def backward(journal: Journal, placed: dict[str, Entry]) -> None:
    """A file that the user has saved since it was placed stays."""
    folder = journal.folder
    for path, (mode, _) in journal.modes.items():
        with suppress(PermissionError):  # then it was never changed
            chmod(folder, path, mode)
    for number, (path, before, creates) in reversed([*enumerate(journal.swaps)]):
        staged, aside = journal.staged(number), journal.aside(number)
        if before and not disk.status(folder, aside):
            continue
        if creates and (now := disk.status(folder, path)):
            if left := disk.status(folder, staged):
                if os.path.samestat(now, left):
                    _unlink(folder, path)
            elif path not in placed or alike(placed[path], disk.look(folder, path)):
                _rename(folder, path, staged, path)
        if before:
            _place(folder, aside, path)


def tidy(journal: Journal) -> None:
    for number in range(len(journal.swaps)):
        for path in (journal.staged(number), journal.aside(number)):
            with suppress(OSError), disk.opened(journal.folder, paths.parent(path)) as handle:
                if stat.S_ISDIR(os.lstat(name := paths.name(path), dir_fd=handle).st_mode):
                    remove(name, handle)
                else:
                    os.unlink(name, dir_fd=handle)


def chmod(folder: Path, path: str, mode: int) -> None:
    """A folder stays open to its owner, and keeps the group bit that it inherited."""
    with disk.opened(folder, path) as handle:
        os.fchmod(handle, mode | stat.S_IRWXU | os.fstat(handle).st_mode & stat.S_ISGID)


def sync(folder: Path, folders: set[str]) -> None:
    for path in folders:
        try:
            with disk.opened(folder, path) as handle:
                os.fsync(handle)
        except OSError as error:
            if error.errno not in disk.ABSENT:
                raise


def _place(folder: Path, source: str, target: str) -> bool:
    """Renames within a folder, unless the name is taken. A link, unlike a rename, fails on that."""
    try:
        with disk.opened(folder, paths.parent(source), target) as handle:
            names = paths.name(source), paths.name(target)
            os.link(*names, src_dir_fd=handle, dst_dir_fd=handle, follow_symlinks=False)
    except FileExistsError:
        return False
    except OSError:  # it is a folder, which can replace only an empty one, or the disk has no links
        if disk.status(folder, target):
            return False
        _rename(folder, source, target, target)
    else:
        _unlink(folder, source)
    return True


def _unlink(folder: Path, path: str) -> None:
    with disk.opened(folder, paths.parent(path), path) as handle:
        os.unlink(paths.name(path), dir_fd=handle)


def _rename(folder: Path, source: str, target: str, about: str) -> None:
    with disk.opened(folder, paths.parent(source), about) as handle:
        os.rename(paths.name(source), paths.name(target), src_dir_fd=handle, dst_dir_fd=handle)


def pending(home: Path) -> dict[str, str]:
    """By id: "staging", "swapping" or "done"."""
    try:
        return dict(name.partition(".")[::2] for name in sorted(os.listdir(home / "applying")))
    except FileNotFoundError:
        return {}


def advance(home: Path, id: str, old: str, new: str | None) -> None:
    marker = home / "applying" / f"{id}.{old}"
    if new:
        marker.rename(marker.with_suffix(f".{new}"))
    else:
        marker.unlink()
    sync(home, {"applying"})


def begin(home: Path, journal: Journal) -> None:
    for folder in ("applying", "undo", f"undo/{journal.id}"):
        (home / folder).mkdir(mode=0o700, exist_ok=True)
    save(home / "undo" / journal.id / "journal", journal)
    (home / "applying" / f"{journal.id}.staging").touch()
    sync(home, {".", "undo", "applying"})


def read(home: Path, id: str) -> Journal:
    id, label, folder, done, swaps, modes, undoes = load(home / "undo" / id / "journal")
    return Journal(id, label, Path(folder), done, [Swap(*row) for row in swaps], modes, undoes)


def save(file: Path, value: object) -> None:
    """As JSON, which in Python keeps any file name."""
    with open(file, "x", encoding="ascii") as stream:
        json.dump(value, stream, default=lambda it: it.hex() if isinstance(it, bytes) else str(it))
        stream.flush()
        os.fsync(stream.fileno())
    sync(file.parent, {"."})


def load(file: Path) -> Any:
    return json.loads(file.read_bytes())
