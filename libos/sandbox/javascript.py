"""JavaScript: the QuickJS module that quickjs-rs ships, run as any other module is.

Only that file of the package is used. Its own host inherits stdout and has a real clock.
"""

import functools
import json
import struct
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wasmtime import Instance, Store, WasmtimeError

from libos import limits
from libos.errors import SandboxError
from libos.sandbox.machine import Job
from libos.sandbox.preview1 import ModuleMachine, View

_MAIN = (Path(__file__).parent / "guest" / "main.js").read_text()
_STREAMS = {b"stdout": 1, b"stderr": 2}
_FUNCTIONS = (*_STREAMS, b"syscall", b"end")  # each takes one string


@functools.cache
def interpreter() -> bytes:
    package = find_spec("quickjs_rs")
    if package is None or package.origin is None:
        raise SandboxError("JavaScript needs an extra: pip install 'libos[js]'.")
    return Path(package.origin).with_name("_guest.wasm").read_bytes()


class JavaScriptMachine(ModuleMachine):
    _exports: Any

    def _load(self) -> None:
        super()._load()
        self._define("env", "host_call", "iiiii", self._host_call, fault=-1)
        unused = {"interrupt": "", "module_normalize": "iiiii", "module_load": "iii"}
        for name, kinds in unused.items():
            self._define("env", f"host_{name}", kinds, lambda *_: 0, fault=0)

    def _enter(self, job: Job, store: Store, instance: Instance) -> None:
        self._exports = instance.exports(store)
        view = View(store, self._exports["memory"])
        call = self._caller(view)
        job.error = "The code ended without finishing: it awaits what never comes."
        scope = call("global_object")
        for name in _FUNCTIONS:
            text = self._put(view, name)
            call("set_prop", scope, *text, call("new_function", *text))
        seed = [*struct.unpack("<4i", job.world.random(16))]
        main = f"({_MAIN})({json.dumps(job.source)}, {job.entry or '{}'}, {seed})".encode()
        if call("eval_code", *self._put(view, main), call("qjs_alloc", 4)):
            job.error = "InternalError: out of memory"
        while not job.aborted and call("execute_pending_jobs") > 0:
            pass

    def _caller(self, view: View) -> Callable[..., Any]:
        return lambda name, *args: self._exports[name](view.store, *args)

    def _put(self, view: View, data: bytes) -> tuple[int, int]:
        at = self._caller(view)("qjs_alloc", len(data))
        if not at:
            raise WasmtimeError("wasm trap: out of memory")
        view.write(at, data)
        return at, len(data)

    def _host_call(self, view: View, at: int, size: int, this: int, count: int, args: int) -> int:
        call, name = self._caller(view), view.read(at, min(size, 16))
        if self._job.aborted or count != 1:
            return -1
        if call("get_string", *struct.unpack("<i", view.read(args, 4))):
            return -1
        at, size, reply = call("qjs_last_ptr"), call("qjs_last_len"), ""
        if name in _STREAMS:
            self._emit(view, _STREAMS[name], at, size)
        elif size > limits.VALUE_BYTES:
            return -1
        elif name == b"end":
            self._job.error = view.read(at, size).decode(errors="replace")
        else:
            reply = self._syscall(view.read(at, size).decode())
        call("qjs_result_free")
        if not reply:
            return int(call("new_undefined"))
        text = self._put(view, reply.encode())
        handle = call("new_string", *text)
        call("qjs_free", *text)
        return int(handle)
