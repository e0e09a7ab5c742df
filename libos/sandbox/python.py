"""Run Python, JavaScript or a WASI module afresh, under limits on time, memory and output."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from libos import limits
from libos.errors import BadInput, SandboxError
from libos.sandbox import build, slots, syscalls

if TYPE_CHECKING:
    from libos.sandbox.machine import Job, Machine


class Result(NamedTuple):
    ok: bool
    stdout: str
    stderr: str
    error: str | None
    guest: str
    """The digest of the compiled build. Runs repeat exactly on one build, not across builds."""


class Guest:
    """One run of `source`, whose only way to the outside is `syscall(name, args)`.

    `entry` is a module's input. For source it is `{"argv": [...]}`, or `{"function": name,
    "args": {...}}` to call a function that the source defines and make the system call `return`.
    """

    def __init__(
        self,
        source: str | bytes,
        syscall: syscalls.Syscall,
        *,
        seed: bytes,
        now_ms: int,
        language: str = "python",
        entry: dict[str, Any] | None = None,
        timeout: float = limits.CODE_SECONDS,
        memory: int = limits.CODE_MEMORY_BYTES,
        output: int = limits.CODE_OUTPUT_BYTES,
    ) -> None:
        if not (timeout > 0 and memory > 0 and output >= 0 and 0 <= now_ms < 2**43):
            raise BadInput("A guest needs positive limits and a time from 1970 to 2248.")
        self._module, text = (source, "") if isinstance(source, bytes) else (b"", source)
        self._source = text.encode(errors="backslashreplace").decode()
        self._language = language
        self._entry = "" if entry is None else json.dumps(entry)
        self._syscall = syscall
        self._seed = seed
        self._now_ms = now_ms
        self._timeout = timeout
        self._memory = memory
        self._output = output
        self._deadline = 0.0
        self._pauses = 0
        self._stopped = False

    def run(self) -> Result:
        """Block until the code ends. `syscall` is called on this thread."""
        from libos.sandbox import machine, wasi

        world = wasi.World(self._seed, self._now_ms)
        job = machine.Job(self._source, world, self._memory, self._output, self._entry)
        try:
            slots.acquire(self, lambda: self._stopped)
            host = machine.take() if self._language == "python" else self._compile(job)
            self._deadline = time.monotonic() + self._timeout
            job.aborted = self._stopped  # then it has no slot, and must not run
            try:
                host.start(job)
                error = self._supervise(host, job)
            finally:
                host.finish(job)
        finally:
            slots.release(self)
        if job.failure and not job.aborted:
            raise SandboxError(
                f"The sandbox could not start with {self._memory:,} bytes of memory (it needs "
                f"64 MiB, and 5 GiB of address space): {job.failure}"
            ) from job.failure
        error = error or self._overflow(job) or self._explain(job)
        stdout, stderr = (data[: self._output].decode(errors="replace") for data in job.output)
        digest = build.digest_of(job.module) if job.module else host.digest
        return Result(error is None, stdout, stderr, error, digest)

    def _compile(self, job: "Job") -> "Machine":
        from libos.sandbox import javascript, machine, modules, preview1

        if self._language == "javascript":
            job.module = modules.compiled(javascript.interpreter())
            return machine.take(javascript.JavaScriptMachine)
        job.module = modules.compiled(self._module)
        return machine.take(preview1.ModuleMachine)

    def stop(self) -> None:
        """End the run, from any thread. A `syscall` under way returns first; none follows it."""
        self._stopped = True
        slots.wake()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the timer. For use inside `syscall`, where the guest holds no slot."""
        start = time.monotonic()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._deadline += time.monotonic() - start

    def _supervise(self, host: "Machine", job: "Job") -> str | None:
        """Answer the guest until it ends, or return why it has to."""
        request = None
        while not (reason := self._interruption(job)):
            if request is not None:
                # The call may need a slot itself, on any thread, so this one is given up.
                slots.release(self)
                reply = syscalls.answer(request, self._syscall)
                with self.paused():
                    slots.acquire(self, lambda: self._stopped)
                if reason := self._interruption(job):
                    break
                job.replies.put(reply)
            request = host.poll(job)
            if job.done:
                return None
        return reason

    def _interruption(self, job: "Job") -> str | None:
        if self._stopped:
            return "The code was stopped before it finished."
        if time.monotonic() > self._deadline:
            return (
                f"The code hit its time limit of {self._timeout:g} s. Look for a loop that "
                "doesn't end, do less in one run, or pass a larger timeout."
            )
        return self._overflow(job)

    def _overflow(self, job: "Job") -> str | None:
        if max(map(len, job.output)) <= self._output:
            return None
        return (
            f"The code hit its output limit of {self._output:,} bytes. Print a summary, or save "
            "the data with libos.fs.write."
        )

    def _explain(self, job: "Job") -> str | None:
        memory = f"memory limit of {self._memory / limits.MIB:g} MiB"
        if "call stack exhausted" in job.trap:
            return "The code hit its stack limit. Look for recursion or nesting that doesn't end."
        if "fuel allocated for hostcalls" in job.trap:
            return "The code hit the size limit of one call, 128 MiB. Send the data in pieces."
        if "wasm trap" in job.trap:
            what = "module" if self._module else "interpreter"
            return f"The {what} crashed, perhaps at its {memory} ({job.trap})."
        if job.trap:
            return f"The code was ended: {job.trap}."
        error = job.error
        if len(error) > limits.CODE_ERROR_CHARS:
            half = limits.CODE_ERROR_CHARS // 2
            error = f"{error[:half]}\n[...]\n{error[-half:]}"
        if error.rpartition("\n")[2].startswith(("MemoryError", "InternalError: out of memory")):
            error += f"\nThe code hit its {memory}. Work on the data in smaller pieces."
        return error or None
