"""The real files around a Claude Code session, as the gate sees them."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import libos
from libos import limits
from libos.adapters.paths import ELSEWHERE, Paths, authority_of
from libos.capabilities.action import Action
from libos.capabilities.globs import Pattern
from libos.errors import Denied
from libos.kernel import labels
from libos.kernel.process import Process
from libos.kernel.protected import STORE

GUARD = "claude-hook"
_SETTINGS = re.compile(r"/\.claude(/settings[^/]*\.json|\.json)\Z")
_LIBOS = os.path.dirname(os.path.realpath(libos.__file__))


@dataclass(frozen=True)
class Site:
    """Where Claude Code runs. `env` is its own, which need not be this OS process's."""

    env: Mapping[str, str]
    folders: tuple[str, ...] = ()

    @property
    def home(self) -> str:
        return self.env.get("HOME") or os.path.expanduser("~")

    @property
    def config(self) -> str:
        return self.env.get("CLAUDE_CONFIG_DIR") or os.path.join(self.home, ".claude")


@dataclass
class Use:
    """What one call of a tool amounts to."""

    action: Action
    effect: str
    implied: list[Action] = field(default_factory=list)
    folder: bool = False
    plain: bool = True
    """All that it names is in the project and is judged, so rules may spare it a prompt."""
    input: dict[str, Any] | None = None
    """What the tool must be given instead."""
    refusal: Denied | None = None


class Files:
    def __init__(self, proc: Process, site: Site, event: Mapping[str, Any]) -> None:
        run, self.site, self.cwd = proc.run, site, event["cwd"]
        root = site.env.get("CLAUDE_PROJECT_DIR") or self.cwd
        # Claude Code keeps plans, memories and long results in files, and reads them with tools.
        others = [*site.folders, site.env.get("TMPDIR") or "/tmp", f"{site.config}/plans"]
        others += [os.path.dirname(path) for path in [event.get("transcript_path")] if path]
        self.paths = Paths(proc, root, others=others)
        self.root, self.store = str(self.paths.root), os.path.realpath(run.journal.store.root)
        self._kept = [*run.guarded, event.get("transcript_path"), f"{site.config}/.claude.json"]
        for folder in (f"{root}/.claude", site.config):
            self._kept += folder, f"{folder}/settings.json", f"{folder}/settings.local.json"
        self.authority = authority_of(run)
        self.shown: list[str] = []
        """What a search or a listing could show, for the labels that it brings."""

    @cached_property
    def _own(self) -> set[str]:
        return {name(path) for path in self._kept if path for name in (_unfollowed, _followed)}

    @cached_property
    def _code(self) -> list[str]:
        return [*map(_followed, own_code()), _unfollowed(sys.executable)]

    def readings(self, path: str, cwd: str | None = None) -> list[str]:
        home = re.sub(r"\A~(?=/|\Z)", lambda _: self.site.home, path)
        return self.paths.readings(home, cwd or self.cwd)

    def inside(self, real: str) -> bool:
        return within(real, self.root)

    def is_own(self, real: str) -> bool:
        """Whether the hook, or the policy, could be changed through this file."""
        return real.casefold() in self._own or bool(_SETTINGS.search(real.casefold()))

    def avoid_store(self, real: str) -> None:
        if within(real.casefold(), self.store.casefold()):
            raise Denied(STORE[1], [STORE[0]])

    def action(self, op: str, real: str, do: str = "", **args: Any) -> Action:
        self.avoid_store(real)
        if op == "fs.write":
            folded = real.casefold()
            needed = [*self._own, *self._code, self.store.casefold()]
            holds = os.path.isdir(real) and any(within(each, folded) for each in needed)
            if holds or self.is_own(real) or any(within(folded, each) for each in self._code):
                why = f"{real} holds the policy, or what runs this hook. Only the user changes it."
                raise Denied(why, [GUARD])
        action = self.paths.action(op, real, do)
        if action.target.startswith("/"):
            how = "The user can name its folder with --add-dir, when installing the hook."
            raise Denied(f"{real} is outside the project. {how}", [GUARD])
        return action._replace(args={**action.args, **args})

    def named(self, op: str, real: str, folder: bool = False) -> Action:
        """As rules see a path wherever it is, for a command, which is not held to the project."""
        inside = real[len(self.root) :].lstrip("/") or "."
        do = "list" if folder else "read" if op == "fs.read" else "delete"
        return Action(op, inside if self.inside(real) else ELSEWHERE + real, {"do": do})

    def veiled(self, real: str, folder: bool, op: str = "fs.read", lax: bool = False) -> bool:
        """With `lax`, what is outside the project is veiled only by a rule that names it."""
        if within(real, self.store):
            return True
        if lax or self.inside(real):
            action = self.named(op, real, folder)
        else:
            action = self.paths.action(op, real, "list" if folder else "")
        ruling = self.authority.rule(action, folder)
        if lax and not self.inside(real) and not ruling.rules:
            return False
        if not (veiled := ruling.verdict != "permit" or bool(ruling.uses)) and not folder:
            self.shown.append(action.target)
        return veiled

    def exposed(self) -> set[str]:
        """The labels of all that a command could read now, denied or not."""
        sources = labels.on_files(self.authority.policy)
        return {label for label, patterns in sources.items() if any(map(self._has, patterns))}

    def _has(self, pattern: Pattern) -> bool:
        """Whether a file may match it. What lies outside the project, or past a link, may."""
        folders, left = [self.root], limits.CLAUDE_SEARCHED_ENTRIES
        if pattern.reaches(ELSEWHERE):
            return True
        while folders:
            try:
                entries = [*os.scandir(folders.pop())]
            except OSError:
                return True
            left -= len(entries)
            for entry in entries:
                name = entry.path[len(self.root) :].lstrip("/")
                if pattern.matches(name) and not entry.is_dir():
                    return True
                if entry.is_dir() and pattern.reaches(name):
                    if entry.is_symlink() or left < 0:
                        return True
                    folders.append(entry.path)
        return False

    def obstacles(self, top: str, op: str) -> list[str]:
        """Beneath a folder, one path that is always refused and one that history could refuse."""
        hopeful = copy(self)
        hopeful.authority = self.authority.assuming(worst=False)
        views = (hopeful, self) if self.authority.policy.historic else (self,)
        return [path for each in views for path in islice(each.hidden(top, op, op == "fs.read"), 1)]

    def hidden(
        self,
        top: str,
        op: str = "fs.read",
        lax: bool = False,
        skips: Callable[[str], bool] | None = None,
    ) -> Iterator[str]:
        """What is veiled beneath a folder, and the folders that it `skips`.

        A link is judged by where it leads, and not entered.
        """
        folders, seen = [top], 0
        while folders:
            try:
                entries = [*os.scandir(folders.pop())]
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                continue
            if (seen := seen + len(entries)) > limits.CLAUDE_SEARCHED_ENTRIES:
                raise Denied(f"{top} holds too many files to judge. Name a part of it.", [GUARD])
            for entry in entries:
                follow = entry.is_symlink() and op == "fs.read"
                real = os.path.realpath(entry.path) if follow else entry.path
                if self.veiled(real, os.path.isdir(real) if follow else entry.is_dir(), op, lax):
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False):
                    if skips and skips(entry.path):
                        yield entry.path
                    else:
                        folders.append(entry.path)


def own_code() -> list[str]:
    """What the hook runs, which is outside any sandbox and can read the key."""
    return [_LIBOS, sysconfig.get_path("purelib"), f"{sys.prefix}/pyvenv.cfg"]


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(os.path.join(folder, ""))


def _followed(path: str | Path) -> str:
    return os.path.realpath(path).casefold()


def _unfollowed(path: str | Path) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name).casefold()
