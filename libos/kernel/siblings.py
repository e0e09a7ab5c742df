"""Agents of many folders can share an interpreter, which has one module of each name."""

import ast
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from libos.errors import BadInput


def check_imports(files: Iterable[Path]) -> None:
    """Refuse code that imports a module from beside it, and would get another folder's."""
    pending = [file for file in files if file.suffix == ".py"]
    seen, installed = {*pending}, (sys.prefix, sys.base_prefix)
    while pending:
        file = pending.pop()
        for name in _imported(file.read_bytes()):
            beside = file.parent / name / "__init__.py", file.parent / f"{name}.py"
            if not (own := next(filter(Path.is_file, beside), None)):
                continue
            found = _origin(name)
            foreign = found and not (found.is_file() and found.read_bytes() == own.read_bytes())
            if found and foreign and not any(map(found.is_relative_to, installed)):
                raise BadInput(
                    f"{file.name} imports {name}, which here would be {found} and not {own}. "
                    "Rename one, and start again."
                )
            if own is beside[1] and own not in seen:
                seen.add(own)
                pending.append(own)


@lru_cache(maxsize=256)
def _imported(source: bytes) -> set[str]:
    names = []
    with suppress(SyntaxError):  # which importing it reports
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _origin(name: str) -> Path | None:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = (spec := find_spec(name)) and spec.has_location and spec.origin
    return Path(origin) if origin else None
