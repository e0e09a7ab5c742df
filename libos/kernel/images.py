"""Images: the file that says what an agent is, and the host code that it names."""

# ruff: noqa: RUF012 (nothing changes the values of an Image, so they can share their defaults)

import importlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from libos import limits
from libos.audit.values import canonical
from libos.capabilities.budget import parse_budget
from libos.capabilities.grants import Grant
from libos.documents import Document, Problem, read_text, strays, unknown
from libos.errors import BadInput
from libos.kernel import enclosure, settings, skills
from libos.kernel.failures import summary
from libos.kernel.importing import import_file
from libos.kernel.siblings import check_imports
from libos.kernel.tools import HostTool, by_name, host_tool
from libos.models.providers import check_name

if TYPE_CHECKING:
    from libos.kernel.process import Process

LOOP = "libos.tools.loop"  # the program of a `model:` image; a layer above this one
COMMAND = "libos.kernel.command"
MCP = "libos.adapters.mcp.imaged"  # likewise above


_TEXTS = ("name", "program", "model", "command", "instructions", "mcp", "policy")
_LISTS = {"command": str, "tools": str, "grants": dict}
_FORMS = {str: "must be text; put it in quotes", dict: "must be a mapping of `key: value` lines"}


class Image(NamedTuple):
    """Not a pydantic model, whose import would be a third of the time of `agentctl run`."""

    name: str | None = None
    program: str | None = None
    model: str | None = None
    command: str | list[str] | None = None
    instructions: str = ""
    tools: list[str] = []
    mcp: str | None = None
    policy: str | None = None
    grants: list[dict[str, Any]] | None = None
    budget: dict[str, Any] = {}
    sandbox: Any = {}
    limits: Any = {}
    env: Any = []
    expose: Any = []
    forward: Any = []
    secrets: Any = {}
    priority: Any = None
    weight: Any = None
    resources: Any = None
    prices: Any = None
    schemas: Any = None
    window: Any = None
    skills: Any = None

    def settings(self) -> dict[str, Any]:
        return {key: value for key in settings.KEYS if (value := getattr(self, key)) is not None}

    def enclosure(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in enclosure.KEYS}


def parse(document: Document) -> Image:
    if not isinstance(data := document.data, dict):
        raise document.error([((), _FORMS[dict] + ", but the file is empty" * (data is None))])
    # A key with nothing after it is a key left out, unless that would allow more.
    optional = {*Image._fields} - {"grants", "policy"}
    said = {key: value for key, value in data.items() if value is not None or key not in optional}
    most = limits.DOCUMENT_PROBLEMS + 1
    if problems := [*islice(_misfits(said), most)] or [*islice(_problems(Image(**said)), most)]:
        raise document.error(problems)
    return Image(**said)


def implied_grants(image: Image, tools: Iterable[str]) -> list[dict[str, Any]]:
    return (
        [{"op": "tool", "target": name} for name in tools]
        + ([{"op": "model", "target": image.model}] if image.model else [])
        + ([{"op": "exec", "target": "*"}] if image.command else [])
    )


def budget_of(image: Image) -> dict[str, Any]:
    return ({"calls": limits.MODEL_CALLS} if image.model else {}) | image.budget


def files_of(folder: Path, reference: str) -> list[Path]:
    """Those that a program or a tool is read from."""
    if reference.endswith(".wasm"):
        return [folder / reference, (folder / reference).with_suffix(".json")]
    return [folder / reference.rpartition(":")[0]]


def digest_of(image: Image, code: Iterable[Path] = ()) -> str:
    """Of what it says and of the code that it names, however it is laid out and wherever it is."""
    files = [sha256(path.read_bytes()).digest() for path in code if path.exists()]
    said = {key: it for key, it in image._asdict().items() if it != Image._field_defaults[key]}
    return sha256(canonical([said, files])).hexdigest()


class Loaded:
    """An image with its code imported."""

    def __init__(self, path: Path, image: Image, fault: Callable[[Problem], BadInput]) -> None:
        """`path` is the image's file or, if it has none, the folder that its paths start from."""
        self.path, self.image = path, image
        self.folder, self.files = (path, []) if path.is_dir() else (path.parent, [path])
        self._fault = fault
        self._modules: dict[str, HostTool] = {}
        functions = [self._tool(("tools", at), ref) for at, ref in enumerate(image.tools)]
        try:
            self.tools: dict[str, HostTool] = by_name(functions) | self._modules
        except BadInput as error:
            raise fault((("tools",), str(error))) from None
        self.references = {
            host_tool(function).name: str(self.folder / reference)
            for function, reference in zip(functions, image.tools, strict=True)
        }
        if image.program is None:
            self._main = importlib.import_module(LOOP if image.model else COMMAND).main
        else:
            self._main = self._find(("program",), image.program)
        check_imports(self.files)
        self.servers = image.mcp and os.path.abspath(self.folder / image.mcp)
        self.files += [Path(self.servers)] if self.servers else []
        try:
            inspect.signature(self._main).bind("proc", "goal")
            fits = inspect.iscoroutinefunction(self._main)
        except TypeError:
            fits = False
        if not fits:
            raise fault((("program",), "must be `async def main(proc, goal)`"))

    def program(self, proc: "Process", goal: str) -> Any:
        """Its record names its MCP servers, as a child may have its parent's."""
        if file := proc.run.spec["image"].get("mcp"):
            return importlib.import_module(MCP).run(file, self._main, proc, goal)
        return self._main(proc, goal)

    @cached_property
    def targets(self) -> list[str]:
        """Of all its tools."""
        servers = importlib.import_module(MCP).names(self.servers) if self.servers else ()
        return [*self.tools, *(f"{server}/*" for server in servers)]

    @classmethod
    def read(cls, file: str | os.PathLike[str] | Mapping[str, Any]) -> "Loaded":
        if isinstance(file, Mapping):
            document, file = Document(file, "image"), Path.cwd()
        else:
            document = Document(read_text(Path(file)), os.fspath(file))
        image = parse(document)
        return cls(Path(file).absolute(), image, lambda problem: document.error([problem]))

    @classmethod
    def recorded(cls, spec: dict[str, Any]) -> "Loaded":
        """The image as it was at the start, with its code as it is now."""
        fields = {key: value for key, value in spec.items() if key != "path"}
        path = Path(spec["path"])
        return cls(path, Image(**fields), lambda problem: BadInput(f"{path}: {problem[1]}"))

    @cached_property
    def digest(self) -> str:
        named = filter(None, (self.image.program, *self.image.tools))
        files = [file for each in named for file in files_of(self.folder, each)]
        return digest_of(self.image, files + ([Path(self.servers)] if self.servers else []))

    @cached_property
    def _settings(self) -> dict[str, Any]:
        given = self.image.settings()
        if "skills" in given:
            given["skills"] = [os.path.abspath(self.folder / each) for each in given["skills"]]
            try:
                skills.discover(given["skills"])
            except BadInput as error:
                raise self._fault((("skills",), str(error))) from None
        return given

    def spec(self) -> dict[str, Any]:
        """The image's part of a start record."""
        image = self.image
        targets = self.targets  # which checks the file of servers
        implied = implied_grants(image, targets if image.grants is None else ())
        keys = ("program", "model", "command", "instructions", "tools")
        kept = {key: getattr(image, key) for key in keys}
        kept |= {"mcp": self.servers} if self.servers else {}
        return {
            "name": image.name or self.path.stem,
            "image": {"path": str(self.path), **kept},
            "grants": [*(image.grants or ()), *implied],
            "enclosure": enclosure.settle(image.enclosure(), self.folder),
            "settings": self._settings,
            "digest": self.digest,
            "grants_left_out": image.grants is None,
            "budget": budget_of(image),
        }

    def _tool(self, where: tuple[str | int, ...], reference: str) -> Any:
        if not reference.endswith(".wasm"):
            return self._find(where, reference)
        from libos.kernel.wasi_tools import WasiTool

        try:
            tool = WasiTool(self.folder / reference)
        except BadInput as error:
            raise self._fault((where, str(error))) from None
        self._modules[tool.name] = tool
        self.files += files_of(self.folder, reference)
        return tool.function

    def _find(self, where: tuple[str | int, ...], reference: str) -> Any:
        file, _, name = reference.rpartition(":")
        path = self.folder / file
        if not file.endswith(".py") or not name.isidentifier():
            raise self._fault((where, f"write FILE.py:FUNCTION, not {reference!r}"))
        if not path.is_file():
            raise self._fault((where, f"there is no file {path}"))
        try:
            module = import_file(path)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
            raise self._fault((where, f"{file}{''.join(lines[-1:])}: {summary(error)}")) from error
        self.files.append(path)
        if not callable(function := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise self._fault((where, f"{file}: {unknown('function', name, known)}"))
        return function


def _misfits(said: dict[str, Any]) -> Iterator[Problem]:
    """Keys that are unknown, and values of the wrong type."""
    yield from strays(said, Image._fields)
    for key, value in said.items():
        if value is None and key in Image._fields:
            yield (key,), "is empty; fill it in or remove the key"
        elif key in _LISTS and isinstance(value, list):
            odd = (at for at, item in enumerate(value) if not isinstance(item, _LISTS[key]))
            yield from (((key, at), _FORMS[_LISTS[key]]) for at in odd)
        elif key in _TEXTS and not isinstance(value, str):
            yield (key,), _FORMS[str]
        elif key in _LISTS and key not in _TEXTS:
            yield (key,), "must be a list, with a dash before each item"
        elif key == "budget" and not isinstance(value, dict):
            yield (key,), _FORMS[dict]


def _problems(image: Image) -> Iterator[Problem]:
    kinds = [key for key in ("program", "model", "command") if getattr(image, key) is not None]
    if len(kinds) != 1:
        choice = "`program: FILE.py:FUNCTION`, `model: PROVIDER:NAME` and `command: COMMAND`"
        yield tuple(kinds[-1:]), f"an image has exactly one of {choice}"
    if image.command is not None and not "".join(image.command).strip():
        yield ("command",), "is empty"
    yield from enclosure.problems(image.enclosure())
    yield from settings.problems(image.settings())
    if image.mcp and image.command is not None:
        yield ("mcp",), "a `command:` image has no tools; run its servers as part of the command"
    if image.instructions and image.model is None:
        yield ("instructions",), "only a `model:` image has instructions"
    for at, spec in enumerate(image.grants or ()):
        for location, message in Grant.problems(spec):
            yield ("grants", at, *location), message
    try:
        if image.model is not None:
            check_name(image.model)
    except BadInput as error:
        yield ("model",), str(error)
    for name, amount in image.budget.items():
        try:
            parse_budget({name: amount})
        except BadInput as error:
            yield ("budget", name), str(error).partition(": ")[2]
