"""Run a core module under WASI preview 1: given input, counted output, a virtual clock, seeded
randomness and nothing else.

No callback raises, since the binding passes a callback's exception between threads.
"""

import contextlib
import struct
from collections.abc import Callable
from typing import Any

from wasmtime import (
    Caller,
    ExitTrap,
    Func,
    FuncType,
    Instance,
    Linker,
    Memory,
    Module,
    Store,
    Trap,
    ValType,
    WasiConfig,
    WasmtimeError,
)

from libos import limits
from libos.sandbox import module_compiler, wasi
from libos.sandbox.machine import Job, Machine, last_line

TABLE_ELEMENTS = 1_000_000
VECTOR_ITEMS = 1024  # buffers in one read or write, and events in one poll
RANDOM_BYTES = 1 * limits.MIB  # in one request

_WASI = "wasi_snapshot_preview1"
_BADF, _FAULT, _INVAL = 8, 21, 28


class View:
    """The memory of the module that is calling. Raises ValueError outside it."""

    def __init__(self, caller: Caller | Store, memory: object) -> None:
        if not isinstance(memory, Memory):
            raise ValueError("it exports no memory")
        self.store, self._memory = caller, memory

    def _within(self, at: int, size: int) -> None:
        if min(at, size) < 0 or at + size > self._memory.data_len(self.store):
            raise ValueError("out of bounds")

    def read(self, at: int, size: int) -> bytes:
        self._within(at, size)
        return bytes(self._memory.read(self.store, at, at + size)) if size else b""

    def write(self, at: int, data: bytes) -> None:
        self._within(at, len(data))
        if data:
            self._memory.write(self.store, data, at)

    def items(self, layout: str, at: int, count: int) -> list[tuple[int, ...]]:
        size = struct.calcsize(layout) * min(count, VECTOR_ITEMS)
        return [*struct.iter_unpack(layout, self.read(at, size))]


class ModuleMachine(Machine):
    def _load(self) -> None:
        self._engine = module_compiler.new_engine()
        self._loaded: tuple[object, Module] | None = None
        self._imports = Linker(self._engine)
        self._imports.define_wasi()  # with an empty WasiConfig, the rest of it leads nowhere
        self._imports.allow_shadowing = True
        self._define(_WASI, "clock_time_get", "iIi", self._clock)
        self._define(_WASI, "clock_res_get", "ii", self._resolution)
        self._define(_WASI, "random_get", "ii", self._random)
        self._define(_WASI, "poll_oneoff", "iiii", self._poll)
        self._define(_WASI, "fd_read", "iiii", self._read)
        self._define(_WASI, "fd_write", "iiii", self._write)

    def _unload(self) -> None:
        self._imports.close()

    def _define(
        self, module: str, name: str, kinds: str, body: Callable[..., int], fault: int = _FAULT
    ) -> None:
        def call(caller: Caller, *args: int) -> int:
            try:
                return body(View(caller, caller.get("memory")), *args)
            except (Trap, WasmtimeError) as trap:  # the body called back into the module
                self._job.trap = self._job.trap or last_line(trap)
            except Exception:
                pass
            return fault

        types = [ValType.i64() if kind == "I" else ValType.i32() for kind in kinds]
        signature = FuncType(types, [ValType.i32()])
        self._imports.define_func(module, name, signature, call, access_caller=True)

    def _prepare(self, stores: contextlib.ExitStack) -> Callable[[Job], None]:
        return lambda job: self._run(job, stores.enter_context(Store(self._engine)))

    def _run(self, job: Job, store: Store) -> None:
        if self._loaded is None or self._loaded[0] != job.module:
            self._loaded = job.module, Module.deserialize_file(self._engine, str(job.module))
        store.set_limits(job.memory, TABLE_ELEMENTS, instances=1, tables=4, memories=1)
        config = WasiConfig()
        config.argv = ["tool"]
        store.set_wasi(config)
        self._input = memoryview(job.entry.encode())
        store.set_epoch_deadline(1)
        if job.aborted:  # the epoch moved before the deadline was set
            return
        try:
            self._enter(job, store, self._imports.instantiate(store, self._loaded[1]))
        except ExitTrap as ending:
            job.error = f"The module exited with status {ending.code}." if ending.code else ""
        except (Trap, WasmtimeError) as trap:
            job.trap = job.trap or last_line(trap)
        finally:
            del self._input

    def _enter(self, job: Job, store: Store, instance: Instance) -> None:
        start: Any = instance.exports(store).get("_start")
        if not isinstance(start, Func):
            raise WasmtimeError("it exports no _start, so it is not a WASI command")
        start(store)

    def _clock(self, view: View, clock: int, precision: int, out: int) -> int:
        view.write(out, struct.pack("<Q", self._job.world.monotonic()))
        return 0

    def _resolution(self, view: View, clock: int, out: int) -> int:
        view.write(out, struct.pack("<Q", wasi.READING_NS))
        return 0

    def _random(self, view: View, out: int, size: int) -> int:
        if not 0 <= size <= RANDOM_BYTES:
            return _INVAL
        for at in range(0, size, piece := limits.CODE_RANDOM_BYTES):
            view.write(out + at, self._job.world.random(min(piece, size - at)))
        return 0

    def _poll(self, view: View, asked: int, events: int, count: int, out: int) -> int:
        """Streams are always ready. Otherwise the clock jumps to the first of the timers."""
        world, subscriptions = self._job.world, view.items("<QB15xQ8xH6x", asked, count)
        now = world.monotonic()
        ready = [(tag, kind) for tag, kind, _, _ in subscriptions if kind]
        if not ready:
            wait, tag = min(
                (at - now * (absolute & 1), tag) for tag, _, at, absolute in subscriptions
            )
            world.sleep(max(wait, 0))
            ready = [(tag, 0)]
        view.write(events, b"".join(struct.pack("<Q2xB21x", *event) for event in ready))
        view.write(out, struct.pack("<I", len(ready)))
        return 0

    def _read(self, view: View, fd: int, vector: int, count: int, out: int) -> int:
        if fd != 0:
            return _BADF
        before = len(self._input)
        for at, size in view.items("<II", vector, count):
            view.write(at, bytes(self._input[:size]))
            self._input = self._input[size:]
        view.write(out, struct.pack("<I", before - len(self._input)))
        return 0

    def _write(self, view: View, fd: int, vector: int, count: int, out: int) -> int:
        if fd not in (1, 2):
            return _BADF
        buffers = view.items("<II", vector, count)
        for at, size in buffers:
            self._emit(view, fd, at, size)
        view.write(out, struct.pack("<I", sum(size for _, size in buffers)))
        return 0

    def _emit(self, view: View, fd: int, at: int, size: int) -> None:
        """One byte past the limit is kept, by which the caller sees that it was passed."""
        output = self._job.output[fd - 1]
        output += view.read(at, min(size, self._job.room + 1 - len(output)))
