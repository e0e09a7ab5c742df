"""The typed matcher: a target is put in its one spelling, then met by a pattern of its kind."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.command_patterns import CommandPattern
from libos.capabilities.commands import Command
from libos.capabilities.globs import NameGlob, Pattern, ToolGlob, clean, workspace_glob
from libos.capabilities.urls import UrlPattern, clean_url, outline_url
from libos.capabilities.wrappers import program
from libos.errors import BadInput

EVERYTHING = Pattern()


def canonical(kind: str, target: str) -> str | None:
    """None for what nothing may allow: a path outside the workspace, or a URL that isn't one."""
    if not isinstance(target, str):
        return None
    if kind == "path":
        path = clean(target)
        outside = path[0] == "/" or path == ".." or path.startswith("../")
        return None if outside or "\0" in path or len(path) > limits.PATH_BYTES else path
    return clean_url(target) if kind == "url" else target


def refusal(action: Action) -> str:
    """Why an action has no canonical target."""
    reasons = {
        None: f"{action.op!r} is not an op",
        "path": "the target is not a path inside the workspace",
        "url": "the target is not an http or https URL",
    }
    return reasons.get(OPS.get(action.op), "the target is not text")


def outline(kind: str, target: str) -> str:
    """The text that clues are about, for a canonical target."""
    if isinstance(target, Command):
        return program(target.words[0]) if target.words else ""
    return outline_url(target) if kind == "url" else target


_KINDS: dict[str, Callable[[str, bool], Pattern]] = {
    "path": workspace_glob,
    "url": UrlPattern,
    "tool": ToolGlob,
    "name": NameGlob,
    "command": CommandPattern,
}


@lru_cache(maxsize=4096)
def compile_pattern(kind: str, text: str, wide: bool) -> Pattern:
    """Refuses patterns that would load and then match less than their author meant."""
    if text != text.strip():
        raise BadInput(f"{text!r} starts or ends with a space; remove it")
    if ", " in text and kind != "command":
        raise BadInput(f"{text!r} is one pattern; for several, write a list: [{text}]")
    if wide and kind == "tool" and " " in text:
        raise BadInput(f"{text!r} is one pattern; write a list for several, or ? for a space")
    if text[0] == "!":
        raise BadInput(f"! doesn't negate in {text!r}; use `except`")
    if kind == "path" and text.startswith(("/", "~/")):
        raise BadInput(f"{text!r} is outside the workspace; write a path relative to it")
    if text == "**" or (text == "*" and kind != "path"):
        return EVERYTHING
    return _KINDS[kind](text, wide)


def selects(
    pattern: Pattern, exceptions: Sequence[Pattern], target: str, wide: bool, folder: bool
) -> bool:
    """A folder is let through if anything in it might be, as its entries are judged one by one."""
    if not folder:
        return pattern.matches(target) and not (
            exceptions and any(each.matches(target) for each in exceptions)
        )
    if wide:
        return pattern.matches(target) and not any(each.reaches(target) for each in exceptions)
    return pattern.reaches(target) and not any(each.covers(target) for each in exceptions)
