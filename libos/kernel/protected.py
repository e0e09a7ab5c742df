"""The paths that no grant reaches: the store, the sandbox's build, and the code that is loaded."""

import os
import sys
import time
import unicodedata
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

from libos.capabilities.action import Action
from libos.errors import BadInput

STORE = "libos-store", "This is libos's own store or a brokered secret, which no grant reaches."
LOADED = "loaded-code", "This is the agent's own image, code or policy, which no grant can write."


def _fold(path: str) -> str:
    """Some file systems ignore case and Unicode form, so every spelling is protected."""
    return unicodedata.normalize("NFKC", path).casefold()


class Protected:
    def __init__(
        self, workspace: Path | None, secret: list[Path], loaded: Iterable[str | Path]
    ) -> None:
        """`secret` has the store, and the files that brokered secrets come from."""
        self._workspace, self._secret, self._files = workspace, secret, [*loaded]
        self.sealed: tuple[str, ...] = ()
        if workspace is None:
            return
        if any(map(workspace.is_relative_to, self.private)):
            raise BadInput(f"The workspace {workspace} is inside libos's store. Name another.")
        self.sealed = tuple(f"{path}/" for path in _within(workspace, [*secret, *self.private]))

    @cached_property
    def _loaded(self) -> set[str]:
        """Looking through the host's modules takes milliseconds, which only a write has to wait."""
        files = [*self._files, *_modules()]
        return {*_within(self._workspace, files)} if self._workspace else set()

    @cached_property
    def private(self) -> list[Path]:
        from libos.sandbox.build import cache_folder

        return [Path(os.path.realpath(path)) for path in (*self._secret, cache_folder())]

    def refusal(self, action: Action) -> tuple[str, str] | None:
        if not action.op.startswith("fs."):
            return None
        path = _fold(action.target)
        if f"{path}/".startswith(self.sealed):
            return STORE
        return LOADED if action.op == "fs.write" and path in self._loaded else None


def protected_for(
    workspace: Path | None, home: Path, sealed: list[str], guarded: list[str]
) -> Protected:
    """Processes that start together share one."""
    moment = len(sys.modules), time.monotonic() // 1
    return _shared(workspace, (home, *map(Path, sealed)), (*guarded,), moment)


@lru_cache(maxsize=64)
def _shared(
    workspace: Path | None, secret: tuple[Path, ...], loaded: tuple[str, ...], _: object
) -> Protected:
    return Protected(workspace, [*secret], loaded)


def _within(workspace: Path, paths: Iterable[str | Path]) -> list[str]:
    """Each path by its own name and by what it links to."""
    top = os.path.join(workspace, "")
    folders: dict[str, str] = {}
    found = []
    for path in paths:
        folder, name = os.path.split(path)
        if folder not in folders:
            folders[folder] = os.path.realpath(folder)
        found.append(os.path.join(folders[folder], name))
        if os.path.islink(path):
            found.append(os.path.realpath(path))
    return [_fold(path.removeprefix(top)) for path in found if path.startswith(top)]


def _modules() -> list[str]:
    """The host's own modules. Installed ones are left to the ignore rules and to `apply`."""
    installed = (os.path.join(sys.prefix, ""), os.path.join(sys.base_prefix, "lib", ""))
    files = [getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]]
    return [file for file in files if isinstance(file, str) and not file.startswith(installed)]
