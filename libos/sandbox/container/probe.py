"""Find out what works on this host by trying it."""

import functools
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from libos.errors import SandboxError
from libos.mounts import OPAQUE, Mount
from libos.sandbox.container import bubblewrap, cgroups
from libos.sandbox.container.command import Command
from libos.sandbox.container.spec import Ended, Limits, Sandbox, Spec

PROBE_SECONDS = 60
AT = Path("/run/probe")


def check(sandbox: Sandbox) -> str:
    """Start the sandbox and describe it, or raise SandboxError with the fix."""
    with tempfile.TemporaryDirectory(prefix="libos-") as folder:
        ended = _run(sandbox, Path(folder), [], "true")
    if ended.exit_code:
        said = ended.error or ended.stderr.decode(errors="replace").strip()
        raise SandboxError(f"{ended.backend} starts, but /bin/sh doesn't run in it: {said}")
    if sandbox.image:
        return f"{ended.backend}, image {sandbox.image}, runtime {sandbox.runtime or 'default'}"
    version = subprocess.check_output([bubblewrap.program(), "--version"], text=True).strip()
    group = cgroups.parent(os.getpid())
    means = f"cgroup v{2 if group.unified else 1}" if group else "rlimits and polling"
    return f"{version}, seccomp, limits by {means}"


@functools.cache
def overlay_works(sandbox: Sandbox, folder: Path) -> bool:
    """Whether layers under `folder` mount, with deletions read and written in the usual form."""
    if sandbox.image:
        return False  # the engines offer no overlay with several layers and `userxattr`
    folder.mkdir(parents=True, exist_ok=True)
    top = Path(tempfile.mkdtemp(prefix="probe-", dir=folder))
    low, mask, upper, work = (top / name for name in ("low", "mask", "upper", "work"))
    script = "! ls hidden && ! ls shut/file && rm -r file old && mkdir old"
    try:
        for path in (low / "shut", low / "old", mask / "shut", upper, work / "work"):
            path.mkdir(parents=True)
        for name in ("hidden", "file", "shut/file", "old/file"):
            (low / name).touch()
        os.mknod(mask / "hidden", stat.S_IFCHR, 0)
        os.setxattr(mask / "shut", OPAQUE, b"y")
        return (
            _run(sandbox, top, [Mount(AT, upper, True, (mask, low), work)], script).exit_code == 0
            and (upper / "file").is_char_device()
            and os.getxattr(upper / "old", OPAQUE) == b"y"
        )
    except (OSError, SandboxError):
        return False
    finally:
        for path in work.glob("*"):  # the kernel leaves a folder with no permissions
            path.chmod(stat.S_IRWXU)
        shutil.rmtree(top)


def _run(sandbox: Sandbox, scratch: Path, mounts: list[Mount], script: str) -> Ended:
    spec = Spec(
        argv=["/bin/sh", "-c", script],
        cwd=AT if mounts else Path("/"),
        scratch=scratch,
        mounts=mounts,
        limits=Limits(seconds=PROBE_SECONDS),
        sandbox=sandbox,
    )
    return Command(spec).run()
