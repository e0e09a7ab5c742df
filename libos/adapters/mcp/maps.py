"""What a tool's path and URL arguments touch, as actions to judge beside the call itself."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from libos import limits
from libos.adapters.mcp import git
from libos.adapters.mcp.wire import Json, lookalike, part
from libos.adapters.paths import Paths, beneath
from libos.capabilities.action import Action
from libos.errors import Denied, InvalidCall
from libos.kernel.judge import Authority

Map = dict[str, str]
"""The kind of each argument of a tool: a method of Touch or, after `git `, a function of git."""

_IN_REPOSITORY = {"repo_path": "git repository"}
_CHANGES_REPOSITORY = {"repo_path": "git changed"}
# By a tool that tells the server, so that no wrapper or name can hide it. A map only ever adds
# to what is judged. `*` is for tools that later versions add, and for those arguments they have.
SHIPPED: dict[str, dict[str, Map]] = {
    "list_allowed_directories": {
        **{f"read_{what}file": {"path": "read"} for what in ("", "text_", "media_")},
        "read_multiple_files": {"paths": "read"},
        "write_file": {"path": "write"},
        "edit_file": {"path": "edit"},
        "create_directory": {"path": "create"},
        "move_file": {"source": "edit", "destination": "moved"},
        "get_file_info": {"path": "list"},
        "list_directory": {"path": "entries"},
        "list_directory_with_sizes": {"path": "entries"},
        "directory_tree": {"path": "tree"},
        "search_files": {"path": "found"},
        "*": dict.fromkeys(("path", "paths", "source", "destination"), "edit"),
    },
    "git_diff_unstaged": {
        **dict.fromkeys(("git_status", "git_log", "git_branch"), _IN_REPOSITORY),
        **dict.fromkeys(("git_commit", "git_reset", "git_create_branch"), _CHANGES_REPOSITORY),
        "git_diff_unstaged": {"repo_path": "git unstaged"},
        "git_diff_staged": {"repo_path": "git staged"},
        "git_diff": {**_IN_REPOSITORY, "target": "git compared"},
        "git_show": {**_IN_REPOSITORY, "revision": "git shown"},
        "git_add": {**_CHANGES_REPOSITORY, "files": "git added"},
        "git_checkout": {**_CHANGES_REPOSITORY, "branch_name": "git checked_out"},
        "*": {"repo_path": "edit"},
    },
    "fetch": {"*": {"url": "url"}},
    "gzip-file-as-resource": {"gzip-file-as-resource": {"data": "url"}},
}
READS = re.compile(
    r"(read|list|get|search|directory)_\w+|git_(status|log|branch|show|diff\w*)|fetch"
)
"""The tools of the reference servers that change nothing."""


def find(tool: str, given: Iterable[str], tools: Iterable[str], own: bool | Json) -> Map:
    """For a call with the `given` arguments, to a server that has `tools` and its `own` map."""
    if own is False or tool in part(own):
        return part(own, tool)
    found: Map = {}
    for shipped in (maps for sign, maps in SHIPPED.items() if sign in tools):
        others = {name: kind for name, kind in shipped.get("*", {}).items() if name in given}
        found |= shipped.get(tool, others)
    return found


class Touch:
    """Has the `actions`, and the `args` to send: with paths that mean the same to any server."""

    def __init__(
        self, kinds: Map, args: Json, paths: Paths | None, base: str, authority: Authority
    ) -> None:
        self.args, self.base, self.top = {**args}, base, ""
        self.actions: list[Action] = []
        self.sift: Callable[[str], str] | None = None
        self.shown: set[str] = set()  # the entries of listings
        self._paths, self._authority = paths, authority
        if odd := lookalike(args, kinds):
            raise InvalidCall(f"The argument {odd} is spelt in the wrong case.")
        for name, kind in kinds.items():
            value, listed = args.get(name), isinstance(args.get(name), list)
            texts: list[Any] = value if isinstance(value, list) else [value]
            if not all(isinstance(text, str) and "\0" not in text for text in texts):
                raise InvalidCall(f"The argument {name} must be given, as text.")
            if kind.startswith("git "):
                self.args[name] = getattr(git, kind[4:])(self, value)
            else:
                sent = [*map(getattr(self, kind), texts)]
                self.args[name] = sent if listed else sent[0]

    @property
    def paths(self) -> Paths:
        if self._paths is None:
            raise Denied("No file can be reached, as there is no workspace. Name one: --workspace.")
        return self._paths

    def absolute(self, path: str) -> str:
        return _as_on_disk(os.path.abspath(os.path.join(self.base, os.path.expanduser(path))))

    def add(self, op: str, reals: Iterable[str], do: str = "") -> None:
        self.actions += (
            self.paths.action(op, real, do) for real in islice(reals, limits.MCP_PATHS + 1)
        )
        if len(self.actions) > limits.MCP_PATHS:
            raise Denied(f"The call touches over {limits.MCP_PATHS:,} paths. Make it on fewer.")

    def _whole(self, op: str, path: str) -> str:
        """A link itself can be what a write replaces, and a folder stands for all that it holds."""
        path = self.absolute(path)
        reals = self.paths.readings(path)
        named = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        self.add(op, dict.fromkeys([*reals, named] if op == "fs.write" else reals))
        self.add(op, (f"{real}/{each}" for real in reals for each in beneath(real)))
        return path

    def read(self, path: str) -> str:
        return self._whole("fs.read", path)

    def write(self, path: str) -> str:
        return self._whole("fs.write", path)

    def edit(self, path: str) -> str:
        return self.write(self.read(path))

    def create(self, path: str) -> str:
        self.add("fs.write", self.paths.readings(path := self.absolute(path)))
        return path

    def moved(self, path: str) -> str:
        to, source = os.path.realpath(path := self.write(path)), self.args["source"]
        self.add("fs.write", (f"{to}/{each}" for each in beneath(source)))
        return path

    def url(self, url: str) -> str:
        from ada_url import normalize_url

        try:
            url = normalize_url(url)
        except ValueError:
            raise InvalidCall(f"{url[:200]!r} is not a URL.") from None
        if not url.startswith("data:"):
            self.actions.append(Action("net", url, {"method": "GET"}))
        return url

    def list(self, path: str) -> str:
        """As with `proc.fs.list`, a folder passes if something in it could."""
        rule = self._authority.rule
        for real in self.paths.readings(path := self.absolute(path)):
            action = self.paths.action("fs.read", real, "list")
            as_folder = os.path.isdir(real) and rule(action, True)
            free = as_folder and as_folder.verdict == "permit" and not as_folder.uses
            if not free or rule(action).verdict == "permit":
                self.actions.append(action)
        return path

    def _shows(self, path: str) -> bool:
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        name = self.paths.action("fs.read", real).target
        if shows := not self._authority.hides(name, os.path.isdir(real)):
            self.shown.add(name)
        return shows

    def _lines(self, path: str, shown: Callable[[str], bool]) -> str:
        self.sift = lambda text: "\n".join(filter(shown, text.split("\n")))
        return path

    def entries(self, path: str) -> str:
        def shown(line: str) -> bool:
            entry = re.fullmatch(r"\[(?:DIR|FILE)\] (.*?)(?: +[\d.]+ [KMGT]?B)? *", line)
            return not entry or self._shows(os.path.join(path, entry[1]))

        return self._lines(path := self.list(path), shown)

    def found(self, path: str) -> str:
        return self._lines(self.list(path), lambda line: line[:1] != "/" or self._shows(line))

    def tree(self, path: str) -> str:
        def prune(folder: str, entries: Any) -> Any:
            kept = [each for each in entries if self._shows(os.path.join(folder, each["name"]))]
            for each in (each for each in kept if "children" in each):
                each["children"] = prune(os.path.join(folder, each["name"]), each["children"])
            return kept

        path = self.list(path)
        self.sift = lambda text: json.dumps(
            prune(path, json.loads(text)), indent=2, ensure_ascii=False
        )
        return path

    def sifted(self, result: Json) -> Json:
        """A listing without the names that the policy hides."""
        if self.sift and not result.get("isError"):
            texts = [(block, "text") for block in result.get("content", ())]
            for holder, key in (*texts, (part(result, "structuredContent"), "content")):
                if isinstance(holder.get(key), str):
                    holder[key] = self.sift(holder[key])
        return result


def _as_on_disk(path: str) -> str:
    """For a name that isn't there, the filesystem server takes one in another Unicode form."""
    if os.path.lexists(path) or path == os.path.dirname(path):
        return path
    folder, name = _as_on_disk(os.path.dirname(path)), os.path.basename(path)
    if not os.path.lexists(os.path.join(folder, name)) and os.path.isdir(folder):
        wanted = unicodedata.normalize("NFC", name)
        twins = (e for e in os.listdir(folder) if unicodedata.normalize("NFC", e) == wanted)
        name = next(twins, name)
    return os.path.join(folder, name)
