"""`code`: Python in a fresh WASM instance, whose every call comes back through the gate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.capabilities.action import Action
from libos.errors import InvalidCall
from libos.kernel.call import Call
from libos.kernel.history import IDEMPOTENT
from libos.kernel.state import State

if TYPE_CHECKING:
    from libos.kernel.process import Process
    from libos.sandbox.python import Guest


@dataclass(frozen=True)
class CodeResult:
    ok: bool
    stdout: str
    stderr: str
    error: str | None


class CodeCall(Call):
    op = "code"
    effect = IDEMPOTENT  # its children are matched to their records, so it can run again
    _guest: "Guest | None" = None

    def __init__(self, process: "Process", source: str, language: str, timeout: float | None):
        self._process = process.bare
        limit = {} if timeout is None else {"timeout": timeout}
        super().__init__(process.run, language, {"source": source, **limit})

    def actions(self, state: State) -> list[Action]:
        args = {"timeout": limits.CODE_SECONDS, **self.args}
        if self.target != "python":
            raise InvalidCall(f"There is no sandbox for {self.target!r}. Use python.")
        if not isinstance(args["source"], str):
            raise InvalidCall("source must be text.")
        timeout, most = args["timeout"], limits.CODE_MAX_SECONDS
        if type(timeout) not in (int, float) or not 0 < timeout <= most:
            raise InvalidCall(f"timeout must be a number of seconds, above 0 and up to {most}.")
        return [Action(self.op, self.target, self.args)]

    def binding(self, state: State) -> str | None:
        return state.tree

    def perform(self) -> list[Any]:
        from libos.sandbox.python import Guest

        self._guest = guest = Guest(
            self.args["source"],
            self._syscall,
            seed=bytes.fromhex(self.step.nonce),
            now_ms=self.step.time,
            timeout=self.args.get("timeout", limits.CODE_SECONDS),
        )
        if self.cancelled:
            guest.stop()
        result = guest.run()
        self.extras["guest"] = result.guest
        return [result.ok, result.stdout, result.stderr, result.error]

    def _syscall(self, name: str, args: dict[str, Any]) -> Any:
        """The sandbox has checked `name` and `args` against its list of system calls."""
        process = self._process
        if name == "call":
            return process.call_plain(args["name"], args["args"])
        method = process.ask if name == "ask" else getattr(process.fs, name.removeprefix("fs."))
        return process.sync(method(**args))

    def abort(self) -> None:
        if self._guest:
            self._guest.stop()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self._guest is None:
            raise RuntimeError("A guest made a call before it started")
        with self._guest.paused(), super().waiting():
            yield

    def present(self, value: Any, notes: Any) -> CodeResult:
        return CodeResult(*value)
