"""What a guest sees of the system: a virtual clock, seeded randomness and nothing else."""

import hashlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from wasmtime import Engine, WasmtimeError
from wasmtime.component import Component, ComponentInstanceType, FuncType, Linker, ResourceType

from libos import limits

# With an empty WasiConfig these lead nowhere: no folders, variables, arguments or input.
_KEPT = ("wasi:io/", "wasi:cli/", "wasi:filesystem/")
READING_NS = 1_000_000  # each look at the clock moves it, so that a loop that waits on it ends


class World:
    """The clock and randomness of one run."""

    def __init__(self, seed: bytes, now_ms: int) -> None:
        self._seed = hashlib.sha256(seed).digest()
        self._draws = 0
        self._now = now_ms * 1_000_000

    def sleep(self, nanoseconds: int) -> None:
        self._now = min(self._now + nanoseconds, 2**63 - 1)

    def monotonic(self) -> int:
        now = self._now
        self.sleep(READING_NS)
        return now

    def wall(self) -> SimpleNamespace:
        seconds, nanoseconds = divmod(self.monotonic(), 10**9)
        return SimpleNamespace(seconds=seconds, nanoseconds=nanoseconds)

    def random(self, size: int) -> bytes:
        if size > limits.CODE_RANDOM_BYTES:
            raise WasmtimeError("too many random bytes were asked for at once")
        self._draws += 1
        return hashlib.shake_256(self._seed + self._draws.to_bytes(8)).digest(size)


def link(
    engine: Engine, component: Component, world: Callable[[], World], syscall: Callable[[str], str]
) -> Linker:
    """Supply the component's imports. Any that is neither kept nor listed here ends the run."""
    ours: dict[str, dict[str, Callable[..., Any]]] = {
        "wasi:clocks/monotonic-clock": {
            "now": lambda _: world().monotonic(),
            "resolution": lambda _: READING_NS,
        },
        "wasi:clocks/wall-clock": {
            "now": lambda _: world().wall(),
            "resolution": lambda _: SimpleNamespace(seconds=0, nanoseconds=READING_NS),
        },
        "wasi:random/random": {"get-random-bytes": lambda _, size: world().random(size)},
    }
    linker = Linker(engine)
    linker.add_wasip2()
    linker.allow_shadowing = True
    resources: list[ResourceType] = []
    with linker.root() as root:
        root.add_func("syscall", lambda _, request: syscall(request))
        root.add_func("sleep", lambda _, nanoseconds: world().sleep(nanoseconds))
        # The names come from the component: under another version, shadowing does nothing.
        for interface, imported in component.type.imports(engine).items():
            if not isinstance(kind := imported.ty, ComponentInstanceType):
                continue
            items = {name: export.ty for name, export in kind.exports(engine).items()}
            # A resource that an earlier interface defined is only an alias in this one.
            defined = {
                name: item
                for name, item in items.items()
                if isinstance(item, ResourceType) and item not in resources
            }
            resources += defined.values()
            if interface.startswith(_KEPT):
                continue
            plain = interface.partition("@")[0]
            with root.add_instance(interface) as instance:
                for name, resource in defined.items():
                    stand_in = ResourceType.host(resources.index(resource))
                    instance.add_resource(name, stand_in, _refusal(plain))
                for name, item in items.items():
                    if isinstance(item, FuncType):
                        instance.add_func(name, ours.get(plain, {}).get(name, _refusal(plain)))
    return linker


def _refusal(interface: str) -> Callable[..., NoReturn]:
    def refuse(*args: object) -> NoReturn:
        raise WasmtimeError(f"this use of {interface} is not available in the sandbox")

    return refuse
