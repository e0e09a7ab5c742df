"""Which servers to front: one from the command line, or a file of them, ours or a client's."""

import os
import re
import shlex
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

from libos import limits
from libos.audit.store import URL_VARIABLE
from libos.capabilities.allowances import parse_limit
from libos.capabilities.budget import parse_budget
from libos.capabilities.durations import parse_duration
from libos.capabilities.grants import Grant
from libos.documents import Document, Location, Problem, read_text, unknown
from libos.errors import BadInput

FRONTING = "LIBOS_MCP_FRONTING"  # the file of the gateway that started this OS process
TOKEN = "LIBOS_MCP_TOKEN"
REFERENCE = re.compile(r"\b(server-filesystem|mcp[-_]server[-_](git|fetch))\b")
KINDS = ("read", "write", "edit", "list", "url")
_INHERITED = re.compile(
    "HOME|LANG|LOGNAME|PATH|SHELL|TERM|TMPDIR|USER|(?i:(HTTPS?|NO)_PROXY)"
    "|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE"
)
_LAUNCHERS = re.compile(r"(npx|bunx?|pnpm|dlx|uvx?|pipx|docker|run|node|deno|python[\d.]*|-.*)")
# Other clients' keys that take nothing away from a server, and so are safe to pass over.
_FOREIGN = "type transport transportType description autoApprove alwaysAllow timeout trust name"


class Server(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    command: str | list[str] = []
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str = ""
    headers: dict[str, str] = {}
    sandbox: bool | list[str] = False
    map: bool | dict[str, dict[str, str]] = True
    reads: list[str] = []

    @property
    def words(self) -> list[str]:
        command = self.command
        if isinstance(command, str):
            whole = self.args or os.path.exists(os.path.join(self.cwd, command))
            command = [command] if whole else shlex.split(command)
        return [*command, *self.args]

    @property
    def folder(self) -> str | None:
        """The first that a reference server is given to work in."""
        words = self.words
        after = next((at + 1 for at, w in enumerate(words) if REFERENCE.search(w)), len(words))
        named = (os.path.join(self.cwd, os.path.expanduser(word)) for word in words[after:])
        return next((os.path.realpath(each) for each in named if os.path.isdir(each)), None)


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    servers: dict[str, Server] = Field(
        default={}, validation_alias=AliasChoices("servers", "mcpServers")
    )
    builtin: bool = False
    policy: str | None = None
    workspace: str | None = None
    others: list[str] = []
    grants: list[dict[str, Any]] | None = None
    budget: dict[str, Any] = {}
    wait: float = limits.MCP_WAIT_SECONDS
    max_result: int = Field(default=limits.MCP_RESULT_BYTES, ge=1024, le=limits.MCP_MESSAGE_BYTES)

    @field_validator("wait", mode="before")
    @classmethod
    def _seconds(cls, value: Any) -> float:
        return seconds(value)

    @field_validator("max_result", mode="before")
    @classmethod
    def _bytes(cls, value: Any) -> int:
        return parse_limit("output", value)

    @field_validator("budget")
    @classmethod
    def _budget(cls, value: dict[str, Any]) -> dict[str, Any]:
        parse_budget(value)
        return value


def seconds(value: object) -> float:
    return 0 if str(value) == "0" else parse_duration(value) / 1000


def from_words(words: list[str], name: str | None, sandbox: bool | list[str]) -> dict[str, Server]:
    """The name comes from the command, as a server's own word for itself isn't trusted."""
    if len(words) == 1 and re.match("https?://", words[0]):
        if sandbox:
            raise BadInput("Only a server that is a command can run in the sandbox.")
        return {_name(name or urlsplit(words[0]).hostname or "server"): Server(url=words[0])}
    programs = (os.path.basename(word) for word in words)
    program = next((each for each in programs if each and not _LAUNCHERS.fullmatch(each)), "")
    stem = re.sub(r"^(mcp[-_])?(server[-_])?|(\.\w+$|[@=].*)", "", program)
    env = {} if sandbox else {k: v for k, v in os.environ.items() if k not in (TOKEN, URL_VARIABLE)}
    server = Server(command=words, env=env, cwd=os.getcwd(), sandbox=sandbox)
    return {_name(name or stem or "server"): server}


def read(file: str | Path, live: bool = True) -> Config:
    """Paths start from the file's folder. Unless `live`, variables are left as they are."""
    path = Path(file).absolute()
    if os.environ.get(FRONTING) == os.path.realpath(path):
        raise BadInput(f"{file} lists the gateway itself. Keep its servers in another file.")
    document = Document(read_text(Path(file)), os.fspath(file))
    data, problems = document.data, list[Problem]()
    key = "mcpServers" if isinstance(data, dict) and "mcpServers" in data else "servers"
    if isinstance(data, dict):
        if key != "servers" or "inputs" in data:  # a client's file, with settings of its own
            for other in [*data.keys() - {key}]:
                close = get_close_matches(other.lower(), Config.model_fields, cutoff=0.8)
                if not (close or "policy" in other.lower()):
                    del data[other]
        for name in (name for name in ("policy", "grants") if data.get(name, 1) in (None, "")):
            problems.append(((name,), "is empty; fill it in or remove the key"))
        servers = data[key] if isinstance(data.get(key), dict) else {}
        for name in [name for name, entry in servers.items() if isinstance(entry, dict)]:
            entry = servers[name]
            off, on = entry.pop("disabled", False), entry.pop("enabled", True)
            if not (isinstance(off, bool) and isinstance(on, bool)):
                problems.append(((key, name), "`disabled` and `enabled` are true or false"))
            elif off or not on:
                del servers[name]
            else:
                _tidy(entry, (key, name), problems, live)
    if problems:
        raise document.error(problems)
    config = document.validate(Config)
    for at, spec in enumerate(config.grants or ()):
        problems += [(("grants", at, *where), why) for where, why in Grant.problems(spec)]
    given, config.servers = config.servers, {}
    for name, server in given.items():
        server.cwd = _beside(path, server.cwd)
        inherited = {k: v for k, v in os.environ.items() if _INHERITED.fullmatch(k)}
        if not server.sandbox:
            server.env = inherited | server.env | {FRONTING: os.path.realpath(path)}
        if why := _problem(server, live):
            problems.append(((key, name), why))
        if config.servers.setdefault(_name(name), server) is not server:
            problems.append(((key, name), f"two servers are named {_name(name)}; rename one"))
    if not (given or config.builtin):
        problems.append(((), "there is no server; list some under `servers` or `mcpServers`"))
    if problems:
        raise document.error(problems)
    config.policy = config.policy and _beside(path, config.policy)
    config.workspace = config.workspace and _beside(path, config.workspace)
    config.others = [_beside(path, each) for each in config.others]
    return config


def _beside(file: Path, path: str) -> str:
    return os.path.abspath(file.parent / os.path.expanduser(path))


def _name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)


def _tidy(entry: dict[str, Any], where: Location, problems: list[Problem], live: bool) -> None:
    """In place, so that the document still knows the lines."""

    def text(value: Any, at: Location) -> Any:
        def variable(match: re.Match[str]) -> str:
            name, has_default, default = match[1].removeprefix("env:").partition(":-")
            known = {"workspaceFolder": os.getcwd(), **os.environ}
            if name == URL_VARIABLE:
                problems.append((at, f"{name} opens the log; give the server a URL of its own"))
            elif name not in known and not has_default:
                problems.append((at, f"the variable {name} is not set; export it"))
            return known.get(name) or default

        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                value[key] = text(value[key], (*at, key))
        elif isinstance(value, bool | int | float):
            return str(value).lower()
        elif isinstance(value, str) and live:
            return re.sub(r"\$\{([^}]+)\}", variable, value)
        return value

    if "sse" in (entry.get("type"), entry.get("transport"), entry.get("transportType")):
        problems.append((where, "HTTP+SSE is not supported; give its streamable HTTP address"))
    for key, value in [*entry.items()]:
        if key in _FOREIGN.split() or (value is None and key != "sandbox"):
            del entry[key]
        elif key in ("serverUrl", "httpUrl") and "url" not in entry:
            entry["url"] = text(entry.pop(key), where)
        elif key not in Server.model_fields:
            problems.append(((*where, key), unknown("key", key, Server.model_fields)))
        elif key == "map" and isinstance(value, dict):
            for tool, kinds in value.items():
                if not (isinstance(kinds, dict) and all(each in KINDS for each in kinds.values())):
                    problems.append(((*where, key, tool), f"give each argument one of {KINDS}"))
        elif not isinstance(value, bool):
            entry[key] = text(value, (*where, key))


def _problem(server: Server, live: bool) -> str | None:
    try:
        if any(server.words[:1] if server.command else ()) == bool(server.url):
            return "a server has either a `command` or a `url`"
    except ValueError as error:
        return f"the command can't be split into words: {error}"
    if "\xa0" in "".join(server.words[:1]):
        return "the command has a no-break space; use a plain one"
    if server.url and server.sandbox:
        return "only a server that is a `command` can run in the sandbox"
    if live and server.url and not re.match("https?://[^/]", server.url, re.IGNORECASE):
        return "a `url` starts with http:// or https://"
    if not all(f"{k}{v}".isascii() and f"{k}{v}".isprintable() for k, v in server.headers.items()):
        return "a header is one line of ASCII"
    return None
