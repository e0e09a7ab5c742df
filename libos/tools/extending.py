"""The tools with which a model extends itself."""

from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from libos.errors import InvalidCall
from libos.kernel import registry
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.tools.builtin import Builtin, RunsCode, granted, grants_of, printed

_SCRIPTS = {".py": "python", ".js": "javascript"}


class RegisterTool(RunsCode):
    """Write a tool, which is yours to call from your next turn on if it passes its tests. The
    source defines a function with the tool's name, which returns the result: in Python
    `def name(a, b)`, in JavaScript `function name({a, b})`. It runs in a sandbox, and reaches
    files and other tools through `libos`, as your other code does. Tests make real calls."""

    op = "register"
    also = "code"
    changes_catalog = True
    name: str
    description: str
    source: str
    parameters: dict[str, Any] = Field(description="The JSON Schema of the object of arguments.")
    tests: list[dict[str, Any]] = Field(description='Each is {"args": {...}, "result": ...}.')
    language: str = Field("python", description="python or javascript.")

    async def run(self, proc: Process) -> str:
        given = self.model_dump(exclude={"parameters"})
        await proc.register_tool(**given, schema=self.parameters)
        if not registry.covered(grants_of(await proc.catalog()), "tool", self.name):
            return f"Registered {self.name}, but no grant lets you call it."
        return f"Registered {self.name}."


class RegisterImage(Builtin):
    """Define a kind of agent, which you can then start by its name. It can't have more than you."""

    op = "register"
    also = "spawn"
    changes_catalog = True
    name: str
    image: dict[str, Any] = Field(
        description="`model` and `instructions`, or `command`; and optionally `tools` (names of "
        "yours), `grants` and `budget`."
    )

    async def run(self, proc: Process) -> str:
        await proc.register_image(self.name, self.image)
        return f"Registered {self.name}."


class RunJavaScript(RunsCode):
    """Run JavaScript in a sandbox and see what `console.log` prints. Each run starts afresh, with
    no modules, timers or Node APIs. Use `libos.fs.read(path)`, `libos.fs.write(path, text)` and
    `libos.call("name", {argument: value})`, which have the same permissions as your tools."""

    op = "code"
    code: str

    @classmethod
    def offered(cls, catalog: Json) -> bool:
        """Python does the same job and needs no extra, so a grant has to ask for this by name."""
        coding = (grant for grant in grants_of(catalog) if "code" in grant.ops)
        return any("javascript" in grant.selector.targets for grant in coding)

    async def run(self, proc: Process) -> str:
        ran = await proc.code(self.code, "javascript")
        return printed(ran.error, ran.stdout, ran.stderr)


class LoadSkill(Builtin):
    """Read the instructions of a skill before a task that it fits, or another file of it."""

    op = "skill"
    name: str
    file: str = Field("SKILL.md", description="A path within the skill.")

    @classmethod
    def offered(cls, catalog: Json) -> bool:
        return bool(catalog.get("skills"))

    @classmethod
    def describe(cls, catalog: Json) -> str:
        return "Skills:" + "".join(f"\n{name}: {it}" for name, it in catalog["skills"].items())

    async def run(self, proc: Process) -> str:
        text = await proc.read_skill(self.name, self.file)
        if self.file != "SKILL.md":
            return text
        return f"{text}\n[The skill's files: {', '.join(await proc.list_skill(self.name))}]"


class RunSkillScript(RunsCode):
    """Run a script of a skill in a sandbox, with your own permissions, and see what it prints."""

    op = "skill"
    name: str = Field(description="Of the skill.")
    script: str = Field(description="A path within the skill, ending in .py, .js or .sh.")
    args: list[str] = Field([], description="Its command-line arguments.")

    @classmethod
    def offered(cls, catalog: Json) -> bool:
        return LoadSkill.offered(catalog) and not granted(catalog).isdisjoint(("code", "exec"))

    async def run(self, proc: Process) -> str:
        suffix, argv = PurePosixPath(self.script).suffix.lower(), [self.script, *self.args]
        if suffix not in (*_SCRIPTS, ".sh"):
            raise InvalidCall("Only a .py, .js or .sh script can run.")
        source = await proc.read_skill(self.name, self.script)
        if suffix in _SCRIPTS:
            ran = await proc.code(source, _SCRIPTS[suffix], argv=argv)
            return printed(ran.error, ran.stdout, ran.stderr)
        ended = await proc.exec(["bash", "-c", source.replace("\r\n", "\n"), *argv])
        status = f"Exit status {ended.exit_code}." if ended.exit_code else None
        return printed(ended.error or status, ended.stdout, ended.stderr)


TOOLS: dict[str, type[Builtin]] = {
    "register_tool": RegisterTool,
    "register_image": RegisterImage,
    "run_javascript": RunJavaScript,
    "load_skill": LoadSkill,
    "run_skill_script": RunSkillScript,
}
