"""The settings under which Claude Code's own sandbox keeps its commands from libos.

The hook reads only a command's text. What a program then does takes the system to stop.
"""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from libos.adapters.claude.files import own_code
from libos.errors import BadInput
from libos.kernel import policies
from libos.kernel.kernel import Kernel

Settings = dict[str, Any]
# A command's output goes on record, where no key may.
_SECRET = (
    "LIBOS_DATABASE_URL",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
)


def additions(kernel: Kernel, project: str, theirs: Mapping[str, Any], how_off: str) -> Settings:
    """What the user's `sandbox` settings lack. What they do say stands."""
    from libos.sandbox.build import cache_folder

    if theirs.get("enabled") is False:
        return {}
    needed = ("bwrap", "socat") if sys.platform == "linux" else ()
    if missing := [name for name in needed if not shutil.which(name)]:
        raise BadInput(
            f"Claude Code's sandbox keeps commands from libos's key, and needs {missing[0]}. "
            f"Install bubblewrap and socat, or go without it: {how_off}."
        )
    store = os.path.realpath(kernel.home)
    python = sys.prefix if sys.prefix != sys.base_prefix else os.path.dirname(sys.executable)
    files = [*map(os.path.abspath, policies.for_start(kernel._policy).files)]
    for path in (*files, os.path.abspath(kernel.home)):
        _check_links(Path(path), Path(project).resolve())
    kept = [store, str(cache_folder()), python, *own_code(), *files]
    paths = sorted({os.path.realpath(path) for path in kept})
    for path in paths:
        if re.search(r"[*?[\]]", path):
            raise BadInput(f"Claude Code's sandbox would take {path} for a pattern. Move it.")
    ours = {
        "enabled": True,
        "failIfUnavailable": True,
        "allowUnsandboxedCommands": False,
        "autoAllowBashIfSandboxed": False,  # which would loosen its prompts
        "filesystem": {"denyRead": [store], "denyWrite": paths},
        "credentials": {"envVars": [{"name": name, "mode": "deny"} for name in _SECRET]},
    }
    return _lacking(ours, theirs)


def check_prompts(theirs: Mapping[str, Any], where: object) -> None:
    if theirs.get("autoAllowBashIfSandboxed") and theirs.get("enabled") is None:
        raise BadInput(
            f'{where}: with "autoAllowBashIfSandboxed", turning on the sandbox would let '
            'commands run unasked. Remove that, or set "enabled" beside it yourself.'
        )


def _check_links(path: Path, project: Path) -> None:
    """The sandbox guards where a link leads, but not the link."""
    for each in (path, *path.parents):
        if each.is_symlink() and each.parent.resolve().is_relative_to(project):
            raise BadInput(f"A command could replace the link {each}. Name {path.resolve()}.")


def _lacking(ours: Settings, theirs: Mapping[str, Any]) -> Settings:
    found = {}
    for name, value in ours.items():
        if theirs.get(name) is None:
            found[name] = value
        elif isinstance(value, dict):
            found[name] = _lacking(value, theirs[name])
        elif isinstance(value, list):
            found[name] = [each for each in value if each not in theirs[name]]
    return found


def with_added(theirs: Mapping[str, Any], added: Settings) -> Settings:
    merged = {**theirs}
    for name, value in added.items():
        if isinstance(value, dict):
            value = with_added(theirs.get(name) or {}, value)
        merged[name] = [*(theirs.get(name) or ()), *value] if isinstance(value, list) else value
    return merged


def without_added(merged: Mapping[str, Any], added: Settings) -> Settings:
    """What the user has changed or added since stays."""
    theirs = {**merged}
    for name in added.keys() & merged.keys():
        if isinstance(value := added[name], dict):
            theirs[name] = without_added(merged[name], value)
        elif isinstance(value, list):
            theirs[name] = [each for each in merged[name] if each not in value]
        if theirs[name] in (value, {}, []):
            del theirs[name]
    return theirs
