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
from libos.tools import extending, handles, memory, trees
from libos.tools.builtin import BUILTINS, Builtin, listed
from libos.tools.handles import OnHandle, Shelf

TOOLS = BUILTINS | memory.TOOLS | trees.TOOLS | extending.TOOLS | handles.TOOLS
_TARGETS = {"fs.read": "paths", "fs.write": "paths", "exec": "commands", "net": "URLs"}
_TARGETS |= {"memory.read": "keys", "memory.write": "keys"}
_TARGETS |= {"send": "names", "supervise": "names", "spawn": "images"}
_READS = ("fs.read", "memory.read")
_UNSCOPED = (trees.Wait, trees.Merge, trees.Receive)  # their op's targets are not their own
Segments = tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """A tool call that is ready to run, and the part of the workspace that it may touch."""

    run: Callable[[Process], Awaitable[object]]
    paths: tuple[Segments, ...] = ()
    writes: bool = False
    alone: bool = False
    changes_catalog: bool = False

    def clashes(self, other: "Job") -> bool:
        if self.alone or other.alone:
            return True
        return (self.writes or other.writes) and any(
            ours[: len(theirs)] == theirs[: len(ours)]
            for ours in self.paths
            for theirs in other.paths
        )


async def read_catalog(proc: Process) -> Json:
    """With the facts of the process's start that a tool's description needs."""
    schemas = proc.run.spec["settings"].get("schemas", {})
    return {**await proc.catalog(), "name": proc.name, "parent": proc.parent, "schemas": schemas}


class Toolbox:
    def __init__(self, catalog: Json, shelf: Shelf) -> None:
        self.catalog = catalog = {**catalog, "handles": bool(shelf.texts)}
        self.shelf = shelf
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
        for name, builtin in TOOLS.items():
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
            is_code = name in self.catalog.get("written", ())  # which may touch any file
            return Job(lambda proc: proc.call(name, **arguments), ((),) * is_code, is_code)
        tool = self._builtin[call.name].model_validate(arguments)
        if isinstance(tool, OnHandle):
            tool.look_in(self.shelf)
        alone = tool.alone or tool.changes_catalog
        paths = tuple(map(_segments, tool.paths()))
        return Job(tool.run, paths, tool.op not in _READS, alone, tool.changes_catalog)


def _segments(path: str) -> Segments:
    """A path that only the kernel can resolve stands for the whole workspace."""
    parsed = PurePosixPath(path)
    return () if parsed.is_absolute() or ".." in parsed.parts else parsed.parts


def _spec(name: str, builtin: type[Builtin], catalog: Json) -> Json:
    schema = builtin.model_json_schema()
    description = " ".join(schema["description"].split())
    description = f"{description} {builtin.describe(catalog)}".strip()
    if (what := _TARGETS.get(builtin.op)) and builtin not in _UNSCOPED:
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
    """Little more than a type and a description: local servers' templates understand no more."""
    described = {"description": entry["description"]} if "description" in entry else {}
    first = entry.get("anyOf", [entry])[0]
    simple = {"type": first.get("type", "string"), **described}
    simple |= {"enum": first["enum"]} if "enum" in first else {}
    return simple | ({"items": _simple(first["items"])} if "items" in first else {})


def _scope(grant: Json) -> str:
    scope = ", ".join(listed(grant.get("target") or "**"))
    return f"{scope} except {', '.join(listed(grant['except']))}" if grant.get("except") else scope
