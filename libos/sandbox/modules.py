"""Machine code for core modules, kept by digest beside the Python build and checked as it is."""

import contextlib
import functools
import hashlib
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from libos import limits
from libos.errors import BadInput, SandboxError
from libos.sandbox import build, slots

_COMPILER = Path(__file__).with_name("module_compiler.py")


def problem(module: object) -> str | None:
    if not (isinstance(module, bytes) and module.startswith(b"\0asm\1\0\0\0")):
        return "is not a WebAssembly module in binary form; build it for WASI preview 1"
    return (
        f"is larger than {limits.MODULE_BYTES:,} bytes"
        if len(module) > limits.MODULE_BYTES
        else None
    )


def compiled(module: bytes) -> Path:
    """Raises BadInput if it is no module, or takes too much to compile."""
    if why := problem(module):
        raise BadInput(f"The module {why}.")
    stem, folder = f"module-{hashlib.sha256(_facts() + module).hexdigest()}", build.cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if found := build.find(stem):
            return found
        code = _compile(module)
        _make_room(folder, limits.COMPILED_BYTES - len(code))
        with tempfile.NamedTemporaryFile(dir=folder, prefix="module-", delete=False) as file:
            file.write(code)
        return Path(file.name).rename(folder / f"{stem}-{hashlib.sha256(code).hexdigest()}.cwasm")
    except OSError as error:
        raise SandboxError(
            f"Compiled code can't be kept in {folder}: {error}. Make that folder writable, or set "
            "XDG_CACHE_HOME to another."
        ) from error


def prepare(module: bytes) -> None:
    """`compiled`, for a caller that is not running a guest and so holds no slot."""
    holder = object()
    try:
        slots.acquire(holder, lambda: False)
        compiled(module)
    finally:
        slots.release(holder)


@functools.cache
def _facts() -> bytes:
    facts = [version("wasmtime"), sys.platform, platform.machine(), _COMPILER.read_bytes()]
    return hashlib.sha256(repr(facts).encode()).digest()


def _compile(module: bytes) -> bytes:
    bounds = [str(limits.COMPILE_SECONDS), str(limits.COMPILE_MEMORY_BYTES)]
    command = [sys.executable, "-B", "-P", str(_COMPILER), *bounds]
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            command, input=module, capture_output=True, timeout=limits.COMPILE_SECONDS
        )
        if done.returncode == 0:
            return done.stdout
        if done.returncode > 0:
            said = " ".join(done.stderr[-500:].decode(errors="replace").split())
            raise BadInput(f"The module does not compile: {said}")
    raise BadInput(
        f"The module does not compile within {limits.COMPILE_SECONDS} s and "
        f"{limits.COMPILE_MEMORY_BYTES // limits.MIB} MiB. Make it smaller."
    )


def _make_room(folder: Path, room: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process is doing the same
        for path in sorted(folder.glob("module-*"), key=lambda path: -path.stat().st_mtime):
            room -= path.stat().st_size
            if room < 0:
                path.unlink()
