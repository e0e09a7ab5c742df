"""A thread and an engine that run one guest after another, each in a fresh instance.

The guest has a thread of its own so that its caller stays in Python, where it can keep the time
and take a Ctrl-C: a signal's exception inside a wasmtime callback would crash the process. It has
an engine of its own because an engine's epoch interrupts all of that engine's guests.

Output goes through pipes. That needs no GIL, loses nothing to a trap, and blocks a guest that
writes faster than its caller counts.
"""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from wasmtime import ExitTrap, Store, WasiConfig, WasmtimeError
from wasmtime.component import Component, Func

from libos import limits
from libos.errors import SandboxError
from libos.sandbox import build, compiler, wasi

_POLL_SECONDS = 0.005
_PIPE_BYTES = 1024 * 1024  # no pipe holds more, so one read empties it


@dataclass
class Job:
    """One run, shared by the caller's thread and the machine's."""

    source: str
    world: wasi.World
    memory: int
    room: int  # for each stream of output
    entry: str = ""  # JSON: what to do with the source, or a module's input
    module: Path | None = None  # machine code, unless the guest is Python
    output: tuple[bytearray, bytearray] = field(default_factory=lambda: (bytearray(), bytearray()))
    requests: SimpleQueue[str | None] = field(default_factory=SimpleQueue)  # None: it is done
    replies: SimpleQueue[str | None] = field(default_factory=SimpleQueue)  # None: it is aborted
    aborted: bool = False
    done: bool = False
    error: str = ""  # as the guest told it
    trap: str = ""  # as wasmtime told it
    failure: Exception | None = None  # ours, not the guest's


class Machine:
    """Runs Python. Another kind of guest has its own `_load`, `_unload` and `_prepare`."""

    def __init__(self) -> None:
        self._pipes: list[tuple[int, int]] = []
        self._load()
        self._job: Job
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="libos-guest", daemon=True)
        with _starting:
            # wasmtime's stack limit protects the process only if the real stack is larger.
            usual = threading.stack_size(4 * compiler.WASM_STACK_BYTES)
            try:
                self._thread.start()
            finally:
                threading.stack_size(usual)

    def start(self, job: Job) -> None:
        self._jobs.put(job)

    def poll(self, job: Job) -> str | None:
        """Wait a moment for the guest's next request or its end, and collect its output."""
        if not self._thread.is_alive():
            raise SandboxError("The sandbox's thread is gone: a run can't go on across a fork.")
        try:
            request = job.requests.get(timeout=_POLL_SECONDS)
        except Empty:
            request = None
        self._collect(job)
        return request

    def finish(self, job: Job) -> None:
        """End the job if it has not ended, and make this machine idle."""
        if not job.done:
            job.aborted = True
            job.replies.put(None)
            self._engine.increment_epoch()
            self.start(job)  # in case Ctrl-C came before the start; an aborted job doesn't run
            while not job.done:
                self.poll(job)
        self._collect(job)
        if len(idle := _idle[type(self)]) < limits.CODE_SLOTS:
            idle.append(self)
        else:
            self._jobs.put(None)

    def _collect(self, job: Job) -> None:
        for (reader, _), output in zip(self._pipes, job.output, strict=False):
            with contextlib.suppress(BlockingIOError):
                output += os.read(reader, _PIPE_BYTES)

    def _serve(self) -> None:
        while self._serve_one():
            pass
        self._unload()

    def _serve_one(self) -> bool:
        """The instance is made before its job comes, and freed after the caller has its answer."""
        with contextlib.ExitStack() as stores:
            run = self._prepare(stores)
            job = self._jobs.get()
            if job is None:
                return False
            self._job = job
            try:
                run(job)
            except Exception as error:
                job.failure = error
            del self._job
            job.done = True
            job.requests.put(None)
        return True

    def _load(self) -> None:
        path = build.ensure_built()
        self.digest = build.digest_of(path)
        self._engine = compiler.new_engine()
        try:
            self._component = Component.deserialize_file(self._engine, str(path))
        except WasmtimeError as error:
            raise SandboxError(f"{path} won't load; delete it to rebuild it. {error}") from error
        self._linker = wasi.link(self._engine, self._component, self._world, self._syscall)
        self._pipes = [os.pipe(), os.pipe()]
        for reader, _ in self._pipes:
            os.set_blocking(reader, False)

    def _unload(self) -> None:
        self._linker.close()
        for reader, writer in self._pipes:
            os.close(reader)
            os.close(writer)

    def _prepare(self, stores: contextlib.ExitStack) -> Callable[[Job], None]:
        spare = None
        with contextlib.suppress(Exception):  # the job tries again, and reports the failure
            spare = self._instantiate(stores, limits.CODE_MEMORY_BYTES)

        def run(job: Job) -> None:
            if spare and job.memory == limits.CODE_MEMORY_BYTES:
                return self._execute(job, *spare)
            stores.close()
            self._execute(job, *self._instantiate(stores, job.memory))

        return run

    def _instantiate(self, stores: contextlib.ExitStack, memory: int) -> tuple[Store, Func]:
        store = stores.enter_context(Store(self._engine))
        store.set_epoch_deadline(2**32)  # a late interruption of the last job is not for this one
        store.set_limits(memory_size=memory)
        config = WasiConfig()
        config.stdout_file, config.stderr_file = (f"/dev/fd/{end}" for _, end in self._pipes)
        store.set_wasi(config)
        run = self._linker.instantiate(store, self._component).get_func(store, "run")
        if run is None:
            raise SandboxError("the build has no entry point")
        return store, run

    def _execute(self, job: Job, store: Store, run: Func) -> None:
        store.set_epoch_deadline(1)
        if job.aborted:  # the epoch moved before the deadline was set
            return
        try:
            job.error = run(store, job.source, job.world.random(16).hex(), job.entry)
        except ExitTrap as ending:
            job.error = "The code called os._exit with a failing status." if ending.code else ""
        except WasmtimeError as trap:
            job.trap = last_line(trap)

    def _world(self) -> wasi.World:
        return self._job.world

    def _syscall(self, request: str) -> str:
        self._job.requests.put(request)
        reply = self._job.replies.get()
        if reply is None:
            raise WasmtimeError("aborted")  # the binding passes other exceptions between threads
        return reply


def last_line(trap: Exception) -> str:
    """The rest is C frames."""
    return str(trap).strip().rpartition("\n")[2].strip()[:500]


_idle: defaultdict[type[Machine], list[Machine]] = defaultdict(list)
_starting = threading.Lock()


def take(kind: type[Machine] = Machine) -> Machine:
    try:
        return _idle[kind].pop()
    except IndexError:
        pass
    try:
        return kind()
    except (OSError, RuntimeError) as error:
        raise SandboxError(f"The sandbox can't get its thread and pipes: {error}") from error


def _forget_threads() -> None:
    global _starting
    _starting = threading.Lock()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_threads)
