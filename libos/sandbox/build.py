"""Build the Python guest once per user, and find it again.

A build is `python-KEY-DIGEST.cwasm`: KEY covers all that went into it and DIGEST is the SHA-256
of the file. It is machine code that the host will run, so it is checked before it is used.
"""

import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from libos.errors import SandboxError

_HERE = Path(__file__).parent
_STEPS = ("snapshot", "translate")
_SOURCES = {  # where each file of this package goes in the scratch folder
    "compiler.py": "compiler.py",
    "guest/world.wit": "world.wit",
    "guest/main.py": "source/main.py",
    "guest/api.py": "source/libos/__init__.py",
    "wire.py": "source/libos/sandbox/wire.py",
}


def cache_folder() -> Path:
    """Where builds are kept. The first build creates it, private to the user."""
    return platformdirs.user_cache_path("libos")


def is_built() -> bool:
    try:
        return _find() is not None
    except (OSError, SandboxError):
        return False


def ensure_built() -> Path:
    """The compiled guest, built first if it is missing or damaged."""
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return _find() or _build_alone()
    except OSError as error:
        raise SandboxError(
            f"The Python sandbox can't be built in {cache_folder()}: {error}. Make that folder "
            "writable, with 200 MB free, or set XDG_CACHE_HOME to another."
        ) from error


def digest_of(build: Path) -> str:
    return build.stem.rpartition("-")[2]


@functools.cache
def _key() -> str:
    from importlib.metadata import version

    facts = [version("wasmtime"), version("componentize-py"), sys.platform, platform.machine()]
    sources = [(place, (_HERE / name).read_bytes()) for name, place in _SOURCES.items()]
    return hashlib.sha256(repr([facts, sources]).encode()).hexdigest()[:16]


def _candidates(stem: str) -> list[Path]:
    return sorted(cache_folder().glob(f"{stem}-*.cwasm"))


def _find() -> Path | None:
    return find(f"python-{_key()}")


def find(stem: str) -> Path | None:
    """The file `STEM-DIGEST.cwasm`, if there is one that has that digest."""
    folder = cache_folder().stat()
    if folder.st_uid != os.geteuid() or folder.st_mode & 0o022:
        raise SandboxError(
            f"Other users can write to {cache_folder()}, so the machine code in it can't be "
            "trusted. Delete that folder, or set XDG_CACHE_HOME to one of your own."
        )
    for path in _candidates(stem):
        try:
            status = path.stat()
            if _hash(path, status.st_ino, status.st_size, status.st_ctime_ns) == digest_of(path):
                return path
        except FileNotFoundError:  # damaged, and another process is replacing it
            continue
    return None


@functools.lru_cache(maxsize=256)
def _hash(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _build_alone() -> Path:
    with (cache_folder() / "build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return _find() or _build(lock.fileno())
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if we have forked since


def _build(lock: int) -> Path:
    cache_folder().chmod(0o700)
    for damaged in _candidates(f"python-{_key()}"):
        damaged.unlink()
    scratch = cache_folder() / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)  # left by a build that was killed
    try:
        for name, place in _SOURCES.items():
            (scratch / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_HERE / name, scratch / place)
        for step in _announced_steps():
            _run(step, scratch, lock)
        compiled = scratch / "guest.cwasm"
        digest = _hash.__wrapped__(compiled)
        return compiled.rename(cache_folder() / f"python-{_key()}-{digest}.cwasm")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _announced_steps() -> Iterator[str]:
    message = "Building the Python sandbox (once; under a minute)"
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(_STEPS, message, console=Console(stderr=True), transient=True)
    else:
        print(f"{message}...", file=sys.stderr, flush=True)
        yield from _STEPS


def _run(step: str, scratch: Path, lock: int) -> None:
    done = subprocess.run(
        [sys.executable, "-B", "compiler.py", step],
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        pass_fds=[lock],  # if we are killed, the next build waits until this step has ended
    )
    if done.returncode:
        raise SandboxError(
            f"Building the Python sandbox failed at its {step} step, with status "
            f"{done.returncode}. It needs 1 GB of memory and 200 MB free in {cache_folder()}; if "
            "it has them, reinstall wasmtime and componentize-py.\n"
            + done.stderr.decode(errors="replace")[-2000:]
        )
