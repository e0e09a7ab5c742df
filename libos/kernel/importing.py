"""Importing the files of host code that images name."""

import sys
import threading
from pathlib import Path
from types import ModuleType

_importing = threading.RLock()
_modules: dict[Path, tuple[bytes, ModuleType]] = {}


def import_file(path: Path) -> ModuleType:
    """Once per version of the file, and leaving no cache files in the user's folder."""
    source = path.read_bytes()
    with _importing:
        present = sys.modules.get(path.stem)
        ours = any(module is present for _, module in _modules.values())
        if path in _modules and _modules[path][0] == source:
            return _modules[path][1]
        if not ours and getattr(present, "__file__", None) == str(path) and present:
            _modules[path] = source, present  # the application or a sibling has imported it
            return present
        # Under its own name where that is free, so that a sibling's `import` finds this copy.
        free = ours or (present is None and path.stem not in sys.stdlib_module_names)
        name = path.stem if free else f"libos_image_{len(_modules)}_{path.stem}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        writing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.dont_write_bytecode = writing
        _modules[path] = source, module
        return module
