"""The default back end: the host's own programs, in fresh namespaces, under seccomp."""

import contextlib
import ctypes
import functools
import json
import os
import resource
import select
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from libos.errors import SandboxError
from libos.sandbox.container import cgroups, hostfs, janitor, listeners, remedy, seccomp, view
from libos.sandbox.container.running import KILLED, Running, within_rlimit
from libos.sandbox.container.spec import Spec
from libos.sandbox.container.streams import Streams

ISOLATION = (
    *("--unshare-user", "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"),
    *("--unshare-cgroup", "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
    *("--hostname", view.HOSTNAME),
)
SHELLS_OWN = ("UID", "EUID", "PPID")  # where /bin/sh is bash, it takes these in but can't set them
CLONE_NEWNS, MFD_CLOEXEC = 0x20000, 1
PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434  # on x86-64 and arm64 alike
MS_RDONLY, MS_NOSUID, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 1, 2, 32, 1 << 12, 1 << 14, 1 << 19


def program() -> str:
    if sys.platform != "linux" or not (found := _which(os.environ.get("PATH", os.defpath))):
        raise SandboxError(remedy.missing_bubblewrap())
    return found


class _Made(NamedTuple):
    """All that a sandbox is made from. The rest of a spec is given to it with the command."""

    program: str
    layout: hostfs.Layout
    stamps: list[tuple[int, int, int] | None]
    cwd: Path
    files: list[str]
    ports: set[int]
    env: dict[str, str]
    limits: tuple[int, int, int]
    inherit: bool
    umask: bytes


def _made_from(spec: Spec) -> _Made:
    bwrap, layout, limits = program(), hostfs.layout(spec), spec.limits
    with open("/proc/self/status", "rb", buffering=0) as status:
        umask = status.read(256).partition(b"\nUmask:")[2][:5]
    return _Made(
        bwrap,
        layout,
        [*map(_stamp, layout.sources)],
        spec.cwd,
        [*spec.files],
        {*spec.listeners},
        {name: spec.env[name] for name in SHELLS_OWN if name in spec.env},
        (limits.memory, limits.processes, limits.disk),
        spec.inherit,
        umask,
    )


class Vacant:
    """A sandbox that has no command yet, and lasts until `stack` closes.

    In it the system's shell, with no variable that could make it load anything, waits for one
    script on a pipe. That sets the environment, and puts the command in the shell's place.
    """

    def __init__(self, spec: Spec, streams: Streams, stack: ExitStack) -> None:
        self._streams, self._stack = streams, stack
        self._changes, self._spoilt = select.poll(), False
        # A file system that the host mounts later would show in the sandbox, and be writable.
        self._changes.register(self._open("/proc/self/mountinfo", "rb"), select.POLLPRI)
        self._made = made = _made_from(spec)
        self._group = group = cgroups.fresh(stack)
        # Bubblewrap waits twice, for its options and at a gate, while limits are put on it.
        with ExitStack() as self._lent:
            self._fds: list[int] = []
            options, for_options = self._pipe("wb")
            gate, for_gate = self._pipe("wb")
            self._script, for_script = self._pipe("wb")
            self._status, for_status = self._pipe("rb")
            words = [*ISOLATION, "--json-status-fd", for_status, "--block-fd", for_gate]
            # Only the sandbox's init keeps this descriptor, so the command doesn't inherit it.
            words += ["--sync-fd", for_script, *self._options(spec)]
            shell = ["/bin/sh", "-c", f". /proc/1/fd/{for_script}", "sh"]
            command = [made.program, "--args", for_options, "--", *shell]
            # On a thread that stays, as bubblewrap dies with the one that started it.
            apart = stack.enter_context(ThreadPoolExecutor(1, "libos-bwrap"))
            self._process = process = apart.submit(self._spawn, command).result()
        stack.callback(_reap, process)
        janitor.cover(stack, f"kill -KILL -{process.pid}")
        if group:
            group.adopt(process.pid)
            group.limit(spec.limits.memory, spec.limits.processes + 2)
        _send(options, "\0".join(words) + "\0")
        cgroups.tidy()
        if not (line := self._status.readline()):
            raise SandboxError(remedy.bubblewrap_failed(streams.complaint()))
        self._changes.register(self._status, select.POLLIN)
        self._init = init = json.loads(line)["child-pid"]
        try:
            self._handle = _system("syscall", PIDFD_OPEN, init, 0)
            stack.callback(os.close, self._handle)
            janitor.cover(stack, f"kill -KILL {init}")
            self._alive = stack.enter_context(ExitStack())
            self._alive.callback(_end, init, self._handle)
            _restrict(init, spec, counted=group is not None)
            self._servers = listeners.bind(init, spec.listeners, stack)
        except (OSError, SandboxError) as error:
            _reap(process)
            said = streams.complaint() or str(error)
            raise SandboxError(remedy.bubblewrap_failed(said)) from error
        _send(gate, "\n")

    def fits(self, spec: Spec) -> bool:
        """Whether it still waits, and is just what `spec` would be given now."""
        self._spoilt = self._spoilt or bool(self._changes.poll(0))
        return not self._spoilt and _made_from(spec) == self._made

    def start(self, spec: Spec, stack: ExitStack) -> Running:
        """Nothing of the command outlives `stack`."""
        listeners.serve(self._servers, spec.listeners, stack)
        stack.push(self._alive)
        for number, data in enumerate(spec.files.values()):
            (spec.scratch / f"file{number}").write_bytes(data)
        env = {**view.environment(spec), **self._made.layout.env, **spec.env}
        settings = [f"{name}={shlex.quote(env[name])}" for name in env if name not in SHELLS_OWN]
        # Only a process in a session of its own, inside, can take the pty as its terminal.
        argv = ["setsid", "-c", *spec.argv] if self._streams.interactive else spec.argv
        # In braces, a script that is cut short does nothing.
        _send(self._script, f"{{ export {' '.join(settings)}; exec {shlex.join(argv)}; }}\n")
        kill, ended = functools.partial(_kill, self._handle), self._status.fileno()
        return Running(
            "bubblewrap", self._process, self._init, 1, self._group, ended, kill, self._finish
        )

    def _finish(self, printed: bytes) -> int:
        report = self._status.readline()
        self._alive.close()
        # Bubblewrap reports an exit code only if it did start the shell.
        if b"exit-code" in report:
            return int(json.loads(report)["exit-code"])
        if self._process.wait() in (KILLED, -signal.SIGKILL):
            return KILLED
        raise SandboxError(remedy.bubblewrap_failed(printed.decode(errors="replace")))

    def _options(self, spec: Spec) -> list[str]:
        layout = self._made.layout
        words = ["--seccomp", self._lend(_memory(seccomp.program()))]
        words += [word for step in layout.steps for word in step]
        for at, data in layout.files.items():
            words += ["--perms", "0644", "--file", self._lend(_memory(data)), at]
        for number, at in enumerate(spec.files):
            (spec.scratch / f"file{number}").touch(0o600)
            words += ["--ro-bind", f"{spec.scratch}/file{number}", at]
        words += [word for step in layout.seals for word in step]
        for name, value in self._made.env.items():
            words += ["--setenv", name, value]
        return [*words, "--chdir", str(spec.cwd)]

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        if os.getuid() == 0:
            _protect_devices()
        with self._group.spawning() if self._group else contextlib.nullcontext():
            return self._streams.spawn(command, env={}, pass_fds=self._fds)

    def _pipe(self, mode: str) -> tuple[IO[bytes], str]:
        """Our end, and the number of bubblewrap's."""
        ours, theirs = os.pipe()[:: 1 if mode == "rb" else -1]
        return self._open(ours, mode), self._lend(theirs)

    def _open(self, file: str | int, mode: str) -> IO[bytes]:
        return self._stack.enter_context(open(file, mode, buffering=4096))

    def _lend(self, fd: int) -> str:
        self._lent.callback(os.close, fd)
        self._fds.append(fd)
        return str(fd)


def _send(pipe: IO[bytes], text: str) -> None:
    """If bubblewrap has failed, its status says so."""
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(os.fsencode(text))


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_ctime_ns


@functools.lru_cache(8)
def _which(path: str) -> str | None:
    return shutil.which("bwrap", path=":".join(p for p in path.split(":") if p.startswith("/")))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _system(function: str, *args: object) -> int:
    """A Python that was built for old systems, as conda's is, has no memfds or pidfds in `os`."""
    if (result := int(getattr(_libc(), function)(*args))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _protect_devices() -> None:
    """Make /dev read-only for this thread and its children. Devices can still be written.

    Bubblewrap binds the host's /dev/null and the like, and root could chmod them as their owner.
    """
    if _libc().unshare(CLONE_NEWNS):
        return  # root without CAP_SYS_ADMIN is in a container, whose /dev is not the host's
    sealed = MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID
    for path, flags in ((b"/", MS_REC | MS_SLAVE), (b"/dev", sealed)):
        _system("mount", None, path, None, ctypes.c_ulong(flags), None)


def _memory(data: bytes) -> int:
    fd = _system("memfd_create", b"libos", MFD_CLOEXEC)
    os.pwrite(fd, data, 0)
    return fd


def _restrict(init: int, spec: Spec, counted: bool) -> None:
    """Set inside the user namespace, RLIMIT_NPROC counts the sandbox's processes alone."""
    wanted = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: spec.limits.disk + 1}
    if not counted:  # with room to pass the limit, so that polling sees it and names it
        wanted[resource.RLIMIT_NPROC] = spec.limits.processes + 16
    for kind, most in wanted.items():
        resource.prlimit(init, kind, (within_rlimit(kind, most),) * 2)


def _kill(handle: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        _system("syscall", PIDFD_SEND_SIGNAL, handle, signal.SIGKILL, None, 0)


def _end(init: int, handle: int) -> None:
    """Kill the sandbox's init, and wait for it unless all it has left to do is unmount."""
    _kill(handle)
    with contextlib.suppress(OSError), open(f"/proc/{init}/task/{init}/children", "rb", 0) as file:
        if not file.read(1):
            return
    gone = select.poll()
    gone.register(handle, select.POLLIN)
    gone.poll()


def _reap(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
