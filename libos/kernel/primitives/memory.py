"""`memory.read` and `memory.write`, and `proc.memory`."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from libos import limits
from libos.audit.records import Leaf
from libos.audit.values import freeze, thaw
from libos.capabilities.action import Action
from libos.errors import BadInput, Conflict, InvalidCall, LibosError, StoreError
from libos.kernel import labels, objects
from libos.kernel.call import Call
from libos.kernel.history import INTERNAL, READ
from libos.kernel.primitives.fs import FileRead, FileWrite, PathLike
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.kernel.tools import simplify
from libos.memory.objects import Found, Page, Version

if TYPE_CHECKING:
    from libos.kernel.process import Process

_GET = {"do": "get"}


def _name(state: State, key: Any, args: Leaf, whole: bool = True) -> str:
    try:
        objects.check_arguments(args)
        return objects.name_of(state, key, whole)
    except BadInput as error:
        raise InvalidCall(str(error)) from None


def _check_size(key: str, size: int) -> None:
    if size > limits.OBJECT_BYTES:
        raise ValueError(f"{key} would be over {limits.OBJECT_BYTES // limits.MIB} MiB. Split it.")


def _write(call: Call, name: str, value: Any, how: Leaf) -> int:
    """Append the next version. `how` is for its leaf; with none, the value goes in its payload."""
    journal, state = call.run.journal, call.run.state()
    seen = objects.seen_by(journal, state)
    last, key = seen.find(name), call.args.get("into", call.target)
    number = last.leaf["version"] if last else 0
    current = 0 if last and last.deleted else number
    if call.args.get("version", current) != current:
        now = f"is at version {current}" if current else "does not exist"
        raise Conflict(f"{key} {now}, so it was not changed. Read it and try again.", [key])
    if "deleted" not in how:
        objects.check_type(journal, state, key, value)
    elif not current:
        return 0
    leaf = {"kind": "object", "step": call.number, "world": seen.layers[0][0], **how}
    leaf |= {"version": number + 1, **labels.carries(state)}
    leaf |= {"follows": last.position} if last else {}
    payload = freeze({"name": name} | ({} if how else {"value": value}))
    seen.add(Found(journal.append(state, leaf, payload), leaf, name), value)
    return int(number + 1)


def _heard(call: Call, versions: Iterable[Version | None]) -> None:
    for each in filter(None, versions):
        labels.hear(call, each.pid, each.record, each.labels)


class MemoryCall(Call):
    effect = INTERNAL

    def __init__(self, run: Run, key: str, do: str, **args: Any) -> None:
        given = {name: it for name, it in args.items() if it is not None or name == "value"}
        super().__init__(run, key, {"do": do, **given}, simplify)
        self._written, self.judged = key, "/" in self.target

    def actions(self, state: State) -> list[Action]:
        key = self.target if isinstance(self._written, str) else self._written
        self.name = _name(state, key, self.args, whole=not self.folder)
        return super().actions(state)


class Write(MemoryCall):
    op = "memory.write"
    charged = True

    def perform(self) -> int:
        if self.args["do"] == "delete":
            return _write(self, self.name, None, {"deleted": 1})
        _check_size(self.target, len(self.frozen))
        return _write(self, self.name, self.args["value"], {"put": self.step.call})


class Get(MemoryCall):
    op = "memory.read"

    def perform(self) -> Leaf | None:
        seen = objects.seen_by(self.run.journal, self.run.state())
        found = seen.read(self.name, self.args.get("version"))
        _heard(self, [found])
        return vars(found) if found else None

    def present(self, value: Any, notes: Any) -> Version | None:
        return Version(**value) if value else None


class Browse(MemoryCall):
    """It may have much to skip, so it holds up no writer in another OS process."""

    op = "memory.read"
    effect = READ

    def actions(self, state: State) -> list[Action]:
        self.folder = self.args["do"] != "history"
        self._authority = self.run.authority(state, self.run.journal.account(state), None).frozen()
        return super().actions(state)

    def _shows(self, name: str) -> bool:
        """As with files: a key is listed unless denied, and searched only if free to be read."""
        if not self.judged:
            return True
        ruling = self._authority.rule(Action(self.op, name, _GET))
        if self.args["do"] == "list":
            return ruling.verdict != "deny"
        return ruling.verdict == "permit" and not ruling.uses

    def perform(self) -> list[Any]:
        entries, more = self.run.journal.read(self._show)
        return [[*map(vars, entries)], more]

    def _show(self, _: None) -> Page:
        run, page = self.run, self._page()
        _heard(self, page.entries)
        keys = (each.key for each in page.entries if self.judged)
        labels.take(self, labels.of_entries(run.policy, run.origin.actor, self.op, keys))
        return page

    def _page(self) -> Page:
        seen = objects.seen_by(self.run.journal, self.run.state())
        paging = self.args.get("after"), self.args.get("limit", limits.PAGE_ENTRIES)
        if self.args["do"] == "history":
            return seen.history(self.name, *paging)
        if self.args["do"] == "list":
            return seen.listing(self.name, self._shows, *paging)
        return seen.search(self.args.get("query", ""), self.name, self._shows, *paging)

    def present(self, value: Any, notes: Any) -> Page:
        return Page([Version(**entry) for entry in value[0]], value[1])


class Load(FileRead):
    """It is judged as reading the file, and as a `put` of what that holds."""

    effect = INTERNAL

    def actions(self, state: State) -> list[Action]:
        actions, key = super().actions(state), self.args["into"]
        self._name = _name(state, key, {})
        put = {"do": "put"}
        if "/" in key and not self.authority.hides(self.path, False):
            try:
                put["value"] = self._content()
            except StoreError:
                raise
            except (OSError, ValueError, LibosError):
                pass  # `perform` says so, if the call is permitted
        return actions + [Action("memory.write", key, put)] * ("/" in key)

    def contents(self, actions: list[Action]) -> Leaf:
        put = actions[-1].args
        shown = "value" in put and not self.authority.veils(self.path, False)
        return {"value": put["value"]} if shown else {}

    def _content(self) -> Any:
        value: Any = self.branch.read(self.path)
        _check_size(self.args["into"], len(value))
        if "as" in self.args:
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{self.path} is not JSON: {error}.") from None
        else:
            with suppress(UnicodeDecodeError):
                value = value.decode()
        return thaw(self.run.discreet(freeze(value, self.path)))

    def perform(self) -> int:
        if marks := labels.marks(set(), labels.stained(self.branch, self.path)):
            self.run.journal.append(self.run.state(), {"kind": "label", **marks})
        return _write(self, self._name, self._content(), {})


class Save(FileWrite):
    """It is judged as a `get` first, so that a rule about a file's data can reveal nothing."""

    def actions(self, state: State) -> list[Action]:
        (write,), key = super().actions(state), self.args["from"]
        seen = objects.seen_by(self.run.journal, state)
        self._found = seen.read(_name(state, key, {}), None)
        self._data = self._found.value if self._found else ""
        if not isinstance(self._data, str | bytes):
            try:
                self._data = json.dumps(self._data, ensure_ascii=False, indent=2) + "\n"
            except (TypeError, ValueError):
                self._data = None
        write = write._replace(args={**self.args, "data": self._data or ""})
        return [Action("memory.read", key, _GET)] * ("/" in key) + [write]

    def contents(self, actions: list[Action]) -> Leaf:
        shown = all(self.authority.rule(read).verdict == "permit" for read in actions[:-1])
        return {"data": self._data} if shown else {}

    def annotate(self, actions: list[Action], notes: Leaf) -> None:
        super().annotate([actions[-1]._replace(args=self.args), *actions[:-1]], notes)

    def perform(self) -> None:
        if self._found is None:
            raise ValueError(f"There is no object {self.args['from']}.")
        _heard(self, [self._found])
        if (data := self._data) is None:
            raise ValueError(f"{self.args['from']} is not text, bytes or JSON, as a file must be.")
        branch = self.branch.write(self.path, data.encode() if isinstance(data, str) else data)
        self.extras["tree"] = branch.tree


class Memory:
    """Objects by `namespace/key`, shared by grant. A bare key is private to the process."""

    def __init__(self, process: "Process") -> None:
        self._make, self._run = process._make, process.run

    async def get(self, key: str, default: Any = None) -> Any:
        found = await self.read(key)
        return found.value if found else default

    async def read(self, key: str, version: int | None = None) -> Version | None:
        """The value with its version and writer: the latest, unless another is named."""
        return cast(Version | None, await self._make(Get(self._run, key, "get", version=version)))

    async def put(self, key: str, value: Any, *, version: int | None = None) -> int:
        """Returns the new version. Raises Conflict unless it was at `version`; 0 is for none."""
        call = Write(self._run, key, "put", value=value, version=version)
        return cast(int, await self._make(call))

    async def delete(self, key: str, *, version: int | None = None) -> bool:
        """Whether there was such an object. Its history stays."""
        return bool(await self._make(Write(self._run, key, "delete", version=version)))

    async def history(self, key: str, *, after: str | None = None, limit: int = 100) -> Page:
        return await self._browse(key, "history", after=after, limit=limit)

    async def search(
        self, query: str, prefix: str = "", *, after: str | None = None, limit: int = 20
    ) -> Page:
        """The objects that have all these words, newest first, each with a snippet as its value."""
        return await self._browse(prefix, "search", query=query, after=after, limit=limit)

    async def list(self, prefix: str = "", *, after: str | None = None, limit: int = 100) -> Page:
        """`prefix` is `namespace/` or more. Without a slash it is about private objects."""
        return await self._browse(prefix, "list", after=after, limit=limit)

    async def _browse(self, key: str, do: str, **args: Any) -> Page:
        return cast(Page, await self._make(Browse(self._run, key, do, **args)))

    async def from_file(self, key: str, path: PathLike, *, parse: bool = False) -> int:
        """Put a file's text, or its bytes if it is not UTF-8, or with `parse` its JSON."""
        args = {"into": key} | ({"as": "json"} if parse else {})
        return cast(int, await self._make(Load(self._run, "read", path, **args)))

    async def to_file(self, key: str, path: PathLike) -> None:
        """Write text and bytes as they are, and any other value as JSON."""
        await self._make(Save(self._run, "write", os.fspath(path), **{"from": key}))
