"""The guest's entry point. Its top level runs once, at build time; each run starts from there.

Nothing here confines anything, since the code that it runs can undo it. The host does that.
"""

import contextlib
import gc
import importlib
import importlib.machinery
import io
import json
import linecache
import pkgutil
import random
import socket
import sys
import time
import traceback
import types
import warnings
from typing import Any, NoReturn

import wit_world

import libos

FILENAME = "<code>"
# Modules that act when they are imported, need a screen, or only add weight.
SKIPPED = {"__main__", "antigravity", "this", "idlelib", "turtledemo", "ensurepip", "_pyrepl"}


class WitWorld:
    def run(self, source: str, seed: str, entry: str) -> str:
        random.seed = _seed
        random.seed(int(seed, 16))
        return _execute(source, **json.loads(entry)) if entry else _execute(source)


def _execute(source: str, function: str = "", args: Any = None, argv: Any = None) -> str:
    name = "tool" if function else "__main__"
    module = sys.modules[name] = types.ModuleType(name)
    if argv:
        sys.argv = argv
    lines = io.StringIO(source, newline=None).readlines()
    linecache.cache[FILENAME] = (len(source), None, lines, FILENAME)
    try:
        exec(compile(source, FILENAME, "exec"), vars(module))
        if function and not callable(vars(module).get(function)):
            raise NameError(f"the source defines no function {function}")
        if args is not None:
            vars(libos)["_syscall"]("return", value=vars(module)[function](**args))
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return ""
        if isinstance(error, MemoryError):  # describing it takes memory too
            vars(module).clear()
            traceback.clear_frames(error.__traceback__)
        return _describe(error)
    finally:
        with contextlib.suppress(Exception):  # the code may have buffered it, or closed it
            sys.stdout.flush()
    return ""


def _describe(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if frame.filename == FILENAME]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return "".join(report.format()).rstrip().encode(errors="backslashreplace").decode()


def _sleep(seconds: float, /) -> None:
    if seconds < 0:
        raise ValueError("sleep length must be non-negative")
    wit_world.sleep(min(round(seconds * 1e9), 2**63))


def _no_network(*args: Any, **kwargs: Any) -> NoReturn:
    raise OSError("the sandbox has no network: use libos.fetch(url) or libos.call(name, ...)")


def _preload(name: str) -> None:
    """Import a module and all below it: at run time there are no files to import from."""
    if name.rpartition(".")[2] in SKIPPED:
        return
    try:
        module = importlib.import_module(name)
    except Exception:  # it needs something that WASI lacks, and says so in its own way
        return
    for child in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}."):
        _preload(child.name)


# Before the imports, so that `from time import sleep` in the library finds these too.
vars(time).update(sleep=_sleep)
vars(socket).update(getaddrinfo=_no_network)
socket.socket.__init__ = _no_network  # type: ignore[method-assign]
with warnings.catch_warnings(action="ignore"):
    for _name in sorted(sys.stdlib_module_names):
        _preload(_name)
sys.modules["libos.fs"] = libos.fs
sys.meta_path.remove(importlib.machinery.PathFinder)

# componentize-py calls `random.seed()` as each instance starts, which would draw 2,496 bytes
# from the host, one at a time. It keeps the function that it finds here; `run` seeds instead.
_seed = random.seed
random.seed = lambda *args, **kwargs: None

# What is set up on first use is set up now, once; and the collector leaves the shared pages be.
_execute("1 / 0")
for _ in range(100):  # the interpreter rewrites bytecode over its first runs
    _execute("")
gc.collect()
# Each page of the snapshot that a run writes to costs a fault and a copy. With the small gaps that
# importing left in the heap filled, a run's objects share a few pages, not one each.
_filling = [object() for _ in range(2**18)]
_execute("")
gc.freeze()
