"""Putting the hook into one of Claude Code's settings files, and taking it out."""

import codecs
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from libos.adapters.claude import confinement
from libos.adapters.claude.calls import EVENTS
from libos.documents import read_text
from libos.errors import BadInput
from libos.kernel.kernel import Kernel

_ADDED = "libosAddedToSandbox"  # so that just that can be taken out again
_OURS = re.compile(r"""(agentctl['"]?|-m libos\.cli) hook claude\b""")


def install(file: Path, command: str | None, seconds: int, policy: str | None = None) -> bool:
    """With no command, remove it. Says whether the file has changed."""
    file = Path(os.path.realpath(file))
    text = read_text(file) if file.exists() else ""
    before, settings = _parse(file, text), _parse(file, text)
    hooks = settings.setdefault("hooks", {})
    try:
        for event in [*hooks]:
            had = bool(hooks[event])
            hooks[event] = [group for group in hooks[event] if _without_ours(group)]
            if had and not hooks[event] and not (command and event in EVENTS):
                del hooks[event]
    except (AttributeError, LookupError, TypeError):
        raise BadInput(f'{file}: "hooks" is not as Claude Code has it. Mend it.') from None
    if command and settings.get("disableAllHooks"):
        raise BadInput(f'{file}: with "disableAllHooks" the hook would never run. Remove that.')
    # Claude Code lets a call through on any status but 2, and before `onFailure`, on a timeout.
    hook = {"type": "command", "command": f"{command} || exit 2", "timeout": seconds}
    for event in EVENTS if command else ():
        hooks.setdefault(event, []).append({"hooks": [hook | {"onFailure": "block"}]})
    if not hooks and before.get("hooks") != {}:
        del settings["hooks"]
    _confine(file, settings, Kernel(policy) if command else None)
    if settings != before:
        _save(file, text, settings)
    return bool(settings != before)


def _confine(file: Path, settings: dict[str, Any], kernel: Kernel | None) -> None:
    how_off = f'put "sandbox": {{"enabled": false}} in {file}'
    try:
        if kernel:
            confinement.check_prompts(settings.get("sandbox", {}), file)
        earlier = settings.pop(_ADDED, {})
        theirs = confinement.without_added(settings.get("sandbox", {}), earlier)
        added = confinement.additions(kernel, ".", theirs, how_off) if kernel else {}
        if merged := confinement.with_added(theirs, added):
            settings |= {"sandbox": merged} | ({_ADDED: added} if added else {})
        elif earlier:
            settings.pop("sandbox", None)
    except (AttributeError, TypeError):
        raise BadInput(f'{file}: "sandbox" is not as Claude Code has it. Mend it.') from None


def _parse(file: Path, text: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise BadInput(f"{file} has a key twice, among {', '.join(found)}. Keep one.")
        return found

    try:
        settings = json.loads(text if text.strip() else "{}", object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise BadInput(f"{file}:{error.lineno}: this is not JSON: {error.msg}. Mend it.") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{file} is not a JSON object. Mend it.")
    return settings


def _without_ours(group: dict[str, Any]) -> bool:
    """Whether the group is still worth keeping."""
    had = group["hooks"]
    group["hooks"] = [hook for hook in had if not _OURS.search(hook.get("command", ""))]
    return bool(group["hooks"] or not had)


def _save(file: Path, old: str, settings: dict[str, Any]) -> None:
    """Whole or not at all, with the file's own indentation, line ends and mark."""
    indent = re.search(r"\n([ \t]+)", old)
    text = json.dumps(settings, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
    data = text.replace("\n", "\r\n" if "\r\n" in old else "\n").encode(errors="backslashreplace")
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        marked = file.exists() and file.read_bytes().startswith(codecs.BOM_UTF8)
        (draft := Path(folder, "draft")).write_bytes(codecs.BOM_UTF8 * marked + data)
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
