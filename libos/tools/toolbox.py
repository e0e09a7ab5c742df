"""The tools that a process's grants give it. Seeing one is no authority: the gate decides."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count
from pathlib import PurePosixPath

from libos.errors import InvalidCall
from libos.kernel.process import Process
from libos.models.draft import Json, legal_name
from libos.models.reply import ToolCall
from libos.tools import extending
from libos.tools.builtin import BUILTINS, Builtin, listed

_TARGETS = {"fs.read": "paths", "fs.write": "paths", "exec": "commands", "net": "URLs"}
Segments = tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """A tool call that is ready to run, and the part of the workspace that it may touch."""

    run: Callable[[Process], Awaitable[object]]
    paths: tuple[Segments, ...] = ()
    writes: bool = False
    changes_catalog: bool = False

    def clashes(self, other: "Job") -> bool:
        return (self.writes or other.writes) and any(
            ours[: len(theirs)] == theirs[: len(ours)]
            for ours in self.paths
            for theirs in other.paths
        )


class Toolbox:
    def __init__(self, catalog: Json) -> None:
        self.specs: list[Json] = []
        self._hosted: dict[str, str] = {}  # from the name that the model sees
        self._builtin: dict[str, type[Builtin]] = {}
        taken = {tool["name"] for tool in catalog["tools"]}
        for tool in catalog["tools"]:
            name, copies = legal_name(tool["name"]), count(2)
            while name != tool["name"] and name in taken:
                name = f"{legal_name(tool['name'])[:56]}_{next(copies)}"
            taken.add(name)
            self._hosted[name] = tool["name"]
            self.specs.append({**tool, "name": name})
        for name, builtin in (BUILTINS | extending.TOOLS).items():
            if builtin.offered(catalog) and name not in self._hosted:
                self._builtin[name] = builtin
                self.specs.append(_spec(name, builtin, catalog))

    def prepare(self, call: ToolCall) -> Job:
        """Raises InvalidCall or pydantic's ValidationError when there is nothing to run."""
        if call.name not in self._hosted and call.name not in self._builtin:
            names = ", ".join(spec["name"] for spec in self.specs) or "none"
            raise InvalidCall(f"There is no tool {call.name!r}. Your tools: {names}.")
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InvalidCall(f"The arguments must be one JSON object, not {call.arguments[:200]}")
        if name := self._hosted.get(call.name):
            return Job(lambda proc: proc.call(name, **arguments))
        tool = self._builtin[call.name].model_validate(arguments)
        paths = tuple(map(_segments, tool.paths()))
        return Job(tool.run, paths, tool.op != "fs.read", tool.changes_catalog)


def _segments(path: str) -> Segments:
    """A path that only the kernel can resolve stands for the whole workspace."""
    parsed = PurePosixPath(path)
    return () if parsed.is_absolute() or ".." in parsed.parts else parsed.parts


def _spec(name: str, builtin: type[Builtin], catalog: Json) -> Json:
    schema = builtin.model_json_schema()
    description = " ".join(schema["description"].split())
    description = f"{description} {builtin.describe(catalog)}".strip()
    if what := _TARGETS.get(builtin.op):
        grants = [grant for grant in catalog["grants"] if builtin.op in listed(grant["op"])]
        description += f" Granted {what}: {'; '.join(map(_scope, grants))}"
    if builtin.op in ("exec", "net"):
        for variable, (placeholder, hosts) in catalog["secrets"].items():
            held = f"${variable}" if builtin.op == "exec" else placeholder
            description += f"\nIn a header for {', '.join(listed(hosts))}, {held} is a credential."
    parameters = {
        "type": "object",
        "properties": {field: _simple(entry) for field, entry in schema["properties"].items()},
        "required": schema.get("required", []),
    }
    return {"name": name, "description": description, "parameters": parameters}


def _simple(entry: Json) -> Json:
    """Just a type and a description: local servers' templates understand little else."""
    described = {"description": entry["description"]} if "description" in entry else {}
    return {"type": entry.get("anyOf", [entry])[0]["type"], **described}


def _scope(grant: Json) -> str:
    scope = ", ".join(listed(grant.get("target") or "**"))
    return f"{scope} except {', '.join(listed(grant['except']))}" if grant.get("except") else scope
