"""A branch as real folders, for one command: an overlay on shared layers, or a private copy."""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from hashlib import sha256
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from libos import limits
from libos.audit.store import Store
from libos.errors import LibosError, SandboxError
from libos.memory import disk, gitdata, mask, paths, private, statcache, tracking
from libos.memory.checkout import check_out, create
from libos.memory.gitobjects import Withheld
from libos.memory.harvest import Harvest, Placed, stamp
from libos.memory.layers import Layer, Layers
from libos.memory.nodes import EMPTY, Entry, is_folder, table_of
from libos.memory.view import View
from libos.mounts import OPAQUE, Mount

EVERYTHING = "**"
"""In `movable`: the command gets a private copy of the whole workspace, and no overlay."""


def renamed_by(command: str) -> list[str]:
    """The words of a command that may name folders for `movable`. Plain `mv` needs no help."""
    # A local clone links to its source, and fails because an overlay then renumbers the file.
    clones = re.findall(r"\sclone\s[^;&|\n]*", command.partition("git")[2])
    if any(":" not in clone for clone in clones):
        return [EVERYTHING]
    if not re.search(r"\bmv\b", command.partition("git")[2]) and "rename" not in command:
        return []
    quoted = re.findall(r"'([^']+)'", command) + re.findall(r'"([^"]+)"', command)
    words = map(os.path.normpath, [*quoted, *re.findall(r"""[^\s'"(),;&|]+""", command)])
    return [word for word in words if word != "."]


_Tracking = dict[str, tuple[set[bytes], bytes, list[Entry | None]]]
"""For each git index that tracks hidden files: what `tracking.marked` gives, and the way to it."""


class _Laid(NamedTuple):
    """What a stage takes from the real folder as it is now."""

    shared: Path | None
    """The repository of a linked worktree, whose entry is `git`."""
    git: Entry | None
    lowers: list[Path]
    hid: list[str]


class Stage:
    """An overlay can rename only folders that it holds a private copy of. It gets one of each in
    `movable` ("." for all but the live ones), and of those made `since` an earlier tree.

    With `heaviest`, entering it raises TooHeavy rather than write a layer of that weight.
    With `guarded`, the branch's first tree, it lacks the git objects that are `Withheld`.
    """

    def __init__(
        self,
        store: Store,
        folder: Path,
        tree: str,
        hidden: mask.Hidden,
        view: str,
        overlay: bool,
        movable: Iterable[str] = (),
        since: str | None = None,
        heaviest: int | None = None,
        guarded: str | None = None,
    ) -> None:
        self._store, self._folder, self._tree = store, Path(os.path.realpath(folder)), tree
        home = os.path.relpath(os.path.realpath(store.root), self._folder)
        self._hidden: mask.Hidden = lambda path, folder: path == home or hidden(path, folder)
        self._view, self._movable = sha256(view.encode()).hexdigest()[:32], list(movable)
        # One layer can't lie inside another, as they would with the store in the workspace.
        apart = home.partition("/")[0] == ".."
        self._overlay = overlay and apart and EVERYTHING not in self._movable
        self._since, self._heaviest, self._guarded = since, heaviest, guarded
        self._guard: Withheld | None = None
        self._placed: Placed = {}
        self._copied_live = False
        self._using = ExitStack()
        self._laid = _Laid(None, None, [], [])
        self._tracking: _Tracking = {}
        self._indexes: dict[str, BinaryIO] = {}
        self._marked: dict[str, set[bytes]] = {}
        self.mounts: list[Mount] = []
        self.hid: list[str] = []
        self.withheld: dict[str, str] = {}
        """The folders of git objects in `hid`, each with a hidden path that it has a copy of."""
        self.skipped: dict[str, str] = {}
        """After `collect`: each path whose result the branch can't hold, and why."""

    def __enter__(self) -> Self:
        try:
            with ExitStack() as self._held, private.pinned(self._store):
                self._prepare()
                held = self._held.pop_all()
        except OSError as error:
            raise SandboxError(
                f"The workspace {self._folder} can't be laid out, so the command did not run: "
                f"{error}. Check that it exists, and that {self._store.home} has free space."
            ) from error
        self._held = held
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def rest(self) -> None:
        """Lets go of all that keeps `gc` away, which may then remove the stage and its layers."""
        self._using.close()

    def resume(self) -> bool:
        """After `rest`: whether it is still there, and just as it would be laid out now."""
        with private.pinned(self._store):
            if self._copied_live or not private.lock(self._using, self.scratch, fcntl.LOCK_EX):
                return False
            self._started, self._indexes = time.time_ns(), {}
            view = View(self._store, self._folder, self._tree)
            return self._lay(view) == self._laid and self._tracked(view) == self._tracking

    def is_untouched(self) -> bool:
        return self._overlay and not self._git and not self._placed and _is_empty(self._upper)

    def collect(self) -> str:
        """The tree with the command's changes. Call it once nothing runs in the stage."""
        hid, view = set(self.hid), View(self._store, self._folder, self._tree)

        def unseen(path: str, folder: bool) -> bool:
            return path in hid or self._hidden(path, folder)

        harvest = Harvest(
            view, unseen, self._placed, self._indexes, self._marked, self._started, self._git
        )
        try:
            tree = harvest.tree(self._upper)
        except OSError as error:
            raise LibosError(f"The command's changes can't be read back: {error}") from error
        self.skipped = harvest.skipped
        return tree or self._tree

    def _prepare(self) -> None:
        private.sweep(self._store.home)
        self.own = own = private.claim(self._held, self._store.home)
        self._upper, self.scratch, self._started = own / "upper", own / "scratch", time.time_ns()
        self._upper.mkdir()
        self.scratch.mkdir(0o700)
        self._held.push(self._using)
        private.lock(self._using, self.scratch, fcntl.LOCK_EX)
        self._layers = (
            Layers(self._store, self._folder, self._using, own) if self._overlay else None
        )
        view = View(self._store, self._folder, self._tree)
        shared, git, lowers, hid = self._laid = self._lay(view)
        if self._overlay:
            self._lift(view)
        else:
            self._place(view, [*self._shown(view, ".", view.find("."))], ["."])
        self.hid = sorted({*self.hid, *hid})
        self._tracking = self._tracked(view)
        lowers = [*self._mark_indexes(own / "indexes"), *lowers]
        self._mount(self._folder, self._upper, lowers)
        self._git = own / "git" if shared else None
        if shared and git and self._git:
            # The repository gets a mount of its own, where the `.git` file points.
            if not self._overlay:
                (self._upper / ".git").rename(self._git)
            self._git.mkdir(exist_ok=True)
            self._git.chmod(git.mode)
            (self._upper / ".git").write_bytes((self._folder / ".git").read_bytes())
            inner = [shared if up == self._folder else up / ".git" for up in lowers]
            inner = [lower for lower in inner if os.path.lexists(lower)]
            self._mount(shared, self._git, [*takewhile(_is_folder, inner)])

    def _tracked(self, view: View) -> _Tracking:
        return {
            index: (*found, view.chain(index)[1:])
            for index, top, _ in (tracking.noted(view) if self.hid else ())
            if (found := tracking.marked(view, index, top, self.hid))
        }

    def _mark_indexes(self, layer: Path) -> list[Path]:
        """Shows git indexes in which hidden files don't look deleted. Gives the layer, if used."""
        files: dict[str, bytes] = {}
        steps: dict[str, Entry | None] = {}
        for index, (names, data, chain) in self._tracking.items():
            self._marked[index] = names
            if (placed := self._placed.get(paths.parent(index))) is not None:
                _rewrite(self._upper / index, data)
                placed[paths.name(index)] = stamp(os.lstat(self._upper / index))
            else:
                steps |= dict(zip(paths.lineage(index), chain, strict=True))
                files[index] = data
        if not files:
            return []
        layer.mkdir()
        check_out(self._store, self._folder, steps.items(), layer)
        for index, data in files.items():
            _rewrite(layer / index, data)
        return [layer]

    def _mount(self, at: Path, source: Path, lowers: list[Path]) -> None:
        work = Path(f"{source}-work") if lowers else None
        if work:
            work.mkdir(0o700)
        self.mounts.append(Mount(at, source, True, tuple(lowers), work))

    def _withholds(self, path: str) -> bool:
        if cause := self._guard and self._guard.of_folder(path):
            self.withheld[path] = cause
        return bool(cause)

    def _lay(self, view: View) -> _Laid:
        if first := self._guarded:
            self._guard = Withheld(self._store, self._folder, first, self._hidden, self._view)
        shared = gitdata.shared_folder(self._folder)
        git = view.chain(".git")[-1] if shared else None
        if not is_folder(git) or self._hidden(".git", True):
            shared = git = None
        if not (layers := self._layers):
            return _Laid(shared, git, [], [])
        trees, table = view.trees, view.root.files
        layer, nearest = layers.of_table(table, self._heaviest)
        marks = self._marks(view, layers, layer, nearest)
        veil = mask.veil(trees, ".", table, marks, self._withholds)
        cache = _cache(self._store.home, self._folder, f"mask {self._view} {shared}")
        real = mask.Mask(trees, self._folder, shared, self._hidden, self._withholds, cache)
        steps = real.steps(table, marks)
        self._keep_open(real.indexes)
        beneath = [] if steps is None else [*layers.of_whiteouts(steps), self._folder]
        lowers = [*layers.of_whiteouts(veil), *layers.stack(layer), *beneath]
        return _Laid(shared, git, lowers, [path for path, entry in veil if not entry] + real.hid)

    def _marks(self, view: View, layers: Layers, layer: Layer, near: Layer | None) -> mask.Marks:
        file = layers.home / layer.name / self._view
        marks: mask.Marks | None = statcache.load(file)
        if marks is None:
            known = statcache.load(layers.home / near.name / self._view) if near else None
            old = (near and near.table) or EMPTY if known is not None else EMPTY
            marks = mask.mark(view.trees, self._hidden, ".", old, view.root.files, known or {})
            statcache.save(file, marks)
        return marks

    def _lift(self, view: View) -> None:
        """Copies the movable folders into the upper folder, for as long as the limits allow."""
        wanted = set(self._movable)
        if self._since:
            made = _made(view, ".", view.trees.root(self._since).files, view.root.files)
            wanted.update(islice(made, limits.MOVABLE_FILES))
        if "." in wanted:
            wanted |= view.children(".", view.find("."), live=False).keys()
        steps: dict[str, Entry] = {}
        tops, size = [], 0
        for path in sorted(wanted - {"."}):
            with suppress(OSError, LibosError):  # a word that is no path
                chain = [*zip(paths.lineage(path), view.chain(path)[1:], strict=True)]
                above = {step: entry for step, entry in chain if entry and is_folder(entry)}
                if path in steps or path not in above or above[path].live or gitdata.holds(path):
                    continue
                if any(self._hidden(step, True) for step in above):
                    continue
                room = max(limits.MOVABLE_FILES - len(steps), 0)
                inside = dict(islice(self._shown(view, path, above[path]), room))
                weight = sum(entry.size for entry in inside.values())
                if len(inside) == room:
                    break
                if size + weight <= limits.MOVABLE_BYTES:
                    steps |= above | inside
                    tops.append(path)
                    size += weight
        if tops:
            self._place(view, [*steps.items()], tops)

    def _shown(self, view: View, path: str, above: Entry) -> Iterator[tuple[str, Entry]]:
        try:
            children = view.children(path, above)
        except PermissionError:
            children = {}
        for child, entry in children.items():
            unseen = self._hidden(child, is_folder(entry)) or self._withholds(child)
            if unseen or child.count("/") >= limits.FOLDER_DEPTH:
                self.hid.append(child)
                continue
            yield child, entry
            if is_folder(entry):
                yield from self._shown(view, child, entry)

    def _place(self, view: View, steps: list[tuple[str, Entry]], tops: list[str]) -> None:
        """Copies folders whole, and remembers each file so as not to read it back unchanged."""
        self._keep_open(path for path, entry in steps if entry.live and gitdata.is_index(path))
        self._copied_live = any(entry.live for _, entry in steps)
        opaque = set(tops) if self._overlay else set()
        self._placed = {top: {} for top in tops}

        def placed(path: str, top: int) -> None:
            if path in opaque:
                os.setxattr(self._upper / path, OPAQUE, b"y")
            if (names := self._placed.get(paths.parent(path))) is not None:
                names[paths.name(path)] = stamp(os.lstat(path, dir_fd=top))

        for path, entry in steps:
            if is_folder(entry) and paths.parent(path) in self._placed:
                self._placed[path] = {}
        self.hid += check_out(self._store, self._folder, steps, self._upper, placed)

    def _keep_open(self, indexes: Iterable[str]) -> None:
        """Git replaces an index by renaming, so an open one stays as the command found it."""
        for path in indexes:
            with suppress(OSError):
                self._indexes[path] = self._using.enter_context(disk.open_file(self._folder, path))


def _made(view: View, path: str, before: bytes, after: bytes) -> Iterator[str]:
    for name, old, new in view.trees.differences(before, after):
        if is_folder(new) and (is_folder(old) or (new and new.live)):
            yield from _made(view, paths.join(path, name), table_of(old), table_of(new))
        elif is_folder(new):
            yield paths.join(path, name)


def _rewrite(file: Path, data: bytes) -> None:
    """Git trusts no entry that is as new as its index, so the time stays."""
    found = file.lstat()
    file.unlink()
    create(None, str(file), Entry("file", found.st_mode & 0o777, time=found.st_mtime_ns), [data])


def _is_empty(folder: Path) -> bool:
    try:
        return not os.listdir(folder)
    except PermissionError:
        return False


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


_cache = lru_cache(maxsize=64)(statcache.location)
