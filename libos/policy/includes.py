"""The files that make up a policy: the one that was named, and all that it includes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from libos import limits
from libos.documents import Document, Location, Problem, one_of, read_text
from libos.errors import BadInput

PACK = "pack:"
PACKS = Path(__file__).with_name("packs")


class Source(NamedTuple):
    key: str  # its path from the first file's folder, or pack:NAME
    text: str
    document: Document
    data: dict[str, Any]
    shadow: bool


def is_shadow(mode: Any) -> bool:
    return one_of("mode", mode, ("enforce", "shadow")) == "shadow"


def packs() -> list[str]:
    return sorted(path.stem for path in PACKS.glob("*.yaml"))


def read_pack(key: str) -> str:
    name = one_of("pack", key.removeprefix(PACK), packs())
    return read_text(PACKS / f"{name}.yaml")


def gather(name: str, text: str, read: Callable[[str], str]) -> list[Source]:
    """Each file once, the named one first. `read` takes a key."""
    folder, first = os.path.split(name)
    sources: dict[str, Source] = {}

    def visit(key: str, text: str, shadow: bool, above: tuple[str, ...]) -> None:
        document = Document(text, key if key.startswith(PACK) else os.path.join(folder, key))
        data = {} if document.data is None else document.data
        if not isinstance(data, dict):
            raise document.error([((), "a policy is a mapping with `default:` and `rules:`")])
        problems: list[Problem] = []
        where: Location = ("mode",)
        wanted = []
        try:
            shadow |= is_shadow(data.get("mode", "enforce"))
            sources[key] = Source(key, text, document, data, shadow)
            given = [] if data.get("include") is None else data["include"]
            for at, entry in enumerate(given if isinstance(given, list) else [given]):
                where = ("include", at)
                other, quiet = _entry(entry, key)
                if other in (key, *above):
                    raise BadInput(f"{other} would include itself")
                if len(sources) + at >= limits.POLICY_FILES:
                    raise BadInput(f"a policy has at most {limits.POLICY_FILES} files")
                wanted.append((where, other, read(other), quiet or shadow))
        except BadInput as error:
            problems.append((where, str(error)))
        for where, other, its_text, quiet in wanted:
            if other not in sources:
                visit(other, its_text, quiet, (key, *above))
            elif sources[other].shadow and not quiet:
                problems.append((where, f"{other} is in shadow mode elsewhere; include it once"))
        if problems:
            raise document.error(problems)

    visit(first, text, False, ())
    return [*sources.values()]


def _entry(entry: Any, within: str) -> tuple[str, bool]:
    spec = entry if isinstance(entry, dict) else {"file": entry}
    if spec.keys() == {"pack"}:  # YAML's reading of `pack: NAME`, with a space
        spec = {"file": f"{PACK}{spec['pack']}"}
    file: Any = spec.get("file")
    named = isinstance(file, str) and file.isprintable() and file
    if not named or spec.keys() - {"file", "mode"}:
        raise BadInput("takes a file, pack:NAME, or {file: FILE, mode: shadow}")
    if not file.startswith(PACK):
        file = os.path.normpath(os.path.join(os.path.dirname(within), file))
    return file, is_shadow(spec.get("mode", "enforce"))
