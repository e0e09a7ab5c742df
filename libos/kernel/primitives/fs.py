"""`fs.read` and `fs.write`, on the process's branch of its workspace."""

import os
from contextlib import suppress
from typing import Any

from libos.capabilities.action import Action
from libos.errors import Denied, InvalidCall
from libos.kernel import labels, spares
from libos.kernel.call import Call
from libos.kernel.failures import printable
from libos.kernel.history import INTERNAL
from libos.kernel.judge import Authority
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.memory import gitdata
from libos.memory.branch import Branch
from libos.memory.gitobjects import Withheld
from libos.memory.repositories import is_head
from libos.memory.search import search
from libos.policy.baseline import GIT_OBJECTS

PathLike = str | os.PathLike[str]


class FileCall(Call):
    """`args["do"]` names the method. Its other arguments are text, but for a file's data."""

    def __init__(self, run: Run, do: str, path: PathLike, **args: Any) -> None:
        if isinstance(destination := args.get("destination"), str):
            recordable(destination)
        super().__init__(run, recordable(os.fsdecode(path)), {"do": do, **args})

    def _resolve(self, state: State, follow: bool = True) -> None:
        run = self.run
        if run.workspace is None or state.tree is None:
            raise Denied("No grant reaches any file: this process has no workspace.")
        for name, value in self.args.items():
            if not isinstance(value, (str, bytes) if name == "data" else str):
                raise InvalidCall(f"{name} must be text, not {type(value).__name__}.")
        self.branch = Branch(run.journal.store, run.workspace, state.tree)
        self.path = recordable(self.branch.resolve(_from(state.cwd, self.target), follow))
        self.held = state.labels
        self.authority = run.authority(state, run.journal.account(state), None).frozen()
        self._guarded = guarded(state, self.authority)
        self._withheld: Withheld | None = None

    def _tracked(self, path: str) -> str | None:
        """If `path` is among git's objects, a hidden file that they hold."""
        if not (self._guarded and gitdata.holds(path)):
            return None
        if not self._withheld:
            branch, veils, view = self.branch, self.authority.veils, self.authority.view("fs")
            self._withheld = Withheld(branch.store, branch.folder, self._guarded, veils, view)
        return self._withheld.cause(path)

    def _read(self, path: str, args: dict[str, Any]) -> Action:
        tracked = self._tracked(path)
        return Action("fs.read", path, {**args, "tracked": printable(tracked)} if tracked else args)

    def annotate(self, actions: list[Action], notes: dict[str, Any]) -> None:
        super().annotate(actions, notes)
        if len(actions) > 1:
            notes["also"] = also(actions[1:])
        if self.folder:
            notes["folder"] = True


def guarded(state: State, authority: Authority) -> str | None:
    """The branch's first tree, unless the policy lets git's objects show what is hidden."""
    return state.trees[0][1] if state.trees and authority.policy.rule(GIT_OBJECTS) else None


def recordable(text: str) -> str:
    if (shown := printable(text)) != text:
        raise InvalidCall(
            f"'{shown[:200]}' is not valid UTF-8, so a call can't name it. "
            "A command can reach such a file, with a wildcard."
        )
    return text


def _from(folder: str, path: str) -> str:
    return path if folder == "." else os.path.join(folder, path)


def also(actions: list[Action]) -> list[list[Any]]:
    return [[op, os.fsencode(path), args] for op, path, args in actions]


class FileRead(FileCall):
    op = "fs.read"

    def actions(self, state: State) -> list[Action]:
        self._resolve(state)
        self.folder = self.args["do"] != "read" and self.branch.kind(self.path) == "folder"
        return [self._read(self.path, self.args)]

    def perform(self) -> Any:
        branch, path = self.branch, self.path
        policy, actor, veils = self.authority.policy, self.run.origin.actor, self.authority.veils
        if self.args["do"] == "list":
            above, hides = "" if path == "." else f"{path}/", self.authority.hides
            shown = {
                above + name: printable(name) + "/" * (kind == "folder")
                for name, kind in branch.list(path)
                if not (hides(above + name, kind == "folder") or self._tracked(above + name))
            }
            # Whoever can add a file chooses its name. That of a labelled folder is the user's.
            named = [each for each, name in shown.items() if not name.endswith("/")]
            applied = labels.listed(branch, path, shown)
            self.extras |= labels.marks(labels.of_entries(policy, actor, self.op, named), applied)
            return [*shown.values()]
        if not self.folder:
            self.extras |= labels.marks(set(), labels.stained(branch, path))
        else:
            sourced = labels.beneath(policy, actor, branch, path, veils, self.held)
            self.extras |= labels.marks(sourced, labels.stained(branch, path, veils))
        if self.args["do"] == "read":
            return branch.read(path)
        files = branch.contents(
            path, lambda file: not (self.folder and (veils(file, False) or self._tracked(file)))
        )
        found = search(files, self.args["pattern"])
        return [{**match, "path": printable(match["path"])} for match in found]


class FileWrite(FileCall):
    op = "fs.write"
    effect = INTERNAL

    def __init__(self, run: Run, do: str, path: PathLike, **args: Any) -> None:
        super().__init__(run, do, path, **args)
        self.heavy = do != "write"  # its work grows with a file or folder, whose size it can't tell

    def actions(self, state: State) -> list[Action]:
        do = self.args["do"]
        self._resolve(state, follow=do in ("write", "edit"))
        actions = [self._change(self.path, self.args)]
        if do == "write":
            return actions
        # An edit's errors tell what a file holds, and a move would carry it past a rule.
        read, remove, create = {"do": "read"}, {"do": "delete"}, {"do": "write"}
        if do == "edit":
            return [*actions, self._read(self.path, read)]
        kind = self.branch.kind(self.path)
        files = [*self.branch.walk(self.path, live=True)] if kind else []
        actions += [self._change(path, remove) for path in files if path != self.path]
        if do == "move":
            self._to = to = self.branch.resolve(
                _from(state.cwd, self.args["destination"]), follow=False
            )
            moved = dict.fromkeys([to, *(to + path.removeprefix(self.path) for path in files)])
            actions += [self._read(path, read) for path in files]
            actions += [self._change(path, create) for path in moved]
        return actions

    def _change(self, path: str, args: dict[str, Any]) -> Action:
        """A file named HEAD is excused from `baseline-git` as it is for a command."""
        folded = f"/{path.casefold()}"
        if folded.endswith("/head") and ".git/" not in folded:
            with suppress(OSError):  # as for a link, which is never excused
                if self._makes_no_repository(path, args):
                    args = {**args, "inert": True}
        return Action(self.op, path, args)

    def _makes_no_repository(self, path: str, args: dict[str, Any]) -> bool:
        if args["do"] in ("delete", "move"):
            return True
        if (data := args.get("data")) is not None:
            return not is_head(data.encode() if isinstance(data, str) else data)
        source = path if args["do"] == "edit" else self.path + path.removeprefix(self._to)
        if self.branch.kind(source) == "folder":
            return True
        if self.authority.veils(source, False):  # the verdict must not tell what it holds
            return False
        data = self.branch.read(source)
        with suppress(ValueError):  # an edit that can't be made fails by itself
            data = _edit(path, data, args) if args["do"] == "edit" else data
        return not is_head(data)

    def perform(self) -> None:
        branch, path, args = self.branch, self.path, self.args
        if args["do"] in ("edit", "move"):
            self.extras |= labels.marks(set(), labels.stained(branch, path))
        match args["do"]:
            case "write":
                data = args["data"]
                branch = branch.write(path, data.encode() if isinstance(data, str) else data)
            case "edit":
                branch = branch.write(path, _edit(path, branch.read(path), args))
            case "delete":
                branch = branch.delete(path)
            case _:
                branch = branch.move(path, self._to, self.authority.hides)
        self.extras["tree"] = branch.tree
        spares.follow(self.run, branch.tree)


def _edit(path: str, data: bytes, args: dict[str, str]) -> bytes:
    old, new = args["old"].encode(), args["new"].encode()
    if not old or (count := data.count(old)) == 0:
        raise ValueError(f"{path} does not hold the text to replace. Read it and copy it exactly.")
    if count > 1:
        raise ValueError(f"{path} holds that text {count} times. Include more of its surroundings.")
    return data.replace(old, new)
