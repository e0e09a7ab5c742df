"""The image of a child: finding it, and telling the operator's from one that an agent wrote."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from libos.audit.records import Leaf
from libos.capabilities.grants import Grant, check_asked
from libos.documents import Document, read_text, unknown
from libos.errors import BadInput, Denied
from libos.kernel import enclosure, images, labels, registry, settings
from libos.kernel.images import Loaded
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.kernel.tools import HostTool
from libos.memory.branch import Branch

CACHED_IMAGES = 256
_OPERATORS_KEYS = (
    "program",
    "policy",
    "mcp",
    *enclosure.KEYS,
    *sorted({*settings.KEYS} - {"window"}),
)


class Source:
    """An image that has been read and checked. None of its code has run until `load`."""

    def __init__(self, document: Document, path: Path, trusted_before: int | None) -> None:
        if trusted_before is None:
            check_asked(document.data)
        self.image, self._document, self._path = images.parse(document), document, path
        self.name = self.image.name or path.stem
        self.default_budget = images.budget_of(self.image)
        self.written = trusted_before is None
        self.loaded: Loaded | None = None
        if trusted_before is None:
            if keys := [key for key in _OPERATORS_KEYS if getattr(self.image, key)]:
                raise Denied(
                    f"The image {self.name} was written or changed during this run, so it can't "
                    f"have `{keys[0]}`. It can be a `model:` or a `command:`, with tools by name."
                )
            self.loaded = Loaded(path, self.image._replace(tools=[]), self._fault)
            return
        named = filter(None, (self.image.program, *self.image.tools))
        files = [file for each in named for file in images.files_of(path.parent, each)]
        for file in files + ([path.parent / self.image.mcp] if self.image.mcp else []):
            if file.is_file() and file.stat().st_ctime_ns > trusted_before:
                raise Denied(f"{file.name} has changed during this run, so no child may load it.")

    @cached_property
    def digest(self) -> str:
        return images.digest_of(self.image) if self.written else self.load().digest

    def _fault(self, problem: Any) -> BadInput:
        return self._document.error([problem])

    def load(self) -> Loaded:
        self.loaded = self.loaded or Loaded(self._path, self.image, self._fault)
        return self.loaded

    def grants(self, given: Any) -> tuple[Any, int]:
        """The child's grants, and how many at their end are implied and not asked for."""
        asked = self.image.grants if given is None else given
        names = self.image.tools if self.written else self.loaded.targets if self.loaded else ()
        implied = images.implied_grants(self.image, names if asked is None else ())
        return [*(asked or ()), *implied] if isinstance(asked or [], list) else asked, len(implied)

    def spec(self, parent: Run, grants: list[Grant]) -> tuple[Leaf, Loaded, dict[str, HostTool]]:
        """With its own tools, it gets those of its parent that its grants name."""
        loaded, above = self.load(), parent.spec
        state = parent.journal.state(parent.pid)
        if self.written:
            known = [*parent.tools, *registry.entries(state, "tool")]
            if missing := [name for name in self.image.tools if name not in known]:
                raise BadInput(f"tools: {unknown('tool', missing[0], known)}")
            for name, entry in registry.entries(state, "tool").items():
                language = entry.args["language"]
                if name in self.image.tools and not registry.covered(grants, "code", language):
                    raise BadInput(f"tools: {name} is code, so grant `code` for {language} too.")
        lent = {
            name: tool
            for name, tool in parent.tools.items()
            if name not in loaded.tools and registry.covered(grants, "tool", name)
        }
        spec = {**loaded.spec(), "name": self.name, "grants": [grant.spec for grant in grants]}
        if served := [name for name in lent if hasattr(lent[name], "offer")]:
            # An MCP server's tools: it starts servers of its own, from its file or its parent's.
            spec["image"] = {"mcp": above["image"]["mcp"], **spec["image"]}
            lent = {name: tool for name, tool in lent.items() if name not in served}
        references = [parent.references[name] for name in lent if name in parent.references]
        spec["image"] = {**spec["image"], "tools": [*spec["image"]["tools"], *references]}
        if self.written:
            kept = ("sandbox", "limits")
            spec["enclosure"] = {k: v for k, v in above["enclosure"].items() if k in kept}
        spec["enclosure"] |= enclosure.handed_down(above["enclosure"])
        spec["settings"] = above["settings"] | spec["settings"]
        spec |= {name: above[name] for name in ("context", "workspace", "aliases", "born", "user")}
        names = parent.origin.actor.images  # one that an agent wrote can't pick its own rules
        spec["images"] = [*dict.fromkeys([*names[: self.written], self.name, *names])]
        spec |= {"parent": parent.pid, "session": False, "grants_left_out": False}
        spec["policy"] = parent.policy.path and str(parent.policy.path)
        spec["borrowed"] = [name for name in lent if name not in parent.references]
        spec["digest"], spec["registered"] = self.digest, registry.inherited(state, grants)
        spec["sealed"], spec["guarded"] = parent.sealed, parent.guarded
        return spec, loaded, lent | loaded.tools


@lru_cache(maxsize=256)
def _places(own: str, written: str = "") -> tuple[Path, Path, Path]:
    folder = Path(own if os.path.isdir(own) else os.path.dirname(own))
    return Path(own), folder, Path(os.path.abspath(folder / written))


def _own(run: Run) -> str:
    """The file of the nearest image that the operator wrote or, with none, a folder."""
    return run.spec["image"]["path"] if run.spec["image"] else os.getcwd()


def folder_of(run: Run) -> Path:
    """Where the images that it names are."""
    return _places(_own(run))[1]


def find(run: Run, state: State, image: str | Mapping[str, Any]) -> Source:
    """A mapping; a path from the parent's own image; or the name of a NAME.yaml beside that,
    or else of a registered image."""
    if isinstance(image, Mapping):
        return _cached(run, repr(image), lambda: _written(image, "agent", Path(_own(run))))
    written = image if image.endswith((".yaml", ".yml")) else f"{image}.yaml"
    own, folder, path = _places(_own(run), written)
    if (entry := registry.entries(state, "image").get(image)) and not path.exists():
        return find(run, state, {**entry.args["image"], "name": image})
    if own == folder and written != image:  # a model gives names, and this folder may be anyone's
        raise BadInput(f"No image {image} is registered. For a file, write {written}.")
    text = run.workspace and _on_branch(run, state, str(path) if path.exists() else written)
    if text and not (path.exists() and text == path.read_bytes()):
        return _cached(
            run, (written, text), lambda: _written(text.decode("utf-8-sig"), written, own)
        )
    if not path.is_file():
        raise BadInput(f"There is no image {written}: it would be in {folder}.")
    changed, start = path.stat().st_ctime_ns, max(run.spec["born"], run.journal.opened)
    return _cached(
        run,
        (path, changed),
        lambda: Source(
            Document(read_text(path), written), path, None if changed > start else start
        ),
    )


def _written(text: str | Mapping[str, Any], name: str, beside: Path) -> Source:
    check_asked(text)
    source = Source(Document(text, name), beside, None)
    source.name = source.image.name or Path(name).stem
    return source


def _on_branch(run: Run, state: State, path: str) -> bytes | None:
    """The process's own version of a file, if it may read that."""
    if run.workspace and state.tree:
        with suppress(Denied, OSError):
            branch = Branch(run.journal.store, run.workspace, state.tree)
            path = branch.resolve(os.path.join(state.cwd, path))
            if not run.authority(state, run.journal.account(state), None).veils(path, False):
                text = branch.read(path)
                found = labels.of_entries(run.policy, run.origin.actor, "fs.read", [path])
                applied = labels.stained(branch, path)
                if marks := labels.marks(found - state.labels, applied - state.labels):
                    run.journal.append(state, {"kind": "label", **marks})
                return text
    return None


def _cached(run: Run, key: Any, read: Any) -> Source:
    if key not in run.images:
        if len(run.images) >= CACHED_IMAGES:
            run.images.clear()
        run.images[key] = read()
    source: Source = run.images[key]
    return source
