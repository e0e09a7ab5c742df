"""The tools for Object Memory."""

import json
from contextlib import suppress
from typing import Any

from pydantic import Field

from libos.kernel.process import Process
from libos.models.draft import Json
from libos.tools.builtin import Builtin
from libos.tools.results import Titled

_OBJECTS = "\0"  # stands for all objects among a call's paths, as no file is named so
_KEY = "NAMESPACE/KEY, or a bare KEY that is private to you."


class OnMemory(Builtin):
    def paths(self) -> list[str]:
        return [_OBJECTS, *super().paths()]


class MemoryGet(OnMemory):
    """Read an object from memory, with its version and the process that wrote it."""

    op = "memory.read"
    key: str = Field(description=_KEY)
    version: int | None = Field(None, description="An earlier version.")

    async def run(self, proc: Process) -> object:
        if found := await proc.memory.read(self.key, self.version):
            return Titled(f"Version {found.version}, by process {found.pid}.", found.value)
        return "There is no such object."


class MemorySearch(OnMemory):
    """List the objects in memory under a prefix, or those of them that have some words."""

    op = "memory.read"
    prefix: str = Field(description='NAMESPACE/, or "" for your private objects.')
    words: str = ""
    after: str | None = Field(None, description="To go on from an earlier page.")

    async def run(self, proc: Process) -> str:
        if self.words.strip():
            page = await proc.memory.search(self.words, self.prefix, after=self.after or None)
        else:
            page = await proc.memory.list(self.prefix, after=self.after or None)
        lines = [f"{it.key}: {it.value}" if it.value else it.key for it in page.entries]
        lines += [f"[There are more. Go on with after={json.dumps(page.next)}.]"] * bool(page.next)
        return "\n".join(lines) or "No objects."


class MemoryPut(OnMemory):
    """Store an object in memory. One in a namespace lasts beyond this run, and others may read
    it."""

    op = "memory.write"
    key: str = Field(description=_KEY)
    value: Any = Field(description="JSON, or else plain text.")
    version: int | None = Field(
        None, description="Write only if it is still at this version; 0 if it must be new."
    )

    @classmethod
    def describe(cls, catalog: Json) -> str:
        return " ".join(
            f"{pattern} must fit {json.dumps(schema)}."
            for pattern, schema in catalog["schemas"].items()
        )

    async def run(self, proc: Process) -> str:
        version = await proc.memory.put(self.key, _parsed(self.value), version=self.version)
        return f"Stored {self.key} as version {version}."


def _parsed(value: Any) -> Any:
    """Text such as 1.10 stays text, as it would not read back the same."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str):
            parsed = json.loads(value)
            if isinstance(parsed, dict | list | str) or json.dumps(parsed) == value:
                return parsed
    return value


class MemoryDelete(OnMemory):
    """Delete an object from memory."""

    op = "memory.write"
    key: str

    async def run(self, proc: Process) -> str:
        found = await proc.memory.delete(self.key)
        return f"Deleted {self.key}." if found else "There is no such object."


class FileToMemory(OnMemory):
    """Store a file in memory as an object, without reading it yourself."""

    op = "memory.write"
    also = "fs.read"
    path: str
    key: str
    parse: bool = Field(False, description="Store the JSON that it holds, and not its text.")

    async def run(self, proc: Process) -> str:
        version = await proc.memory.from_file(self.key, self.path, parse=self.parse)
        return f"Stored {self.key} as version {version}."


class MemoryToFile(OnMemory):
    """Write an object from memory to a file, without reading it yourself."""

    op = "fs.write"
    also = "memory.read"
    key: str
    path: str

    async def run(self, proc: Process) -> str:
        await proc.memory.to_file(self.key, self.path)
        return f"Wrote {self.path}."


TOOLS: dict[str, type[Builtin]] = {
    "memory_get": MemoryGet,
    "memory_search": MemorySearch,
    "memory_put": MemoryPut,
    "memory_delete": MemoryDelete,
    "file_to_memory": FileToMemory,
    "memory_to_file": MemoryToFile,
}
