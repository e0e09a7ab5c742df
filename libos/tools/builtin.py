"""The tools that wrap primitives. A class's docstring and fields are what the model reads."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from libos import limits
from libos.capabilities.grants import Grant
from libos.errors import Denied
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.tools.results import Titled

NOTE_CHARS = 200  # room in a result for saying where to read on


def listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def grants_of(catalog: Json) -> list[Grant]:
    return [Grant.parse(spec, "", 0) for spec in catalog["grants"]]


def granted(catalog: Json) -> set[str]:
    return {op for grant in catalog["grants"] for op in listed(grant["op"])}


class Builtin(BaseModel):
    model_config = ConfigDict(extra="forbid")

    op: ClassVar[str]  # offered to a process that has a grant for this
    also: ClassVar[str] = ""  # and for this
    alone: ClassVar[bool] = False  # no other call of the same reply runs beside it
    changes_catalog: ClassVar[bool] = False  # the loop reads the catalog again after a call

    @classmethod
    def offered(cls, catalog: Json) -> bool:
        """Whether the tool is of use to the process whose catalog this is."""
        return {cls.op, cls.also or cls.op} <= granted(catalog)

    @classmethod
    def describe(cls, catalog: Json) -> str:
        """What to add to the docstring for that process."""
        return ""

    @abstractmethod
    async def run(self, proc: Process) -> object: ...

    def paths(self) -> list[str]:
        """The files and folders that the call may touch."""
        return [value for name, value in self if name in ("path", "source", "destination")]


class ReadFile(Builtin):
    """Read a text file, or some of its lines."""

    op = "fs.read"
    path: str
    offset: int = Field(1, ge=1, description="The first line to read; lines start at 1.")
    limit: int | None = Field(None, ge=1, description="How many lines to read at most.")

    async def run(self, proc: Process) -> str:
        *ended, last = (await proc.fs.read(self.path)).split("\n")
        lines = [f"{line}\n" for line in ended] + ([last] if last else [])
        if self.offset > max(len(lines), 1):
            raise ValueError(f"{self.path} has only {len(lines)} lines.")
        room = limits.TOOL_RESULT_CHARS - NOTE_CHARS
        shown: list[str] = []
        for line in lines[self.offset - 1 :][: self.limit]:
            if len(line) > room:
                if not shown:
                    shown.append(f"{line[:room]}\n[This line is cut, of {len(line)} characters.]\n")
                break
            shown.append(line)
            room -= len(line)
        end = self.offset - 1 + len(shown)
        if end < len(lines):
            shown.append(f"[Cut after line {end} of {len(lines)}. Read on with offset={end + 1}.]")
        return "".join(shown)


class ListFiles(Builtin):
    """List a folder of the workspace, whose root is ".". The names of folders end in "/"."""

    op = "fs.read"
    path: str = "."

    async def run(self, proc: Process) -> str:
        return "\n".join(await proc.fs.list(self.path))


class SearchFiles(Builtin):
    """Find the lines that match a regular expression, in a file or under a folder."""

    op = "fs.read"
    pattern: str
    path: str = "."

    async def run(self, proc: Process) -> str:
        matches = await proc.fs.search(self.pattern, self.path)
        lines = [f"{match['path']}:{match['line']}: {match['text']}" for match in matches]
        if len(lines) >= limits.SEARCH_MATCHES:
            lines.insert(0, f"[Only the first {len(lines)} matches. Narrow the search for more.]")
        return "\n".join(lines) or "No matches."


class WriteFile(Builtin):
    """Create a text file, or replace all of one."""

    op = "fs.write"
    path: str
    content: str

    async def run(self, proc: Process) -> str:
        await proc.fs.write(self.path, self.content)
        return f"Wrote {self.path}."


class EditFile(Builtin):
    """Replace a passage of a file. `old` must occur in it exactly once."""

    op = "fs.write"
    also = "fs.read"
    path: str
    old: str
    new: str

    async def run(self, proc: Process) -> str:
        await proc.fs.edit(self.path, self.old, self.new)
        return f"Edited {self.path}."


class DeleteFile(Builtin):
    """Delete a file."""

    op = "fs.write"
    path: str

    async def run(self, proc: Process) -> str:
        await proc.fs.delete(self.path)
        return f"Deleted {self.path}."


class MoveFile(Builtin):
    """Move or rename a file."""

    op = "fs.write"
    also = "fs.read"
    source: str
    destination: str

    async def run(self, proc: Process) -> str:
        await proc.fs.move(self.source, self.destination)
        return f"Moved {self.source} to {self.destination}."


def printed(error: str | None, stdout: str, stderr: str) -> str:
    """The error comes first, so that cutting a long output can't hide it."""
    parts = {"Error: ": error, "": stdout, "stderr:\n": stderr}
    shown = [f"{title}{text}" for title, text in parts.items() if text]
    return "\n".join(shown) or "The code ran and printed nothing."


class RunsCode(Builtin):
    def paths(self) -> list[str]:
        return ["."]


class RunPython(RunsCode):
    """Run Python in a sandbox and see what it prints. Each run starts afresh, with the standard
    library and no network. `open()` doesn't reach the workspace: after `import libos`, use
    `libos.fs.read(path)`, `libos.fs.list(path)`, `libos.fs.search(pattern, path)` and
    `libos.fs.write(path, text)`, and call any tool that is not about files as
    `libos.call("name", argument=value)`. They need no `await`, and have the same permissions as
    your tools, so one run can chain many calls and print only what matters."""

    op = "code"
    code: str
    timeout: float = Field(
        limits.CODE_SECONDS, gt=0, le=limits.CODE_MAX_SECONDS, description="In seconds."
    )

    async def run(self, proc: Process) -> str:
        ran = await proc.code(self.code, timeout=self.timeout)
        return printed(ran.error, ran.stdout, ran.stderr)


class RunCommand(RunsCode):
    """Run a bash command in a sandbox, in the workspace. Its changes to files are kept if all of
    them are permitted. Nothing else lasts: no variable, current folder or background job."""

    op = "exec"
    command: str
    timeout: float | None = Field(None, gt=0, description="In seconds, to raise the usual limit.")
    memory: str | None = Field(None, description="Such as 8GiB, to raise the usual limit.")
    disk: str | None = Field(None, description="Likewise.")
    processes: int | None = Field(None, description="Likewise.")

    async def run(self, proc: Process) -> str:
        try:
            ran = await proc.exec(**self.model_dump())
            said = [ran.error and f"{ran.error} Its changes to files were not kept."]
        except Denied as error:
            if error.result is None:
                raise
            ran, said = error.result, [f"Denied: {error}"]
        streams = [ran.stdout, ran.stderr and f"stderr:\n{ran.stderr}"]
        return "\n".join(
            filter(None, [f"Exit status {ran.exit_code}.", *said, *ran.notes, *streams])
        )


class Fetch(Builtin):
    """Make an HTTP request, and see the status and text of the response."""

    op = "net"
    url: str
    method: str = "GET"
    headers: dict[str, str] | None = None
    body: str | None = None

    async def run(self, proc: Process) -> Titled:
        response = await proc.fetch(self.url, self.method, self.headers, self.body)
        return Titled(f"Status {response.status}.", response.text)


class AskUser(Builtin):
    """Ask a person a question, and wait for the answer."""

    op = "ask"
    question: str

    async def run(self, proc: Process) -> object:
        return await proc.ask(self.question)


BUILTINS: dict[str, type[Builtin]] = {
    "read_file": ReadFile,
    "list_files": ListFiles,
    "search_files": SearchFiles,
    "write_file": WriteFile,
    "edit_file": EditFile,
    "delete_file": DeleteFile,
    "move_file": MoveFile,
    "run_python": RunPython,
    "run_command": RunCommand,
    "fetch": Fetch,
    "ask_user": AskUser,
}
