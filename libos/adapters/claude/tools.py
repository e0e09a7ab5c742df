"""Claude Code's tools as actions, and what they return as results that rules can read."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from libos import limits
from libos.adapters.claude.files import GUARD, Files, Use
from libos.adapters.claude.shell import Line
from libos.capabilities import commands
from libos.capabilities.action import Action
from libos.errors import Denied, InvalidCall
from libos.kernel.history import EXTERNAL, READ
from libos.memory.ignores import Ignores

OPS = ("fs.read", "fs.write", "exec", "net", "tool")
Input = Mapping[str, Any]

# A sub-agent's own calls are gated, so to start it again repeats nothing by itself.
_HARMLESS = "Agent Task AskUserQuestion Skill TaskGet TaskList TodoWrite ToolSearch WebSearch"
_PATH_KEYS = ("file_path", "filePath", "notebook_path", "scriptPath")
_CHANGES = {
    "Write": ("write", {"content": "data"}),
    "Edit": ("edit", {"old_string": "old", "new_string": "new"}),
    "MultiEdit": ("edit", {}),
    "NotebookEdit": ("edit", {"new_source": "new"}),
}


def served(name: str, given: Input) -> Use:
    """For an MCP server's tool. None of its paths is judged."""
    return Use(Action("tool", name.removeprefix("mcp__").replace("__", "/", 1), given), EXTERNAL)


def use_of(files: Files, name: str, given: Input) -> Use:
    use = Use(Action("tool", name, given), READ if name in _HARMLESS.split() else EXTERNAL)
    try:
        _fill(files, use, name, given)
    except Denied as refusal:
        use.refusal = refusal
    return use


def _fill(files: Files, use: Use, name: str, given: Input) -> None:
    if name == "Bash" or (name == "Monitor" and "command" in given):
        use.action = Action("exec", _text(given, "command"), {})
        use.plain = not given.get("dangerouslyDisableSandbox")
        Line(files, use).judge(use.action.target)
    elif name == "PowerShell":
        raise Denied("libos can't read PowerShell. Use Bash.", [GUARD])
    elif name == "WebFetch":
        use.action, use.effect = Action("net", _text(given, "url"), {"method": "GET"}), READ
    elif name == "Monitor":
        use.implied.append(Action("net", _text(given.get("ws") or {}, "url"), {"method": "GET"}))
    elif name == "Read":
        _file(files, use, "fs.read", _text(given, "file_path"), "read", {})
    elif name in _CHANGES:
        do, renamed = _CHANGES[name]
        key = "notebook_path" if name == "NotebookEdit" else "file_path"
        args = {renamed.get(it, it): given[it] for it in given if it not in (key, "do", "inert")}
        _file(files, use, "fs.write", _text(given, key), do, args)
    elif name in ("Grep", "Glob"):
        _search(files, use, name, given)
    else:
        for path in (given[key] for key in _PATH_KEYS if isinstance(given.get(key), str)):
            use.implied += (files.action("fs.read", real) for real in files.readings(path))


def _text(given: Input, key: str) -> str:
    if not isinstance(value := given.get(key), str) or not value.strip():
        raise InvalidCall(f"The tool's input needs text in {key!r}.")
    return value


def _file(files: Files, use: Use, op: str, path: str, do: str, args: Input) -> list[str]:
    use.action, use.effect = Action(op, path, {"do": do}), READ if op == "fs.read" else EXTERNAL
    readings = files.readings(path)
    use.action, *use.implied = (files.action(op, real, do, **args) for real in readings)
    if do == "edit":  # its errors tell what the file holds
        use.implied += (files.action("fs.read", real) for real in readings)
    return readings


def _search(files: Files, use: Use, name: str, given: Input) -> None:
    """Grep is told what to leave out. Glob has no way to be, so `listed` sifts what it finds."""
    pattern, path = _text(given, "pattern"), given.get("path") or "."
    if name == "Glob":  # its pattern may lead to another folder
        path = os.path.join(path, os.path.dirname(re.split(r"[*?[{]", pattern)[0]))
    do = "search" if name == "Grep" else "list"
    top, *others = _file(files, use, "fs.read", path, do, {"pattern": pattern})
    if others:
        raise Denied(f"{path} could be either of two folders. Name it without `..`.", [GUARD])
    use.folder = os.path.isdir(top)
    ignores = Ignores(Path(top))

    def is_ignored(folder: str) -> bool:
        """Grep passes over `node_modules` anyway. Deep ones are small, and too many to list."""
        path = os.path.relpath(folder, top)
        return path.count("/") < 3 and ignores.match(path, True)

    if name == "Grep" and (hidden := [*files.hidden(top, skips=is_ignored)]):
        if len(hidden) > limits.CLAUDE_HIDDEN_PATHS:
            raise Denied(f"The policy hides too much of {path}. Search a part of it.", [GUARD])
        # Spaces and commas would end a pattern. Of those that match a path, the last decides.
        names = (os.fsencode(os.path.relpath(each, top)) for each in hidden)
        left_out = [f"!/{re.sub(rb'[^A-Za-z0-9_./-]', b'?', name).decode()}" for name in names]
        use.input = {**given, "glob": " ".join([given.get("glob") or "", *left_out]).strip()}
        if not re.fullmatch(r"([^{}[\]\\]|\{[^{}\s]*\}|\[[^][{}\s]*\])*", given.get("glob") or ""):
            raise InvalidCall("The glob has a backslash, or a bracket that is not closed.")


def listed(files: Files, found: Input) -> dict[str, Any]:
    """What Glob found, but for the files that the policy hides."""
    names = [
        name
        for name in found["filenames"]
        if not any(files.veiled(real, False) for real in files.readings(name))
    ]
    kept = {"durationMs": found.get("durationMs", 0), "truncated": found.get("truncated", False)}
    return {"filenames": names, "numFiles": len(names), **kept}


def is_outright(files: Files, use: Use) -> bool:
    """Whether a rule, and not the policy's default, permits each thing that it does."""
    actions = [use.action, *use.implied]
    if use.action.op == "exec":
        parts = commands.actions(use.action.target, {})
        actions[:1] = (part for part in parts if not part.args)  # but for the incidental ones
    for op, target, _ in actions:
        # Claude Code guards dotfiles, which other programs obey, and `**` was written for a branch.
        obeyed = op == "fs.write" and "/." in f"/{target}"
        if obeyed or (op.startswith("fs.") and target.startswith("@/")):
            return False
    rulings = (files.authority.rule(action, use.folder) for action in actions)
    return use.plain and all(it.verdict == "permit" and it.rules for it in rulings)


def outcome(op: str, event: Input) -> tuple[Any, str | None]:
    """The result, or else the error."""
    if event["hook_event_name"] == "PostToolUseFailure":
        error = str(event.get("error"))
        if op == "exec" and (ended := re.match(r"Exit code (\d+)\n?", error)):
            return {"exit_code": int(ended[1]), "stdout": error[ended.end() :], "stderr": ""}, None
        return None, error
    response: Any = event.get("tool_response")
    match op, response:
        case "exec", {"stdout": out, "stderr": err}:
            # Claude Code takes some statuses for a success, such as grep's 1, and gives no number.
            doubts = ("interrupted", "backgroundTaskId", "returnCodeInterpretation", "exitMeaning")
            status = None if any(map(response.get, doubts)) else 0
            return {"exit_code": status, "stdout": out, "stderr": err}, None
        case "fs.read", {"type": "text", "file": {"content": text}}:
            return text, None
        case "fs.write", _:
            return None, None
        case "net", {"code": code, "result": text}:
            return {"status": code, "text": text}, None
        case "tool", list() | str() if event["tool_name"].startswith("mcp__"):  # as MCP has it
            text = [{"type": "text", "text": response}]
            return {"content": text if isinstance(response, str) else response}, None
    return response, None
