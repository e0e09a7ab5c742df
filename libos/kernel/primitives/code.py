"""`code`: source in a fresh WASM instance, whose every call comes back through the gate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.capabilities.action import Action
from libos.errors import InvalidCall
from libos.kernel.call import Call
from libos.kernel.history import IDEMPOTENT
from libos.kernel.state import State

if TYPE_CHECKING:
    from libos.kernel.process import Process
    from libos.sandbox.python import Guest, Result

LANGUAGES = ("python", "javascript")


@dataclass(frozen=True)
class CodeResult:
    ok: bool
    stdout: str
    stderr: str
    error: str | None


class Sandboxed(Call):
    """A call that runs guests, one after another."""

    effect = IDEMPOTENT  # its children are matched to their records, so it can run again
    process: "Process"  # whose calls the guests make
    returned: list[Any]  # what the latest guest's function returned, if it did
    _guest: "Guest | None" = None

    def binding(self, state: State) -> str | None:
        return state.tree

    def run_guest(self, source: str | bytes, turn: int = 0, **options: Any) -> "Result":
        from libos.sandbox.python import Guest

        self.returned = []
        seed = bytes.fromhex(self.step.nonce) + bytes(turn)
        self._guest = Guest(source, self._syscall, seed=seed, now_ms=self.step.time, **options)
        if self.cancelled or self.run.stopped:
            self._guest.stop()
        result = self._guest.run()
        self.extras["guest"] = result.guest
        return result

    def _syscall(self, name: str, args: dict[str, Any]) -> Any:
        """The sandbox has checked `name` and `args` against its list of system calls."""
        process = self.process
        if name == "return":
            self.returned = [args["value"]]
            return None
        if name == "call":
            return process.call_plain(args["name"], args["args"])
        value = process.sync(attrgetter(name)(process)(**args))
        if name == "fetch":
            plain = {field: getattr(value, field) for field in ("url", "status", "body", "text")}
            return plain | {"headers": dict(value.headers)}
        return value

    def abort(self) -> None:
        if self._guest:
            self._guest.stop()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self._guest is None:
            raise RuntimeError("A guest made a call before it started")
        with self._guest.paused(), super().waiting():
            yield


class CodeCall(Sandboxed):
    op = "code"

    def __init__(
        self,
        process: "Process",
        source: str,
        language: str,
        timeout: float | None,
        argv: Sequence[str] | None,
    ) -> None:
        self.process = process.bare
        given = {k: v for k, v in {"timeout": timeout, "argv": argv}.items() if v is not None}
        super().__init__(process.run, language, {"source": source, **given})

    def actions(self, state: State) -> list[Action]:
        args = {"timeout": limits.CODE_SECONDS, "argv": [], **self.args}
        if self.target not in LANGUAGES:
            raise InvalidCall(f"There is no sandbox for {self.target!r}. Use python or javascript.")
        if not isinstance(args["source"], str):
            raise InvalidCall("source must be text.")
        argv = args["argv"]
        if type(argv) not in (list, tuple) or any(type(word) is not str for word in argv):
            raise InvalidCall("argv must be a list of texts.")
        timeout, most = args["timeout"], limits.CODE_MAX_SECONDS
        if type(timeout) not in (int, float) or not 0 < timeout <= most:
            raise InvalidCall(f"timeout must be a number of seconds, above 0 and up to {most}.")
        return [Action(self.op, self.target, self.args)]

    def perform(self) -> list[Any]:
        result = self.run_guest(
            self.args["source"],
            language=self.target,
            entry={"argv": self.args["argv"]} if "argv" in self.args else None,
            timeout=self.args.get("timeout", limits.CODE_SECONDS),
        )
        return [result.ok, result.stdout, result.stderr, result.error]

    def present(self, value: Any, notes: Any) -> CodeResult:
        return CodeResult(*value)
